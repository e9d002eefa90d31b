import os
import re
import signal
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from gpujobs.checkup import running
from gpujobs.checkup.catalogue import CHECKS, Check, WrongAnswer, deviation
from gpujobs.cli import main
from gpujobs.kernels.frameworks import PYTORCH
from tests.support import gone

WITHOUT_FRAMEWORK = [check for check in CHECKS if check.framework is None]


def _results(output):
    return dict(re.findall(r"^(.+?) +(ok|skipped|FAILED) +\d", output, re.MULTILINE))


def test_without_a_gpu_it_runs_what_applies_and_says_what_it_skipped(monkeypatch, capsys):
    # Each framework's checks start processes that import it anew, so one framework stands for all here.
    pytest.importorskip("chainer")
    checks = [check for check in CHECKS if not check.framework or check.framework.library == "chainer"]
    monkeypatch.setattr("gpujobs.checkup.catalogue.CHECKS", checks)
    code, output = main(["devices", "--check"]), capsys.readouterr().out
    assert code == 0, output
    skipped = {"peer copy": "skipped", "prefetch to a GPU": "skipped"}
    assert _results(output) == {check.name: "ok" for check in checks} | skipped
    assert "needs 2 GPUs" in output
    assert f"numpy {np.__version__}" in output and "chainer 7.8.1" in output
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["inference, PyTorch", "training, PyTorch", "inference, ONNX Runtime"])
def test_the_other_frameworks_pass_on_cpu_workers(name):
    (check,) = (check for check in CHECKS if check.name == name)
    pytest.importorskip(check.framework.library)
    assert float(re.search(r"within (\S+) of", check(["cpu", "cpu"]))[1]) < 1e-4


def test_with_only_pytorch_the_rows_that_need_cupy_are_skipped(without_cupy, monkeypatch, capsys):
    pytest.importorskip("torch"), pytest.importorskip("chainer")
    monkeypatch.setenv("SIMULATED_GPUS", "2")
    checks = [check for check in CHECKS if "ONNX" not in check.name]
    monkeypatch.setattr("gpujobs.checkup.catalogue.CHECKS", checks)
    code, output = main(["devices", "--check"]), capsys.readouterr().out
    assert code == 0, output
    assert _results(output) == {each.name: "ok" if "PyTorch" in each.name else "skipped" for each in checks}
    assert output.count("cupy is not installed") == len(checks) - 2


def test_sound_gpus_pass(simulated_gpus, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPUS", "2")
    outcomes = running.run_checks(WITHOUT_FRAMEWORK)
    assert [outcome.result for outcome in outcomes] == ["ok"] * len(WITHOUT_FRAMEWORK), outcomes
    assert "2 ranks over NCCL" in outcomes[1].detail


def test_silent_corruption_between_gpus_is_found(simulated_gpus, monkeypatch, capsys):
    monkeypatch.setenv("SIMULATED_GPUS", "2")
    monkeypatch.setenv("SIMULATED_BAD_PEERS", "1")
    monkeypatch.setattr("gpujobs.checkup.catalogue.CHECKS", CHECKS[:2])
    assert main(["devices", "--check"]) == 1
    output = capsys.readouterr().out
    assert _results(output) == {"peer copy": "FAILED", "collectives": "FAILED"}
    assert "from GPU 0 to 1, 1 to 0" in output
    assert "allgather is off" in output
    assert "(CUDA 13.0)" in output


@dataclass(frozen=True)
class _Scripted:
    name: str
    framework = None

    def __call__(self, devices):
        Path(self.name).write_text(str(os.getpid()))
        if self.name == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.name == "hang":
            threading.Event().wait()
        return {"fine": "done"}[self.name]


def test_a_crash_or_an_error_is_a_row_and_the_checks_go_on():
    absent = Check(
        "absent", "computing.inference", PYTORCH._replace(library="not_installed", extras=("some",))
    )
    outcomes = running.run_checks([*map(_Scripted, ["crash", "error", "fine"]), absent])
    assert [(outcome.result, outcome.detail) for outcome in outcomes] == [
        ("FAILED", "its process was killed by SIGKILL"),
        ("FAILED", "KeyError: 'error'"),
        ("ok", "done"),
        ("skipped", "not_installed is not installed; the extra is some"),
    ]


def test_a_check_that_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(running, "TIME_LIMIT", 0.5)
    (outcome,) = running.run_checks([_Scripted("hang")])
    assert (outcome.result, outcome.detail) == ("FAILED", "it hung, and was stopped after 0.5 s")
    assert all(gone(int(path.read_text())) for path in Path().glob("hang") if path.read_text())


@pytest.mark.parametrize("found", [np.array([1, np.nan]), np.array([1, 2.1]), np.ones((2, 1))])
def test_a_wrong_answer_never_passes(found):
    with pytest.raises(WrongAnswer):
        deviation("it", found, np.array([1.0, 2.0]), tolerance=0.01)

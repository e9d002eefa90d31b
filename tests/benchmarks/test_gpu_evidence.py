import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks import gpu_evidence
from benchmarks.evidence import machine, running
from benchmarks.evidence.steps import STEPS, Step, files_of, owner
from benchmarks.harness import Row
from gpujobs.devices.gpus import GpuState
from tests.support import ROOT, gone, wait_until

BY_NAME = {step.name: step for step in STEPS}
ROW = Row("windows", "ours 1 s; theirs 2 s", "2.00× theirs", "1.5×", True)
HANG = """
import subprocess, sys, threading
child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
open(sys.argv[1], "w").write(str(child.pid))
threading.Event().wait()
"""


def _saved(folder="out"):
    return json.loads(Path(folder, "evidence.json").read_text())


@pytest.fixture
def page(monkeypatch):
    """A copy of the page, in place of the checkout's."""
    Path("gpu.md").write_text(gpu_evidence.PAGE.read_text())
    monkeypatch.setattr(gpu_evidence, "PAGE", Path("gpu.md"))
    return gpu_evidence.PAGE


def _script(monkeypatch, **scripts):
    def command(step, *_):
        return [sys.executable, "-c", scripts[step.name], str(Path("pid").absolute())]

    monkeypatch.setattr(running, "command", command)


def test_a_rehearsal_runs_the_gpu_tests_and_leaves_the_docs_alone(tmp_path):
    pytest.importorskip("torch")
    before, options = gpu_evidence.PAGE.read_text(), f"ARGS=jobs --rehearse --out {tmp_path}/out"
    command = ["make", "-sC", ROOT, "gpu-evidence", f"PYTHON={sys.executable}", options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1] == f"{tmp_path}/out"
    verdicts = {row["name"]: row["verdict"] for row in _saved()["steps"]["jobs"]["rows"]}
    assert verdicts["tests/gpu/test_jobs.py::test_a_tensor_from_a_gpu_arrives[real]"] == "ok"
    assert not [name for name in verdicts if "simulated" in name]
    assert "this is a rehearsal" in Path("out/evidence.md").read_text()
    with pytest.raises(SystemExit, match="2"):
        gpu_evidence.main(["--docs-from", "out/evidence.json"])
    assert gpu_evidence.PAGE.read_text() == before


def test_a_card_s_results_are_saved_step_by_step_and_reach_the_docs(page, monkeypatch, capsys):
    card = GpuState(0, "GPU-0", "Card", 0, 8 << 30, 0, 0)
    monkeypatch.setattr("gpujobs.devices.gpus.gpu_states", lambda: [card])
    monkeypatch.setattr(machine, "missing", lambda gpus: {"chainer": "Chainer is not installed"})
    _script(
        monkeypatch,
        check="print('peer copy  ok  0.1 s  exact\\ninference, Chainer  FAILED  0.1 s  no'); exit(1)",
        fp32="import os; print('last words', flush=True); os.kill(os.getpid(), 9)",
        fp16=f"assert 'last words' in open('{Path('out/evidence.md').absolute()}').read(); print('{ROW}')",
    )
    assert gpu_evidence.main(["fp16", "chainer", "fp32", "--out", "out"]) == 1
    assert "Chainer is not installed, so these are skipped: chainer" in capsys.readouterr().out
    assert list(_saved()["steps"]) == ["chainer", "fp32", "fp16"]
    gpu_evidence.main(["check", "--out", "out"])
    text = page.read_text()
    assert str(ROW) in text and "has run on 1 × Card with 8 GiB" in text and "real GPU yet" not in text
    assert "| speed: inference in fp32 | **FAILED**: `ended with code 137` |" in text
    assert "--check` | 1 passed; 1 skipped (Chainer is not installed) |" in text
    assert f"| {BY_NAME['jobs'].feature} | not run |" in text
    assert gpu_evidence.main(["--docs-from", "out/evidence.json"]) == 0 and page.read_text() == text
    gpu_evidence.main(["check", "--out", "out", "--rehearse"])
    assert page.read_text() == text and len(list(Path("out").glob("*.json"))) == 2


def test_a_step_that_hangs_is_stopped_with_all_that_it_started(monkeypatch):
    _script(monkeypatch, hang=HANG, next=f"print('{ROW}')")
    is_over, pid = running.Running.is_over, Path("pid")

    def once_it_hangs(self):
        wait_until(lambda: pid.exists() and pid.read_text())
        return is_over(self)

    monkeypatch.setattr(running.Running, "is_over", once_it_hangs)
    steps = [Step("hang", "", 0, benchmark="x"), Step("next", "", 200, benchmark="x")]
    results = [result for _, result in running.run_steps(steps, time.monotonic() + 200, 2, {}, real=True)]
    assert [row["verdict"] for result in results for row in result["rows"]] == ["unfinished", "met"]
    assert gone(int(pid.read_text()))
    assert not list(running.run_steps(steps, time.monotonic(), 2, {}, real=True))


def test_a_framework_that_is_built_without_cuda_counts_as_missing():
    torch, runtime = pytest.importorskip("torch"), pytest.importorskip("onnxruntime")
    missing = machine.missing(gpus=1)
    assert ("torch" in missing) == (torch.version.cuda is None)
    assert ("onnxruntime" in missing) == ("CUDAExecutionProvider" not in runtime.get_available_providers())
    assert not {"torch", "onnxruntime"} & machine.missing(gpus=0).keys()


def test_a_python_without_the_dependencies_is_told_so():
    command = [sys.executable, "-S", "-m", "benchmarks.gpu_evidence"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": ""}, capture_output=True)
    assert done.returncode == 2 and b"lacks cloudpickle multiprocess" in done.stderr


def test_every_gpu_test_is_in_a_step_and_needs_no_simulation(request):
    """It sees the tests of its own session, so all of them only in the whole suite."""
    files = {step.name: files_of(step) for step in STEPS if step.tests is not None}
    assert all((ROOT / file).exists() for each in files.values() for file in each)
    assert owner("tests/gpu/test_inference.py::test_pytorch_needs_no_cupy[real]") == "inference"
    assert owner("tests/gpu/test_inference.py::test_blobs[real]") == "functions"
    for item in request.session.items:
        if item.get_closest_marker("gpu"):
            assert item.nodeid.partition("::")[0] in files[owner(item.nodeid)]
            assert "simulated_gpus" not in item.fixturenames, item.nodeid


def test_the_plain_network_and_loop_give_what_monai_s_give():
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("monai")
    from benchmarks import gpu_models

    values = torch.randn(64, 64, 72, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        found = gpu_models.loop(values, gpu_models.plain_unet())
        expected = gpu_models.monai(values, gpu_models.unet())
    assert (found.argmax(0) == expected.argmax(0)).float().mean() > 0.9999

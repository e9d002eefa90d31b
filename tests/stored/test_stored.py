"""What each release has stored still opens."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from gpujobs.cli import main
from gpujobs.scheduler.shell.run import read_entries
from tests.stored import samples


@pytest.fixture(
    autouse=True, params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name
)
def stored(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def test_job_results_are_reused(capfd):
    assert samples.jobs([-1, -2.5, -3]) == [1, 2.5, 3]
    assert json.loads(Path("jobs/status.json").read_text())["reused"] == 2


def test_the_commands_states_are_read():
    entries = read_entries(next(Path("commands").glob("run-*"))).values()
    assert {entry.command: entry.state for entry in entries} == {"true": "done", "false": "failed"}


def test_a_stopped_volume_continues(capfd):
    np.testing.assert_allclose(samples.volume(run_dir="volume"), samples.volume(), atol=1e-5)
    assert "blocks are reused" in capfd.readouterr().err


def test_a_checkpoint_continues():
    (continued, history), (unbroken, expected) = samples.training(3, run_dir="training"), samples.training(3)
    assert json.loads(Path("training/status.json").read_text())["reused"] > 0
    np.testing.assert_allclose(history.loss, expected.loss, atol=1e-5)
    np.testing.assert_allclose(continued.weight.detach(), unbroken.weight.detach(), atol=1e-5)


def test_a_model_folder_predicts_as_it_did():
    np.testing.assert_allclose(samples.segment(), np.load("segmented.npy"), atol=1e-4)


def test_every_run_has_its_status_and_report(capfd):
    assert main(["status", "--log-dir", ".", "--json"]) == 0
    assert capfd.readouterr().out.count('"state"') == 5
    for events in Path().rglob("events.jsonl"):
        assert main(["report", str(events.parent)]) == 0

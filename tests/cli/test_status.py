import json
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from gpujobs.cli import main
from gpujobs.log.rundir import open_run
from gpujobs.log.status import Status, read_status
from tests.log.runs import RUN, failed, tracked
from tests.support import wait_until

STUCK_AT_THE_LAST_JOB = """
import time, gpujobs
gpujobs.task_parallel(time.sleep, [0, 0, 0, 600], ["cpu"] * 2, run_dir="log/run")
"""


def rows(capsys, *args):
    assert main(["status", *args]) == 0
    return [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()[1:]]


@pytest.mark.parametrize(("number", "state"), [(signal.SIGKILL, "killed"), (signal.SIGTERM, "stopped")])
def test_another_process_sees_a_run_go_on_and_end(number, state, capsys):
    with subprocess.Popen([sys.executable, "-c", STUCK_AT_THE_LAST_JOB]) as process:
        try:
            wait_until(lambda: (status := read_status(RUN)) and status.done == 3)
            assert main(["status"]) == main(["report"]) == 0
        finally:
            process.send_signal(number)
    shown = capsys.readouterr().out
    assert re.search(rf"log/run +jobs +running +3/4 jobs .* left, pid {process.pid} on ", shown)
    assert ">running<" in Path(shown.splitlines()[-1]).read_text()
    (row,) = rows(capsys)
    assert row[:4] + row[-1:] == ["log/run", "jobs", state, "3/4 jobs", "repeat its command to continue"]
    assert main(["report"]) == 0
    assert re.search(rf">{state}<.*>3 of 4<", (RUN / "report.html").read_text())


def test_runs_of_every_kind_and_state_are_listed_with_the_latest_last(capsys):
    with tracked("training", path="model", at=3) as tracker:
        tracker.advance(1200, "loss 0.5")
    with tracked(path="log/many/z", at=1, total=2) as tracker:
        tracker.failure(failed(0, "no"))
        tracker.piece("a", 1, 91, count=2)
    with pytest.raises(ValueError), tracked("volume", path="log/a\x1b[2J\nb", at=2):
        raise ValueError("no\x07\nsecond line")
    Path("log/linked").symlink_to("../model")
    Path("log/no run").mkdir()
    assert [row[:4] + row[5:] for row in rows(capsys)] == [
        ["log/many/z", "jobs", "failed", "2/2 jobs", "1 min 30 s", "1 failed"],
        ["log/a\\x1b[2J\\nb", "volume", "failed", "0 jobs", "0.0 s", "ValueError: no\\x07"],
        ["log/linked", "training", "done", "1,200 jobs", "0.0 s", "loss 0.5"],
    ]
    assert [row[0] for row in rows(capsys, "many")] == ["log/many/z"]
    assert main(["status", "model", "--json"]) == 0
    (status,) = json.loads(capsys.readouterr().out)
    assert (status["run"], status["state"], status["done"]) == ("model", "done", 1200)


def test_a_run_that_is_still_preparing_is_shown_and_one_that_never_began_is_not(capsys):
    with open_run(RUN, "volume"):
        assert rows(capsys) == [["log/run", "starting"]]
    assert rows(capsys) == []


def test_a_new_attempt_does_not_pass_off_a_killed_ones_progress_as_its_own(capsys):
    with open_run(RUN, "jobs"):
        Status("running", "jobs", unit="jobs", done=5, host="elsewhere", pid=1).write(RUN)
        assert rows(capsys) == [["log/run", "starting"]]


def test_a_run_whose_lock_cannot_be_seen_from_this_host_lives_while_it_reports():
    RUN.mkdir(parents=True)
    status = Status("running", host="elsewhere", updated=time.time() + 3600)
    status.write(RUN)
    assert read_status(RUN).state == "running"
    replace(status, updated=time.time() - 61).write(RUN)
    assert read_status(RUN).state == "killed"


def test_time_left_follows_from_the_work_of_this_attempt_alone():
    assert Status("running", total=100, done=60, reused=50, started=0, updated=20).seconds_left == 80
    assert Status("running", total=100, done=50, reused=50, started=0, updated=20).seconds_left is None


@pytest.mark.parametrize(("text", "cause"), [("", "damaged"), ("[1]", "damaged"), ('{"format": 2}', "newer")])
def test_one_unreadable_run_does_not_hide_the_others(text, cause, capsys):
    for path in ("log/bad", "log/good"):
        with tracked(path=path):
            pass
    Path("log/bad/status.json").write_text(text)
    bad, good = rows(capsys)
    assert (bad[1], good[2]) == ("unreadable", "done")
    assert cause in bad[2]


def test_no_runs_is_no_error_but_an_unknown_name_is(capsys):
    assert main(["status"]) == 0
    assert "no runs in log" in capsys.readouterr().err
    assert main(["status", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == []
    assert main(["status", "typo"]) == 2
    assert "there is no run typo" in capsys.readouterr().err

"""The queue's own processes die, and no job is lost or run twice."""

import os
import random
import signal
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from gpujobs.devices.claims import read_claims
from gpujobs.scheduler.queue.store import DATABASE, Store, queue_folder
from tests.support import gone, wait_until

ONE = ("--devices", 0)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: gone(pid))


def test_without_its_scheduler_a_job_runs_on_reports_and_starts_the_next(queue):
    first = queue.submit("until test -e go; do sleep 0.01; done; exit 7", *ONE)
    queue.submit("touch next", *ONE)
    queue.until(first, "running")
    kill(wait_until(queue.scheduler).pid)
    Path("go").touch()
    wait_until(Path("next").exists)  # with no command in between
    assert queue.jobs()[first]["exit_code"] == 7


def test_killing_the_scheduler_again_and_again_loses_no_job_and_repeats_none(queue):
    rng, numbers = random.Random(0), [*map(str, range(60))]
    script = "echo {n} >> ran"
    queue("submit", "--devices", 0, 1, "--grid", f"n={','.join(numbers)}", "--", "sh", "-c", script)
    for _ in range(25):
        queue("queue")
        time.sleep(rng.random() / 50)
        with suppress(psutil.Error):
            (scheduler := queue.scheduler()) and scheduler.kill()
    queue("wait")
    assert sorted(Path("ran").read_text().split(), key=int) == numbers


def test_a_job_whose_supervisor_is_killed_keeps_its_card_and_can_be_cancelled(queue):
    id = queue.submit("touch began; exec sleep 1000", *ONE)
    following = queue.submit("true", *ONE)
    wait_until(Path("began").exists)
    supervisor, job = queue.pids(id)
    kill(supervisor)
    wait_until(lambda: queue.pids(id)[0] != supervisor)
    assert queue.states() == ["running", "waiting"] and any(not claim.count for claim in read_claims())
    queue("cancel", id)
    queue("wait", following)
    assert gone(job)


def test_a_job_whose_exit_code_is_lost_is_neither_called_done_nor_repeated(queue):
    queue.until(id := queue.gated("go", "--retries", 1), "running")
    kill(supervisor := queue.pids(id)[0])
    wait_until(lambda: queue.pids(id)[0] != supervisor)
    Path("go").touch()
    queue("wait", code=1)
    assert "exit code is unknown" in queue.err and Path("started").read_text() == "go\n"


def test_nor_is_one_that_ended_before_anybody_missed_its_supervisor(queue):
    queue.until(id := queue.gated("go", "--retries", 1), "running")
    supervisor, job = queue.pids(id)
    kill(wait_until(queue.scheduler).pid)
    kill(supervisor)
    Path("go").touch()
    wait_until(lambda: gone(job))
    queue("wait", code=1)
    assert "exit code is unknown" in queue.err and Path("started").read_text() == "go\n"


@pytest.mark.parametrize("sender", ["systemd", "pkill"])
def test_at_a_shutdown_a_job_that_saves_is_not_done_and_no_other_starts(queue, sender):
    id = queue.submit("trap 'exit 0' TERM; touch began; sleep 1000 & wait", *ONE)
    following = queue.submit("true", *ONE)
    wait_until(Path("began").exists)
    supervisor, job = queue.pids(id)
    kill(wait_until(queue.scheduler).pid)
    Path(sender).symlink_to("/bin/sh")
    with subprocess.Popen([f"./{sender}", "-c", f"kill {supervisor} {job}; read _"], stdin=subprocess.PIPE):
        wait_until(lambda: gone(supervisor))
    if sender == "systemd":
        with closing(Store(queue_folder())) as store:
            assert [each.state for each in store.jobs()] == ["failed", "waiting"] and not queue.scheduler()
    queue("wait", following)
    assert queue.jobs()[id]["reason"] == ("interrupted by a shutdown" if sender == "systemd" else "")


def test_after_a_reboot_waiting_jobs_go_on_and_interrupted_ones_say_so(queue):
    ids = [queue.gated("go", "--devices", 0, 1, "--retries", retries) for retries in (0, 1)]
    queue.submit("true", *ONE)
    queue.submit("true", "--after", ids[0])
    for id in ids:
        queue.until(id, "running")
    kill(wait_until(queue.scheduler).pid)
    for supervisor, job in map(queue.pids, ids):
        kill(supervisor)
        os.killpg(job, signal.SIGKILL)
    with closing(sqlite3.connect(queue_folder() / DATABASE)) as connection, connection:
        earlier = f"{os.getpid()} 1 another-boot"  # a number that is in use again
        connection.execute("UPDATE jobs SET process = ?1, supervisor = ?1 WHERE state = 'running'", [earlier])
    assert "interrupted by a reboot" in queue("queue")
    Path("go").touch()
    queue("wait", code=1)
    assert queue.states() == ["failed", "done", "done", "skipped"] and queue.jobs()[1]["exit_code"] is None

"""A queue of version 1, left by a reboot with a job in each state."""

import json
import shutil
from pathlib import Path

from gpujobs.scheduler.queue.store import queue_folder
from tests.support import command


def test_it_opens_whole_and_its_waiting_jobs_run():
    shutil.copytree(Path(__file__).with_name("queue-1"), queue_folder())
    assert command("wait").returncode == 1
    jobs = json.loads(command("queue", "--json").stdout)
    assert [job["state"] for job in jobs] == [
        "done",
        "failed",
        "skipped",
        "cancelled",
        "failed",
        "done",
        "done",
    ]
    assert (jobs[0]["name"], jobs[1]["exit_code"], jobs[4]["reason"]) == (
        "first",
        3,
        "interrupted by a reboot",
    )
    assert [command("logs", id).stdout for id in (1, 6, 7)] == ["first\n", "hello from /\n", "last\n"]

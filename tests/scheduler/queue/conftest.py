import fcntl
import json
import os
from contextlib import suppress

import psutil
import pytest

from gpujobs.cli import main
from gpujobs.scheduler.queue.daemons import LOCK, pid_of
from gpujobs.scheduler.queue.store import Store, queue_folder
from tests.support import wait_until


class Queue:
    """The commands, in this process. The scheduler and the jobs are as real as ever."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *args, code=0):
        assert main([*map(str, args)]) == code, self._capsys.readouterr().err
        self.out, self.err = self._capsys.readouterr()
        return self.out

    def submit(self, script, *options):
        return int(self("submit", *options, "--", "sh", "-c", script))

    def gated(self, name, *options):
        """A job that notes its start, and ends once the file `name` is there."""
        return self.submit(f"echo {name} >> started; until test -e {name}; do sleep 0.01; done", *options)

    def jobs(self):
        return {job["id"]: job for job in json.loads(self("queue", "--json"))}

    def states(self):
        return [job["state"] for job in self.jobs().values()]

    def until(self, id, state):
        return wait_until(lambda: (job := self.jobs()[id])["state"] == state and job)

    def pids(self, id):
        """Of a running job's supervisor, and its own."""
        (job,) = (store := Store(queue_folder())).jobs([id])
        store.close()
        return pid_of(job.supervisor), pid_of(job.process)

    def scheduler(self):
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cmdline()[:2] == ["gpujobs-queue", str(queue_folder())]:
                    return process
        return None

    def hold_scheduler_back(self):
        """Until the file that this returns is closed, none can start."""
        self("queue")
        lock = open(queue_folder() / LOCK, "ab")  # noqa: SIM115
        fcntl.flock(lock, fcntl.LOCK_EX)
        return lock


@pytest.fixture
def queue(capsys, own_folder_and_devices):
    home = os.environ["GPUJOBS_HOME"]
    yield Queue(capsys)
    os.environ["GPUJOBS_HOME"] = home
    main(["cancel", "--all"])

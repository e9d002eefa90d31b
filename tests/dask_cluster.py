"""A real Dask cluster on 127.0.0.1: a scheduler and workers, each a process that runs Dask's own command."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache

import psutil

from tests.support import ROOT, gone, wait_until


@cache
def _forker():
    """It ends when its stdin is closed, which is at the end of the session at the latest."""
    script = ROOT / "tests" / "dask_processes.py"
    clean = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "SIMULATED_GPUS")
    }
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": clean}
    return subprocess.Popen([sys.executable, "-P", script], **options)


class _Process:
    def __init__(self, *request):
        print(json.dumps(request, default=str), file=_forker().stdin, flush=True)
        self.pid = int(_forker().stdout.readline())
        self._process = psutil.Process(self.pid)

    def poll(self):
        """As `Popen`'s, but the exit code is not known."""
        return "unknown" if not self._process.is_running() or gone(self.pid) else None

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        wait_until(self.poll)


class DaskCluster:
    """Has `.address`, `.scheduler_file`, `.client`, and `.workers`, their processes by name."""

    def __init__(self, folder, protocol="tcp", **environment):
        self.folder, self.scheduler_file, self.workers = folder, folder / "scheduler.json", {}
        self._protocol, self._environment = protocol, environment
        self._names, self._special = itertools.count(), set()

    def __enter__(self):
        from distributed import Client

        self.scheduler = self._start("scheduler", ["--port", "0"], {})
        wait_until(lambda: self.scheduler_file.exists() or self.scheduler.poll() is not None)
        assert self.scheduler.poll() is None, (self.folder / "log").read_text()
        self.client = Client(scheduler_file=str(self.scheduler_file), set_as_default=False, timeout=120)
        self.address = self.client.scheduler.address
        return self

    def __exit__(self, *_):
        self.client.close()
        for process in (*self.workers.values(), self.scheduler):
            process.kill()

    def add_worker(self, wait=True, **environment):
        """Start a worker with one thread and extra environment variables, and return its name."""
        name = f"w{next(self._names)}"
        options = ["--no-nanny", "--nthreads", "1", "--memory-limit", "0", "--name", name]
        self.workers[name] = self._start("worker", options, environment)
        if environment:
            self._special.add(name)
        if wait:
            self._settle()
        return name

    def kill_worker(self, name=None):
        """SIGKILL a worker, by default the oldest."""
        self.workers.pop(name or next(iter(self.workers))).kill()

    def reset(self, count):
        """Leave exactly `count` ordinary workers."""
        for name, process in list(self.workers.items()):
            if name in self._special or process.poll() is not None:
                self.kill_worker(name)
        while len(self.workers) > count:
            self.kill_worker()
        while len(self.workers) < count:
            self.add_worker(wait=False)
        self._settle()

    def _settle(self):
        def names():
            return {worker["name"] for worker in self.client.scheduler_info(n_workers=-1)["workers"].values()}

        wait_until(lambda: names() == set(self.workers) or any(each.poll() for each in self.workers.values()))
        assert names() == set(self.workers), (self.folder / "log").read_text()

    def _start(self, kind, options, environment):
        command = ["--host", "127.0.0.1", *options]
        command += ["--protocol", self._protocol, "--scheduler-file", self.scheduler_file]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        common = {
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": str(ROOT),
            "DASK_TEMPORARY_DIRECTORY": str(self.folder),
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        }
        return _Process(kind, command, common | self._environment | environment, self.folder)

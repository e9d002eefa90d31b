"""A real Dask cluster on 127.0.0.1: a scheduler and workers, each a process started as users start them."""

import itertools
import os
import subprocess
import sys

from tests.support import ROOT, wait_until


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
            process.wait()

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
        process = self.workers.pop(name or next(iter(self.workers)))
        process.kill()
        process.wait()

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

        wait_until(lambda: names() == set(self.workers))

    def _start(self, kind, options, environment):
        command = [sys.executable, "-m", f"distributed.cli.dask_{kind}", "--host", "127.0.0.1", *options]
        command += ["--protocol", self._protocol, "--scheduler-file", self.scheduler_file]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        common = {
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": str(ROOT),
            "DASK_TEMPORARY_DIRECTORY": str(self.folder),
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        }
        variables = {**os.environ, **common, **self._environment, **environment}
        with open(self.folder / "log", "a") as log:
            return subprocess.Popen(command, cwd=self.folder, env=variables, stdout=log, stderr=log)

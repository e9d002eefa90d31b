"""Imports Dask once, and forks it for each line of stdin: `[command, arguments, environment, folder]`."""

import json
import os
import signal
import sys

import dask
from distributed.cli import dask_scheduler, dask_worker

signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for line in sys.stdin:
    if pid := os.fork():
        print(pid, flush=True)
        continue
    command, arguments, environment, folder = json.loads(line)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for fd in (1, 2):
        os.dup2(os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), fd)
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    sys.modules.pop("pynvml", None)  # the path may now lead to its stand-in
    dask.config.refresh()
    {"scheduler": dask_scheduler, "worker": dask_worker}[command].main(arguments)

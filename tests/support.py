"""Helpers that tests share."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("GPUJOBS_DATA") or ROOT.parent / "shared" / "data").absolute()
GPUJOBS = [sys.executable, "-m", "gpujobs"]

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="GPUJOBS_DATA names no folder with the real scans")


def command(*args, **options):
    """Run the command line in a process of its own."""
    return subprocess.run([*GPUJOBS, *map(str, args)], capture_output=True, text=True, **options)


def wait_until(condition, process=None):
    """Wait for an event that can only be polled. It fails at once if the `process` to cause it ends."""
    while True:
        ended = process is not None and process.poll() is not None
        if value := condition():
            return value
        assert not ended, f"the process ended first, with code {process.poll()}"
        time.sleep(0.01)


def eventually(condition):
    """Whether something under way in the background comes true. The limit only guards against a hang."""
    deadline = time.monotonic() + 30
    wait_until(lambda: condition() or time.monotonic() > deadline)
    return condition()


def gone(pid):
    """Whether a process has ended, even if nobody has collected it yet."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def killed(pid):
    """Whether a process has ended or has been sent SIGKILL, so that a test needn't wait for it to die."""
    try:
        pending = re.findall(r"(?:Sig|Shd)Pnd:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
    except (FileNotFoundError, ProcessLookupError):
        return True
    return any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in pending) or gone(pid)

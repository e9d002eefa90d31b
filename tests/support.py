"""Helpers that tests share."""

import os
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


def wait_until(condition):
    """Wait for an event that can only be polled. The suite's timeout ends a wait that is in vain."""
    while not (value := condition()):
        time.sleep(0.01)
    return value


def gone(pid):
    """Whether a process has ended, even if nobody has collected it yet."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

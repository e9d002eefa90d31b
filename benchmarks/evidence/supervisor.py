"""`python -m benchmarks.evidence.supervisor COMMAND...` leaves none of the command's processes behind.

It stops them all when the command ends or when its own stdin closes, as it does if its caller dies.
"""

import os
import select
import subprocess
import sys
from contextlib import suppress

import psutil

from gpujobs.scheduler.workers.orphans import adopt_orphans


def supervise(command: list[str]) -> int:
    adopt_orphans()
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    while process.poll() is None and not select.select([sys.stdin], [], [], 0.05)[0]:
        pass
    while descendants := psutil.Process().children(recursive=True):
        for each in descendants:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        os.wait()
    code = 1 if process.returncode is None else process.returncode
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))

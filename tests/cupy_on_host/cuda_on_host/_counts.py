"""Each wait, kernel and copy between host and GPU is a line in the file that SIMULATED_COUNTS names."""

import os
import sys

_LIBRARIES = ("cuda_on_host", "cupy", "cupyx", "stub_driver", "torch", "torch_on_host", "torch_cuda_on_host")


def caller():
    frame = sys._getframe()
    while frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES and frame.f_back:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def add(kind, amount=1, name=None):
    if path := os.environ.get("SIMULATED_COUNTS"):
        with open(path, "a") as file:
            file.write(f"{kind} {amount} {name or caller()}\n")


def add_copy(direction, size, pinned):
    add(direction, size)
    if not pinned:
        add("unpinned", size)

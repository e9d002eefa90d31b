"""What a check can find. One that passes returns a few words on what it did."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Devices = list[int] | list[str]
"""The device list under test: every GPU's number, or CPU workers."""


@dataclass(frozen=True)
class CheckOutcome:
    check: str
    result: str
    """ok, skipped or FAILED."""
    detail: str
    seconds: float = 0.0


class Skipped(Exception):
    """The check doesn't apply to this machine."""


class WrongAnswer(Exception):
    """The work ran, and its answer is wrong."""


def gpus_in(devices: Devices, least: int = 1) -> list[int]:
    gpus = [device for device in devices if isinstance(device, int)]
    if len(gpus) < least:
        raise Skipped("needs a GPU" if least == 1 else f"needs {least} GPUs")
    return gpus


def deviation(what: str, found: Any, expected: np.ndarray, tolerance: float = 0.0) -> float:
    """The largest difference, as a share of the largest expected value; refused above `tolerance`."""
    if found.shape != expected.shape:
        raise WrongAnswer(f"{what} has the shape {found.shape}, not {expected.shape}")
    share = float(np.abs(found - expected).max() / np.abs(expected).max())
    if not share <= tolerance:  # NaN too
        raise WrongAnswer(f"{what} is off by {share:.1e} of its largest value")
    return share

"""The checks in the order of the table, and what one can find. One that passes says what it did."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from gpujobs.kernels.frameworks import FRAMEWORKS, Framework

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


@dataclass(frozen=True)
class Check:
    """Its function is given by name, so that the command's own process imports nothing that may be broken."""

    name: str
    function: str
    framework: Framework | None = None
    needs_cupy: bool = True
    """On GPUs."""

    def __call__(self, devices: Devices) -> str:
        if (framework := self.framework) and not find_spec(framework.library):
            extras = ", or ".join(framework.extras)
            raise Skipped(f"{framework.library} is not installed; the extra is {extras}")
        if self.needs_cupy and gpus_in(devices, least=0) and not find_spec("cupy"):
            raise Skipped("cupy is not installed; the extra is cuda13, or cuda12")
        module, _, name = self.function.partition(".")
        function = getattr(import_module(f"{__package__}.{module}"), name)
        return function(devices, framework.module("self_test")) if framework else function(devices)


CHECKS = (
    Check("peer copy", "transfers.peer_copy"),
    Check("collectives", "transfers.collectives"),
    Check("prefetch to a GPU", "transfers.prefetching"),
    Check("inference, blobs", "computing.blobs"),
    Check("inference, blending", "computing.blending"),
    *(
        Check(f"{work}, {framework.title}", f"computing.{work}", framework, framework.needs_cupy)
        for framework in FRAMEWORKS
        for work in (("inference", "training") if framework.learner else ("inference",))
    ),
)

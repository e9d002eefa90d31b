"""The checks, in the order of the table."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from gpujobs.checkup.outcomes import Devices, Skipped
from gpujobs.kernels.frameworks import FRAMEWORKS, Framework


@dataclass(frozen=True)
class Check:
    """Its function is given by name, so that the command's own process imports nothing that may be broken."""

    name: str
    function: str
    framework: Framework | None = None

    def __call__(self, devices: Devices) -> str:
        if (framework := self.framework) and not find_spec(framework.library):
            extras = ", or ".join(framework.extras)
            raise Skipped(f"{framework.library} is not installed; the extra is {extras}")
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
        Check(f"{work}, {framework.title}", f"computing.{work}", framework)
        for framework in FRAMEWORKS
        for work in (("inference", "training") if framework.learner else ("inference",))
    ),
)

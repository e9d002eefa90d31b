"""The checks, in the order of the table."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from gpujobs.checkup.verdicts import Entries, Skipped


@dataclass(frozen=True)
class Framework:
    adapter: str
    """Its module in `frameworks`."""
    package: str
    extra: str


@dataclass(frozen=True)
class Check:
    """It names its function, so that the command's own process imports none of what may be broken."""

    name: str
    function: str
    framework: Framework | None = None

    def __call__(self, entries: Entries) -> str:
        module, _, name = self.function.partition(".")
        adapters = []
        if framework := self.framework:
            if not find_spec(framework.package):
                raise Skipped(f"{framework.package} is not installed; the extra is {framework.extra}")
            adapters = [import_module(f"gpujobs.kernels.frameworks.{framework.adapter}.self_test")]
        return str(getattr(import_module(f"{__package__}.{module}"), name)(entries, *adapters))


_TORCH = Framework("pytorch", "torch", "torch")
_CHAINER = Framework("chainer", "chainer", "chainer")
_ONNX = Framework("onnx", "onnxruntime", "onnx, or onnx-gpu")

CHECKS = (
    Check("peer copy", "transfers.peer_copy"),
    Check("collectives", "transfers.collectives"),
    Check("prefetch to a GPU", "transfers.prefetching"),
    Check("inference, blobs", "computing.blobs"),
    Check("inference, blending", "computing.blending"),
    Check("inference, PyTorch", "computing.inference", _TORCH),
    Check("training, PyTorch", "computing.training", _TORCH),
    Check("inference, Chainer", "computing.inference", _CHAINER),
    Check("training, Chainer", "computing.training", _CHAINER),
    Check("inference, ONNX Runtime", "computing.inference", _ONNX),
)

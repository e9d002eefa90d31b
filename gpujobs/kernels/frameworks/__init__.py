"""The one table of frameworks. `import gpujobs` loads it, so it imports none until one is asked for."""

import sys
from importlib import import_module
from typing import Any, NamedTuple

PRECISIONS = ("fp32", "bf16", "fp16")


class Framework(NamedTuple):
    """Classes are given by name, so that a row can be read and sent to a worker without importing them."""

    title: str
    folder: str
    library: str
    extras: tuple[str, ...]
    """The extras of gpujobs that install the library, the usual one first."""
    predictor: str
    learner: str = ""
    model_classes: tuple[str, ...] = ()
    """The classes of its models. A learner takes only the first."""
    array_class: str = ""
    suffixes: tuple[str, ...] = ()
    """Those of the model files that it opens."""
    needs_cupy: bool = False
    """To run on a GPU."""

    def module(self, name: str, purpose: str = "this model") -> Any:
        from gpujobs.errors import require

        require(self.library, self.extras[0], purpose)
        return import_module(f"{self.folder}.{name}")

    def predictor_class(self) -> Any:
        return getattr(self.module("predictor"), self.predictor)


FRAMEWORKS = [
    PYTORCH := Framework(
        "PyTorch",
        f"{__name__}.pytorch",
        library="torch",
        extras=("torch",),
        predictor="TorchPredictor",
        learner="TorchLearner",
        model_classes=("torch.nn.Module", "torch.export.ExportedProgram"),
        array_class="torch.Tensor",
        suffixes=(".pt", ".pth", ".ts", ".pt2", ".torchscript", ".jit"),
    ),
    Framework(
        "Chainer",
        f"{__name__}.chainer",
        library="chainer",
        extras=("chainer",),
        predictor="ChainerPredictor",
        learner="ChainerLearner",
        model_classes=("chainer.Link",),
        array_class="chainer.Variable",
        needs_cupy=True,
    ),
    ONNX := Framework(
        "ONNX Runtime",
        f"{__name__}.onnx",
        library="onnxruntime",
        extras=("onnx", "onnx-gpu"),
        predictor="OnnxPredictor",
        suffixes=(".onnx",),
    ),
]
FUNCTIONS = Framework("NumPy", f"{__name__}.function", "numpy", ("",), "FunctionPredictor")
"""It takes any callable that no framework claims."""
TRAINABLE = " or ".join(each.model_classes[0] for each in FRAMEWORKS if each.learner)


def is_instance(value: Any, *class_names: str) -> bool:
    """This imports nothing, since a class that hasn't been imported has no instances."""
    parts = (name.rpartition(".") for name in class_names)
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for module, _, name in parts)

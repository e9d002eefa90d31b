"""One interface to every kind of model. Each framework's name appears in its own module only.

An adapter module has `adapt(model, options)`. Those for objects also have `pack`, `unpack` and `identity`.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError, require

# The module that a model's class comes from, the class, and the adapter module that takes it.
_CLASSES = (
    ("torch.nn", "Module", "pytorch"),
    ("torch.export", "ExportedProgram", "pytorch"),
    ("chainer", "Link", "chainer"),
)
FILE_KINDS = {
    ".onnx": "onnx",
    **dict.fromkeys((".pt", ".pth", ".ts", ".pt2", ".torchscript", ".jit"), "pytorch"),
}
# What an adapter module needs, and the extra that brings it.
_NEEDS = {
    "onnx": ("onnxruntime", "onnx"),
    "pytorch": ("torch", "torch"),
    "chainer": ("chainer", "chainer"),
}
PRELOADS = {"pytorch": ("torch",), "chainer": ("chainer",)}
"""What is slow to import and safe to import before a fork."""


def framework_of(model: Any) -> str | None:
    """The adapter module for a framework's own object."""
    for library, kind, name in _CLASSES:
        if isinstance(model, getattr(sys.modules.get(library), kind, ())):
            return name
    return None


def name_for(model: Any) -> str:
    """The adapter module for a model or its file. No framework is imported to tell."""
    if isinstance(model, Path):
        return FILE_KINDS[model.suffix.lower()]
    if isinstance(model, type):
        raise InputError(f"the model is the class {model.__name__}; pass an instance of it")
    name = framework_of(model)
    if name is None and not callable(model):
        raise InputError(
            f"a {type(model).__name__} is not a model; give a PyTorch module, a Chainer link, "
            "a function or a file"
        )
    return name or "function"


def named(name: str) -> Any:
    if name in _NEEDS:
        require(*_NEEDS[name], "this model")
    return import_module(f"{__name__}.{name}" + ".predictor" * (name in _NEEDS))

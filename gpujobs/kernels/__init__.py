"""What runs on one device. `from gpujobs.kernels import chainer` gives Chainer, repaired for NumPy 2."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "chainer":
        from gpujobs.errors import require  # only now, since `import gpujobs` loads this file

        return require("chainer", "chainer", "a Chainer model")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

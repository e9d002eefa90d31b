"""Makes Chainer 7.8.1, its last release, import and run on NumPy 2. NumPy itself is left as it was."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


def apply_on_import() -> None:
    """Repair Chainer whenever and however it comes to be imported, which may be by unpickling a Link."""
    if "chainer" in sys.modules:
        _name_metaclass(sys.modules["chainer"])
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in ("chainer", "chainer.functions.array.resize_images"):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and spec.origin.endswith(".py"):
            spec.loader = (_PackageLoader if name == "chainer" else _ResizeLoader)(name, spec.origin)
        return spec


class _PackageLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        import numpy as np

        os.environ.setdefault("CHAINER_CUDNN", "0")  # CuPy 14 has no cuDNN, and Chainer would warn of it
        check = sys.modules["chainer._environment_check"] = ModuleType("chainer._environment_check")
        vars(check)["check"] = lambda: None  # the real one needs pkg_resources and numpy.distutils
        sctypes = {
            "int": [np.int8, np.int16, np.int32, np.int64],
            "float": [np.float16, np.float32, np.float64, np.longdouble],
        }
        lent = "sctypes" not in vars(np)
        vars(np).setdefault("sctypes", sctypes)
        try:
            super().exec_module(module)
        finally:
            if lent:
                del vars(np)["sctypes"]
        # as_strided's backward pass reads sctypes again.
        numpy_with_sctypes = ModuleType("numpy")
        vars(numpy_with_sctypes).update(vars(np), sctypes=sctypes)
        vars(sys.modules["chainer.functions.array.as_strided"])["np"] = numpy_with_sctypes
        _name_metaclass(module)


class _ResizeLoader(SourceFileLoader):
    """`resize_images` uses `numpy.float` but also tests `xp is numpy`, so its text is changed instead."""

    def get_code(self, fullname: str) -> Any:
        source = self.get_data(self.path).replace(b"dtype=numpy.float)", b"dtype=float)")
        return compile(source, self.path, "exec")


def _name_metaclass(chainer: Any) -> None:
    """Let pickle find `Link`'s metaclass by name, which a Chain defined in `__main__` needs."""
    metaclass = type(chainer.Link)
    metaclass.__module__ = "chainer.utils.meta"
    setattr(sys.modules[metaclass.__module__], metaclass.__qualname__, metaclass)

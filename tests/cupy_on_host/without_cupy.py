"""Hides CuPy, real or simulated, from `import` and from `find_spec`."""

import sys
from importlib.machinery import PathFinder


class _Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in ("cupy", "cupyx") else super().find_spec(name, path, target)


def finders():
    return [_Finder if finder is PathFinder else finder for finder in sys.meta_path]

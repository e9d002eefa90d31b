"""A result in a file that can't be mapped."""

import math
import operator
from typing import Any

import numpy as np

from gpujobs.loaders.volumes.axes import arrange
from gpujobs.loaders.volumes.source import Source


class LazyArray(np.lib.mixins.NDArrayOperatorsMixin):
    """Reads what is indexed with integers and slices, and everything for any other use as an array."""

    def __init__(self, source: Source, stored_axes: str, axes: str) -> None:
        self._source, self._stored_axes, self._axes = source, stored_axes, axes
        self.shape = tuple(source.shape[stored_axes.index(letter)] for letter in axes)
        self.dtype = source.dtype
        self.ndim, self.size, self.nbytes = len(axes), math.prod(self.shape), source.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<lazy array {self.shape} {self.dtype}>"

    def __getitem__(self, key: Any) -> Any:
        parts = list(key) if isinstance(key, tuple) else [key]
        if not all(_is_plain(part) for part in parts) or len(parts) > self.ndim:
            return self[...][key]
        gap = parts.index(...) if ... in parts else len(parts)
        before, after = parts[:gap], parts[gap + 1 :]
        parts = [*before, *[slice(None)] * (self.ndim - len(before) - len(after)), *after]
        box = {}
        for letter, part, length in zip(self._axes, parts, self.shape, strict=True):
            if isinstance(part, slice):
                box[letter] = slice(*part.indices(length))
            else:
                start = range(length)[operator.index(part)]
                box[letter] = slice(start, start + 1)
        values = self._source.read(tuple(box.get(letter, slice(0, 1)) for letter in self._stored_axes))
        values = arrange(values, self._stored_axes, self._axes)
        return values[tuple(slice(None) if isinstance(part, slice) else 0 for part in parts)]

    def __iter__(self) -> Any:
        return iter(self[...])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(out, LazyArray) for out in options.get("out", ())):
            raise ValueError("a lazy result is read-only")
        return getattr(ufunc, method)(*(x[...] if isinstance(x, LazyArray) else x for x in inputs), **options)

    def __getattr__(self, name: str) -> Any:
        """Methods such as `max` and `astype`, which the memory maps of other formats have too."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[...], name)


def _is_plain(part: Any) -> bool:
    if isinstance(part, slice):
        return part.step is None or part.step > 0
    return part is ... or (isinstance(part, int | np.integer) and not isinstance(part, bool))

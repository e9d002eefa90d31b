"""The libraries that have lazy arrays. One's module here is imported only when one of its objects is met."""

import functools
import sys
from dataclasses import replace
from importlib import import_module
from typing import Any

from gpujobs.loaders.volumes.axes import KNOWN, by_rank, is_valid
from gpujobs.loaders.volumes.source import Header, Source

_LIBRARIES = {
    "dask.array": ("dask_graph", ("Array",)),
    "xarray": ("xarray_data", ("DataArray", "Variable")),
    "zarr": ("zarr_stores", ("Array",)),
    "h5py": ("hdf5_datasets", ("Dataset",)),
}
"""The module that has `adopt` for these classes, and perhaps `reduce` for any of the library's objects."""


def _module(library: str) -> Any:
    return import_module(f"{__package__}.{_LIBRARIES[library][0]}")


def _is_a(value: Any, library: str, *classes: str) -> bool:
    return any(isinstance(value, getattr(sys.modules.get(library), name, ())) for name in classes)


def holds_arrays(given: Any) -> bool:
    return _is_a(given, "xarray", "Dataset", "DataTree")


def is_named_by_xarray(given: Any) -> bool:
    return holds_arrays(given) or _is_a(given, "xarray", *_LIBRARIES["xarray"][1])


def adopt_lazy(given: Any, dataset: str | None = None) -> tuple[Source, Header] | None:
    given = _module("xarray").choose(given, dataset) if holds_arrays(given) else given
    for library, (_, classes) in _LIBRARIES.items():
        if _is_a(given, library, *classes):
            source, header = _module(library).adopt(given)
            return source, replace(header, axes=_telling(header.axes, source.shape))
    return None


def _telling(named: str | None, shape: tuple[int, ...]) -> str | None:
    """Scripts rely on these arrays going by their rank, so names count only where that would be wrong."""
    if not named or not (ranked := by_rank(len(shape))) or named == ranked:
        return named
    longer = [(own, usual) for own, usual, length in zip(named, ranked, shape, strict=True) if length > 1]
    usable = is_valid("".join(a for a, length in zip(named, shape, strict=True) if a in KNOWN or length > 1))
    return named if usable and any(own != usual for own, usual in longer) else None


def reduce_for_workers(value: Any) -> Any:
    """A reduction for what its library's own pickle doesn't do for. It raises for what must stay here."""
    if (library := _library_of(value.__class__)) == "distributed":
        raise ValueError("it lies on a Dask cluster")
    reduce = getattr(_module(library), "reduce", None) if library else None
    return reduce(value) if reduce else NotImplemented


@functools.lru_cache(maxsize=256)
def _library_of(kind: type) -> str:
    homes = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    return next((home for home in homes if home in _LIBRARIES or home == "distributed"), "")

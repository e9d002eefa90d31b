"""xarray's arrays: their dimensions are axes, and their coordinates are geometry."""

from dataclasses import replace
from typing import Any

import xarray

from gpujobs.loaders.volumes.arrays import array_source
from gpujobs.loaders.volumes.axes import letters_of
from gpujobs.loaders.volumes.coordinates import with_coordinates
from gpujobs.loaders.volumes.missing import with_attributes
from gpujobs.loaders.volumes.on_demand.libraries import adopt_lazy
from gpujobs.loaders.volumes.on_demand.source import OnDemand
from gpujobs.loaders.volumes.source import DatasetChoiceError, Header, Source, choose_dataset


def adopt(array: Any) -> tuple[Source, Header]:
    source = _source(getattr(array, "variable", array))
    header = Header(letters_of(array.dims, array.ndim))
    # xarray unpacks the values, and keeps a valid range that counts packed ones.
    header = replace(with_attributes(header, array.attrs, source.dtype), valid=None)
    coordinates = getattr(array, "coords", ())
    scales = {
        axis: _as_stored(array[name].variable) for axis, name in enumerate(array.dims) if name in coordinates
    }
    return source, with_coordinates(header, array.ndim, scales)


def choose(arrays: Any, dataset: str | None) -> Any:
    """One variable of a `Dataset`."""
    named = {str(name): each for name, each in arrays.data_vars.items()}
    try:
        return named[
            choose_dataset("the Dataset", {name: each.shape for name, each in named.items()}, dataset)
        ]
    except DatasetChoiceError as error:
        advice = str(error).replace("choose with --dataset from", "index it, or give dataset=, with one of")
        raise DatasetChoiceError(advice, error.problem) from None


def _source(variable: Any) -> Source:
    if variable.chunks is not None or variable._in_memory:  # any other would be read whole by `data`
        found = adopt_lazy(variable.data)
        return found[0] if found else array_source(variable.data)
    stored = variable.encoding.get("preferred_chunks") or {}
    lengths = [stored.get(name, 1) for name in variable.dims]
    return OnDemand.sliced(variable, lengths if stored and all(type(n) is int for n in lengths) else None)


def _as_stored(coordinate: Any) -> Any:
    """Dates and durations become numbers with a unit, as they are in a file."""
    is_time = coordinate.dtype.kind in "mM" or isinstance(coordinate.to_index(), xarray.CFTimeIndex)
    return xarray.conventions.encode_cf_variable(coordinate) if is_time else coordinate


def reduce(value: Any) -> Any:
    """A file's manager opens it again in the same mode."""
    if isinstance(value, xarray.backends.FileManager) and getattr(value, "_mode", "r") in ("w", "a", "r+"):
        raise ValueError("its file is open for writing")
    return NotImplemented

"""The options that all volumes of one call share, checked before any file is opened."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError, whole_number
from gpujobs.inference.tiling import Points, Tiling
from gpujobs.loaders.volumes.urls import Place, Url, is_url
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.log.stored import Keyed


@dataclass(frozen=True)
class InferOptions(Keyed):
    KEY = "Request(tiling, axes, dataset, mask, roi, dtype, batch_size, threads, fresh)"

    tiling: Tiling | None = None
    axes: str | None = None
    dataset: str | None = None
    mask: Any = None
    roi: Any = None
    dtype: Any = None
    batch_size: int | None = None
    threads: int | None = None
    fresh: bool = False
    stack: bool = field(default=False, kw_only=True)
    inputs: frozenset[str] = field(default=frozenset(), repr=False)
    """The real paths of other files that the command reads."""
    objects: Any = field(default=None, repr=False)
    """The `ObjectOptions`, if the result is to be searched for objects."""

    def __post_init__(self) -> None:
        if not isinstance(self.tiling, Tiling | None):
            raise InputError(f"tiling must be Windows(...), Tiles(...) or Points(...), not {self.tiling!r}")
        if isinstance(self.tiling, Points) and (self.mask is not None or self.roi is not None):
            raise InputError(
                "every position gets its row, so a mask or roi has no meaning; filter the positions"
            )
        if isinstance(self.tiling, Points) and self.objects:
            raise InputError(
                "objects are found in a map, and positions give a table already; write that with -o"
            )
        for name in ("batch_size", "threads"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", _dtype(self.dtype))


def as_path(name: str, given: Any) -> Path | None:
    if given is not None and not isinstance(given, str | os.PathLike):
        raise InputError(f"{name} must be a path, not a {type(given).__name__}")
    if is_url(given):
        raise InputError(f"{name} must be on a disk, and can't be a URL")
    return None if given is None else Path(given).expanduser().absolute()


def as_place(name: str, given: Any, storage_options: dict[str, Any] | None = None) -> Place | None:
    return Url.parse(given, storage_options) if is_url(given) else as_path(name, given)


def check_storage_options(storage_options: Any, *given: Any) -> None:
    if storage_options is not None and not any(map(_is_remote, given)):
        raise InputError("storage_options are for what is given by its URL, and nothing is")


def _is_remote(given: Any) -> bool:
    return is_url(given) or isinstance(given.url if isinstance(given, Volume) else given, Url)


def _dtype(given: Any) -> str:
    try:
        dtype = np.dtype(given.lower() if isinstance(given, str) and len(given) > 3 else given)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "buif" or dtype.itemsize > 8:
        raise InputError(f"dtype must be a type of number such as float16 or uint8, not {given!r}")
    return dtype.name

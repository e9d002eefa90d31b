"""Data in and out: volumes, position tables and minibatches."""

from typing import TYPE_CHECKING

from gpujobs._lazy import lazy_exports

if TYPE_CHECKING:
    from gpujobs.loaders.arrays import ArrayLoader as ArrayLoader
    from gpujobs.loaders.base import Loader as Loader

__all__, __getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "arrays": ["ArrayLoader"],
        "base": ["Loader"],
    },
)

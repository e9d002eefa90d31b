"""Data in and out: volumes, position tables and minibatches."""

from typing import TYPE_CHECKING

from gpujobs._lazy import lazy_exports

if TYPE_CHECKING:
    from gpujobs.loaders.arrays import ArrayLoader as ArrayLoader
    from gpujobs.loaders.augment import RandomAffine as RandomAffine
    from gpujobs.loaders.augment import RandomIntensity as RandomIntensity
    from gpujobs.loaders.augment import RandomMirror as RandomMirror
    from gpujobs.loaders.balanced import BalancedLoader as BalancedLoader
    from gpujobs.loaders.base import Loader as Loader
    from gpujobs.loaders.clips import ClipLoader as ClipLoader
    from gpujobs.loaders.crops import CropLoader as CropLoader
    from gpujobs.loaders.patches import PatchLoader as PatchLoader
    from gpujobs.loaders.prefetching import prefetch as prefetch
    from gpujobs.loaders.stored import FileLoader as FileLoader

__all__, __getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "arrays": ["ArrayLoader"],
        "base": ["Loader"],
        "augment": ["RandomAffine", "RandomIntensity", "RandomMirror"],
        "balanced": ["BalancedLoader"],
        "clips": ["ClipLoader"],
        "crops": ["CropLoader"],
        "patches": ["PatchLoader"],
        "prefetching": ["prefetch"],
        "stored": ["FileLoader"],
    },
)

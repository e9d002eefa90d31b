"""A stored array with a meaning for each axis."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes import npy
from gpujobs.loaders.volumes.arrays import HeldArray
from gpujobs.loaders.volumes.axes import SPACE, arrange, spatial
from gpujobs.loaders.volumes.boxes import Box, explicit
from gpujobs.loaders.volumes.missing import real_type, real_values
from gpujobs.loaders.volumes.on_demand.source import OnDemand
from gpujobs.loaders.volumes.source import Header, Source
from gpujobs.loaders.volumes.units import Timing
from gpujobs.loaders.volumes.urls import Url
from gpujobs.log.files import atomic
from gpujobs.log.stored import folder_stamp, key_of


@dataclass(frozen=True, eq=False)
class Volume:
    name: str
    path: Path | None
    source: Source = field(repr=False)
    axes: str
    """One letter for each stored axis."""
    header: Header = field(repr=False)
    copy_of: str | None = field(default=None, repr=False)
    """The fingerprint of the volume that this one was converted from."""
    frame_time: Timing | None = field(default=None, repr=False)
    """The step of an axis that is taken for channels by default, though the file gives it a time."""
    url: Url | None = field(default=None, repr=False)
    """That of the array, if it is behind one."""

    @property
    def location(self) -> str:
        return str(self.path or self.url or self.name)

    @property
    def is_costly(self) -> bool:
        """Whether each chunk that is read has to be fetched or computed."""
        return bool(self.url) or isinstance(self.source, OnDemand)

    @cached_property
    def spatial_axes(self) -> str:
        return spatial(self.axes)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The spatial axes, in the file's own order."""
        return tuple(self.source.shape[self.axes.index(letter)] for letter in self.spatial_axes)

    @property
    def channels(self) -> int:
        return self.source.shape[self.axes.index("C")] if "C" in self.axes else 1

    @property
    def times(self) -> int | None:
        return self.source.shape[self.axes.index("T")] if "T" in self.axes else None

    @property
    def dtype(self) -> np.dtype:
        """The type of what `read` returns."""
        return real_type(self.source.dtype, self.header)

    @property
    def depth_axis(self) -> int:
        return max(self.spatial_axes.find("Z"), 0)

    @property
    def spacing(self) -> tuple[float, ...] | None:
        return self._in_space(self.header.spacing)

    @property
    def offset(self) -> tuple[float, ...] | None:
        return self._in_space(self.header.offset)

    @property
    def affine(self) -> np.ndarray | None:
        """From voxel indices to the scanner's RAS millimetres, if the file has such a frame."""
        return np.reshape(self.header.affine, (4, 4)) if self.header.affine and self.keeps_space else None

    @property
    def keeps_space(self) -> bool:
        """Whether the axes that the file calls spatial are the ones that are taken as such."""
        named = self.header.axes or self.axes
        return all((a in SPACE) == (b in SPACE) for a, b in zip(named, self.axes, strict=True))

    def _in_space(self, values: tuple[float, ...] | None) -> tuple[float, ...] | None:
        return values and tuple(v for v, letter in zip(values, self.axes, strict=True) if letter in SPACE)

    def fingerprint(self) -> str:
        """Changes when the values or their meaning do."""
        if self.copy_of:
            return self.copy_of
        source = self.source
        # NIfTI's style has the timing already, and stored runs depend on this text.
        header = replace(self.header, timing=None) if "nifti" in self.header.style else self.header
        parts = source.fingerprint(), source.shape, source.dtype.str, self.axes, header
        return hashlib.sha256(key_of(parts).encode()).hexdigest()[:32]

    def unmarked(self) -> "Volume":
        """The same volume, in which a mark for a missing value reads as the number that it is."""
        return replace(self, header=replace(self.header, missing=(), valid=None))

    def as_labels(self) -> "Volume":
        """The same volume, but with the indices of an image that has a palette, in place of its colours."""
        if (source := self.source.as_labels()) is self.source:
            return self
        axes = self.axes if len(source.shape) == len(self.axes) else self.axes.replace("C", "")
        return replace(self, source=source, axes=axes, header=Header(axes))

    @property
    def files(self) -> tuple[Path, ...]:
        """What no result may replace. The folder of a series is not among them, but a Zarr store is."""
        own = (self.path, getattr(self.source, "path", None))  # which differ for a detached header
        return self.source.files or tuple(filter(None, own))

    def staging_bytes(self, *, local: bool = True) -> int:
        """The disk that `staged` will need."""
        if isinstance(self.source, OnDemand) and self.source.cache:
            return self.source.cache.disk_bytes()
        return 0 if self.source.direct or (local and self.in_memory) else self.source.nbytes

    @property
    def in_memory(self) -> bool:
        """Whether staging for this host takes a copy in shared memory."""
        return isinstance(self.source, HeldArray) and type(self.source.array) is np.ndarray

    def staged(self, folder: Path, *, local: bool = True) -> "Volume":
        """The same volume in a form that pickles small and reads blocks quickly in any worker.

        Keep the returned object for as long as workers may unpickle it. Without `local`, they may be on
        other hosts that see `folder`.
        """
        if self.source.direct:
            return self
        if isinstance(self.source, OnDemand) and self.source.cache:
            return replace(self, source=self.source.cache.filled())
        if local and isinstance(self.source, HeldArray) and self.in_memory:
            return replace(self, source=self.source.shared())
        fingerprint = self.fingerprint()
        path = Path(folder).absolute() / f"volume-{fingerprint}.npy"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic(path, durable=True) as partial:
                copy = npy.create(partial, self.source.shape, self.source.dtype, self.source.fortran)
                for box, values in self.source.read_blocks():
                    copy.write(box, values)
        return replace(self, source=npy.read_header(path, None)[0], copy_of=fingerprint)

    def read(self, box: Box, time: int = 0) -> np.ndarray:
        """The values in a spatial box, as (C, *box), with NaN for missing ones.

        It may be a read-only view with any strides.
        """
        if not 0 <= time < (self.times or 1):
            raise IndexError(f"{self.name} has no time point {time}")
        parts = dict(zip(self.spatial_axes, explicit(box, self.shape), strict=True))
        parts.update(T=slice(time, time + 1), C=slice(0, self.channels))
        values = self.source.read(tuple(parts.get(letter, slice(0, 1)) for letter in self.axes))
        return real_values(arrange(values, self.axes, "C" + self.spatial_axes), self.header)


def store_stamps(volumes: Iterable[Volume]) -> dict[Volume, str]:
    """Of those that are stores of chunks, which unlike a file aren't checked at each read."""
    return {volume: stamp for volume in volumes if (stamp := _store_stamp(volume))}


def _store_stamp(volume: Volume) -> str:
    path = getattr(volume.source, "path", None)
    return folder_stamp(path)[0] if path and path.is_dir() else volume.source.remote_stamp()


def check_stores(stamps: dict[Volume, str]) -> None:
    for volume, stamp in stamps.items():
        if _store_stamp(volume) != stamp:
            raise InputError(
                f"{volume.location} changed while it was being read: run again when it is complete"
            )

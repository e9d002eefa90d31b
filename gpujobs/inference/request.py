"""What the caller asked for, checked against the volume's header before any worker starts."""

import hashlib
import operator
import os
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpujobs.errors import InputError, whole_number
from gpujobs.inference.tiling import Points, Tiles, Tiling, Windows, stated_sizes
from gpujobs.kernels.postprocess import Postprocess
from gpujobs.kernels.sources.resolve import ResolvedModel
from gpujobs.loaders.positions import Positions, read_positions
from gpujobs.loaders.volumes import Volume, open_volume
from gpujobs.loaders.volumes.axes import KNOWN
from gpujobs.loaders.volumes.boxes import Box, whole
from gpujobs.loaders.volumes.formats import open_array
from gpujobs.loaders.volumes.source import DatasetChoiceError
from gpujobs.log.stored import Keyed, key_of
from gpujobs.text import note


@dataclass(frozen=True)
class InferOptions(Keyed):
    """The options that all volumes of one call share."""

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
    inputs: frozenset[str] = field(default=frozenset(), repr=False)
    """The real paths of other files that the command reads."""

    def __post_init__(self) -> None:
        if not isinstance(self.tiling, Tiling | None):
            raise InputError(f"tiling must be Windows(...), Tiles(...) or Points(...), not {self.tiling!r}")
        if isinstance(self.tiling, Points) and (self.mask is not None or self.roi is not None):
            raise InputError(
                "every position gets its row, so a mask or roi has no meaning; filter the positions"
            )
        for name in ("batch_size", "threads"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", _dtype(self.dtype))


@dataclass(frozen=True)
class Subject:
    """One volume, and the request as it applies to it."""

    volume: Volume
    mask: Volume | None
    region: Box
    tiling: Tiling
    """Without the positions."""
    positions: Positions | None
    finish: Postprocess
    inputs: frozenset[str] = frozenset()
    """The real paths of the files that are read, which no result may replace."""

    def fingerprint(self) -> str:
        voxels = self.positions is not None and hashlib.sha256(self.positions.voxels.tobytes()).hexdigest()
        mask = self.mask and self.mask.fingerprint()
        return key_of((self.volume.fingerprint(), mask, self.region, self.tiling, voxels, self.finish))


def open_subject(
    source: Any, request: InferOptions, recipe: ResolvedModel, *, among_many: bool = False
) -> Subject:
    volume = open_volume(source, axes=request.axes, dataset=request.dataset)
    tiling, positions = _tiling(request.tiling, recipe), None
    for numbers in stated_sizes(tiling):
        if len(numbers) > len(volume.shape):
            raise InputError(f"{numbers} has three numbers, and {volume.name} is 2-D: {volume.shape}")
    if isinstance(tiling, Points):
        positions = read_positions(tiling.positions, volume, required=not among_many)
        tiling = replace(tiling, positions=None)
    labels = recipe.description.labels if recipe.description else None
    finish = Postprocess(recipe.options.activation, labels, request.dtype)
    mask = None if request.mask is None else _mask(request.mask, volume)
    files = [mask and mask.path, getattr(request.tiling, "positions", None), *recipe.files]
    inputs = request.inputs | {_real(file) for file in files if isinstance(file, str | os.PathLike)}
    return Subject(volume, mask, _region(request.roi, volume), tiling, positions, finish, inputs)


def _real(path: str | os.PathLike[str]) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _tiling(asked: Tiling | None, recipe: ResolvedModel) -> Tiling:
    """A trained model is applied as it was trained, unless the caller says otherwise."""
    description = recipe.description
    if description and isinstance(asked, Points) and asked.size is None:
        return replace(asked, size=description.patch)
    if description and asked is None and description.patch:
        raise InputError(f"{recipe.name} classifies patches; give their --positions")
    return asked or (Windows(description.window) if description and description.window else Tiles())


def _mask(source: Any, volume: Volume) -> Volume:
    try:
        mask = open_volume(source, axes=_mask_axes(open_array(source, None, "the mask").shape, volume))
    except DatasetChoiceError as error:
        raise InputError(
            f"the mask can't be used: {error.problem}; save the mask in a file of its own"
        ) from None
    except InputError as error:
        raise type(error)(f"the mask can't be used: {error}") from None
    if mask.shape != volume.shape:
        raise InputError(f"the mask has the shape {mask.shape}, and {volume.name} has {volume.shape}")
    if mask.times not in (None, 1, volume.times):
        raise InputError(
            f"the mask has {mask.times} time points, and {volume.name} has {volume.times or 'none'}"
        )
    if not (
        mask.affine is None or volume.affine is None or np.allclose(mask.affine, volume.affine, atol=0.01)
    ):
        note(f"{mask.name} has another affine than {volume.name}; it is applied voxel by voxel all the same")
    return mask


def _mask_axes(shape: tuple[int, ...], volume: Volume) -> str | None:
    """A mask that is stored like the volume, with or without its channels, has the volume's axes."""
    for letters in (KNOWN, KNOWN.replace("C", "")):
        axes = {a: n for a, n in zip(volume.axes, volume.source.shape, strict=True) if a in letters}
        if tuple(axes.values()) == shape:
            return "".join(axes)
    return None


def _region(roi: Any, volume: Volume) -> Box:
    """Slices as NumPy reads them, except that all steps are 1."""
    parts = () if roi is None else tuple(roi) if isinstance(roi, tuple | list) else (roi,)
    if len(dots := [place for place, part in enumerate(parts) if part is ...]) == 1:
        between = [slice(None)] * (len(volume.shape) - len(parts) + 1)
        parts = (*parts[: dots[0]], *between, *parts[dots[0] + 1 :])
    if len(parts) > len(volume.shape) or not all(isinstance(part, slice) for part in parts):
        raise InputError(
            f"roi must be slices, at most one for each axis in space: {volume.name} has {volume.shape}"
        )
    region = list(whole(volume.shape))
    for axis, part in enumerate(parts):
        try:
            start, stop, step = part.indices(volume.shape[axis])
        except (TypeError, ValueError):
            raise InputError(f"the roi's limits must be whole numbers, not {part}") from None
        if step != 1:
            raise InputError(f"a roi can't skip voxels; leave out the step {step}")
        if start >= stop:
            raise InputError(
                f"the roi is empty along axis {axis} of {volume.name}, whose shape is {volume.shape}"
            )
        region[axis] = slice(operator.index(start), operator.index(stop))
    return tuple(region)


def _dtype(given: Any) -> str:
    try:
        dtype = np.dtype(given.lower() if isinstance(given, str) and len(given) > 3 else given)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "buif" or dtype.itemsize > 8:
        raise InputError(f"dtype must be a type of number such as float16 or uint8, not {given!r}")
    return dtype.name

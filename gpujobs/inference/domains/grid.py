"""A result for every voxel of a region, from windows or tiles."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError, JobError
from gpujobs.inference.domains.base import Domain, check_rank, is_table
from gpujobs.inference.model_pool import RANDOM, ModelPool, UnsuitedModelError
from gpujobs.inference.options import InferOptions
from gpujobs.inference.planning import choose_layout
from gpujobs.inference.planning.choose_layout import ModelProfile
from gpujobs.inference.planning.layout import GridLayout
from gpujobs.inference.planning.plan import GridPlan
from gpujobs.inference.preview import write_preview
from gpujobs.inference.tiling import Tiles, Windows
from gpujobs.inference.worker import inspect_grid
from gpujobs.inference.worker.blocks import GridContext
from gpujobs.kernels.sources.resolve import ResolvedModel
from gpujobs.loaders.volumes import ResultSpec, Volume, Writer, open_volume
from gpujobs.loaders.volumes.axes import KNOWN
from gpujobs.loaders.volumes.boxes import Box, extent, whole
from gpujobs.loaders.volumes.formats import open_array
from gpujobs.loaders.volumes.source import DatasetChoiceError
from gpujobs.log.stored import key_of
from gpujobs.text import dimensions, note

_MOST_TRIED_WHOLE = 128**3


class GridDomain(Domain):
    def __init__(self, volume: Volume, options: InferOptions, model: ResolvedModel) -> None:
        self._tiling = check_rank(options.tiling or _default_tiling(model), volume)
        self._mask = None if options.mask is None else _mask(options.mask, volume)
        self._region = _region(options.roi, volume)
        super().__init__(volume, options, model, self._mask and self._mask.path)
        self.volumes += [self._mask] if self._mask else []

    def key(self) -> str:
        mask = self._mask and self._mask.fingerprint()
        return key_of((self.volume.fingerprint(), mask, self._region, self._tiling, False, self.postprocess))

    def trial_spec(self, out: Path) -> ResultSpec:
        if is_table(out):
            raise InputError(
                f"{out.name} would be a table, which needs --positions; for a map write .npy, say"
            )
        return ResultSpec(self.volume.shape, "f4")

    def choose_layout(self, pool: ModelPool) -> tuple[GridLayout, ModelProfile]:
        shape, profile = self.volume.shape, self._first_profile(pool)
        if profile.note:
            pool.note_once("model", profile.note)
        if profile.thin:
            profile = self._for_tiles(pool, profile)
        layout = choose_layout.for_grid(profile, shape, self.options.batch_size, pool.threads)
        if profile.spread is not None and (work := layout.overhead(shape)) > choose_layout.WASTEFUL:
            advice = "a larger --tile, or --window, is quicker"
            pool.note_once("halos", f"halos make {work:.0f} times the work; {advice}")
        if (
            pool.engine.local
            and not layout.on_gpu
            and (free := pool.free_memory * 2 // 3) < layout.seam_budget
        ):
            planned, layout = layout.panel, choose_layout.with_panels(layout, shape, free)
            if layout.panel != planned:
                pool.note_once(
                    "panels",
                    "little memory is free, so more windows are computed twice; the result's last bits may "
                    "differ between runs",
                )
        return layout, profile

    def _first_profile(self, pool: ModelPool) -> ModelProfile:
        """A model that refuses the trial's strips may still take just this volume's size, in one pass."""
        try:
            return pool.inspect(self.volume, inspect_grid.try_model, self._tiling)
        except UnsuitedModelError:
            if self._tiling == Tiles() and math.prod(self.volume.shape) <= _MOST_TRIED_WHOLE:
                with suppress(InputError, JobError):
                    one_pass = Windows(self.volume.shape, blend="constant")
                    if not any((profile := pool.inspect(self.volume, inspect_grid.try_model, one_pass)).crop):
                        return profile
            raise

    def _for_tiles(self, pool: ModelPool, trial: ModelProfile) -> ModelProfile:
        """Several tiles where they equal one pass, and else one if it fits."""
        volume, shape = self.volume, self.volume.shape
        voxels = choose_layout.one_tile_voxels(trial, shape)
        # A tile that wouldn't be split anyway needs no halo, and probing might take longer than the tile.
        single = voxels is not None and (voxels < 2 * choose_layout.LEAST_TILE or trial.tiling.size)
        if not single:
            profile = pool.refine(volume, inspect_grid.probe_tiles, trial)
            single = voxels is not None and (profile.is_global or choose_layout.resized_axes(profile, shape))
        if single:
            profile = pool.refine(
                volume, inspect_grid.find_size_steps, trial, tuple(map(min, shape, trial.thin))
            )
        if profile.is_global and profile.is_random:
            raise InputError(
                f"{RANDOM}. Tiles can't be exact then; if it is meant to be random, give a --window"
            )
        if profile.is_global:
            raise InputError(
                "the model's output depends on far-away voxels or on where they lie, as with instance norm "
                f"or attention, so tiles can't be exact; {inspect_grid.ASK_FOR_WINDOWS}"
            )
        if choose_layout.resized_axes(profile, shape):
            pool.note_once(
                "resizes",
                f"the model resizes or centres its features for a size like {volume.name}'s, as tiles can't. "
                f"The result is that of one pass padded to multiples of {dimensions(profile.tiling.align)}, "
                "and differs from an unpadded one; give that as --align to accept it",
            )
        return profile

    def plan(self, layout: GridLayout) -> GridPlan:
        return GridPlan(layout, self.volume.shape, self._region, self.volume.times or 1)

    def result_spec(self, shape: tuple[int, ...], whole: str | None) -> ResultSpec:
        (classes,) = shape
        channels = None if self.postprocess.activation == "argmax" or classes == 1 else classes
        dtype = self.postprocess.for_output(whole).dtype(classes)
        origin = tuple(part.start for part in self._region)
        return ResultSpec(extent(self._region), dtype, channels, self.volume.times, origin)

    def job_context(self, staged: list[Volume], **common: Any) -> GridContext:
        return GridContext(**common, mask=staged[1] if self._mask else None, region=self._region)

    def write_preview(self, path: Path, volume: Volume, result: Writer, spec: ResultSpec) -> None:
        write_preview(path, volume, result.peek(), spec)


def _default_tiling(model: ResolvedModel) -> Windows | Tiles:
    """A trained model is applied as it was trained."""
    trained = model.description
    if trained and trained.patch:
        raise InputError(f"{model.name} classifies patches; give their --positions")
    return Windows(trained.window) if trained and trained.window else Tiles()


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
        region[axis] = slice(start, stop)
    return tuple(region)

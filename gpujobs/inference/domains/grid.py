"""A result for every voxel of a region, from windows or tiles."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError, JobError
from gpujobs.inference.domains.base import Domain, check_rank, is_table
from gpujobs.inference.domains.mask import Mask
from gpujobs.inference.model_pool import RANDOM, ModelPool, UnsuitedModelError
from gpujobs.inference.options import InferOptions
from gpujobs.inference.planning import choose_layout
from gpujobs.inference.planning.choose_layout import ModelProfile
from gpujobs.inference.planning.layout import GridLayout
from gpujobs.inference.planning.plan import GridPlan
from gpujobs.inference.planning.ruled_tiles import fit_tiles
from gpujobs.inference.preview import write_preview
from gpujobs.inference.tiling import Tiles, Windows
from gpujobs.inference.worker import inspect_grid
from gpujobs.inference.worker.blocks import GridContext
from gpujobs.inference.worker.object_ids import ASK_FOR_INSTANCES
from gpujobs.inference.worker.resampled import ResampledContext
from gpujobs.kernels.sources.recipe import Recipe
from gpujobs.kernels.sources.resolve import ResolvedModel
from gpujobs.loaders.volumes import ResultSpec, Volume, Writer
from gpujobs.loaders.volumes.boxes import Box, extent, whole, within
from gpujobs.loaders.volumes.geometry import ModelGrid
from gpujobs.loaders.volumes.urls import Place
from gpujobs.log.stored import key_of
from gpujobs.text import dimensions

_MOST_TRIED_WHOLE = 128**3


class GridDomain(Domain):
    def __init__(self, volume: Volume, options: InferOptions, model: ResolvedModel) -> None:
        self._tiling = check_rank(_completed(options.tiling, model), volume)
        self._rules = model.size_rules if isinstance(self._tiling, Tiles) else None
        if self._rules and getattr(self._tiling, "align", None):
            raise InputError(f"{model.name} states the sizes that it takes; leave out --align (align=)")
        self._mask = None if options.mask is None else Mask(options.mask, volume)
        self._region = _region(options.roi, volume)
        masks = (*self._mask.volume.files, self._mask.volume.url) if self._mask else ()
        super().__init__(volume, options, model, *masks)
        self.volumes += [self._mask.volume] if self._mask else []
        filled = getattr(model.description, "background_outside", False) and not self._mask
        self._has_background = filled and self.postprocess.activation == "softmax"

    def key(self) -> str:
        mask = self._mask and self._mask.fingerprint()
        parts = self.volume.fingerprint(), mask, self._region, self._tiling, False, self.postprocess
        return key_of(parts) + self.geometry.key()

    def trial_spec(self, out: Place) -> ResultSpec:
        if is_table(out):
            raise InputError(
                f"{out.name} would be a table, which needs --positions; for a map write .npy, say"
            )
        return ResultSpec(extent(self._region), "u1", times=self.volume.times)

    def choose_layout(self, pool: ModelPool) -> tuple[GridLayout, ModelProfile]:
        bounds = self.geometry.bounds(self.volume)
        profile = self._first_profile(pool, self.geometry.grid(self.volume, bounds).shape)
        grid = self.geometry.grid(self.volume, bounds, profile.sliced)
        shape = grid.shape
        if self._rules and isinstance(self._tiling, Tiles):
            profile = fit_tiles(self._with_resampling(profile, grid), self._rules, self._tiling, shape)
        if profile.note:
            pool.note_once(profile.note, profile.note)
        if profile.thin:
            profile = self._for_tiles(pool, self._with_resampling(profile, grid), shape)
        profile = self._with_resampling(profile, grid)
        layout = choose_layout.for_grid(profile, shape, self.options.batch_size, pool.threads)
        if self.volume.is_costly and self._region != whole(self.volume.shape):
            needed = grid.owners(grid.turn.turned_box(self._region))
            layout = choose_layout.for_region(layout, profile, extent(needed))
            if layout.clipped and layout.checked:
                pool.note_once(
                    "clipped",
                    f"only the region and about twice the halo of {max(layout.halo)} are read. If the model "
                    "looks further, as it does to fill holes or drop specks, give a --tile (Tiles(size=))",
                )
        if bounds != whole(self.volume.shape):
            layout = replace(layout, bounds=tuple((part.start, part.stop) for part in bounds))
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

    def _with_resampling(self, profile: ModelProfile, grid: ModelGrid) -> ModelProfile:
        """A block then holds the scan's voxels and the result's too, and a join copies its scores."""
        if grid.back.is_identity:
            return replace(profile, margin=(), resampling_bytes=0)
        classes = [count for _, (count,) in profile.heads]
        result = sum(self.postprocess.channels(n) * self.postprocess.dtype(n).itemsize for n in classes)
        finer = math.prod(grid.back.shape) / math.prod(grid.shape)
        own = math.ceil(finer * (2 * self.volume.channels * self.volume.dtype.itemsize + result))
        return replace(profile, margin=grid.margin, resampling_bytes=own + 4 * sum(classes))

    def _first_profile(self, pool: ModelPool, shape: tuple[int, ...]) -> ModelProfile:
        """A model that refuses the trial's strips may still take just this volume's size, in one pass."""
        region = self.geometry.grid(self.volume).turn.turned_box(self._region)
        inspect = partial(pool.inspect, self.turned, region=region if self.volume.is_costly else ())
        if self._rules:
            return inspect(inspect_grid.try_ruled_size, self._tiling)
        try:
            return inspect(inspect_grid.try_model, self._tiling)
        except UnsuitedModelError:
            if self._tiling == Tiles() and math.prod(shape) <= _MOST_TRIED_WHOLE:
                with suppress(InputError, JobError):
                    one_pass = Windows(shape, blend="constant")
                    if not any((profile := inspect(inspect_grid.try_model, one_pass)).crop):
                        return profile
            raise

    def _for_tiles(self, pool: ModelPool, trial: ModelProfile, shape: tuple[int, ...]) -> ModelProfile:
        """Several tiles where they equal one pass, and else one if it fits."""
        volume = self.turned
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
                f"or attention, so tiles can't be exact; {inspect_grid.ASK_FOR_WINDOWS}, "
                f"or {ASK_FOR_INSTANCES}"
            )
        if choose_layout.resized_axes(profile, shape):
            pool.note_once(
                "resizes",
                f"the model resizes or centres its features for a size like {volume.name}'s, as tiles can't. "
                f"The result is that of one pass padded to multiples of {dimensions(profile.tiling.align)}, "
                "and differs from an unpadded one; give that as --align to accept it",
            )
        return profile

    def grid(self, layout: GridLayout) -> ModelGrid:
        return self.geometry.grid(self.volume, tuple(slice(*ends) for ends in layout.bounds), layout.sliced)

    def plan(self, layout: GridLayout) -> GridPlan:
        grid = self.grid(layout)
        region = grid.owners(grid.turn.turned_box(self._region))
        return GridPlan(layout, grid.shape, region, self.volume.times or 1)

    def result_spec(self, shape: tuple[int, ...], whole: str | None) -> ResultSpec:
        (classes,) = shape
        channels = count if (count := self.postprocess.channels(classes)) > 1 else None
        dtype = self.postprocess.for_output(whole).dtype(classes)
        origin = tuple(part.start for part in self._region)
        exact = self.postprocess.channels(classes) < classes or whole is not None
        return ResultSpec(extent(self._region), dtype, channels, self.volume.times, origin, whole=exact)

    def job_context(self, staged: list[Volume], **common: Any) -> GridContext:
        grid: ModelGrid = common["grid"]
        mask = grid.turn.view(self._mask.on_the_scan(staged[1])) if self._mask else None
        kind = GridContext if grid.back.is_identity else ResampledContext
        return kind(**common, mask=mask, region=self._region)

    def writes_all(self, layout: GridLayout) -> bool:
        return not (self._mask or layout.bounds)

    def background(self, grid: ModelGrid) -> Iterator[Box]:
        if not self._has_background:
            return
        rest = list(self._region)
        for axis, (kept, part) in enumerate(zip(grid.turn.bounds, self._region, strict=True)):
            low, high = (min(max(end, part.start), part.stop) for end in (kept.start, kept.stop))
            for side in (slice(part.start, low), slice(high, part.stop)):
                if all(extent(box := (*rest[:axis], side, *rest[axis + 1 :]))):
                    yield within(box, self._region)
            rest[axis] = slice(low, high)

    def write_preview(self, path: Path, volume: Volume, result: Writer, spec: ResultSpec) -> None:
        write_preview(path, volume, result.peek(), spec)


def _completed(tiling: Any, model: ResolvedModel) -> Windows | Tiles:
    """Windows without a size are the model's own, with the caller's overlap or blend."""
    if not (isinstance(tiling, Windows) and tiling.size is None):
        return tiling or _default_tiling(model)
    if not isinstance(own := _default_tiling(model), Windows):
        raise InputError(
            f"{model.name} has no window of its own, so an overlap or a blend needs --window (a size)"
        )
    overlap = own.overlap if tiling.overlap is None else tiling.overlap
    return Windows(own.size, overlap, tiling.blend or own.blend, tiling.even or own.even)


def _default_tiling(model: ResolvedModel) -> Windows | Tiles:
    """A trained model is applied as it was trained."""
    trained = model.description
    if trained and trained.patch:
        raise InputError(f"{model.name} classifies patches; give their --positions")
    if isinstance(trained, Recipe) and trained.window:
        return Windows(trained.window, trained.overlap, trained.blend, trained.even)
    return Windows(trained.window) if trained and trained.window else Tiles()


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

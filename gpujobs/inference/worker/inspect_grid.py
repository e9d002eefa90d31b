"""A worker tries a model that gives maps, and finds what windows or tiles need to know of it."""

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.inference.planning.axis_grid import round_up
from gpujobs.inference.planning.choose_layout import ModelProfile
from gpujobs.inference.tiling import Tiles, Windows
from gpujobs.inference.worker.inspect_model import Trial, per_axis
from gpujobs.inference.worker.probing import Probe, strip_size
from gpujobs.inference.worker.state import WorkerState
from gpujobs.kernels.batch_runner import ModelFailure, call
from gpujobs.kernels.ensemble import Ensemble, Key

ASK_FOR_WINDOWS = "give the size that it was trained on with --window, or Windows(size)"
_THIN = {2: (16, 32, 48, 64, 96, 128, 256), 3: (16, 32, 48, 64, 96)}


class _WrongSizeError(InputError):
    """The model may well take an input of another size."""


def try_model(
    sample: np.ndarray, depth_axis: int, tiling: Windows | Tiles, threads: int, state: WorkerState
) -> ModelProfile:
    """For tiles whose halo or alignment is unknown, `probe_tiles` or `find_size_steps` must follow."""
    trial = _MapTrial(state.runner(threads).ensemble, sample, depth_axis, tiling)
    if isinstance(tiling, Windows):
        size = trial.per_axis(tiling.size, 1)
        return trial.profile(replace(tiling, size=size), _small_like(trial, size))
    if (own := trial.own_size) and tiling.halo is None:
        note = f"the model's input is fixed at {trial.shown(own)}, so it gets windows of that size"
        return replace(trial.profile(Windows(own), own), note=note)
    if own:
        tiles = Tiles(trial.per_axis(tiling.halo, 0), own, trial.per_axis(tiling.align or 1, 1))
        return replace(trial.profile(tiles, own), fixed=True)
    if any(trial.stated):
        raise InputError(f"part of the model's input size is fixed; {ASK_FOR_WINDOWS}")
    if (halo := trial.ensemble.signature.halo) is not None:  # a built-in model, which takes any size
        tiling = Tiles(halo if tiling.halo is None else tiling.halo, tiling.size, tiling.align or 1)
    stated = zip((tiling.halo, tiling.size, tiling.align), (0, 1, 1), strict=True)
    tiles = Tiles(*(None if n is None else trial.per_axis(n, depth) for n, depth in stated))
    exact = halo is not None and all(trial.per_axis(tiles.halo, 0)[axis] >= halo for axis in trial.axes)
    return replace(_try_strips(trial, tiles), exact_halo=exact)


def _small_like(trial: Trial, size: tuple[int, ...]) -> tuple[int, ...]:
    """A trial takes several windows' time, in which all other workers wait."""
    if (multiple := trial.ensemble.signature.multiple) is None or len(multiple) != len(trial.axes):
        return size
    if any(length % step for length, step in zip(size, trial.per_axis(multiple, 1), strict=True)):
        return size
    # Instance norm needs more than one voxel at the coarsest level.
    return tuple(map(min, size, trial.per_axis((*multiple[:-1], 2 * multiple[-1]), 1)))


def try_ruled_size(
    sample: np.ndarray, depth_axis: int, tiles: Tiles, threads: int, state: WorkerState
) -> ModelProfile:
    """For a model with `SizeRules`, on the least size that it takes. `fit_tiles` must follow."""
    ensemble = state.runner(threads).ensemble
    rules = ensemble.size_rules
    assert rules is not None
    trial = _MapTrial(ensemble, sample, depth_axis, Tiles(size=rules.least))
    columns = list(
        zip(trial.stated, trial.per_axis(rules.least, 1), trial.per_axis(rules.step, 0), strict=True)
    )
    # A network may have been exported for just one of the sizes that its description allows.
    size = tuple(stated or least for stated, least, _ in columns)
    halo = trial.per_axis(rules.halo if tiles.halo is None else tiles.halo, 0)
    profile = trial.profile(Tiles(halo, size), size)
    return replace(profile, size_steps=tuple(0 if stated else step for stated, _, step in columns))


def _try_strips(trial: Trial, tiles: Tiles) -> ModelProfile:
    """The profile from the thinnest strip that the model takes."""
    usual, widest = _THIN[len(trial.axes)], 2 * max(trial.per_axis(tiles.halo or 0, 0)) + 16
    align, errors = trial.per_axis(tiles.align or 1, 1), []
    for length in (*usual, round_up(widest, 16)) if widest > usual[-1] else usual:
        thin = tuple(1 if axis == trial.sliced else round_up(length, n) for axis, n in enumerate(align))
        try:
            profile = trial.profile(tiles, strip_size(thin, trial.axes[-1]))
        except (_WrongSizeError, ModelFailure) as error:
            errors.append(error)
        except InputError:  # larger strips would take long, only to say the same
            if not errors:
                raise
            break
        else:
            return profile if tiles.halo and tiles.align else replace(profile, thin=thin, sample=trial.sample)
    if isinstance(first := errors[0], ModelFailure):
        reason = f"{first.failure.reason.rstrip('.')}. If it has a fixed input, {ASK_FOR_WINDOWS}"
        raise ModelFailure(replace(first.failure, reason=reason), first.unsuited)
    raise InputError(str(first))


class _MapTrial(Trial):
    gives_maps = True

    def _heads_and_crop(self, size: tuple[int, ...], shapes: dict[Key, tuple[int, ...]]) -> tuple[Any, Any]:
        outputs = {shape[1:] for shape in shapes.values()}
        if len(outputs) > 1:
            sizes = ", ".join(sorted(map(self.shown, outputs)))
            raise InputError(f"the model's outputs differ in size ({sizes}); choose one with --output-key")
        (output,), model = outputs, self.ensemble.options
        lost = [given - got for given, got in zip(size, output, strict=True)]
        gave = f"for {self.shown(size)} the model gives {self.shown(output)}"
        if output != size and all(shape[:-1] == size for shape in shapes.values()):
            raise InputError(
                f"{gave}, so its channels come last; move them to axis 1, or if it also takes them last, "
                "give --channels-last (Model(channels_last=True))"
            )
        if not all(output) or any(number < 0 or number % 2 for number in lost):
            if any(got >= 2 * given for given, got in zip(size, output, strict=True)):
                raise InputError(f"{gave}, and a result can't be finer than its volume")
            raise _WrongSizeError(f"{gave}, which is no centred crop; give a size that suits its strides")
        crop = tuple(number // 2 for number in lost)
        if model.crop is not None:
            if crop != self.per_axis(model.crop, 0):
                raise InputError(f"{gave}, which is not the crop of {model.crop} that was declared")
        elif any(lost) and all(given % got == 0 for given, got in zip(size, output, strict=True)):
            factor = max(given // got for given, got in zip(size, output, strict=True))
            raise (InputError if all(lost[axis] for axis in self.axes) else _WrongSizeError)(
                f"{gave}, which may be a crop or a coarser grid; declare which with --crop {max(crop)} or "
                f"--downscale {factor} (in Python, Model(crop=...) or Model(downscale=...))"
            )
        return tuple((key, shape[:1]) for key, shape in shapes.items()), crop


def probe_tiles(profile: ModelProfile, threads: int, state: WorkerState) -> ModelProfile:
    """Complete a profile with the halo and the alignment that make tiles equal to one pass."""
    probe, axes = _probe(profile, state.runner(threads).ensemble)
    halo, align, spread = profile.tiling.halo, profile.tiling.align, None
    if halo is None:
        fields: list[Any] = list(
            itertools.takewhile(bool, map(probe.receptive_field, () if profile.is_random else axes))
        )
        if len(fields) < len(axes):
            return replace(profile, is_global=True)
        halo = [field.halo + profile.crop[axis] for axis, field in zip(axes, fields, strict=True)]
        align, spread = align or [field.align for field in fields], max(field.spread for field in fields)
    probed = _completed(profile, halo, align or [probe.stride(axis, halo[axis]) for axis in axes])
    if profile.tiling.align or any(profile.crop):
        return replace(probed, spread=spread)
    # One pass would be padded only to a size that the model takes, and so should the last tiles be.
    halo, align = probed.tiling.halo, probed.tiling.align
    steps = tuple(math.gcd(probe.size_step(i), n) if n > 1 else 1 for i, n in enumerate(align))
    resizes = tuple(n < align[i] and probe.resizes(i, halo[i], align[i], n) for i, n in enumerate(steps))
    return replace(probed, spread=spread, size_steps=steps, resizes=resizes)


def find_size_steps(profile: ModelProfile, short: Any, threads: int, state: WorkerState) -> ModelProfile:
    """Complete a profile for a volume that is one tile, and only has to be padded to a size that is taken.

    `short` is its shape, cut down to `thin`. A model of any size may still have a least one, as a U-Net does.
    """
    probe, axes = _probe(profile, state.runner(threads).ensemble)
    align = profile.tiling.align or [probe.size_step(axis) for axis in axes]
    single = replace(_completed(profile, 0, align), single=True)
    inputs = zip(short, profile.crop, single.tiling.align, strict=True)
    size = tuple(round_up(round_up(n, step) + 2 * crop, step) for n, crop, step in inputs)
    return single if short == profile.thin or probe.takes(size) else probe_tiles(profile, threads, state)


def _probe(profile: ModelProfile, ensemble: Ensemble) -> tuple[Probe, list[int]]:
    axes = [axis for axis in range(len(profile.thin)) if axis != profile.sliced]
    return Probe(partial(_maps_of, ensemble, profile.sliced), profile, ensemble.tolerance), axes


def _completed(profile: ModelProfile, halo: Any, align: Any) -> ModelProfile:
    rank, sliced = len(profile.crop), profile.sliced
    tiles = Tiles(per_axis(halo, 0, rank, sliced), profile.tiling.size, per_axis(align, 1, rank, sliced))
    return replace(profile, tiling=tiles, thin=(), sample=None)


def _maps_of(ensemble: Ensemble, sliced: int | None, values: np.ndarray) -> np.ndarray:
    """All of a model's maps for one input, on the host."""
    xp = ensemble.arrays.xp
    outputs = call(ensemble, xp.asarray(np.array(values[None], order="C")), sliced)
    maps = ensemble.arrays.download(xp.concatenate([value[0] for value in outputs.values()]))
    return maps if maps.dtype.kind == "f" else maps.astype(np.float64)

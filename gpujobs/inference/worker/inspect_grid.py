"""A worker tries a model that gives maps, finds what windows or tiles need to know of it, and checks that."""

from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from gpujobs.errors import InputError
from gpujobs.inference.planning.axis_grid import Cut, TileAxis, round_up
from gpujobs.inference.planning.choose_layout import ModelProfile
from gpujobs.inference.planning.layout import GridLayout
from gpujobs.inference.tiling import Tiles, Windows
from gpujobs.inference.worker.inspect_model import Trial, per_axis
from gpujobs.inference.worker.jobs import WorkerState
from gpujobs.inference.worker.probing import Probe, agree, spread_of, strip_size
from gpujobs.kernels.batch_runner import ModelFailure, call
from gpujobs.kernels.ensemble import Ensemble, Key
from gpujobs.loaders.volumes.normalize import NormalizedVolume

_ASK_FOR_WINDOWS = "give the size that it was trained on with --window, or Windows(size)"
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
        return trial.profile(replace(tiling, size=size), size)
    if (own := trial.own_size) and tiling.halo is None:
        note = f"the model's input is fixed at {trial.shown(own)}, so it gets windows of that size"
        return replace(trial.profile(Windows(own), own), note=note)
    if own:
        tiles = Tiles(trial.per_axis(tiling.halo, 0), own, trial.per_axis(tiling.align or 1, 1))
        return replace(trial.profile(tiles, own), fixed=True)
    if any(trial.stated):
        raise InputError(f"part of the model's input size is fixed; {_ASK_FOR_WINDOWS}")
    if (halo := trial.ensemble.signature.halo) is not None:  # a built-in model, which takes any size
        tiling = Tiles(halo if tiling.halo is None else tiling.halo, tiling.size, tiling.align or 1)
    stated = zip((tiling.halo, tiling.size, tiling.align), (0, 1, 1), strict=True)
    tiles = Tiles(*(None if n is None else trial.per_axis(n, depth) for n, depth in stated))
    return _try_strips(trial, tiles)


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
        reason = f"{first.failure.reason.rstrip('.')}. If it has a fixed input, {_ASK_FOR_WINDOWS}"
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
        fields = [probe.receptive_field(axis) or _refuse_as_global() for axis in axes]
        halo = [field.halo + profile.crop[axis] for axis, field in zip(axes, fields, strict=True)]
        align, spread = align or [field.align for field in fields], max(field.spread for field in fields)
    align = align or [probe.stride(axis, halo[axis]) for axis in axes]
    return replace(_completed(profile, halo, align), spread=spread)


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
    return Probe(partial(_maps_of, ensemble, profile.sliced), profile, _tolerance(ensemble)), axes


def _completed(profile: ModelProfile, halo: Any, align: Any) -> ModelProfile:
    rank, sliced = len(profile.crop), profile.sliced
    tiles = Tiles(per_axis(halo, 0, rank, sliced), profile.tiling.size, per_axis(align, 1, rank, sliced))
    return replace(profile, tiling=tiles, thin=(), sample=None)


def _refuse_as_global() -> NoReturn:
    raise InputError(
        "the model's output depends on far-away voxels or on where they lie, as with instance norm or "
        f"attention, so tiles can't be exact; {_ASK_FOR_WINDOWS}"
    )


def _maps_of(ensemble: Ensemble, sliced: int | None, values: np.ndarray) -> np.ndarray:
    """All of a model's maps for one input, on the host."""
    xp = ensemble.arrays.xp
    outputs = call(ensemble, xp.array(values[None], order="C"), sliced)
    maps = xp.concatenate([value[0] for value in outputs.values()])
    return maps.get() if ensemble.arrays.is_gpu else maps


def _tolerance(ensemble: Ensemble) -> float:
    """How much of its range a model's output may move by rounding alone. GPUs convolve in TF32."""
    if ensemble.options.precision != "fp32":
        return 2e-2
    return 2e-3 if ensemble.arrays.is_gpu else 2e-5


def check_seam(volume: NormalizedVolume, layout: GridLayout, spread: float, state: WorkerState) -> None:
    """Compare two tiles with one pass across their seam: real values may reach further than the probe's."""
    ensemble = state.runner(layout.threads).ensemble
    axes = [axis for axis in layout.axes(volume.volume.shape) if isinstance(axis, TileAxis)]
    split = next((i for i, axis in enumerate(axes) if axis.count > 1 and i != layout.sliced), None)
    if split is None:
        return
    axis = axes[split]
    seam, width = axis.count // 2 * axis.size, round_up(16, axis.align)
    low, high = max(0, seam - width), min(axis.length, seam + width)

    def kept(low: int, high: int) -> np.ndarray:
        cuts = [_middle(each, i == layout.sliced) for i, each in enumerate(axes)]
        cuts[split] = cut = axis.around(low, high)
        box = tuple(slice(c.start - n, c.stop + n) for c, n in zip(cuts, layout.crop, strict=True))
        output = _maps_of(ensemble, layout.sliced, volume.values(box))
        return output.take(range(low - cut.start, high - cut.start), 1 + split)

    try:
        whole, tiled = kept(low, high), np.concatenate([kept(low, seam), kept(seam, high)], 1 + split)
    except Exception:  # the run itself will name the place
        return
    if not agree(tiled, whole, 5 * _tolerance(ensemble) * max(spread, spread_of(whole))):
        raise InputError(
            f"tiles with the probed halo {axis.halo + axis.crop} disagree at a seam of {volume.volume.name}; "
            f"give a larger --halo, or {_ASK_FOR_WINDOWS}"
        )


def _middle(axis: TileAxis, sliced: bool) -> Cut:
    low = axis.length // 2 // axis.align * axis.align
    return replace(axis, halo=0).around(low, min(axis.length, low + (1 if sliced else 32)))

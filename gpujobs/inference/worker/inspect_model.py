"""A worker tries the model on a sample of the volume. What it finds decides the layout."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpujobs.devices.limits import memory_limit
from gpujobs.errors import InputError
from gpujobs.inference.batching import ModelFailure, call
from gpujobs.inference.planning.axis_grid import TileAxis, round_up
from gpujobs.inference.planning.layout import Head, Layout
from gpujobs.inference.tiling import Points, Tiles, Tiling, Windows, stated_sizes
from gpujobs.inference.worker.jobs import Station
from gpujobs.inference.worker.probing import Probe, agree, fill, spread_of, strip_size
from gpujobs.kernels.ensemble import Ensemble, is_out_of_memory
from gpujobs.loaders.volumes.normalize import NormalizedVolume
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.text import counted
from gpujobs.text import size as bytes_text

# The frameworks raise no common type for an input that doesn't suit a model.
_UNSUITED = re.compile(
    r"shape|size|dimension|\bdims?\b|ndim|channel|broadcast|ax[ie]s|rank|to unpack|too many indices"
    r"|InvalidType|INVALID_ARGUMENT|Guard failed|AssertionError",
    re.IGNORECASE,
)
_THIN = {2: (16, 32, 48, 64, 96, 128, 256), 3: (16, 32, 48, 64, 96)}
_ASK_FOR_WINDOWS = "give the size that it was trained on with --window, or Windows(size)"


class _WrongSize(InputError):
    """The model may well take an input of another size."""


@dataclass(frozen=True)
class Traits:
    """What is true of a model on any volume of one rank and channel count."""

    tiling: Tiling
    """With a number for each axis of the volume. Only the size of tiles can still be None."""
    sliced: int | None
    heads: tuple[Head, ...]
    crop: tuple[int, ...]
    voxel_bytes: int
    """The memory that the model works in, for each voxel of its input."""
    budget: int
    on_gpu: bool
    batch: int | None
    fixed: tuple[bool, ...] = ()
    spread: float | None = None
    """The range of the outputs, if the halo was probed and so is still to be checked."""
    note: str = ""


def examine(sample: np.ndarray, depth_axis: int, tiling: Tiling, threads: int, state: Station) -> Traits:
    """`sample` is `(C, *size)`, normalised and finite."""
    try:
        return _Trial(state.batcher(threads).network, sample, depth_axis, tiling).traits()
    except _WrongSize as error:
        raise InputError(str(error)) from error.__cause__


class _Trial:
    def __init__(self, network: Ensemble, sample: np.ndarray, depth_axis: int, tiling: Tiling) -> None:
        self._network, self._sample, self._tiling = network, sample, tiling
        self._rank, signature = sample.ndim - 1, network.signature
        self._sliced = depth_axis if _is_sliced(tiling, self._rank, signature.rank, depth_axis) else None
        self._axes = [axis for axis in range(self._rank) if axis != self._sliced]
        if signature.channels not in (None, len(sample)):
            raise InputError(
                f"the model takes {signature.channels} channels, and the volume has {len(sample)}"
            )
        if signature.size and len(signature.size) != len(self._axes):
            raise InputError(
                f"the model takes {len(signature.size)}-D input; give a size with that many numbers"
            )
        self._known = self._each(signature.size or (None,) * len(self._axes), None)

    def traits(self) -> Traits:
        tiling, known = self._tiling, all(self._known[axis] for axis in self._axes)
        own_size = tuple(length or 1 for length in self._known)
        if not isinstance(tiling, Tiles):
            if tiling.size is None and not known:
                raise InputError("the model doesn't state its patch size; give one with --patch, or patch=")
            size = own_size if tiling.size is None else self._each(tiling.size, 1)
            return self._try(replace(tiling, size=size), size)
        if known and tiling.halo is None:
            note = f"the model's input is fixed at {self._shown(own_size)}, so it gets windows of that size"
            return replace(self._try(Windows(own_size), own_size), note=note)
        if known:
            complete = Tiles(self._each(tiling.halo, 0), own_size, self._each(tiling.align or 1, 1))
            return replace(self._try(complete, own_size), fixed=tuple(map(bool, self._known)))
        if any(self._known):
            raise InputError(f"part of the model's input size is fixed; {_ASK_FOR_WINDOWS}")
        return self._tiles(tiling)

    def _tiles(self, tiling: Tiles) -> Traits:
        halo = self._network.signature.halo
        if halo is not None:  # a built-in model, which takes any size
            tiling = Tiles(halo if tiling.halo is None else tiling.halo, tiling.size, tiling.align or 1)
        thin, traits = self._first_size_taken(tiling)
        probe = Probe(self._maps, self._sample, thin, traits.crop, tolerance(self._network))
        halos, aligns, spread = tiling.halo, tiling.align, None
        if halos is None:
            reaches = [probe.reach(axis) or _refuse_as_global() for axis in self._axes]
            halos = [reach.halo + traits.crop[axis] for axis, reach in zip(self._axes, reaches, strict=True)]
            aligns, spread = aligns or [reach.align for reach in reaches], max(r.spread for r in reaches)
        halos = self._each(halos, 0)
        aligns = self._each(aligns or [probe.stride(axis, halos[axis]) for axis in self._axes], 1)
        size = tiling.size and self._each(tiling.size, 1)
        return replace(traits, tiling=Tiles(halos, size, aligns), fixed=(False,) * self._rank, spread=spread)

    def _first_size_taken(self, tiling: Tiles) -> tuple[tuple[int, ...], Traits]:
        align = self._each(tiling.align or 1, 1)
        widest = 2 * max(self._each(tiling.halo or 0, 0)) + 16
        lengths = [*_THIN[len(self._axes)], *[round_up(widest, 16)] * (widest > _THIN[len(self._axes)][-1])]
        errors = []
        for length in lengths:
            thin = tuple(1 if axis == self._sliced else round_up(length, n) for axis, n in enumerate(align))
            try:
                return thin, self._try(tiling, strip_size(thin, self._axes[-1]))
            except (_WrongSize, ModelFailure) as error:
                errors.append(error)
            except InputError:  # larger strips would take long, only to say the same
                if not errors:
                    raise
                break
        first, hint = errors[0], f". If it has a fixed input, {_ASK_FOR_WINDOWS}"
        if isinstance(first, ModelFailure):
            raise ModelFailure(replace(first.failure, reason=first.failure.reason.rstrip(".") + hint))
        raise InputError(f"{first}{hint if first.__cause__ else ''}")

    def _try(self, tiling: Tiling, size: tuple[int, ...]) -> Traits:
        network, maps = self._network, not isinstance(tiling, Points)
        self._check_size(size)
        batch, outputs = self._first_call(size, maps)
        shapes = {key: tuple(value.shape[1:]) for key, value in outputs.items()}
        del outputs
        heads = tuple((key, shape[:1] if maps else shape) for key, shape in shapes.items())
        crop = self._crop(size, {shape[1:] for shape in shapes.values()}) if maps else (0,) * self._rank
        working = network.working_bytes(batch if self._sliced is None else batch.squeeze(2 + self._sliced))
        voxel_bytes = working // (math.prod(size) * (network.signature.batch or 1))
        backend, fixed = network.backend, network.signature.batch
        return Traits(tiling, self._sliced, heads, crop, voxel_bytes, backend.budget(), backend.is_gpu, fixed)

    def _check_size(self, size: tuple[int, ...]) -> None:
        if any(known not in (None, length) for known, length in zip(self._known, size, strict=True)):
            fixed = self._shown(tuple(length or "any" for length in self._known))
            raise InputError(f"the model's input is fixed at {fixed}, so it can't take {self._shown(size)}")
        needed = 4 * len(self._sample) * math.prod(size)
        if 8 * needed > memory_limit():
            raise InputError(f"one input of {self._shown(size)} is {bytes_text(needed)}; give a smaller size")

    def _first_call(self, size: tuple[int, ...], maps: bool) -> tuple[Any, dict[Any, Any]]:
        """If the sample's values are what the model trips over, the run will name their real place."""
        xp, errors = self._network.backend.xp, []
        for sample in (self._sample, np.full_like(self._sample, np.median(self._sample))):
            batch = xp.asarray(fill(sample, size)[None])
            try:
                outputs = call(self._network, batch.copy(), self._sliced, maps=maps)
            except InputError:
                raise
            except Exception as error:
                errors.append(error)
            else:
                self._sample = sample
                return batch, outputs
        raise self._refusal(errors[0], size)

    def _refusal(self, error: Exception, size: tuple[int, ...]) -> Exception:
        channels = counted(len(self._sample), "channels")
        given = f"an input of {self._shown(size)} with {channels}"
        words = f"{type(error).__name__}: {error}"
        if is_out_of_memory(error):
            self._network.release()
            return InputError(f"memory runs out on {given}; give a smaller size")
        if not _UNSUITED.search(words):
            return ModelFailure(Failure.of(error, f"the model failed in a trial on {given}"))
        # TorchScript puts its own traceback before the cause, and Chainer its details after it.
        lines = [line.strip() for line in words.splitlines() if line.strip()]
        refusal = _WrongSize(f"the model doesn't take {given}: {' '.join(lines[-2:])[-400:].rstrip('.:')}")
        refusal.__cause__ = error
        return refusal

    def _crop(self, size: tuple[int, ...], outputs: set[tuple[int, ...]]) -> tuple[int, ...]:
        if len(outputs) > 1:
            sizes = ", ".join(sorted(map(self._shown, outputs)))
            raise InputError(f"the model's outputs differ in size ({sizes}); choose one with --output-key")
        (output,), model = outputs, self._network.options
        lost = [given - got for given, got in zip(size, output, strict=True)]
        gave = f"for {self._shown(size)} the model gives {self._shown(output)}"
        if not all(output) or any(number < 0 or number % 2 for number in lost):
            if any(got >= 2 * given for given, got in zip(size, output, strict=True)):
                raise InputError(f"{gave}, and a result can't be finer than its volume")
            raise _WrongSize(f"{gave}, which is no centred crop; give a size that suits its strides")
        crop = tuple(number // 2 for number in lost)
        if model.crop is not None:
            if crop != self._each(model.crop, 0):
                raise InputError(f"{gave}, which is not the crop of {model.crop} that was declared")
        elif any(lost) and all(given % got == 0 for given, got in zip(size, output, strict=True)):
            factor = max(given // got for given, got in zip(size, output, strict=True))
            raise (InputError if all(lost[axis] for axis in self._axes) else _WrongSize)(
                f"{gave}, which may be a crop or a coarser grid; declare which with --crop {max(crop)} or "
                f"--downscale {factor} (in Python, Model(crop=...) or Model(downscale=...))"
            )
        return crop

    @property
    def _maps(self) -> Any:
        return partial(maps_of, self._network, self._sliced)

    def _each(self, value: Any, depth: Any) -> tuple[Any, ...]:
        """One number for each axis of the volume; `depth` for that of the slices."""
        numbers = list(value) if isinstance(value, tuple | list) else [value] * len(self._axes)
        if self._sliced is not None:
            numbers[self._sliced : self._sliced + (len(numbers) == self._rank)] = [depth]
        if len(numbers) != self._rank:
            raise InputError(f"{value} doesn't have a number for each of the volume's {self._rank} axes")
        return tuple(numbers)

    def _shown(self, size: tuple[Any, ...]) -> str:
        return "×".join(str(size[axis]) for axis in self._axes)


def _is_sliced(tiling: Tiling, rank: int, model_rank: int | None, depth_axis: int) -> bool:
    stated = stated_sizes(tiling)
    counts = {len(numbers) for numbers in stated}
    if len(counts) > 1 or max(counts, default=0) > rank:
        raise InputError(
            f"{' and '.join(map(str, stated))} can't be sizes in a volume with {rank} spatial axes"
        )
    if (model_rank or 0) > rank:
        raise InputError("the model takes 3-D input and the volume is 2-D; if it isn't, state its --axes")
    if rank == 2 or counts == {2}:
        return rank == 3
    return model_rank == 2 and all(numbers[depth_axis] <= 1 for numbers in stated)


def _refuse_as_global() -> Any:
    raise InputError(
        "the model's output depends on far-away voxels or on where they lie, as with instance norm or "
        f"attention, so tiles can't be exact; {_ASK_FOR_WINDOWS}"
    )


def maps_of(network: Ensemble, sliced: int | None, values: np.ndarray) -> np.ndarray:
    """All of a model's maps for one input, on the host."""
    xp = network.backend.xp
    outputs = call(network, xp.array(values[None], order="C"), sliced)
    maps = xp.concatenate([value[0] for value in outputs.values()])
    return maps.get() if network.backend.is_gpu else maps


def tolerance(network: Ensemble) -> float:
    """How much of its range a model's output may move by rounding alone. GPUs convolve in TF32."""
    if network.options.precision != "fp32":
        return 2e-2
    return 2e-3 if network.backend.is_gpu else 2e-5


def check_seam(scan: NormalizedVolume, layout: Layout, spread: float, state: Station) -> None:
    """Hold the two tiles at a central seam, near that seam, against one pass across it."""
    network = state.batcher(layout.threads).network
    axes = [axis for axis in layout.axes(scan.volume.shape) if isinstance(axis, TileAxis)]
    split = next((i for i, axis in enumerate(axes) if axis.count > 1 and i != layout.sliced), None)
    if split is None:
        return
    axis = axes[split]
    seam, width = axis.count // 2 * axis.size, round_up(16, axis.align)
    low, high = max(0, seam - width), min(axis.length, seam + width)

    def kept(low: int, high: int) -> np.ndarray:
        cuts = [_middle(each, i == layout.sliced) for i, each in enumerate(axes)]
        cuts[split] = cut = axis.around(low, high)
        box = tuple(
            slice(c.start - each.crop, c.stop + each.crop) for c, each in zip(cuts, axes, strict=True)
        )
        output = maps_of(network, layout.sliced, scan.values(box))
        return output.take(range(low - cut.start, high - cut.start), 1 + split)

    try:
        whole, tiled = kept(low, high), np.concatenate([kept(low, seam), kept(seam, high)], 1 + split)
    except Exception:  # the run itself will name the place
        return
    if not agree(tiled, whole, 5 * tolerance(network) * max(spread, spread_of(whole))):
        raise InputError(
            f"tiles with the probed halo {axis.halo + axis.crop} disagree at a seam of {scan.volume.name}; "
            f"give a larger --halo, or {_ASK_FOR_WINDOWS}"
        )


def _middle(axis: TileAxis, sliced: bool) -> Any:
    low = axis.length // 2 // axis.align * axis.align
    return replace(axis, halo=0).around(low, min(axis.length, low + (1 if sliced else 32)))

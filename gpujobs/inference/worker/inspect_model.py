"""A worker tries the model on a sample of the volume. What it finds decides the layout."""

import math
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.devices.limits import memory_limit
from gpujobs.errors import InputError
from gpujobs.grouping import ceil_div
from gpujobs.inference.planning.choose_layout import CPU, GPU, ModelProfile
from gpujobs.inference.tiling import Points, Tiling, Windows, stated_sizes
from gpujobs.inference.worker.probing import fill
from gpujobs.inference.worker.reference import Reference, same_outputs, summary
from gpujobs.inference.worker.state import WorkerState
from gpujobs.kernels.batch_runner import ModelFailure, call
from gpujobs.kernels.ensemble import Ensemble, Key
from gpujobs.kernels.frameworks.predictor import is_out_of_memory
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.text import counted
from gpujobs.text import size as bytes_text

_WHOLE = {"f": None, "b": "uint8"}


def try_patches(
    sample: np.ndarray, depth_axis: int, points: Points, threads: int, state: WorkerState
) -> ModelProfile:
    trial = Trial(state.runner(threads).ensemble, sample, depth_axis, points)
    if points.size is None and trial.own_size is None:
        raise InputError("the model doesn't state its patch size; give one with --patch, or patch=")
    size = trial.per_axis(points.size or trial.own_size, 1)
    return trial.profile(replace(points, size=size), size)


class Trial:
    """The first calls of a model that gives rows. `sample` is `(C, *size)`, normalised and finite."""

    gives_maps = False

    def __init__(self, ensemble: Ensemble, sample: np.ndarray, depth_axis: int, tiling: Tiling) -> None:
        self.ensemble, self.sample = ensemble, sample
        self.rank, signature = sample.ndim - 1, ensemble.signature
        self.sliced = depth_axis if _is_sliced(tiling, self.rank, signature.rank, depth_axis) else None
        self.axes = [axis for axis in range(self.rank) if axis != self.sliced]
        """The volume's axes that the model sees."""
        if signature.channels not in (None, len(sample)):
            raise InputError(
                f"the model takes {signature.channels} channels, and the volume has {len(sample)}"
            )
        if signature.size and len(signature.size) != len(self.axes):
            raise InputError(
                f"the model takes {len(signature.size)}-D input; give a size with that many numbers"
            )
        self.stated = self.per_axis(signature.size or (None,) * len(self.axes), None)
        """The lengths that the model fixes, and None for the others."""
        self.own_size = self.per_axis(self.stated, 1) if all(signature.size or [None]) else None

    def profile(self, tiling: Tiling, size: tuple[int, ...]) -> ModelProfile:
        """Call the model on inputs of this size."""
        ensemble = self.ensemble
        self._check_size(size)
        batch, outputs = self._first_call(size)
        heads, crop = self._heads_and_crop(size, {key: tuple(v.shape[1:]) for key, v in outputs.items()})
        dtypes = map(ensemble.arrays.xp.result_type, outputs.values())
        whole = tuple(_WHOLE.get(dtype.kind, dtype.name) for dtype in dtypes)
        integral = [self._is_integral(value) for value in outputs.values()]
        first = tuple(summary(ensemble, value) for value in outputs.values())
        del outputs
        is_random, alone = self._what_changes(first, batch)
        low, high = float(self.sample.min()), float(self.sample.max())
        reference = Reference(
            tuple(batch.shape[1:]), self.sliced, low, high if high > low else low + (abs(low) or 1)
        )
        if isinstance(tiling, Windows) and any(integral) and not ensemble.options.activation:
            labels = zip(whole, integral, self._labels_in(reference, len(whole)), strict=True)
            whole = tuple(dtype or ("float32" if real and noisy else None) for dtype, real, noisy in labels)
        working, elements = ensemble.working_memory(
            batch if self.sliced is None else batch.squeeze(2 + self.sliced)
        )
        voxels = math.prod(size) * (ensemble.signature.batch or 1)
        return ModelProfile(
            tiling,
            len(self.sample),
            self.sliced,
            heads,
            crop,
            voxel_bytes=working // voxels,
            budget=ensemble.arrays.budget(),
            on_gpu=ensemble.arrays.is_gpu,
            seam_budget=ensemble.arrays.seam_budget(),
            voxel_elements=ceil_div(elements, voxels),
            batch=1 if alone else ensemble.signature.batch,
            passes=ensemble.passes(len(self.axes)),
            whole=whole if any(whole) else (),
            is_random=is_random,
            reference=None if is_random else reference.taken(ensemble),
        )

    def _is_integral(self, output: Any) -> bool:
        """From 128 on, half precision has little else."""
        most = 2**22 if self.ensemble.options.precision == "fp32" else 128
        floats = self.ensemble.kind(output) == "f"
        return floats and bool(
            (self.ensemble.arrays.xp.rint(output) == output).all() & (abs(output) < most).all()
        )

    def _labels_in(self, reference: Reference, count: int) -> list[bool]:
        """Which outputs are labels cast to floats: even noise gives several whole numbers."""
        with suppress(Exception):  # a model may refuse such values
            outputs = call(
                self.ensemble, self.ensemble.arrays.xp.asarray(reference.sample()[None]), self.sliced
            )
            return [self._is_integral(each) and bool(each.min() < each.max()) for each in outputs.values()]
        return [False] * count

    def _what_changes(self, first: Any, batch: Any) -> tuple[bool, bool]:
        """Whether the model is random, and whether each input needs a batch to itself, as for `x.mean()`."""
        ensemble = self.ensemble

        def beside(*others: Any) -> Any:
            joined = ensemble.arrays.xp.concatenate([batch, *others])
            outputs = call(ensemble, joined, self.sliced, maps=self.gives_maps)
            return tuple(summary(ensemble, value[:1]) for value in outputs.values())

        paired, most = None, (GPU if ensemble.arrays.is_gpu else CPU).batch_voxels
        if ensemble.signature.batch != 1 and 2 * math.prod(batch.shape[2:]) <= most:
            with suppress(Exception):  # a model may refuse such values
                paired = beside(batch + 4 * (batch - batch.mean()) + (batch.std() or 1))
        if paired and same_outputs(first, paired):
            return False, False
        if not same_outputs(first, beside()):
            return True, False
        # A larger batch alone may change the rounding.
        return False, paired is not None and not same_outputs(paired, beside(batch))

    def per_axis(self, value: Any, depth: Any) -> tuple[Any, ...]:
        return per_axis(value, depth, self.rank, self.sliced)

    def shown(self, size: tuple[Any, ...]) -> str:
        return "×".join(str(size[axis]) for axis in self.axes)

    def _heads_and_crop(self, size: tuple[int, ...], shapes: dict[Key, tuple[int, ...]]) -> tuple[Any, Any]:
        return tuple(shapes.items()), (0,) * self.rank

    def _check_size(self, size: tuple[int, ...]) -> None:
        if any(stated not in (None, length) for stated, length in zip(self.stated, size, strict=True)):
            fixed = self.shown(tuple(length or "any" for length in self.stated))
            raise InputError(f"the model's input is fixed at {fixed}, so it can't take {self.shown(size)}")
        needed = 4 * len(self.sample) * math.prod(size)
        if 8 * needed > memory_limit():
            raise InputError(f"one input of {self.shown(size)} is {bytes_text(needed)}; give a smaller size")

    def _first_call(self, size: tuple[int, ...]) -> tuple[Any, dict[Key, Any]]:
        """A second try has constant values: if the sample's are the cause, the run will name their place."""
        xp, errors = self.ensemble.arrays.xp, []
        for constant in (False, True):
            sample = np.full_like(self.sample, np.median(self.sample)) if constant else self.sample
            batch = xp.asarray(fill(sample, size)[None])
            try:
                outputs = call(self.ensemble, xp.copy(batch, "C"), self.sliced, maps=self.gives_maps)
            except InputError:
                raise
            except Exception as error:
                errors.append(error)
            else:
                self.sample = sample
                return batch, outputs
        raise self._refusal(errors[0], size)

    def _refusal(self, error: Exception, size: tuple[int, ...]) -> Exception:
        given = f"an input of {self.shown(size)} with {counted(len(self.sample), 'channels')}"
        if is_out_of_memory(error):
            self.ensemble.release()
            return InputError(f"memory runs out on {given}; give a smaller size")
        failure = Failure.of(error, f"the model failed in a trial on {given}")
        if failure.spoils_worker or not isinstance(error, self.ensemble.input_errors):
            return ModelFailure(failure)
        # TorchScript puts its own traceback before the cause, and Chainer its details after it.
        lines = [line.strip() for line in f"{type(error).__name__}: {error}".splitlines() if line.strip()]
        cause, frame = " ".join(lines[-2:])[-400:].rstrip(".:"), traceback.extract_tb(error.__traceback__)[-1]
        reason = f"the model doesn't take {given}: {cause} ({Path(frame.filename).name}, line {frame.lineno})"
        return ModelFailure(replace(failure, reason=reason), unsuited=True)


def per_axis(value: Any, depth: Any, rank: int, sliced: int | None) -> tuple[Any, ...]:
    """One number for each axis of the volume, with `depth` for that of the slices."""
    numbers = list(value) if isinstance(value, tuple | list) else [value] * rank
    if sliced is not None:
        numbers[sliced : sliced + (len(numbers) == rank)] = [depth]
    if len(numbers) != rank:
        raise InputError(f"{value} doesn't have a number for each of the volume's {rank} axes")
    return tuple(numbers)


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

"""Calls a model batch by batch. It backs off when memory runs out, and names what it fails on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from gpujobs.errors import GpujobsError, InputError
from gpujobs.kernels.ensemble import Ensemble, Key
from gpujobs.kernels.frameworks.predictor import check_whole, is_out_of_memory
from gpujobs.scheduler.workers.failures import Failure

Item = TypeVar("Item")
Head = tuple[Key, tuple[int, ...]]
"""One output: its key, and `(K,)` for a map or else the shape of a row."""
_NEARLY_FULL = 0.75
"""From this share on a batch is filled up, to have the one shape that is compiled or captured."""
_TILES_DIFFER = "tiles differ in size, so they run without torch.compile and CUDA graphs; those need --window"


class ModelFailure(GpujobsError):
    """Carries the model's own exception to the caller, with the place where it was raised."""

    def __init__(self, failure: Failure, unsuited: bool = False) -> None:
        super().__init__(failure, unsuited)
        self.failure = failure
        self.unsuited = unsuited
        """The model refused the size or the channels of its input."""

    def __str__(self) -> str:
        return self.failure.reason


@dataclass(frozen=True)
class BatchSpec:
    size: int
    heads: tuple[Head, ...]
    sliced: int | None
    """The axis of length one that a 2-D model doesn't get."""
    crop: tuple[int, ...] | None
    """What maps lack of their input at each side. None if the outputs are rows."""
    uniform: bool = True
    """All items have one size."""


@dataclass(frozen=True)
class ItemSource(Generic[Item]):
    """How to get and name one kind of item: a window, a tile or a patch."""

    gather: Callable[[Sequence[Item]], Any]
    """Makes a new `(N, C, *size)` array."""
    name: Callable[[Item], str]
    halves: Callable[[Item], list[Item]] = lambda _: []
    """Gives smaller items with the same result, if there are any."""
    needed: Callable[[Item], bool] = lambda _: True
    """A batch without such an item is left out. The others stay as they are, and so do their last bits."""


class BatchRunner:
    def __init__(
        self, ensemble: Ensemble, drain: Callable[[], bool] = bool, spill: Callable[[], bool] = bool
    ) -> None:
        """`drain` waits for what is on its way off the device, and `spill` moves what stays to the host.

        Each says whether that may have freed anything.
        """
        self.ensemble, self._drain, self._spill = ensemble, drain, spill
        self.notes = list(ensemble.notes)
        self._fixes_shapes = ensemble.options.compile or ensemble.options.cuda_graphs
        self._most_voxels: int | None = None
        self._largest = (1, 1)
        """The largest batch since the last retreat, and the voxels of each of its items."""

    def run(
        self, spec: BatchSpec, source: ItemSource[Item], items: Sequence[Item], voxels: int
    ) -> Iterator[tuple[Sequence[Item], list[Any]]]:
        """Batches of items that have `voxels` each, and every head's output for them."""
        if self._fixes_shapes and not spec.uniform:
            self.notes.append(_TILES_DIFFER)
        start = 0
        while start < len(items):
            count = spec.size if self._most_voxels is None else max(1, self._most_voxels // voxels)
            batch = items[start : start + min(count, spec.size)]
            if not any(map(source.needed, batch)):
                start += len(batch)
                continue
            self._largest = max(self._largest, (len(batch), voxels))
            outputs = self._attempt(spec, source, batch)
            if not isinstance(outputs, Failure):
                yield batch, outputs
                del outputs
            elif self._drain() or self._halve(len(batch), voxels) or self._make_room():
                continue
            elif halves := source.halves(batch[0]):
                self._back_off("tiles are being split")
                for half in halves:
                    yield from self.run(spec, source, [half], voxels)
            else:
                raise ModelFailure(outputs)
            start += len(batch)

    def retrying(self, step: Callable[[], Item]) -> Item:
        """Back off likewise for a step around the model's calls. It must be safe to repeat."""
        while True:
            try:
                return step()
            except Exception as error:
                if isinstance(error, GpujobsError) or not is_out_of_memory(error):
                    raise
                failure = Failure.of(error, "memory ran out for a block's values, even with a batch of one")
            if not (self._drain() or self._make_room() or self._halve(*self._largest)):
                raise ModelFailure(failure)

    def _halve(self, count: int, voxels: int) -> bool:
        if count > 1:
            self._most_voxels, self._largest = count // 2 * voxels, (count // 2, voxels)
            self._back_off(f"the batch size is now {count // 2}")
        return count > 1

    def _make_room(self) -> bool:
        if spilled := self._spill():
            self.ensemble.release()
            self.notes.append("a GPU's memory ran out, so its sums now wait on the host, which is slower")
        return spilled

    def _back_off(self, remedy: str) -> None:
        self.ensemble.release()
        self.notes.append(f"memory ran out, so {remedy}; the result's last bits may differ between runs")

    def _attempt(
        self, spec: BatchSpec, source: ItemSource[Item], batch: Sequence[Item]
    ) -> list[Any] | Failure:
        """A failure is returned only if memory ran out. Unlike the exception, it holds no array."""
        try:
            return self._call(spec, source.gather(batch))
        except InputError as error:
            raise InputError(f"{error} (at {source.name(batch[0])})") from None
        except Exception as error:
            if is_out_of_memory(error):
                place = source.name(batch[0])
                return Failure.of(error, f"the model ran out of memory, even with a batch of one, on {place}")
            place = source.name(batch[0]) if len(batch) == 1 else self._failing_item(spec, source, batch)
            raise ModelFailure(Failure.of(error, f"the model failed on {place}")) from None

    def _failing_item(self, spec: BatchSpec, source: ItemSource[Item], batch: Sequence[Item]) -> str:
        for item in batch:
            try:
                self._call(spec, source.gather([item]))
            except Exception:
                return source.name(item)
        return f"a batch of {len(batch)}, beginning with {source.name(batch[0])}"

    def _call(self, spec: BatchSpec, batch: Any) -> list[Any]:
        if self.ensemble.signature.whole:
            check_whole(batch, self.ensemble.signature.whole)
        tail = tuple(batch.shape[2 + axis] - 2 * crop for axis, crop in enumerate(spec.crop or ()))
        outputs = self._outputs(spec, batch, maps=bool(tail))
        found = {key: tuple(value.shape[1:]) for key, value in outputs.items()}
        expected = {key: shape + tail for key, shape in spec.heads}
        if found != expected:
            shown = [shapes.get(None, shapes) for shapes in (found, expected)]
            raise InputError(
                f"for an input of {tuple(batch.shape[1:])} the model gave {shown[0]}, not {shown[1]}; "
                "give a size, or an --align, that suits its strides"
            )
        return [outputs[key] for key in expected]

    def _outputs(self, spec: BatchSpec, batch: Any, *, maps: bool) -> dict[Key, Any]:
        count, may_fill = len(batch), self._fixes_shapes and self._most_voxels is None
        recurs = may_fill and spec.uniform and count >= _NEARLY_FULL * spec.size
        if recurs and count < spec.size:
            batch = self.ensemble.arrays.xp.concatenate([batch, batch[: spec.size - count]])
        with self.ensemble.recurring(recurs):
            outputs = call(self.ensemble, batch, spec.sliced, maps=maps)
        return {key: value[:count] for key, value in outputs.items()}


def call(ensemble: Ensemble, batch: Any, sliced: int | None, *, maps: bool = True) -> dict[Key, Any]:
    """The model's outputs for a batch in the volume's rank. Maps come back in it, on the input's grid."""
    if sliced is not None:
        batch = batch.squeeze(2 + sliced)
    ndim, outputs = batch.ndim, ensemble(batch, maps=maps)
    if not maps:
        return outputs
    return {key: _as_map(ensemble, value, ndim, sliced) for key, value in outputs.items()}


def _as_map(ensemble: Ensemble, value: Any, ndim: int, sliced: int | None) -> Any:
    if value.ndim not in (ndim - 1, ndim):
        raise InputError(
            f"the model gives {tuple(value.shape[1:])} for each input, which is no map of it. "
            "For a classifier give positions (--positions, or Points); of several outputs choose one"
        )
    value = value if value.ndim == ndim else value[:, None]
    for axis in range(2, ndim) if ensemble.options.downscale > 1 else ():
        value = ensemble.arrays.xp.repeat(value, ensemble.options.downscale, axis)
    return value if sliced is None else ensemble.arrays.xp.expand_dims(value, 2 + sliced)


def has_missing(xp: Any, values: Any) -> bool:
    """Whether any is NaN or infinite. A sum is the quickest look, but may overflow by itself."""
    with np.errstate(all="ignore"):
        return not bool(xp.isfinite(values.sum())) and not bool(xp.isfinite(values).all())


def check_finite(
    ensemble: Ensemble, values: Any, inputs: Any, name: Callable[[tuple[int, ...]], str]
) -> None:
    """Refuse NaN, and an overflow in half precision or before softmax, unless the input had such values."""
    arrays, half = ensemble.arrays, ensemble.options.precision != "fp32"
    largest = float(values.max())  # NaN if any is
    overflow = largest == np.inf and (half or ensemble.options.activation == "softmax")
    if largest == largest and not overflow and not (half and float(values.min()) == -np.inf):
        return
    if bool(arrays.xp.isfinite(inputs).all()):
        values = arrays.download(values)
        bad = ~np.isfinite(values) if half else values == np.inf if overflow else np.isnan(values)
        place = name(tuple(map(int, np.unravel_index(bad.argmax(), bad.shape))))
        advice = f" or infinity; {ensemble.options.precision} may be too narrow for it" if half else ""
        what = "infinity, whose softmax is NaN" if overflow and not half else f"NaN{advice}"
        raise ModelFailure(Failure(f"at {place} the model turned finite input into {what}"))

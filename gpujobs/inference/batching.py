"""Calling the network batch by batch: it backs off when memory runs out, and names what it fails on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gpujobs.errors import GpujobsError, InputError
from gpujobs.inference.planning.layout import Layout
from gpujobs.kernels.ensemble import Ensemble, Key, is_out_of_memory
from gpujobs.scheduler.workers.failures import Failure

Item = TypeVar("Item")


class ModelFailure(GpujobsError):
    """Carries the model's own exception to the caller, with the place where it was raised."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        return self.failure.reason


@dataclass(frozen=True)
class Feed(Generic[Item]):
    """How to treat one kind of item: a window, a tile or a patch."""

    gather: Callable[[Sequence[Item]], Any]
    """A new `(N, C, *size)` array."""
    name: Callable[[Item], str]
    halves: Callable[[Item], list[Item]] = lambda _: []
    """Smaller items with the same result, if there are any."""


class Batcher:
    def __init__(self, network: Ensemble) -> None:
        self.network = network
        self.notes: list[str] = []
        self._most_voxels: int | None = None

    def run(
        self, layout: Layout, feed: Feed[Item], items: Sequence[Item], voxels: int
    ) -> Iterator[tuple[Sequence[Item], list[Any]]]:
        """Batches of items that have `voxels` each, and every head's output for them."""
        start = 0
        while start < len(items):
            count = layout.batch if self._most_voxels is None else max(1, self._most_voxels // voxels)
            batch = items[start : start + min(count, layout.batch)]
            outputs = self._attempt(layout, feed, batch)
            if outputs is not None:
                yield batch, outputs
                del outputs
            elif len(batch) > 1:
                self._most_voxels = len(batch) // 2 * voxels
                self._back_off(f"the batch size is now {len(batch) // 2}")
                continue
            else:
                self._back_off("tiles are being split")
                for half in feed.halves(batch[0]):
                    yield from self.run(layout, feed, [half], voxels)
            start += len(batch)

    def _back_off(self, remedy: str) -> None:
        self.network.release()
        self.notes.append(f"memory ran out, so {remedy}; the result's last bits may differ between runs")

    def _attempt(self, layout: Layout, feed: Feed[Item], batch: Sequence[Item]) -> list[Any] | None:
        """None if memory ran out and something smaller can be tried."""
        try:
            return self._call(layout, feed.gather(batch))
        except InputError as error:
            raise InputError(f"{error} (at {feed.name(batch[0])})") from None
        except Exception as error:
            exhausted = is_out_of_memory(error)
            if exhausted and (len(batch) > 1 or feed.halves(batch[0])):
                return None
            place = feed.name(batch[0]) if len(batch) == 1 else self._culprit(layout, feed, batch)
            what = "ran out of memory, even with a batch of one," if exhausted else "failed"
            raise ModelFailure(Failure.of(error, f"the model {what} on {place}")) from None

    def _culprit(self, layout: Layout, feed: Feed[Item], batch: Sequence[Item]) -> str:
        for item in batch:
            try:
                self._call(layout, feed.gather([item]))
            except Exception:
                return feed.name(item)
        return f"a batch of {len(batch)}, beginning with {feed.name(batch[0])}"

    def _call(self, layout: Layout, batch: Any) -> list[Any]:
        size = tuple(n - 2 * crop for n, crop in zip(batch.shape[2:], layout.crop, strict=True))
        tail = size if layout.method != "points" else ()
        outputs = call(self.network, batch, layout.sliced, maps=bool(tail))
        found = {key: tuple(value.shape[1:]) for key, value in outputs.items()}
        expected = {key: shape + tail for key, shape in layout.heads}
        if found != expected:
            shown = [shapes.get(None, shapes) for shapes in (found, expected)]
            raise InputError(
                f"for an input of {tuple(batch.shape[1:])} the model gave {shown[0]}, not {shown[1]}; "
                "give a size, or an --align, that suits its strides"
            )
        return [outputs[key] for key in expected]


def call(network: Ensemble, batch: Any, sliced: int | None, *, maps: bool = True) -> dict[Key, Any]:
    """The network's outputs for a batch in the volume's rank. Maps come back in it, on the input's grid."""
    if sliced is not None:
        batch = batch.squeeze(2 + sliced)
    ndim, outputs = batch.ndim, network(batch)
    return {key: _as_map(network, value, ndim, sliced) for key, value in outputs.items()} if maps else outputs


def _as_map(network: Ensemble, value: Any, ndim: int, sliced: int | None) -> Any:
    if value.ndim not in (ndim - 1, ndim):
        raise InputError(
            f"the model gives {tuple(value.shape[1:])} for each input, which is no map of it. "
            "For a classifier give positions (--positions, or Points); of several outputs choose one"
        )
    value = value if value.ndim == ndim else value[:, None]
    for axis in range(2, ndim) if network.options.downscale > 1 else ():
        value = value.repeat(network.options.downscale, axis)
    return value if sliced is None else network.backend.xp.expand_dims(value, 2 + sliced)


def check_finite(network: Ensemble, values: Any, inputs: Any, name: Callable[[tuple[int, ...]], str]) -> None:
    """Refuse NaN, and an overflow in half precision or before softmax, unless the input had such values."""
    xp, half = network.backend.xp, network.options.precision != "fp32"
    largest = float(values.max())  # NaN if any is
    overflow = largest == xp.inf and (half or network.options.activation == "softmax")
    if largest == largest and not overflow and not (half and float(values.min()) == -xp.inf):
        return
    if bool(xp.isfinite(inputs).all()):
        bad = ~xp.isfinite(values) if half else values == xp.inf if overflow else xp.isnan(values)
        place = name(tuple(int(index[0]) for index in xp.nonzero(bad)))
        advice = f" or infinity; {network.options.precision} may be too narrow for it" if half else ""
        what = "infinity, whose softmax is NaN" if overflow and not half else f"NaN{advice}"
        raise ModelFailure(Failure(f"at {place} the model turned finite input into {what}"))

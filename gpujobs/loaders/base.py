"""What all minibatch loaders share: batch i of an epoch is a pure function of (seed, epoch, i)."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gpujobs.errors import InputError, whole_number
from gpujobs.loaders.randomness import RandomStream, generator
from gpujobs.loaders.unfinished import unfinished
from gpujobs.scheduler.seeding import with_seeded_globals

Augment = Callable[..., Any]
Make = TypeVar("Make", bound=Callable[..., Any])


def draws_only_from_rng(make: Make) -> Make:
    """Marks a `make` that leaves the global generators alone. A subclass's own `make` is unmarked again."""
    vars(make)["draws_only_from_rng"] = True
    return make


class Loader(ABC):
    """The base of the loaders. A subclass gives `__len__`, the batches in an epoch, and `make`.

    `augment(x, y)` returns one sample changed, or `augment(x)` where there are no targets. It also gets
    `rng=`, a NumPy generator, if it has a parameter of that name. A list of them is applied in turn.
    """

    seed: int = 0
    _augments: Sequence[tuple[Augment, bool]] = ()

    def __init__(self, *, seed: int = 0, augment: Augment | Sequence[Augment] | None = None) -> None:
        self.seed = whole_number("seed", seed, least=0)
        steps = augment if isinstance(augment, Sequence) else [] if augment is None else [augment]
        self._augments = [(step, _takes_rng(step)) for step in steps]

    @abstractmethod
    def __len__(self) -> int:
        """The number of batches in an epoch."""

    @abstractmethod
    def make(self, epoch: int, index: int, rng: np.random.Generator) -> Any:
        """Batch `index` of `epoch` before augmentation, in arrays of its own. `rng` is this batch's."""

    def get(self, epoch: int = 0, start: int = 0) -> "Epoch":
        """The batches of an epoch, from number `start` on. Those before it are never made."""
        return Epoch(self.batch, *epoch_range(epoch, start, len(self)))

    def batch(self, epoch: int, index: int) -> Any:
        """One batch, the same whichever process asks and whatever it made before."""
        return self._build_batch(epoch, index, finished=True)

    def _unfinished_batch(self, epoch: int, index: int) -> Any:
        """The same, or an `Unfinished` that gives it. A subclass's own `batch` must see the finished one."""
        if getattr(self.batch, "__func__", None) is not Loader.batch:
            return self.batch(epoch, index)
        return self._build_batch(epoch, index, finished=False)

    def _build_batch(self, epoch: int, index: int, finished: bool) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(f"an epoch has {len(self)} batches, so there is no batch {index}")

        def build() -> Any:
            rng = generator(self.seed, RandomStream.BATCH, epoch, index)
            batch = self.make(epoch, index, rng)
            if not self._augments:
                return batch
            left = None if finished else unfinished(batch, [step for step, _ in self._augments], rng)
            return left or self._augmented(batch, rng)

        # Seeding takes longer than a small batch does, and only users' code draws from the globals.
        needs_seeding = self._augments or not hasattr(self.make, "draws_only_from_rng")
        return with_seeded_globals(build, self.seed, epoch, index) if needs_seeding else build()

    def _augmented(self, batch: Any, rng: np.random.Generator) -> Any:
        labelled = isinstance(batch, tuple)
        samples = []
        for sample in unstack(batch):
            for step, takes_rng in self._augments:
                sample = step(*(sample if labelled else [sample]), **({"rng": rng} if takes_rng else {}))
                if sample is None or labelled != isinstance(sample, tuple | list):
                    wanted = "(x, y)" if labelled else "x"
                    raise InputError(f"augment must return {wanted}, not {type(sample).__name__}")
            samples.append(sample)
        return stack(samples)


@dataclass(frozen=True)
class Epoch:
    """The batches of one epoch, made as they are asked for."""

    batch: Callable[[int, int], Any]
    number: int
    indices: range

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Any]:
        return (self.batch(self.number, index) for index in self.indices)


def make_numbered(batch: Callable[[int, int], Any], numbers: tuple[int, int]) -> Any:
    return batch(*numbers)


def epoch_range(epoch: int, start: int, length: int) -> tuple[int, range]:
    """`get`'s arguments, checked: the epoch, and the numbers of the batches to make."""
    return whole_number("epoch", epoch, least=0), range(whole_number("start", start, least=0), length)


def unstack(batch: Any) -> list[Any]:
    """A batch's samples. Tuples stay tuples."""
    return list(zip(*map(unstack, batch), strict=True)) if isinstance(batch, tuple) else list(batch)


def stack(samples: Sequence[Any]) -> Any:
    """The reverse of `unstack`."""
    if isinstance(samples[0], tuple | list):
        return tuple(stack(part) for part in zip(*samples, strict=True))
    arrays = [np.asarray(sample) for sample in samples]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise InputError(f"the samples of a batch must have one shape; crop or pad {sorted(shapes)[:3]}")
    return np.ascontiguousarray(np.stack(arrays))


def _takes_rng(step: Augment) -> bool:
    if not callable(step):
        raise InputError(f"augment must be a function of one sample, or a list of them, not {step!r}")
    try:
        return "rng" in inspect.signature(step).parameters
    except ValueError:  # a built-in that doesn't tell
        return False

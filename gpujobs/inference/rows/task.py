"""What is done to the rows, and how they are cut."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpujobs.errors import InputError, check_function, check_positive, whole_number

BATCH_SIZE = 32
SORTED_BATCHES = 16
"""A sorted stretch has the rows of so many full batches."""


@dataclass(frozen=True)
class Layout:
    """All that decides which rows share a batch."""

    batch_size: int
    stretch: int
    batch_length: float | None = None

    @classmethod
    def of(cls, batch_size: int, is_sorted: bool, batch_length: float | None = None) -> "Layout":
        return cls(batch_size, batch_size * (SORTED_BATCHES if is_sorted else 1), batch_length)

    def batches(self, indices: Sequence[int], lengths: Sequence[Any] | None) -> list[list[int]]:
        """The longest rows come first, so that the memory for the others is there already."""
        order = range(len(indices))
        batches: list[list[int]] = []
        room = 0
        for place in order if lengths is None else sorted(order, key=lengths.__getitem__, reverse=True):
            if not room:
                batches.append([])
                room = self.batch_size
                if lengths is not None and self.batch_length and lengths[place] > 0:
                    room = max(1, min(room, int(self.batch_length // lengths[place])))
            batches[-1].append(indices[place])
            room -= 1
        return batches


@dataclass(frozen=True)
class Task:
    f: Callable[..., Any]
    setup: Callable[..., Any] | None = None
    prepare: Callable[..., Any] | None = None
    sort_by: Callable[..., Any] | None = None
    batch_size: int | None = None
    batch_length: float | None = None
    keep: tuple[str, ...] = ()
    seed: int | None = None
    default_sizes: tuple[tuple[int, float | None], ...] = ((BATCH_SIZE, None),) * 2
    """The batch size and length on CPUs, and on GPUs."""
    key: Any = None
    """Plain values that stand for the functions where those are ours, so that an upgrade restarts no run."""

    def __post_init__(self) -> None:
        check_function("f", self.f)
        for name in ("setup", "prepare", "sort_by"):
            if getattr(self, name) is not None:
                check_function(name, getattr(self, name))
        for name, least in (("batch_size", 1), ("seed", 0)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        check_positive("batch_length", self.batch_length)
        if self.batch_length and not self.sort_by:
            raise InputError("batch_length needs sort_by, which tells a row's length")

    def layout(self, on_gpu: bool) -> Layout:
        size, length = (self.batch_size, None) if self.batch_size else self.default_sizes[on_gpu]
        return Layout.of(size, self.sort_by is not None, self.batch_length or length)

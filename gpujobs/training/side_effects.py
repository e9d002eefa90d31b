"""What a forward pass changes besides buffers. It is undone after each piece, and done once for the batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gpujobs.training import changes
from gpujobs.training.changes import Path
from gpujobs.training.messages import ReplicaSpec
from gpujobs.training.snapshot import Snapshot


class Effects(NamedTuple):
    samples: int
    numbers: dict[Path, tuple[Any, Any]]
    """Python numbers, such as a count of steps, before and after the piece."""
    edits: Any
    """What `Learner.take_edits` gave."""
    kept: Path
    """Leads to something else that the replica's first piece left: in the model if any, else in the loss."""


class SideEffects:
    """The numbers that it follows are those that a replica's first piece changes."""

    def __init__(self, spec: ReplicaSpec) -> None:
        self._learner, self._roots = spec.learner, {"model": spec.learner.model, "loss": spec.loss}
        self.start: Snapshot | None = None
        """During the replica's first step: how it began."""
        self._surveyed, self._kept = False, Path()
        self._paths: set[Path] = set()
        self._count_samples: set[Path] = set()
        self._before: dict[Path, Any] = {}
        self.note = ""

    def __bool__(self) -> bool:
        """Whether there are any. After a step, all the ranks agree on that."""
        return bool(self._paths) or self._learner.edits_itself()

    def numbers(self) -> dict[Path, Any]:
        return {path: changes.read(path, self._roots, self._learner) for path in self._paths}

    def set_numbers(self, numbers: dict[Path, Any]) -> None:
        self._paths |= numbers.keys()
        changes.restore(numbers, self._roots, self._learner)

    def snapshot(self) -> Snapshot:
        return Snapshot(self._roots, self._learner)

    def begin(self, training: bool) -> None:
        """Before a batch's pieces."""
        self.start = self.snapshot() if training and not self._surveyed else None
        self._before = self.numbers()
        self._learner.watch_edits()

    def take(self, samples: int) -> Effects:
        """What a piece has changed, which is then put back."""
        if self.start and not self._surveyed:
            start = self.start.found
            found = changes.changed_numbers(start, changes.survey(self._roots, self._learner))
            old = {path: start[path].value for path in found if path in start}
            # A flag may mark work that is done once, and can't be undone.
            self._before |= {p: v for p, v in old.items() if _is_number(v) and _is_number(found[p])}
            self._paths |= self._before.keys()
            self._surveyed, self._kept = (
                True,
                max(self.start.changed(), key=lambda path: path[0] == "model", default=()),
            )
        numbers = {path: (self._before[path], now) for path, now in self.numbers().items()}
        self.set_numbers(self._before)
        return Effects(samples, numbers, self._learner.take_edits(), self._kept)

    def apply(self, pieces: Sequence[Effects]) -> None:
        for piece in pieces:
            self._learner.put_edits(piece.edits)
        self.set_numbers({path: self._combined(path, pieces) for path in pieces[0].numbers})

    def _combined(self, path: Path, pieces: Sequence[Effects]) -> Any:
        before, first = pieces[0].numbers[path]
        values = [(piece.numbers.get(path, (before, before))[1], piece.samples) for piece in pieces]
        total = sum(piece.samples for piece in pieces)
        if len(pieces) == 1 or not all(_is_number(value) for value in (before, *(v for v, _ in values))):
            return first
        # A piece of one sample doesn't tell a count of samples from a count of steps.
        telling = total > len(pieces) or path in self._count_samples
        if telling and all(value == before + samples for value, samples in values):
            self._count_samples.add(path)
            return before + total
        if all(value == first for value, _ in values) or all(value == samples for value, samples in values):
            return first
        if any(isinstance(value, float) for value, _ in values):  # as for a buffer that is a running mean
            return sum(value * samples for value, samples in values) / total
        self.note = f"{changes.spelt(path)} follows only each batch's first piece; make it a buffer"
        return first


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)

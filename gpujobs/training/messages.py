"""What travels between the training loop and the replicas."""

import pickle
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from gpujobs.devices import Device
from gpujobs.errors import InputError, check_function, check_positive, whole_number
from gpujobs.kernels.frameworks.late import Late
from gpujobs.kernels.frameworks.learner import Learner
from gpujobs.kernels.frameworks.losses import Loss
from gpujobs.kernels.frameworks.trainable import Settings
from gpujobs.log.checkpoint import other_base
from gpujobs.training import changes as changed_values
from gpujobs.training.batches import Batch, Piece, parse, takes_extra
from gpujobs.training.factories import ModelFactory
from gpujobs.training.keyword_batches import KeywordUse, keywords_of
from gpujobs.training.metrics import Scores

STRATEGIES = ("sync", "average", "async")

State = dict[str, Any]
"""A replica's weights and optimizer state, as NumPy arrays and plain values."""


@dataclass(frozen=True)
class ReplicaSpec:
    """All that a replica is made from. It is pickled as one, so a loss may refer to the model."""

    learner: Learner
    loss: Loss | None = None
    penalty: Callable[[Any], Any] | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """Functions, and None for each metric that only the caller computes."""
    strategy: str = "sync"
    sync_every: int = 1
    microbatch: int | None = None
    clip_norm: float | None = None
    precision: str = "fp32"
    seed: int = 0
    on_start: Callable[..., Any] | None = None
    on_batch: Callable[..., Any] | None = None
    loss_on: str | None = None
    has_callback: bool = False
    changes: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    """The values that have changed during the run, by their paths from `roots`."""
    factory: ModelFactory | None = None

    @property
    def functions(self) -> list[Any]:
        return [self.loss, self.penalty, self.on_batch]

    @property
    def parts(self) -> dict[str, Any]:
        return {
            "model": self.learner.model,
            "loss": self.loss,
            "penalty": self.penalty,
            "metrics": self.metrics,
        }

    @property
    def roots(self) -> dict[str, Any]:
        """Where the paths in `changes` begin."""
        return self.parts | {"optimizer": self.learner.optimizer_attributes()}

    def parser(self) -> Callable[[Any], Batch]:
        """For a loader's batches."""
        with_extra = takes_extra(self.loss) or any(map(takes_extra, self.metrics.values()))
        use = KeywordUse(keywords_of(self.learner.model), self.loss is not None, with_extra)
        return partial(parse, to_host=self.learner.to_host, use=use)

    def __post_init__(self) -> None:
        for name in ("loss", "penalty", "on_start", "on_batch"):
            if getattr(self, name) is not None:
                check_function(name, getattr(self, name), classes=False)
        for name, choices in (("strategy", STRATEGIES), ("precision", self.learner.PRECISIONS)):
            if getattr(self, name) not in choices:
                raise InputError(
                    f"{name} must be one of {', '.join(choices)} here, not {getattr(self, name)!r}"
                )
        if self.loss_on not in (None, "batch", "pieces"):
            raise InputError(f"loss_on must be 'batch', 'pieces' or None, not {self.loss_on!r}")
        if self.microbatch is not None:
            whole_number("microbatch", self.microbatch)
        check_positive("clip_norm", self.clip_norm)
        self.learner.take_stock(self.functions)
        self.learner.check(self.functions)
        if self.factory:
            self.factory.frozen = self.learner.digests(set(self.learner.frozen_keys()))

    def pack(self) -> "PackedSpec":
        learner, factory = self.learner, self.factory
        try:
            if factory is None:
                return PackedSpec(type(learner), learner.dumps(self))
            base = learner.unchanged(factory.frozen)
            state = {} if factory.outdated else learner.state(base)
            data = learner.dumps_around((self, base, state), base if factory.outdated else None)
            return PackedSpec(type(learner), data, learner.dumps(factory))
        except (pickle.PickleError, TypeError, RuntimeError) as error:
            raise InputError(f"the model, loss or metrics can't be sent to the workers: {error}") from error


@dataclass(frozen=True)
class PackedSpec:
    kind: type[Learner]
    data: bytes
    factory: bytes | None = None

    def unpack(self, device: Device) -> ReplicaSpec:
        if self.factory is None:
            return self.kind.loads(self.data, device)
        model = self.kind.loads(self.factory, Device()).build()
        spec, base, state = self.kind.loads_around(self.data, model, device)
        if difference := other_base(base, spec.learner.digests(base)):
            raise InputError(
                f"the factory gives a worker other frozen weights than it gave here ({difference}); "
                "it must build the same model each time"
            )
        if state:  # the model is as it was before the run
            of_model = {path: value for path, value in spec.changes.items() if path[0] == "model"}
            changed_values.restore(of_model, spec.roots, spec.learner)
            spec.learner.load_state(state)
        return spec


@dataclass(frozen=True)
class Step:
    """Make one update. A rank's copy of this message holds only its own pieces."""

    index: int
    pieces: list[Piece]
    piece_count: int
    settings: Settings
    rate_factor: float = 1.0
    loading: float = 0.0
    """The seconds that the loader took over this batch."""


@dataclass(frozen=True)
class Score:
    """Evaluate the model on these pieces."""

    pieces: list[Piece]
    loading: float = 0.0
    try_loss: bool = False
    """Whether the replicas have yet to train on several pieces, and so to see how their losses add up."""


@dataclass(frozen=True)
class Export:
    """Synchronize the replicas, if they differ, and have the first send its state."""


@dataclass(frozen=True)
class Inspect:
    """Have the first rank find out how the model changes its buffers, from a piece and its two halves."""

    pieces: list[Piece]
    split: bool
    """Whether the run cuts batches into pieces."""
    validated: bool


Message = Step | Score | Export | Inspect


class Work(NamedTuple):
    """When a rank began which pieces, and the seconds that it then spent on each phase."""

    rank: int
    pieces: list[int]
    began: float
    read: float
    compute: float
    exchange: float


@dataclass
class Reply:
    """The answer to a message, from one rank or from all."""

    scores: dict[int, Scores] = field(default_factory=dict)
    """By the piece's index."""
    step: int | None = None
    piece_samples: dict[int, int] = field(default_factory=dict)
    staleness: int | None = None
    state: State | None = None
    note: str = ""
    work: list[Work] = field(default_factory=list)
    late: list[tuple[int, Late[Scores]]] = field(default_factory=list)
    """Scores that may still be on their way from a GPU, each with its piece's index."""
    stop: BaseException | None = None
    """What a signal's handler has raised on an MPI rank. The signal may have reached no other."""

    def ready(self) -> bool:
        """Whether `fetch` would return at once. Until then a replica does better to begin its next step."""
        return all(scores.ready() for _, scores in reversed(self.late))

    def fetch(self) -> "Reply":
        """Wait for the late scores, and add them to the others. Pickling does this too."""
        began = time.time()
        for index, scores in self.late:
            self.scores[index] = self.scores.get(index, {}) | scores.get()
        if self.late and self.work:  # the device was computing meanwhile
            self.work[0] = self.work[0]._replace(compute=self.work[0].compute + time.time() - began)
        self.late = []
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.fetch())

    @property
    def samples(self) -> int:
        return sum(self.piece_samples.values())

    def merge(self, other: "Reply") -> "Reply":
        self.fetch().scores |= other.fetch().scores
        self.piece_samples |= other.piece_samples
        self.step = other.step if self.step is None else self.step
        self.state = self.state or other.state
        self.note = self.note or other.note
        self.stop = self.stop or other.stop
        self.work += other.work
        return self

    def in_order(self) -> list[Scores]:
        return [scores for _, scores in sorted(self.fetch().scores.items())]

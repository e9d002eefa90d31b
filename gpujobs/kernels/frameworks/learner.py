"""What training needs of a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.frameworks import FRAMEWORKS, TRAINABLE, Framework, is_instance
from gpujobs.nested import map_leaves

Settings = list[dict[str, Any]]
"""An optimizer's hyperparameters, for each group of parameters."""
Loss = Callable[..., Any]
"""Gives a mean over samples, `(sum, count)`, or `(sum, None)` for a loss that is meant to be a plain sum."""
MEAN, SAME, WHOLE = "mean", "same", "whole"
"""How a buffer follows from a batch's pieces: as their mean, as any one of them, or not at all."""
Place = tuple[dict[str, Any], str]
"""A dict and a key in it. The array there isn't kept, since a forward pass may replace it."""


@dataclass(frozen=True)
class Mean:
    """A loss that is a mean over `count` things. Without one, it mixes means that have the counts `parts`."""

    value: Any
    count: float | None
    parts: tuple[float, ...] = ()
    divisor: float | None = None
    """What the sum was divided by, where that isn't the count, as when it is kept from zero."""

    def total_per_value(self, samples: int) -> float:
        return samples if self.count is None else self.count if self.divisor is None else self.divisor


class Learner(ABC):
    """A model with its optimizer. The original wraps the caller's objects, and each device gets a copy.

    An "array" here is the framework's own kind, outside any graph.
    """

    PRECISIONS: ClassVar[tuple[str, ...]] = ("fp32",)
    LAYER: ClassVar[Any] = ()
    """The class of a model's parts, if all that they hold is in their `__dict__`."""
    model: Any
    optimizer: Any
    rate_name: str | None = "lr"
    """The setting that a schedule scales."""
    buffer_rules: dict[str, str]
    """For those of `loose_buffers` that a forward pass is known to change."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached properties, which each copy works out for its own model."""
        cached = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

    def forget(self) -> None:
        """Drop the cached properties, after a change to the model."""
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), cached_property):
                del vars(self)[name]

    # What the model is like

    def take_stock(self, functions: Sequence[Any]) -> None:
        """Find what there is to train, also in these functions, such as the loss."""
        self.forget()

    def check(self, functions: Sequence[Any] | None = None) -> None:  # noqa: B027
        """Refuse an optimizer with nothing to train or, given the functions, with foreign parameters."""

    @abstractmethod
    def loose_buffers(self) -> dict[str, Place]:
        """What a forward pass may change in any way: the buffers, but for normalisation layers'."""

    @abstractmethod
    def saved_buffers(self) -> list[Place]:
        """The buffers that are among the weights."""

    def frozen(self) -> list[str]:
        """The keys of the weights that are parameters, but aren't trained."""
        return []

    def buffers_by_rule(self) -> tuple[list[Place], list[Place]]:
        """Those that are averaged over the pieces or are counters, and those taken from the first piece."""
        ruled = [(place, self.buffer_rules.get(name)) for name, place in self.loose_buffers().items()]
        copied = [place for place, rule in ruled if rule in (SAME, WHOLE)]
        places = [*self.saved_buffers(), *(place for place, rule in ruled if rule == MEAN)]
        distinct = {(id(holder), key): (holder, key) for holder, key in places}
        for holder, key in copied:
            distinct.pop((id(holder), key), None)
        return list(distinct.values()), copied

    @abstractmethod
    def is_array(self, value: Any) -> bool:
        """Whether this is one of the framework's arrays or parameters."""

    @abstractmethod
    def describe(self, array: Any) -> Any:
        """All that a worker gets of one, as NumPy arrays and plain values."""

    @abstractmethod
    def switches(self, array: Any) -> dict[str, Any]:
        """Its attributes that decide how it is trained."""

    @abstractmethod
    def put(self, holder: Any, key: Any, values: np.ndarray) -> None:
        """Give `holder[key]` these values: in place, if it has their shape."""

    def layers_as_trained(self) -> AbstractContextManager[None]:
        """Within this, a model that was left in evaluation mode has the modes that it is trained in."""
        return nullcontext()

    def has_optimizer_modes(self) -> bool:
        """Whether the optimizer has `train()` and `eval()`, which swaps in the weights to keep."""
        return False

    def switch_optimizer(self, training: bool) -> bool:
        """Returns whether it was in the other mode."""
        return False

    def kept_weights(self) -> AbstractContextManager[None]:
        """Within this, the model has the weights to validate and to keep."""
        return nullcontext()

    def groups(self) -> list[list[str]]:
        """The names of the parameters in each of the optimizer's groups."""
        return []

    def add_groups(self, groups: list[list[str]]) -> None:  # noqa: B027
        """Add those at the end that the optimizer lacks."""

    @abstractmethod
    def layers(self) -> list[tuple[str, str]]:
        """The name and class of each part."""

    @abstractmethod
    def unsized(self) -> list[str]:
        """The names of the lazy parameters, whose shapes the first batch decides."""

    def size_lazy_parts(self, x: Any) -> None:
        """Give lazy parameters their shapes by a forward pass, so that all replicas start alike."""
        if self.unsized():
            with self.mode(training=False):
                self.forward(map_leaves(self.to_device, x))
        if names := self.unsized():
            raise InputError(
                f"the first batch doesn't reach {names[0]}, so that has no size; give its layer one"
            )

    @abstractmethod
    def has_batch_norm(self) -> bool: ...

    def least_piece(self) -> int:
        """The fewest samples that the model can train on at once."""
        return 1

    def too_fast(self, scheduler: Any, epochs: int, steps: int) -> bool:
        """Whether one of the framework's schedulers seems to be counted in epochs, and not in updates."""
        return False

    def schedule(self, option: Any) -> "Schedule | None":
        """The schedule for one of the framework's own schedulers. None for any other option."""
        return None

    # State, as NumPy arrays and plain values

    @abstractmethod
    def weights(self) -> dict[str, Any]:
        """Copies of the model's arrays, by the keys that the framework saves them under."""

    @abstractmethod
    def load_weights(self, weights: dict[str, Any]) -> None: ...

    @abstractmethod
    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        """Copies of the optimizer's state, by parameter name. One that was never updated has no entry."""

    @abstractmethod
    def load_optimizer_state(self, state: dict[str, dict[str, Any]]) -> None:
        """Replace the state of the parameters named. An empty entry clears it."""

    def loss_parameters(self) -> dict[str, Place]:
        """The optimizer's parameters that aren't the model's."""
        return {}

    def _others(self) -> dict[str, Place]:
        ruled = {name: place for name, place in self.loose_buffers().items() if name in self.buffer_rules}
        return self.loss_parameters() | ruled

    def state(self) -> dict[str, Any]:
        state = {"weights": self.weights(), "optimizer": self.optimizer_state()}
        if others := self._others():
            state["others"] = {
                name: np.array(self.to_host(held[key])) for name, (held, key) in others.items()
            }
            state["buffer_rules"] = dict(self.buffer_rules)
        if self.has_optimizer_modes():
            with self.kept_weights():
                state["kept"] = self.weights()
        return state

    def load_state(self, state: dict[str, Any]) -> None:
        """Load a replica's state, which may lack the weights or the changes to the settings."""
        if "others" in state:
            self.buffer_rules = state["buffer_rules"] | self.buffer_rules
            for name, place in self._others().items():
                if name in state["others"]:
                    self.put(*place, state["others"][name])
        if "weights" in state:
            self.load_weights(state["weights"])
            self.load_optimizer_state(state["optimizer"])
        if "drift" in state:
            self.change_settings(state["drift"])

    @abstractmethod
    def settings(self) -> Settings: ...

    @abstractmethod
    def change_settings(self, changes: Settings) -> None: ...

    # On the way to a device

    @abstractmethod
    def to_host(self, value: Any) -> Any:
        """Part of a batch, or a score, as a NumPy array."""

    @staticmethod
    @abstractmethod
    def dumps(value: Any) -> bytes: ...

    @staticmethod
    @abstractmethod
    def loads(data: bytes, device: Device) -> Any: ...

    @abstractmethod
    def set_up_on(self, device: Device, precision: str, deterministic: bool) -> AbstractContextManager[None]:
        """Make this copy ready to compute. What it sets for the whole process is undone at the end."""

    # Computing

    @abstractmethod
    def counting_loss(self, loss: Loss | None) -> Callable[..., tuple[Any, Any]]:
        """A function of `(forward, x, *targets)` that gives the loss, and the output of `forward()`.

        A loss that is found to be a mean over something else becomes `(sum, count)` or a `Mean`.
        """

    @abstractmethod
    def seed_gpu(self, seed: int) -> None: ...

    @abstractmethod
    def mode(self, training: bool) -> AbstractContextManager[None]:
        """Within this, the model behaves as in training and records its graph, or does neither."""

    def sample_by_sample(self) -> AbstractContextManager[None]:
        """Within this, dropout and normalisation layers treat a sample alike in any batch."""
        return nullcontext()

    @abstractmethod
    def from_host(self, array: np.ndarray) -> Any:
        """The framework's array on the host, of the same type."""

    @abstractmethod
    def to_device(self, array: np.ndarray) -> Any:
        """A copy on the device. Floats take the model's type."""

    def mixed_precision(self) -> AbstractContextManager[None]:
        """Within this, the model computes in the run's precision."""
        return nullcontext()

    @abstractmethod
    def forward(self, x: Any) -> Any: ...

    @abstractmethod
    def without_graph(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def detach(self, value: Any) -> Any: ...

    @abstractmethod
    def backward(self, value: Any, factor: float) -> None:
        """Add the gradient of `value * factor` to the parameters'."""

    @abstractmethod
    def clip(self, norm: float) -> None:
        """Scale the gradients down so that their joint norm is at most `norm`."""

    @abstractmethod
    def update(self) -> None:
        """One optimizer step."""

    # Arrays on the device

    def arrays(self) -> list[Any]:
        """All that training changes: the parameters, then the statistics."""
        return [*self.parameters(), *self.statistics()]

    @abstractmethod
    def parameters(self) -> list[Any]:
        """The arrays of the parameters that are trained."""

    @abstractmethod
    def gradients(self) -> list[Any]:
        """The gradient of each of `parameters`, or None for one that was unused."""

    @abstractmethod
    def set_gradients(self, gradients: Sequence[Any]) -> None: ...

    @abstractmethod
    def statistics(self) -> list[Any]:
        """The floating-point arrays that a forward pass may change, such as BatchNorm's running means."""

    @abstractmethod
    def counters(self) -> list[Any]:
        """The single numbers that a forward pass may change, and the buffers that can't be averaged."""

    @abstractmethod
    def set_counters(self, values: Sequence[Any]) -> None: ...

    @abstractmethod
    def moments(self) -> dict[str, tuple[float, list[Any]]]:
        """For each parameter with optimizer state, its number of updates and the state's arrays."""

    @abstractmethod
    def set_updates(self, updates: dict[str, float]) -> None: ...

    @abstractmethod
    def flat_size(self, array: Any) -> tuple[int, bool]:
        """How many real numbers an array holds, and whether they need 64 bits."""

    @abstractmethod
    def view(self, flat: Any, like: Any) -> Any:
        """A flat NumPy or CuPy array, seen as one of the framework's with the shape of `like`."""

    @abstractmethod
    def assign(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        """Copy arrays into others, across devices and types."""


class Schedule:
    """A constant rate, and the base of the others."""

    kind = "Schedule"
    """The name under which checkpoints keep its state. It must never change."""

    def factor(self, position: Any) -> float:
        return 1.0

    def after_step(self) -> None:
        """Called once a step has been given its rate."""

    def after_epoch(self, score: float, stale: int) -> None:
        """`score` is the monitored one, and `stale` the number of epochs since its best."""

    def state(self) -> Any:
        return None

    def load(self, state: Any) -> None:
        """Take what `state` returned on a schedule of the same `kind`."""

    def catch_up(self, steps: int, scores: Sequence[float]) -> bool:
        """In place of `load`, for an edited schedule: go through the run so far. Returns whether it did."""
        return False


def training_framework(model: Any, what: str = "model") -> Framework:
    for framework in FRAMEWORKS:
        if framework.learner and is_instance(model, framework.model_classes[0]):
            return framework
    found = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
    raise InputError(f"{what} must be an instance of {TRAINABLE}, not {found}")


def learner_for(model: Any, optimizer: Any) -> Learner:
    """A learner around the caller's own objects, which are checked to belong together."""
    framework = training_framework(model)
    return getattr(framework.module("learner"), framework.learner)(model, optimizer)

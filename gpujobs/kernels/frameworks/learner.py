"""What training needs of a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.frameworks import FRAMEWORKS, TRAINABLE, Framework, is_instance
from gpujobs.nested import map_leaves

Settings = list[dict[str, Any]]
"""An optimizer's hyperparameters, for each group of parameters."""
Loss = Callable[[Any, Any], Any]
"""Gives a mean over samples, `(sum, count)`, or `(sum, None)` for a loss that is meant to be a plain sum."""


class Learner(ABC):
    """A model with its optimizer. The original wraps the caller's objects, and each device gets a copy.

    An "array" here is the framework's own kind, outside any graph.
    """

    PRECISIONS: ClassVar[tuple[str, ...]] = ("fp32",)
    model: Any
    optimizer: Any
    rate_name: str | None = "lr"
    """The setting that a schedule scales."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached properties, which each copy works out for its own model."""
        cached = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

    # What the model is like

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

    def load_state(self, state: dict[str, Any]) -> None:
        """Load a replica's state, which may lack the weights or the changes to the settings."""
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
    def counting_loss(self, loss: Loss | None) -> Loss:
        """The given or the default loss. The framework's own losses are made to return `(sum, count)`."""

    @abstractmethod
    def seed_gpu(self, seed: int) -> None: ...

    @abstractmethod
    def mode(self, training: bool) -> AbstractContextManager[None]:
        """Within this, the model behaves as in training and records its graph, or does neither."""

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
        """The single numbers that a forward pass may change."""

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

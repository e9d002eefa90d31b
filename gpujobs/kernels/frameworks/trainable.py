"""What training needs to know of a model and its optimizer, and their state as plain arrays."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from gpujobs.kernels.frameworks.schedule import Schedule

Settings = list[dict[str, Any]]
"""An optimizer's hyperparameters, for each group of parameters."""
MEAN, SAME, WHOLE = "mean", "same", "whole"
"""How a buffer follows from a batch's pieces: as their mean, as any one of them, or not at all."""
Place = tuple[dict[str, Any], str]
"""A dict and a key in it. The array there isn't kept, since a forward pass may replace it."""


class Trainable(ABC):
    """A model with its optimizer.

    An "array" here is the framework's own kind, outside any graph.
    """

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

    def frozen_keys(self) -> list[str]:
        """Likewise, with every key of one that layers share."""
        return []

    def parameter_bytes(self) -> tuple[int, int]:
        """Of the frozen parameters, and of all."""
        return 0, 0

    def digests(self, keys: Collection[str]) -> dict[str, str]:
        """Of those weights, as far as the model has them. They are the same on any device."""
        return {}

    def unchanged(self, digests: dict[str, str]) -> dict[str, str]:
        """The entries for the weights that are frozen, and still have that digest."""
        now = self.digests(digests.keys() & self.frozen_keys())
        return {key: digest for key, digest in digests.items() if now.get(key) == digest}

    @cached_property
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

    def optimizer_attributes(self) -> dict[str, Any]:
        """The optimizer's `__dict__`, if that may hold more of its state than `optimizer_state` gives."""
        return {}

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

    def mark(self) -> object:
        """Quick to make, and different once the optimizer's parameters were frozen, thawed or written to."""
        return None

    def add_groups(self, groups: list[list[str]]) -> None:  # noqa: B027
        """Add those at the end that the optimizer lacks."""

    @abstractmethod
    def layers(self) -> list[tuple[str, str]]:
        """The name and class of each part."""

    @abstractmethod
    def unsized(self) -> list[str]:
        """The names of the lazy parameters, whose shapes the first batch decides."""

    @abstractmethod
    def has_batch_norm(self) -> bool:
        """Whether a layer normalises by the statistics of its batch, in the mode that it has now."""

    def least_piece(self) -> int:
        """The fewest samples that the model can train on at once."""
        return 1

    def too_fast(self, scheduler: Any, epochs: int, steps: int) -> bool:
        """Whether one of the framework's schedulers seems to be counted in epochs, and not in updates."""
        return False

    def schedule(self, option: Any) -> Schedule | None:
        """The schedule for one of the framework's own schedulers. None for any other option."""
        return None

    # State, as NumPy arrays and plain values

    @abstractmethod
    def weights(self, without: Collection[str] = ()) -> dict[str, Any]:
        """Copies of the model's arrays, by the keys that the framework saves them under."""

    def shapes(self) -> dict[str, list[int]]:
        return {key: list(getattr(value, "shape", ())) for key, value in self.weights().items()}

    @abstractmethod
    def load_weights(self, weights: dict[str, Any]) -> None:
        """Any that are left out keep their values."""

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

    def state(self, without: Collection[str] = ()) -> dict[str, Any]:
        state = {"weights": self.weights(without), "optimizer": self.optimizer_state()}
        if others := self._others():
            state["others"] = {
                name: np.array(self.to_host(held[key])) for name, (held, key) in others.items()
            }
            state["buffer_rules"] = dict(self.buffer_rules)
        if self.has_optimizer_modes():
            with self.kept_weights():
                state["kept"] = self.weights(without)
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

    @abstractmethod
    def to_host(self, value: Any) -> Any:
        """Part of a batch, or a score, as a NumPy array."""

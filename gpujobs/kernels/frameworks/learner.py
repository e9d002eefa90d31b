"""What a framework computes in training."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import numpy as np

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.frameworks import FRAMEWORKS, TRAINABLE, Framework, is_instance
from gpujobs.kernels.frameworks.keywords import Keywords, placed
from gpujobs.kernels.frameworks.late import Late, T
from gpujobs.kernels.frameworks.losses import CountingLoss, Loss
from gpujobs.kernels.frameworks.trainable import Trainable


class Learner(Trainable):
    """The original wraps the caller's objects, and each device gets a copy."""

    PRECISIONS: ClassVar[tuple[str, ...]] = ("fp32",)
    AUGMENTS: ClassVar[bool] = False
    """Whether the loaders' ready-made augmentation can be applied to what `to_device` gives."""
    REBUILDS: ClassVar[bool] = False
    """Whether it has `dumps_around` and `loads_around`, with which a rank can use a model's factory."""
    gpu: Any = None
    """On a GPU, a framework that needs no CuPy has a `GpuQueue` here, and its steps then wait for nothing."""

    def size_lazy_parts(self, x: Any) -> None:
        """Give lazy parameters their shapes by a forward pass, so that all replicas start alike."""
        if self.unsized():
            with self.mode(training=False):
                self.forward(placed(x, self.to_device))
        if names := self.unsized():
            raise InputError(
                f"the first batch doesn't reach {names[0]}, so that has no size; give its layer one"
            )

    # On the way to a device

    @staticmethod
    @abstractmethod
    def dumps(value: Any) -> bytes: ...

    @staticmethod
    @abstractmethod
    def loads(data: bytes, device: Device) -> Any: ...

    def dumps_around(self, value: Any, keys: Collection[str] | None) -> bytes:
        """A pickle that only names the model's parameters with these keys or, for None, all of its parts."""
        raise NotImplementedError

    @staticmethod
    def loads_around(data: bytes, model: Any, device: Device) -> Any:
        """With those taken from `model`."""
        raise NotImplementedError

    @abstractmethod
    def set_up_on(self, device: Device, precision: str, deterministic: bool) -> AbstractContextManager[None]:
        """Make this copy ready to compute. What it sets for the whole process is undone at the end."""

    # Computing

    @abstractmethod
    def counting_loss(self, loss: Loss | None) -> CountingLoss: ...

    @abstractmethod
    def seed_gpu(self, seed: int) -> None: ...

    @abstractmethod
    def mode(self, training: bool) -> AbstractContextManager[None]:
        """Within this, the model behaves as in training and records its graph, or does neither."""

    def sample_by_sample(self) -> AbstractContextManager[None]:
        """Within this, dropout and normalisation layers treat a sample alike in any batch."""
        return nullcontext()

    @abstractmethod
    def trial_modes(self) -> list[Callable[[], AbstractContextManager[None]]]:
        """Modes with a graph and no batch statistics, each less like training, and so less often random."""

    @abstractmethod
    def among(self, before: list[np.ndarray], own: Any, after: list[np.ndarray], factor: float) -> Any:
        """The rows of all these, of which only `own` gets a gradient, multiplied by `factor`."""

    def edits_itself(self) -> bool:
        """Whether it has layers that change some of their own parameters in a forward pass."""
        return False

    def watch_edits(self) -> None:
        """Remember those parameters."""

    def take_edits(self) -> Any:
        """The changes to them since, which are undone."""

    def put_edits(self, edits: Any) -> None:
        """Make those changes."""

    @abstractmethod
    def from_host(self, array: np.ndarray) -> Any:
        """The framework's array on the host, of the same type."""

    @abstractmethod
    def to_device(self, array: np.ndarray) -> Any:
        """A copy on the device. Floats take the model's type, unless `placed` passes the loader's."""

    def read_later(self, values: Sequence[Any], use: Callable[..., T]) -> Late[T]:
        """What `use` makes of the values as they are now, which it gets as NumPy arrays of its own."""
        return Late(lambda: use(*(np.array(self.to_host(value)) for value in values)))

    def mixed_precision(self) -> AbstractContextManager[None]:
        """Within this, the model computes in the run's precision."""
        return nullcontext()

    def settings_holders(self) -> tuple[Any, ...]:
        """The objects that hold the optimizer's settings, which are never taken for numbers of the model."""
        return (self.optimizer,)

    def forward(self, x: Any) -> Any:
        if isinstance(x, Keywords):
            return self.model(**x.for_model())
        return self.model(*(x if isinstance(x, tuple) else (x,)))

    @abstractmethod
    def without_graph(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def detach(self, value: Any) -> Any: ...

    @abstractmethod
    def backward(self, value: Any, factor: float) -> None:
        """Add the gradient of `value * factor` to the parameters'."""

    def watch_gradients(self, arrived: Callable[[int], None]) -> None:
        """With `gpu`: have backward passes tell of each addition to a gradient, by the parameter's index."""

    def mark_gradients(self, part: slice) -> Callable[[], bool]:
        """With `gpu`: a function that tells whether any of `gradients(part)` has changed since this call."""
        raise NotImplementedError

    def run_gradient_hooks(self) -> None:
        """Run those of the parameters, which are to see the whole batch's gradient."""

    @abstractmethod
    def clip(self, norm: float) -> None:
        """Scale the gradients down so that their joint norm is at most `norm`."""

    @abstractmethod
    def update(self) -> None:
        """One optimizer step."""

    def has_plain_update(self) -> bool:
        """Whether an update is known to run none of the user's code, and so to draw no random numbers."""
        return False

    def can_skip_updates(self) -> bool:
        """Whether `update_if` works."""
        return False

    def update_if(self, flag: Any) -> None:
        """One optimizer step, unless a flag on the GPU is false."""
        raise NotImplementedError

    # Arrays on the device

    def arrays(self) -> list[Any]:
        """All that training changes: the parameters, then the statistics."""
        return [*self.parameters(), *self.statistics()]

    @abstractmethod
    def parameters(self) -> list[Any]:
        """The arrays of the parameters that are trained."""

    @abstractmethod
    def gradients(self, part: slice = slice(None)) -> list[Any]:
        """The gradient of each of `parameters[part]`, or None for one that was unused."""

    @abstractmethod
    def unused(self) -> list[int]:
        """The indices of those."""

    @abstractmethod
    def set_gradients(self, gradients: Sequence[Any]) -> None: ...

    @abstractmethod
    def statistics(self) -> list[Any]:
        """The floating-point arrays that a forward pass may change, such as BatchNorm's running means."""

    @abstractmethod
    def counters(self, on_gpu: bool = False) -> list[Any]:
        """The single numbers that a forward pass may change, and the buffers that can't be averaged.

        With `on_gpu`, which needs `gpu`, the first item is an int64 array there, of all those numbers.
        """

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
        """A part of a flat buffer, seen as one of the framework's with the shape of `like`."""

    @abstractmethod
    def assign(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        """Copy arrays into others, across devices and types."""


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

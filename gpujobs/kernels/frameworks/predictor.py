"""What inference needs of a framework."""

import pickle
import tracemalloc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.frameworks import FRAMEWORKS, FUNCTIONS, TRAINABLE, Framework, is_instance


@dataclass(frozen=True)
class PredictorOptions:
    """How to set a model up on a device."""

    device: Device
    threads: int
    precision: str = "fp32"
    on_device: bool = False
    weights: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Signature:
    """What can be seen of a model's input without running it. None stands for "any" or "unknown"."""

    rank: int | None = None
    channels: int | None = None
    size: tuple[int | None, ...] | None = None
    batch: int | None = None
    halo: int | None = None

    @classmethod
    def of_shape(cls, shape: Sequence[int | None]) -> "Signature":
        if len(shape) not in (4, 5):
            raise InputError(
                f"the model takes {len(shape)} axes; it must take (N, C, Y, X) or (N, C, Z, Y, X)"
            )
        return cls(rank=len(shape) - 2, channels=shape[1], size=tuple(shape[2:]), batch=shape[0])

    @classmethod
    def of_weights(cls, ndims: Iterable[int]) -> "Signature":
        """A network whose convolutions are all 2-D, or all 3-D, visibly takes such input."""
        ranks = {ndim - 2 for ndim in ndims} & {2, 3}
        return cls(rank=ranks.pop() if len(ranks) == 1 else None)


class Predictor:
    """A model, ready on its device. A framework's subclass is made from `(model or its file, options)`."""

    signature = Signature()
    takes_device_arrays = True
    """False for a model that is fed NumPy arrays even on a GPU worker."""
    input_errors: tuple[type[Exception], ...] = (ValueError, IndexError, AssertionError)
    """What a call raises for an input of the wrong size, rank or number of channels."""

    pack: Any = staticmethod(cloudpickle.dumps)
    unpack: Any = staticmethod(pickle.loads)
    """These two carry a model object from the caller to the workers."""

    @staticmethod
    def identity(model: Any) -> list[Any]:
        """What a model object's fingerprint covers. List each layer, so that its class's code counts."""
        return [model]

    def __call__(self, batch: Any) -> Any:
        """Map a float32 array to an array, or to a dict or sequence of them. It may overwrite `batch`."""
        raise NotImplementedError

    def weights(self) -> Any:
        """The learnt values, for the fingerprint of what a factory built. None where they can't be seen."""

    def working_bytes(self, batch: Any) -> int:
        """An estimate of the memory that this call takes. It must not vary, since plans follow from it."""
        if not isinstance(batch, np.ndarray):
            import cupy

            pool = cupy.get_default_memory_pool()
            pool.free_all_blocks()
            before = pool.total_bytes()
            self(batch)
            return int(pool.total_bytes() - before)
        tracing = tracemalloc.is_tracing()
        tracemalloc.start()
        try:
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            self(batch)
            return tracemalloc.get_traced_memory()[1] - before
        finally:
            if not tracing:
                tracemalloc.stop()

    def release(self) -> None:
        """Hand cached device memory back, after running out of it."""


def inference_framework(model: Any) -> Framework:
    if isinstance(model, type):
        raise InputError(f"the model is the class {model.__name__}; pass an instance of it")
    framework = next((each for each in FRAMEWORKS if is_instance(model, *each.model_classes)), FUNCTIONS)
    if framework is FUNCTIONS and not callable(model):
        raise InputError(f"a {type(model).__name__} is not a model; give a {TRAINABLE}, a function or a file")
    return framework


def refuse_options(options: PredictorOptions, what: str) -> None:
    """For models whose weights and arithmetic are their own."""
    if options.weights is not None:
        raise InputError(f"{what} takes no weights; they are for PyTorch and Chainer models")
    if options.precision != "fp32":
        raise InputError(
            f"{what} sets its own precision; {options.precision} is for PyTorch and Chainer models"
        )


def check_weights(expected: Mapping[str, tuple[int, ...] | None], weights: Mapping[str, Any]) -> None:
    """Refuse weights that belong to another network. A shape of None is one that isn't known yet."""
    problems = [f"{name} is missing" for name in expected if name not in weights]
    problems += [f"{name} is not in the model" for name in weights if name not in expected]
    problems += [
        f"{name} has shape {tuple(weights[name].shape)}, not {shape}"
        for name, shape in expected.items()
        if name in weights and shape is not None and tuple(weights[name].shape) != shape
    ]
    if problems:
        more = f" (and {len(problems) - 3} more)" if len(problems) > 3 else ""
        raise InputError(f"the weights don't fit the model: {'; '.join(problems[:3])}{more}")

"""What inference needs of a framework."""

import pickle
import re
import tracemalloc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from types import MappingProxyType
from typing import Any

import cloudpickle
import numpy as np

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.device_arrays import GpuArrays, HostArrays
from gpujobs.kernels.frameworks import FRAMEWORKS, FUNCTIONS, TRAINABLE, Framework, is_instance

Shape = tuple[int | None, ...]
_OUT_OF_MEMORY = re.compile(
    r"out of memory|(can't|cannot|failed to) allocate|ALLOC_FAILED"
    r"|unable to find (an engine|a valid cuDNN algorithm)",  # cuDNN, when none has room for its workspace
    re.IGNORECASE,
)


@dataclass(frozen=True)
class PredictorOptions:
    """How to set a model up on a device."""

    device: Device
    threads: int
    precision: str = "fp32"
    on_device: bool = False
    weights: Mapping[str, Any] | None = None
    weights_key: str | None = None
    compile: bool = False
    cuda_graphs: bool = False


@dataclass(frozen=True)
class Signature:
    """What can be seen of a model's input without running it. None stands for "any" or "unknown"."""

    rank: int | None = None
    channels: int | None = None
    size: tuple[int | None, ...] | None = None
    batch: int | None = None
    halo: int | None = None
    whole: str | None = None
    """The dtype of a model that takes whole numbers."""
    multiple: tuple[int, ...] | None = None
    """It takes any multiples of these lengths, and works alike on all. So a small input can try it."""

    @classmethod
    def of_shape(cls, shape: Sequence[int | None], whole: str | None = None) -> "Signature":
        if len(shape) not in (4, 5):
            raise InputError(
                f"the model takes {len(shape)} axes; it must take (N, C, Y, X) or (N, C, Z, Y, X)"
            )
        return cls(rank=len(shape) - 2, channels=shape[1], size=tuple(shape[2:]), batch=shape[0], whole=whole)

    @classmethod
    def of_weights(cls, ndims: Iterable[int]) -> "Signature":
        """A network whose convolutions are all 2-D, or all 3-D, visibly takes such input."""
        ranks = {ndim - 2 for ndim in ndims} & {2, 3}
        return cls(rank=ranks.pop() if len(ranks) == 1 else None)


class Predictor:
    """A model, ready on its device. A framework's subclass is made from `(model or its file, options)`."""

    signature = Signature()
    output_shapes: Mapping[Any, Shape] = MappingProxyType({})
    """Those that a file states, by the keys of what a call returns. None is that of a lone output."""
    notes: Sequence[str] = ()
    """What the user should know about how the model is run."""
    channel_axis = 1
    """Of the batches that it gets."""
    recurring = False
    """This call has the shape that a run repeats. It follows from the plan, never from earlier calls."""
    bytes_per_element = 2
    """At least so many of `working_bytes` stand for each element of the largest tensor."""
    input_errors: tuple[type[Exception], ...] = (ValueError, IndexError, AssertionError)
    """What a call raises for an input of the wrong size, rank or number of channels."""

    pack: Any = staticmethod(cloudpickle.dumps)
    unpack: Any = staticmethod(pickle.loads)
    """These two carry a model object from the caller to the workers."""

    @staticmethod
    def identity(model: Any) -> list[Any]:
        """What a model object's fingerprint covers. List each layer, so that its class's code counts."""
        return [model]

    def arrays(self, device: Device) -> HostArrays:
        """The kind of arrays that it takes."""
        return GpuArrays(device) if device.is_gpu else HostArrays()

    def __call__(self, batch: Any) -> Any:
        """Map a float32 array to an array, or to a dict or sequence of them. It may overwrite `batch`.

        Whole numbers and bools come back in their own dtype.
        """
        raise NotImplementedError

    def release(self) -> None:
        """Give up the memory that it keeps between calls, beside the weights."""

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


def inference_framework(model: Any) -> Framework:
    if isinstance(model, type):
        raise InputError(f"the model is the class {model.__name__}; pass an instance of it")
    framework = next((each for each in FRAMEWORKS if is_instance(model, *each.model_classes)), FUNCTIONS)
    if framework is FUNCTIONS and not callable(model):
        raise InputError(f"a {type(model).__name__} is not a model; give a {TRAINABLE}, a function or a file")
    return framework


def is_out_of_memory(error: BaseException) -> bool:
    """The frameworks raise no common type for it."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def with_keys(output: Any) -> Any:
    """A named tuple or a dataclass as a dict, and any other output as it is. A field may be left at None."""
    if is_dataclass(output) and not isinstance(output, Mapping) and not hasattr(output, "shape"):
        values = {field.name: getattr(output, field.name) for field in fields(output)}
        return {name: value for name, value in values.items() if value is not None}
    return output._asdict() if hasattr(output, "_asdict") else output


def refuse_compiling(options: PredictorOptions, what: str) -> None:
    if options.compile or options.cuda_graphs:
        raise InputError(f"torch.compile and CUDA graphs are for PyTorch models, not for {what}")


def refuse_options(options: PredictorOptions, what: str) -> None:
    """For models whose weights and arithmetic are their own."""
    refuse_compiling(options, what)
    if options.weights is not None:
        raise InputError(f"{what} takes no weights; they are for PyTorch and Chainer models")
    if options.precision != "fp32":
        raise InputError(
            f"{what} sets its own precision; {options.precision} is for PyTorch and Chainer models"
        )


def training_statistics() -> InputError:
    return InputError(
        "the model was traced or exported in training mode, so it normalises by each batch's statistics "
        "and not by those that it learnt; call eval() first, and save it again"
    )


def rounded_for(batch: Any, whole: str | None) -> Any:
    """For a model of whole numbers. Only a probe's made-up values need this: see `check_whole`."""
    if whole is None:
        return batch
    batch[batch != batch] = 0
    return batch.round().clip(*_whole_range(whole))


def check_whole(batch: Any, dtype: str) -> None:
    """Refuse real input that a model of whole numbers would not get as it is."""
    low, high = _whole_range(dtype)
    if len(unfit := batch[batch != batch.round().clip(low, high)]):
        raise InputError(
            f"the model takes {dtype}, so its input must be whole numbers from {low} to {high}, "
            f"not {float(unfit[0]):.9g}; convert the volume, and give no --normalize"
        )


def _whole_range(dtype: Any) -> tuple[int, int]:
    """Input passes through float32, which tells whole numbers apart only below 2**24."""
    if np.dtype(dtype).kind == "b":
        return 0, 1
    return max(np.iinfo(dtype).min, 1 - 2**24), min(np.iinfo(dtype).max, 2**24 - 1)

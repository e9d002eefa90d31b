"""A package's pre- and postprocessing as our own steps. What can't be honoured is refused by name."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.kernels.postprocess import Postprocess
from gpujobs.kernels.sources.bioimageio.tensors import CHANNEL, Operation, Tensor
from gpujobs.loaders.volumes.intensity import (
    PADDINGS,
    ChannelSteps,
    Clip,
    ClipPercentiles,
    FixedZScore,
    Linear,
    Normalization,
    Over,
    Percentiles,
    Step,
    Threshold,
    ZScore,
)

_EPSILON = 1e-6
"""bioimageio.core takes this, whatever a package states."""
_ACTIVATIONS = ("sigmoid", "softmax")


@dataclass(frozen=True)
class Truncate(Step):
    NAME = "truncate"

    def apply(self, xp: Any, values: Any, first: Any, second: Any) -> Any:
        return xp.trunc(values)


@dataclass(frozen=True)
class ClipToValues(ClipPercentiles):
    NAME = "clip percentile values"
    STEPWISE = True


@dataclass(frozen=True)
class Postprocessing:
    """Each voxel's values depend on no other voxel's, so this is applied to every tile."""

    steps: tuple[str | tuple[Step, ...], ...]
    """An activation, or a step for all channels or for each."""
    dtype: str

    def __call__(self, xp: Any, values: Any) -> Any:
        """On `(N, K, *size)`."""
        if self.steps:
            values = xp.copy(xp.asarray(xp.moveaxis(values, 1, 0), np.float32), "C")
            for step in self.steps:
                if isinstance(step, str):
                    values = Postprocess(step)(xp, values)
                    continue
                for channel, each in zip(range(len(values)), step * (len(values) // len(step)), strict=True):
                    values[channel] = each.apply(xp, values[channel], None, None)
            values = xp.moveaxis(values, 0, 1)
        return xp.asarray(values, self.dtype)


def normalization(given: Tensor) -> Normalization:
    steps: ChannelSteps = []
    for operation in given.operations:
        fixed = _fixed(operation, given)
        steps += _measured(operation, given, after_others=bool(steps)) if fixed is None else fixed
    padding = given.padding or {"mode": "symmetric"}
    if padding["mode"] == "constant" and not (padding.get("value") or steps):
        return Normalization()
    if padding["mode"] not in PADDINGS:
        raise InputError(
            f"its {padding['mode']} padding isn't supported together with preprocessing or a value"
        )
    return Normalization.of(steps, padding["mode"])


def postprocessing(output: Tensor) -> Postprocessing:
    steps: list[str | tuple[Step, ...]] = []
    for operation in output.operations:
        if operation.name in _ACTIVATIONS:
            _check_along_channels(operation, output)
            steps.append(operation.name)
        elif operation is not output.operations[-1] or operation.name != "ensure_dtype":
            if (found := _fixed(operation, output)) is None or _has_percentiles(operation):
                raise InputError(
                    f"its postprocessing {operation.name} isn't supported; --activation none "
                    "(activation='none') gives the network's own output"
                )
            steps += [tuple(each) if isinstance(each, list) else (each,) for each in found]
    dtype = np.dtype(output.operations[-1].kwargs.get("dtype", "bool"))
    return Postprocessing(tuple(steps), "float32" if dtype.kind == "f" else dtype.name)


def _fixed(operation: Operation, tensor: Tensor) -> ChannelSteps | None:
    """The steps of an operation that needs no statistics."""
    kwargs = operation.kwargs

    def each_channel(kind: type[Step], *numbers: Any) -> ChannelSteps:
        rows = np.broadcast_arrays(*(np.atleast_1d(np.array(each, float)) for each in numbers))
        steps = [kind(*row) for row in zip(*rows, strict=True)]
        if len(steps) == 1:
            return [steps[0]]
        _check_along_channels(operation, tensor)
        if tensor.channels not in (None, len(steps)):
            raise InputError(f"its {operation.name} has {len(steps)} numbers for {tensor.channels} channels")
        return [steps]

    match operation.name:
        case "ensure_dtype":
            kind = np.dtype(kwargs["dtype"]).kind
            return None if kind == "b" else [Truncate()] if kind in "ui" else []
        case "binarize":
            return each_channel(Threshold, kwargs["threshold"])
        case "scale_linear":
            return each_channel(Linear, kwargs.get("gain", 1), kwargs.get("offset", 0))
        case "fixed_zero_mean_unit_variance":
            return each_channel(FixedZScore, kwargs["mean"], np.array(kwargs["std"], float) + _EPSILON)
        case "clip" if not _has_percentiles(operation):
            return [Clip(kwargs.get("min"), kwargs.get("max"))]
    return None


def _has_percentiles(operation: Operation) -> bool:
    return any(operation.kwargs.get(name) is not None for name in ("min_percentile", "max_percentile"))


def _measured(operation: Operation, tensor: Tensor, *, after_others: bool) -> ChannelSteps:
    """bioimageio.core takes all statistics before it changes any value."""
    name, kwargs = operation.name, operation.kwargs
    if name not in ("zero_mean_unit_variance", "scale_range", "clip") or (name == "clip" and after_others):
        raise InputError(f"its preprocessing {name} isn't supported" + " in that place" * (name == "clip"))
    if kwargs.get("reference_tensor") not in (None, tensor.id):
        raise InputError(f"its {name} by the tensor {kwargs['reference_tensor']} isn't supported")
    ids = kwargs.get("axes")
    apart = {axis.letter for axis in tensor.axes if ids is not None and axis.id not in ids}
    if apart & {"Y", "X"}:
        raise InputError(f"its {name} over only the axes {', '.join(ids or ())} isn't supported")
    # To a 2-D model, the slices of a stack are a batch.
    across_batch = ids is None or "batch" in ids
    slices = "Z" in apart or (len(tensor.space) == 2 and not across_batch)
    over = Over(slices=slices, joint=CHANNEL not in apart, stored=after_others)
    if name == "zero_mean_unit_variance":
        return [ZScore(over, _EPSILON)]
    lower, upper = kwargs.get("min_percentile") or 0, kwargs.get("max_percentile") or 100
    if name == "scale_range":
        return [Percentiles(lower, upper, over, epsilon=_EPSILON)]
    kind = ClipPercentiles if across_batch else ClipToValues
    return [kind(lower, upper, over), Clip(kwargs.get("min"), kwargs.get("max"))]


def _check_along_channels(operation: Operation, tensor: Tensor) -> None:
    channel = tensor.axis(CHANNEL)
    along = operation.kwargs.get("axis", channel and channel.id)
    if operation.name != "sigmoid" and not (channel and along == channel.id):
        raise InputError(f"its {operation.name} along the axis {along} isn't supported, only along channels")

"""Models that keep their channels last, `(N, *size, C)`, as those from TensorFlow and Keras do."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpujobs.kernels.frameworks.predictor import Predictor, Shape, Signature, with_keys

_FEW = 4
"""So short an axis is taken for channels."""


def with_channels_first(predictor: Predictor, channels_last: bool | None, xp: Any) -> Predictor:
    """`channels_last` is what the user says of the input. Without it, the shapes that a file states tell."""
    stated = predictor.signature
    shape = (stated.channels, *stated.size) if stated.size else ()
    maps = {
        key: each[1:]
        for key, each in predictor.output_shapes.items()
        if shape and len(each) == len(shape) + 1
    }
    if channels_last is None:
        channels_last = bool(shape) and _input_is_last(shape, list(maps.values()))
    size = shape[:-1] if channels_last else shape[1:]
    outputs = {key: _output_is_last(each, size, channels_last) for key, each in maps.items()}
    return (
        _Transposed(predictor, channels_last, outputs, xp)
        if channels_last or any(outputs.values())
        else predictor
    )


def _input_is_last(shape: Shape, maps: list[Shape]) -> bool:
    first, *middle, last = shape
    if last is None or (first is not None and first <= _FEW):
        return False
    if not any(middle):
        return first is None
    if any(each[1:] == shape[1:] and each[0] != first for each in maps):
        return False
    if any(each[:-1] == shape[:-1] and each[-1] != last for each in maps):
        return True
    return last < min(filter(None, shape[:-1])) and (last <= _FEW or first == middle[0])


def _output_is_last(shape: Shape, size: Shape, like_input: bool) -> bool:
    """Converters can move the channels of the input alone, or of the output."""
    first, last = shape[1:] == size, shape[:-1] == size
    return like_input if first == last else last


class _Transposed(Predictor):
    def __init__(self, inner: Predictor, input_last: bool, outputs_last: Mapping[Any, bool], xp: Any) -> None:
        self._inner, self._input_last, self._outputs_last = inner, input_last, outputs_last
        self._xp, self.input_errors = xp, inner.input_errors
        self.notes, self.signature = inner.notes, inner.signature
        inner.channel_axis = -1 if input_last else 1
        if input_last and (size := inner.signature.size):
            moved = Signature.of_shape((None, size[-1], inner.signature.channels, *size[:-1]))
            self.signature = replace(inner.signature, channels=moved.channels, size=moved.size)

    def __call__(self, batch: Any) -> Any:
        def restored(value: Any, key: Any) -> Any:
            last = getattr(value, "ndim", 0) == batch.ndim and self._outputs_last.get(key, self._input_last)
            return _channels_moved(value) if last else value

        output = with_keys(self._inner(self._moved(batch)))
        if isinstance(output, Mapping):
            return {key: restored(value, key) for key, value in output.items()}
        if isinstance(output, tuple | list):
            return [restored(value, place) for place, value in enumerate(output)]
        return restored(output, None)

    def _moved(self, batch: Any) -> Any:
        return self._xp.copy(self._xp.moveaxis(batch, 1, -1), "C") if self._input_last else batch

    def working_bytes(self, batch: Any) -> int:
        working = self._inner.working_bytes(self._moved(batch))
        self.bytes_per_element = self._inner.bytes_per_element
        return working


def _channels_moved(value: Any) -> Any:
    """From last to first, by a method that every library's arrays have."""
    for axis in range(value.ndim - 1, 1, -1):
        value = value.swapaxes(axis, axis - 1)
    return value

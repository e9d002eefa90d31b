"""The checks' network as an ONNX file. It is encoded here, since the runtime comes without a writer."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

_IR_VERSION, _OPSET = 8, 17
_FLOAT, _LIST_OF_INTS = 1, 7


@contextmanager
def convolution(filters: np.ndarray) -> Iterator[Path]:
    """The numbers are those of the fields in onnx.proto."""
    pads = _message({1: "pads", 8: [1] * 6, 20: _LIST_OF_INTS})
    node = _message({1: ["x", "w"], 2: "y", 4: "Conv", 5: pads})
    weights = _message({1: list(filters.shape), 2: _FLOAT, 8: "w", 9: filters.astype("<f4").tobytes()})
    x, y = (_message({1: name, 2: _message({1: _message({1: _FLOAT})})}) for name in "xy")
    graph = _message({1: node, 2: "check", 5: weights, 11: x, 12: y})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "check.onnx")
        path.write_bytes(_message({1: _IR_VERSION, 7: graph, 8: _message({2: _OPSET})}))
        yield path


def _message(fields: dict[int, Any]) -> bytes:
    """A protocol buffer, in which a list is a repeated field."""
    repeated = {number: value if isinstance(value, list) else [value] for number, value in fields.items()}
    return b"".join(_field(number, value) for number, values in repeated.items() for value in values)


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)

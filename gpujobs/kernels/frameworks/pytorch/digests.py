"""Digests that tell one set of frozen weights from another, computed where the weights lie.

Checkpoints hold them, so the arithmetic must never change.
"""

import hashlib
from collections.abc import Collection
from typing import Any

import torch

from gpujobs.kernels.frameworks.pytorch import common

_COLUMNS, _ROWS = 1021, 4096
"""A prime, so that a row of the table is no row of a weight, and how many rows are summed at a time."""


def is_dense(tensor: Any) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)


def of_weights(model: Any, keys: Collection[str]) -> dict[str, str]:
    state = common.sized(model.state_dict()) if keys else {}
    return {key: _digest(tensor) for key, tensor in state.items() if key in keys and is_dense(tensor)}


def _digest(tensor: Any) -> str:
    """Its bits become a table of integers, and only the sums of rows and columns leave the device."""
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))  # a single number may have any stride
    words = flat.view(torch.int16 if tensor.itemsize > 1 else torch.int8)
    for part in words.split(_COLUMNS * _ROWS):
        table = torch.nn.functional.pad(part, (0, -len(part) % _COLUMNS)).view(-1, _COLUMNS).int()
        sums = torch.cat([table.sum(axis, dtype=torch.int32) for axis in (0, 1)])
        digest.update(common.to_array(sums).astype("<i4").tobytes())
    return digest.hexdigest()[:16]

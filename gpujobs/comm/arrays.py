"""NumPy arrays, CuPy arrays and PyTorch tensors, seen alike as flat arrays that a transport can move."""

import io
import math
import pickle
import sys
from typing import Any, NamedTuple

import numpy as np

from gpujobs.devices import Device
from gpujobs.scheduler.pickling import ResultPickler

_GPU = Device(0, is_gpu=True)
# NumPy works a dtype's name out anew each time, which shows in a small collective.
_NAMES = {np.dtype(code): np.dtype(code).name for code in "?bBhHiIlLefdgFDG"}


class Spec(NamedTuple):
    """All about an array but its values."""

    library: str
    on_gpu: bool
    shape: tuple[int, ...]
    dtype: str
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def as_type(self, dtype: np.dtype[Any]) -> "Spec":
        return self._replace(dtype=_NAMES[dtype], itemsize=dtype.itemsize)


def describe(x: Any) -> Spec | None:
    """None for anything but a plain array of numbers."""
    if type(x) in (np.ndarray, np.memmap):
        return Spec("numpy", False, x.shape, _NAMES[x.dtype], x.itemsize) if x.dtype in _NAMES else None
    if (cupy := sys.modules.get("cupy")) and isinstance(x, cupy.ndarray):
        return Spec("cupy", True, x.shape, x.dtype.name, x.itemsize)
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor) and x.layout == torch.strided:
        return Spec("torch", x.is_cuda, tuple(x.shape), str(x.dtype).removeprefix("torch."), x.element_size())
    return None


def pickled(value: Any) -> tuple[np.ndarray, Spec]:
    """Any other value, as an array of bytes from which `from_bytes` brings it back."""
    ResultPickler(file := io.BytesIO(), protocol=5).dump(value)
    raw = np.frombuffer(file.getbuffer(), np.uint8)
    return raw, Spec("pickle", False, raw.shape, "uint8", 1)


def to_bytes(x: Any, spec: Spec, *, on_gpu: bool) -> Any:
    """The values in C order, as a flat uint8 array of NumPy or, `on_gpu`, of CuPy. It may be a view."""
    if not spec.nbytes:
        return np.empty(0, np.uint8)
    if spec.library == "torch":
        torch = sys.modules["torch"]
        dense = x.detach().resolve_conj().resolve_neg().contiguous()
        raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
        return _GPU.xp.from_dlpack(raw) if on_gpu else raw.cpu().numpy()
    if spec.library == "cupy" and not on_gpu:
        x = x.get()
    return (_GPU.xp if on_gpu else np).ascontiguousarray(x).reshape(-1).view(np.uint8)


def from_bytes(raw: Any, spec: Spec, device: Device) -> Any:
    """The array that `spec` describes, which takes `raw` over. On a CPU worker it is always the host's."""
    if spec.library == "pickle":
        return pickle.loads(raw)
    on_gpu = spec.on_gpu and device.is_gpu
    if spec.library == "torch":
        import torch

        place, dtype = ("cuda:0" if on_gpu else "cpu"), getattr(torch, spec.dtype)
        if not spec.nbytes:
            return torch.empty(spec.shape, dtype=dtype, device=place)
        tensor = torch.from_numpy(raw) if isinstance(raw, np.ndarray) else torch.from_dlpack(raw)
        return tensor.view(dtype).reshape(spec.shape).to(place)
    array = raw.view(spec.dtype).reshape(spec.shape)
    return device.xp.asarray(array) if on_gpu else array


def astype(x: Any, dtype: str) -> Any:
    return x.astype(dtype) if hasattr(x, "astype") else x.to(getattr(sys.modules["torch"], dtype))

"""Unpickling a result in the caller without starting CUDA on a GPU that may be somebody else's.

What was on a GPU goes to the caller's current one only if that is in the device list, or if the caller has
memory there already. Otherwise it stays on the host.
"""

import io
import os
import pickle
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from gpujobs.devices.gpus import pci_address, visible_gpus
from gpujobs.scheduler import tensors
from gpujobs.scheduler.pickling import Packed
from gpujobs.text import note

_ON_HOST = "results from GPUs arrive on the host, because this process's current GPU isn't in the device list"


class GpuResults:
    def __init__(self, gpus: Iterable[str]) -> None:
        """`gpus` are the workers' values of `CUDA_VISIBLE_DEVICES`."""
        self._listed = {gpu for mask in gpus for gpu in mask.split(",") if gpu}
        self._visible, self._note = cache(visible_gpus), cache(note)
        self._usable: set[tuple[Callable[..., bool], int]] = set()
        self._loaders: dict[tuple[str, str], Any] = {
            (tensors.__name__, "_tensor"): self._tensor,
            (tensors.__name__, "_cupy_array"): self._cupy_array,
            ("torch.storage", "_load_from_bytes"): self._storage,
        }

    def unpack(self, packed: Packed) -> Any:
        unpickler = _Unpickler(io.BytesIO(packed.data), buffers=packed.buffers)
        unpickler.loaders = self._loaders
        return unpickler.load()

    def _tensor(self, array: Any, dtype: Any, on_gpu: bool, requires_grad: bool) -> Any:
        return tensors._tensor(array, dtype, on_gpu and self._torch_may(), requires_grad)

    def _storage(self, data: bytes) -> Any:
        """Of a tensor that PyTorch pickles itself, such as a sparse one or a subclass's."""
        import torch

        def move(storage: Any, place: str) -> Any:
            return storage.cuda() if place.startswith("cuda") and self._torch_may() else storage

        return torch.load(io.BytesIO(data), move, weights_only=False)

    def _torch_may(self) -> bool:
        from torch import cuda

        number = cuda.current_device() if cuda.is_initialized() else 0
        return cuda.is_available() and self._may(number, partial(cuda.memory_reserved, number), _torch_sees)

    def _cupy_array(self, array: Any) -> Any:
        try:
            import cupy

            number = cupy.cuda.runtime.getDevice()
        except (ImportError, RuntimeError):
            return array
        may = self._may(number, cupy.get_default_memory_pool().total_bytes, _cupy_sees)
        return cupy.asarray(array) if may else array

    def _may(self, number: int, held: Callable[[], int], sees: Callable[[int, str], bool]) -> bool:
        if (sees, number) in self._usable or held() or self._is_listed(number, sees):
            self._usable.add((sees, number))
            return True
        self._note(_ON_HOST)
        return False

    def _is_listed(self, number: int, sees: Callable[[int, str], bool]) -> bool:
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            return not self._listed.isdisjoint(self._visible()[number : number + 1])
        if self._listed and self._listed.issuperset(self._visible()):
            return True
        return any(sees(number, uuid) for uuid in self._listed)  # CUDA may number them unlike NVML


def _torch_sees(number: int, uuid: str) -> bool:
    import torch

    return uuid == f"GPU-{torch.cuda.get_device_properties(number).uuid}"


def _cupy_sees(number: int, uuid: str) -> bool:
    import cupy

    return bool(number == cupy.cuda.runtime.deviceGetByPCIBusId(_pci_address(uuid)))


_pci_address = cache(pci_address)


class _Unpickler(pickle.Unpickler):
    loaders: dict[tuple[str, str], Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.loaders.get((module, name)) or super().find_class(module, name)

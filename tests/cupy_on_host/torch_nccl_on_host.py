"""PyTorch's NCCL process group, played by its Gloo group on 127.0.0.1, which takes the same calls.

As with the real one, a dead peer means a hang. A result is garbage until its work is waited for.
"""

import threading
from datetime import timedelta

import torch.distributed as dist
from cuda_on_host import _devices, _memory, _streams


class _Work:
    def __init__(self, tensor):
        self._tensor, self._bytes = (
            tensor,
            _memory.at(tensor.data_ptr(), tensor.nbytes) if len(tensor) else None,
        )
        if len(tensor):
            self._result = self._bytes.copy()
            self._bytes.fill(_memory.GARBAGE)

    def wait(self):
        if self._bytes is not None:
            if (self._bytes != _memory.GARBAGE).any():
                raise _streams.Fault("a tensor was changed while NCCL was at work on it")
            self._bytes[:], self._bytes = self._result, None
        return True


class ProcessGroupNCCL:
    def __init__(self, store, rank, size, timeout=timedelta(minutes=10)):
        store.set(f"gpu {rank}", gpu := str(_devices.visible()[_devices.current()]))
        if [store.get(f"gpu {peer}").decode() for peer in range(size)].count(gpu) > 1:
            raise dist.DistBackendError("Duplicate GPU detected")
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timeout
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options)

    def allreduce(self, tensors):
        return self._run(tensors, self._gloo.allreduce, tensors)

    def alltoall_base(self, output, input, *sizes):
        return self._run([output, input], self._gloo.alltoall_base, output, input, *sizes)

    def abort(self):
        self._gloo = None

    def _run(self, tensors, call, *args):
        if not all(tensor.is_cuda and tensor.is_contiguous() for tensor in tensors):
            raise ValueError("Tensors must be CUDA and dense")
        work = call(*args)
        try:
            work.wait()
        except RuntimeError:
            threading.Event().wait()
        return _Work(tensors[0])


def install():
    dist.ProcessGroupNCCL, dist.is_nccl_available = ProcessGroupNCCL, lambda: True

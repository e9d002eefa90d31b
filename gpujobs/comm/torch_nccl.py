"""The transport between GPUs for tensors: the NCCL that PyTorch brings, in a process group of our own."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gpujobs.comm.transport import Transfers, Transport
from gpujobs.errors import DeviceError

PATIENCE = timedelta(days=7)
"""PyTorch's own limit would end a run in which one rank is slow. The launcher notices a rank that is dead."""


def open_store(rank: int, exchange: Callable[[str, Any], list[Any]]) -> Any:
    """Where the ranks find NCCL's id: a file without a name or, across hosts, a free port of rank 0's."""
    hosts = exchange("start NCCL", socket.gethostname())
    if len(set(hosts)) > 1:
        server = None if rank else dist.TCPStore(hosts[0], 0, is_master=True, wait_for_workers=False)
        port = exchange("NCCL's port", None if server is None else server.port)[0]
        return dist.TCPStore(hosts[0], port) if server is None else server
    # It is never closed, since the store writes to its path whenever PyTorch's threads let go of it.
    file = None if rank else os.memfd_create("nccl")
    path = exchange("NCCL's file", f"/proc/{os.getpid()}/fd/{file}")[0]
    return dist.FileStore(f"/proc/self/fd/{os.open(path, os.O_RDWR) if rank else file}", -1)


class TorchNcclTransport(Transport):
    """No call makes the host wait. Each follows the kernels queued before it, and precedes later ones."""

    xp = torch

    def __init__(self, rank: int, size: int, exchange: Callable[[str, Any], list[Any]]) -> None:
        super().__init__(rank, size)
        if not dist.is_nccl_available():
            raise DeviceError(f"PyTorch {torch.__version__} was built without NCCL, which several GPUs need")
        self._group = dist.ProcessGroupNCCL(open_store(rank, exchange), rank, size, PATIENCE)
        self.sum_in_any_order(self.buffer(1, "float32"))  # connects, which is not for a backward pass to do

    def close(self) -> None:
        self._group.abort()

    def buffer(self, count: int, dtype: Any) -> Any:
        return torch.zeros(count, dtype=getattr(torch, dtype), device="cuda")

    def swap(self, outgoing: Transfers, incoming: Transfers) -> None:
        sent, taken = (
            [[array.view(torch.uint8) for to, array in transfers if to == rank] for rank in range(self.size)]
            for transfers in (outgoing, incoming)
        )
        sizes = [[sum(map(len, parts)) for parts in by_rank] for by_rank in (taken, sent)]
        source = torch.cat([self.buffer(0, "uint8"), *(part for parts in sent for part in parts)])
        self._group.alltoall_base(result := source.new_empty(sum(sizes[0])), source, *sizes).wait()
        targets = [part for parts in taken for part in parts]
        for target, part in zip(targets, result.split(list(map(len, targets))), strict=False):
            target.copy_(part)

    def begin_sum(self, buffer: Any) -> Any:
        """Sum in place, beside the kernels that come next. Those after the result's `wait()` see the sum."""
        return self._group.allreduce([buffer])

    def sum_in_any_order(self, buffer: Any) -> None:
        self.begin_sum(buffer).wait()

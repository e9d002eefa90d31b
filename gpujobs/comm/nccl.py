"""The transport between GPUs: NCCL, through CuPy. Its id goes by the mailbox, so we open no port."""

from collections.abc import Callable
from typing import Any

from gpujobs.comm.transport import Transfers, Transport
from gpujobs.devices import Device
from gpujobs.errors import MissingExtraError

SUMMED_TYPES = {"float32": "NCCL_FLOAT32", "float64": "NCCL_FLOAT64"}


def library(device: Device) -> Any:
    device.xp  # noqa: B018 (says which extra provides CuPy)
    from cupy.cuda import nccl

    if not nccl.available:
        raise MissingExtraError(
            "collectives between GPUs need NCCL: pip install 'gpujobs[cuda13]' (or cuda12)"
        )
    return nccl


class NcclTransport(Transport):
    """Calls are queued on CuPy's current stream, in order with the kernels that use their arrays."""

    def __init__(
        self, rank: int, size: int, exchange: Callable[[str, Any], list[Any]], device: Device
    ) -> None:
        super().__init__(rank, size)
        self.xp, self._nccl = device.xp, library(device)
        unique_id = exchange("start NCCL", self._nccl.get_unique_id() if rank == 0 else None)[0]
        self._comm = self._nccl.NcclCommunicator(size, unique_id, rank)

    def close(self) -> None:
        self._comm.abort()  # no call is under way, and unlike `destroy` this also works after a failure

    def swap(self, outgoing: Transfers, incoming: Transfers) -> None:
        stream = self.xp.cuda.get_current_stream()
        self._nccl.groupStart()
        for transfer, transfers in ((self._comm.send, outgoing), (self._comm.recv, incoming)):
            for rank, array in transfers:
                if array.size:
                    transfer(array.data.ptr, array.nbytes, self._nccl.NCCL_UINT8, rank, stream.ptr)
        self._nccl.groupEnd()
        stream.synchronize()  # a tensor's memory may be reused on another stream once we return

    def allreduce(self, flat: Any, op: str) -> Any:
        if op != "sum" or flat.dtype.name not in SUMMED_TYPES:
            return super().allreduce(flat, op)
        self.sum_in_any_order(result := flat.copy())
        return result

    def sum_in_any_order(self, buffer: Any) -> None:
        stream = self.xp.cuda.get_current_stream()
        address, kind = buffer.data.ptr, getattr(self._nccl, SUMMED_TYPES[buffer.dtype.name])
        self._comm.allReduce(address, address, buffer.size, kind, self._nccl.NCCL_SUM, stream.ptr)
        stream.synchronize()

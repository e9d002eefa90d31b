"""NCCL between processes, over nameless local sockets. As with the real one, a dead peer means a hang."""

import os
import pickle
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener

import numpy as np
from cuda_on_host import _devices, _memory, _streams

available = True
NCCL_SUM = 0
NCCL_UINT8, NCCL_FLOAT32, NCCL_FLOAT64 = 1, 7, 8
_DTYPES = {NCCL_UINT8: np.uint8, NCCL_FLOAT32: np.float32, NCCL_FLOAT64: np.float64}
_group = None


class NcclError(RuntimeError):
    pass


def get_version():
    return 20000


def get_unique_id():
    return uuid.uuid4().hex.encode()


def groupStart():
    global _group
    _group = {}


def groupEnd():
    """Each peer's sends, and each peer's receives, go in order; all of these go at the same time."""
    global _group
    queues, _group = _group.values(), None
    with ThreadPoolExecutor(len(queues) + 1) as threads:
        list(threads.map(lambda queue: [step() for step in queue], queues))


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        self._rank, self._size, self._device, self._peers = rank, ndev, _devices.current(), {}
        gpu = _devices.visible()[self._device]
        with Listener(_address(commId, rank), backlog=ndev) as listener:
            links = [_connect(_address(commId, peer)) for peer in range(rank)]
            links += [listener.accept() for _ in range(rank + 1, ndev)]
        for link in links:
            link.send((rank, gpu))
        for link in links:
            peer, their_gpu = link.recv()
            if their_gpu == gpu:
                raise NcclError("NCCL_ERROR_INVALID_USAGE: Duplicate GPU detected")
            self._peers[peer] = link

    def send(self, sendbuf, count, datatype, peer, stream):
        self._post(
            ("send", peer), self._put, peer, "send", self._view(sendbuf, count, datatype, stream, False)
        )

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._post(
            ("recv", peer), self._take, peer, "send", self._view(recvbuf, count, datatype, stream, True)
        )

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert op == NCCL_SUM
        own = self._view(sendbuf, count, datatype, stream, False)
        terms = [own if rank == self._rank else np.empty_like(own) for rank in range(self._size)]
        groupStart()
        for peer in self._peers:
            self._post(("send", peer), self._put, peer, "allReduce", own)
            self._post(("recv", peer), self._take, peer, "allReduce", terms[peer])
        groupEnd()
        # NCCL promises no order, so this one is unlike the package's own.
        self._view(recvbuf, count, datatype, stream, True)[:] = sum(reversed(terms))

    def abort(self):
        for link in self._peers.values():
            link.close()
        self._peers = None

    def _view(self, pointer, count, datatype, stream, writes):
        size = count * np.dtype(_DTYPES[datatype]).itemsize
        memory = _memory.find(pointer, size)
        if size and (memory is None or memory.device_id != self._device):
            raise _streams.Fault("NCCL was given memory that is not on its communicator's device")
        if size:
            _streams.by_pointer(stream)._run(*([[], [memory]] if writes else [[memory], []]))
        return _memory.at(pointer, size).view(_DTYPES[datatype])

    def _post(self, queue, step, *args):
        if _group is None:
            raise _streams.Fault("sends and receives outside a group can wait for each other for ever")
        _group.setdefault(queue, []).append(lambda: _or_hang(step, *args))

    def _put(self, peer, call, values):
        self._peers[peer].send_bytes(pickle.dumps((call, values)))

    def _take(self, peer, call, into):
        their_call, values = pickle.loads(self._peers[peer].recv_bytes())
        if (their_call, values.dtype, values.size) != (call, into.dtype, into.size):
            raise _streams.Fault(f"{their_call} of {values.size} met {call} of {into.size} elements")
        into[:] = values
        if os.environ.get("SIMULATED_BAD_PEERS"):
            into[into.size // 2 :] = 0


def _address(unique_id, rank):
    return f"\0simulated-nccl-{unique_id.decode()}-{rank}"


def _connect(address):
    while True:
        try:
            return Client(address)
        except ConnectionRefusedError:
            time.sleep(0.005)


def _or_hang(step, *args):
    try:
        step(*args)
    except (EOFError, ConnectionError):
        threading.Event().wait()

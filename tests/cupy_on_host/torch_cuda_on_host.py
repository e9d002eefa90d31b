"""`torch.cuda` for the simulated GPU. `torch_on_host` says how to use it."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch_graphs_on_host
from cuda_on_host import _devices, _memory, _streams


class Stream:
    """Like PyTorch's, it neither waits for the default stream nor is waited for.

    As in the oldest PyTorch that is supported, it is no context manager.
    """

    def __init__(self, device=None, priority=0, *, _queue=None):
        self._queue = _queue or _streams.Stream(non_blocking=True)
        self.cuda_stream, self.device = self._queue.ptr, torch.device("cuda", self._queue.device_id)

    def __eq__(self, other):
        return isinstance(other, Stream) and self._queue is other._queue

    def __hash__(self):
        return hash(self._queue)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self._queue.wait_event(event._event)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self._queue.synchronize()


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._event, self._asked = _streams.Event(), False

    def record(self, stream=None):
        self._event.record((stream or current_stream())._queue)
        self._asked = False

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """Unfinished work ends when it is asked about for the second time, so both answers get tested."""
        if self._asked:
            _streams.finish(self._event._clock)
        self._asked = True
        return all(_streams.finished.get(stream, 0) >= tick for stream, tick in self._event._clock.items())

    def synchronize(self):
        self._event.synchronize()


def current_stream(device=None):
    return Stream(_queue=_streams.torch_stream())


@contextmanager
def _use(stream):
    _streams.torch_streams().append((stream or current_stream())._queue)
    try:
        yield
    finally:
        _streams.torch_streams().pop()


def install():
    pool = _memory.MemoryPool()
    vars(torch.cuda).update(
        CUDAGraph=torch_graphs_on_host.CUDAGraph,
        Event=Event,
        ExternalStream=lambda stream_ptr, device=None: Stream(_queue=_streams.by_pointer(stream_ptr)),
        Stream=Stream,
        current_device=_devices.current,
        current_stream=current_stream,
        default_stream=lambda device=None: Stream(_queue=_streams.default_stream()),
        device_count=lambda: len(_devices.visible()),
        empty_cache=lambda: _devices.visible() and pool.free_all_blocks(),
        get_device_properties=lambda device=None: SimpleNamespace(
            name="Simulated GPU", major=9, minor=0, total_memory=_memory.capacity()
        ),
        graph=torch_graphs_on_host.graph,
        is_available=lambda: bool(_devices.visible()),
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        mem_get_info=lambda device=None: (_memory.capacity() - pool.total_bytes(), _memory.capacity()),
        memory_allocated=lambda device=None: pool.used_bytes(),
        memory_reserved=lambda device=None: pool.total_bytes(),
        stream=_use,
        synchronize=lambda device=None: _streams.await_device(_devices.current()),
    )

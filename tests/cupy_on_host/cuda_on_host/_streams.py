"""Streams and events, as vector clocks.

Work is done at once, but counts as unfinished until a synchronisation proves otherwise. Two accesses to one
allocation that nothing orders, of which one writes, raise `Fault`, however the timing falls on this run.
"""

import threading
from itertools import count

from cuda_on_host import _counts, _devices

lock = threading.RLock()
finished = {}
"""For each stream, how many of its operations the host knows to be done."""
in_flight = []
"""Copies to and from pinned memory: the stream, the operation's number, and what to do when it ends."""
_streams, _defaults, _numbers, _thread = {}, {}, count(1), threading.local()


class Fault(AssertionError):
    """Code that may work on one run on a real GPU, and corrupt data on the next."""


def merge(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


def finish(clock):
    with lock:
        merge(finished, clock)
        due = [copy for copy in in_flight if finished.get(copy[0], 0) >= copy[1]]
        in_flight[:] = [copy for copy in in_flight if finished.get(copy[0], 0) < copy[1]]
        for *_, action in due:
            action()


def await_clock(clock):
    _counts.add("waits")
    finish(clock)


def await_device(device):
    clock = {}
    with lock:
        for stream in list(_streams.values()):
            if stream.device_id == device:
                merge(clock, stream._clock)
    await_clock(clock)


class History(dict):
    """Each stream's last read and last write of some memory."""

    def access(self, stream, writes, place):
        for (other, wrote), (tick, there) in list(self.items()):
            if (writes or wrote) and stream._clock.get(other, 0) < tick:
                raise Fault(
                    f"{place} {'writes' if writes else 'reads'} on {stream} what {there} may still be "
                    f"{'writing' if wrote else 'reading'} on {other} (as this array, or as one since freed)"
                )
        self[stream, writes] = stream._clock[stream], place

    def absorb(self, other):
        for key, entry in list(other.items()):
            self[key] = max(self.get(key, entry), entry)


class _CurrentDefault:
    def __get__(self, *_):
        return default_stream()


class Stream:
    null = _CurrentDefault()

    def __init__(self, null=False, non_blocking=False):
        self.device_id, self.is_non_blocking = _devices.current(), non_blocking
        self.ptr, self._clock = 0 if null else next(_numbers), {}
        self._freed = History()
        """Of the blocks that went back to this stream's pool, any of which the next allocation may get."""
        _streams[self.device_id, self.ptr] = self

    def __repr__(self):
        return f"stream {self.ptr}" if self.ptr else "the default stream"

    def __enter__(self):
        self._check_device()
        _entered().append(self)
        return self

    def __exit__(self, *_):
        _entered().pop()

    def synchronize(self):
        with lock:
            self._join_implicitly()
            await_clock(self._clock)

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        with lock:
            merge(self._clock, event._clock)

    def _run(self, reads=(), writes=()):
        """Queue one operation on these allocations."""
        self._check_device()
        with lock:
            self._join_implicitly()
            self._clock[self] = self._clock.get(self, 0) + 1
            place = _counts.caller()
            for memories, writing in ((reads, False), (writes, True)):
                for memory in memories:
                    memory._history.access(self, writing, place)

    def _at_end(self, action):
        in_flight.append((self, self._clock[self], action))

    def _join_implicitly(self):
        """The default stream and the blocking ones wait for each other."""
        merge(self._clock, finished)
        for other in list(_streams.values()):
            blocking = not (self.is_non_blocking or other.is_non_blocking)
            if blocking and other.device_id == self.device_id and 0 in (self.ptr, other.ptr):
                merge(self._clock, other._clock)

    def _check_device(self):
        if self.device_id != _devices.current():
            raise Fault(f"{self} is on device {self.device_id}, but {_devices.current()} is current")


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._clock = {}

    def record(self, stream=None):
        stream = stream or get_current_stream()
        with lock:
            stream._join_implicitly()
            self._clock = dict(stream._clock)

    def synchronize(self):
        await_clock(self._clock)


def _entered():
    return vars(_thread).setdefault("entered", [])


def default_stream():
    with lock:
        if (device := _devices.current()) not in _defaults:
            _defaults[device] = Stream(null=True)
        return _defaults[device]


def get_current_stream():
    own = [stream for stream in _entered() if stream.device_id == _devices.current()]
    return own[-1] if own else default_stream()


def torch_streams():
    """Those that this thread has entered. PyTorch's current stream is not CuPy's."""
    return vars(_thread).setdefault("torch", [])


def torch_stream():
    return torch_streams()[-1] if torch_streams() else default_stream()


def by_pointer(pointer):
    if pointer and (_devices.current(), pointer) not in _streams:
        raise Fault(f"stream {pointer} is not on the current device, {_devices.current()}")
    return _streams[_devices.current(), pointer] if pointer else default_stream()

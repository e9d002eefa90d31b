"""Jobs and results in the form in which they travel.

Each is pickled by itself and at once, so that being in a batch changes nothing: no two share an object,
a later change doesn't reach back, and one that can't be pickled fails alone. Plain values, which are
immutable, need none of that and travel as they are.
"""

import io
import marshal
import pickle
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from gpujobs.scheduler.definitions import allow_module_proxies, reduce_outgoing, sparing_the_original
from gpujobs.scheduler.large_arguments import SHARE_FROM, SharedCopies, SharedCopy, is_large
from gpujobs.scheduler.mapped_arguments import reduce_mapped, writes_to_file
from gpujobs.scheduler.tensors import reduce_to_send

NUMBERS = frozenset({type(None), bool, int, float, complex})
SHORT, MOST_PARTS = 1024, 32
OUT_OF_BAND_FROM = 32 * 1024


def is_plain(value: Any) -> bool:
    """Whether a value is a number, a short text, or a short tuple of those."""
    if type(value) is tuple:
        return len(value) <= 16 and (NUMBERS.issuperset(map(type, value)) or all(map(_is_atom, value)))
    return _is_atom(value)


def _is_atom(value: Any) -> bool:
    kind = type(value)
    return kind in NUMBERS or ((kind is str or kind is bytes) and len(value) <= SHORT)


class Packed:
    """One pickled value. `buffers` are views of its large arrays, and it keeps its `copies` alive."""

    __slots__ = ("buffers", "copies", "data", "nbytes")

    def __init__(self, data: Any, buffers: Sequence[Any] = (), copies: Sequence[SharedCopy] = ()) -> None:
        self.data, self.buffers, self.copies = data, buffers, copies
        self.nbytes = len(data) + sum(memoryview(buffer).nbytes for buffer in buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        data = self.data if type(self.data) is bytes and len(self.data) < OUT_OF_BAND_FROM else None
        return Packed, (data or pickle.PickleBuffer(self.data), [*map(pickle.PickleBuffer, self.buffers)])

    def weight(self) -> int:
        return self.nbytes + sum(copy.charge() for copy in self.copies)

    def unpack(self) -> Any:
        return pickle.loads(self.data, buffers=self.buffers)


class ResultPickler(cloudpickle.Pickler):
    """Makes every array arrive writable, and lets large ones go out of band."""

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), type):
            return sparing_the_original(super().reducer_override(value))
        if issubclass(type(value), ModuleType):
            allow_module_proxies()
        if _is_array(value):
            as_it_is = type(value).__name__ == "ndarray" and value.flags.writeable and value.flags.forc
            return (value if as_it_is else sys.modules["numpy"].array(value)).__reduce_ex__(5)
        reduction = reduce_to_send(value)
        return super().reducer_override(value) if reduction is NotImplemented else reduction


class JobPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: SharedCopies | None, moment: object) -> None:
        super().__init__(file, protocol=5)
        self._shared, self._moment = shared, moment
        self.copies: list[SharedCopy] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is FunctionType and value.__module__ == "cloudpickle.cloudpickle":
            return NotImplemented  # by name; finding that out would take a third of a small function's time
        if type(value) is FunctionType or issubclass(type(value), type):
            return reduce_outgoing(value, super().reducer_override)
        if issubclass(type(value), ModuleType):
            allow_module_proxies()
        if _is_array(value):
            return self._reduce_array(value)
        reduction = reduce_to_send(value)
        return super().reducer_override(value) if reduction is NotImplemented else reduction

    def _reduce_array(self, value: Any) -> Any:
        array, is_output = sys.modules["numpy"].asarray(value), writes_to_file(value)
        shared = self._shared
        if shared and shared.local and (is_output or is_large(array)) and (mapped := reduce_mapped(value)):
            return mapped
        if shared and is_large(array) and (copy := shared.copy_of(array, self._moment)):
            self.copies.append(copy)
            return copy.reduction(writable=not is_output)
        if is_output:  # its file is out of reach, so a write must fail rather than be lost
            array = array.copy()
            array.flags.writeable = False
        return array.__reduce_ex__(5)


def _is_array(value: Any) -> bool:
    kind = type(value)
    return kind.__module__ == "numpy" and kind.__name__ in ("ndarray", "memmap")


class Call:
    """It is unpickled as the function's result."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduction = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


def pack_job(job: Any, shared: SharedCopies, moment: object) -> Packed:
    """A snapshot of a job or a function, whose large arrays go into shared memory."""
    file = io.BytesIO()
    pickler = JobPickler(file, shared, moment)
    if shared.local:
        pickler.dump(job)
        return Packed(file.getvalue(), (), pickler.copies)
    # For other hosts each argument has a part of its own, so that a large one is known in the next job.
    # They still come from one pickler, and so share what they shared.
    kind = type(job) if type(job) in (tuple, list, dict) and len(job) <= MOST_PARTS else None
    parts = []
    for item in job.items() if kind is dict else job if kind else [job]:
        pickler.dump(item)
        part: Any = file.getvalue()
        file.truncate(file.seek(0))
        if len(part) >= SHARE_FROM and (copy := shared.copy_of_pickle(part)):
            pickler.copies.append(copy)
            function, args = copy.reduction(writable=False)
            part = Call(function, *args)
        parts.append(part)
    shared.remember(pickler.copies)
    return Packed(pickle.dumps(Call(_load_parts, kind, parts)), (), pickler.copies)


def _load_parts(kind: Any, parts: list[Any]) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(b"".join(parts)))
    items = [unpickler.load() for _ in parts]
    return kind(items) if kind else items[0]


def pack_result(value: Any, pickler: type[ResultPickler] = ResultPickler) -> Packed:
    """A result whose large arrays are not copied: if it has `buffers`, send it before they can change."""
    return Packed(*dump(value, pickler))


def dump(value: Any, pickler: Any, least: int = OUT_OF_BAND_FROM) -> tuple[bytes, list[memoryview]]:
    """A value's pickle, and views of its arrays of at least `least` bytes, which the pickle leaves out."""
    buffers: list[memoryview] = []

    def keep_inline(buffer: pickle.PickleBuffer) -> bool:
        if not (small := buffer.raw().nbytes < least):
            buffers.append(buffer.raw())
        return small

    file = io.BytesIO()
    pickler(file, protocol=5, buffer_callback=keep_inline).dump(value)
    return file.getvalue(), buffers

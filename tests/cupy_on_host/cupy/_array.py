"""The device array: NumPy's arithmetic, behind a type that never mixes with host arrays."""

import operator

import numpy as np
from cuda_on_host import _devices, _memory, _streams
from cuda_on_host._streams import Fault, get_current_stream

_WRITE_TO_FIRST = {"copyto", "fill", "put", "putmask", "place", "at", "setitem"}
_METHODS = (
    "all any argmax argmin astype clip conj copy cumsum dot fill flatten max mean min nonzero prod ravel "
    "repeat reshape round squeeze std sum swapaxes take transpose var view"
)
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"


class Device:
    def __init__(self, device=None):
        self.id, self._before = _devices.current() if device is None else int(device), []

    def __enter__(self):
        before = _devices.current()
        _devices.select(self.id)
        self._before.append(before)
        return self

    def __exit__(self, *_):
        _devices.select(self._before.pop())

    def use(self):
        _devices.select(self.id)

    def synchronize(self):
        _streams.await_device(self.id)


class ndarray:
    __module__ = "cupy"
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        if memptr is None:
            _memory.make_room(int(np.prod(shape)) * np.dtype(dtype).itemsize)
            self._values = _supported(np.empty(shape, dtype, order))
            self._values.ravel("K").view(np.uint8).fill(_memory.GARBAGE)
            self._memory = _memory.PooledMemory(self._values)
        else:
            whole = _memory.at(memptr.mem.ptr, memptr.mem.size)
            self._values = np.ndarray(shape, dtype, whole, memptr.ptr - memptr.mem.ptr, strides, order)
            self._memory = memptr.mem
            if not self._values.flags.aligned:
                raise Fault("a kernel would stop on this array's misaligned address")

    @property
    def data(self):
        return _memory.MemoryPointer(self._memory, self._values.ctypes.data - self._memory.ptr)

    @property
    def device(self):
        return Device(self._memory.device_id)

    @property
    def T(self):
        return self.transpose()

    @property
    def __cuda_array_interface__(self):
        return {**self._values.__array_interface__, "stream": get_current_stream().ptr or 1}

    def get(self, stream=None, order="C", out=None, blocking=True):
        with self.device:
            if out is None:
                out = np.empty_like(self._values, order=order)
            elif (out.shape, out.dtype) != (self.shape, self.dtype) or not out.flags.forc:
                raise ValueError("`out` must be contiguous, and have the array's shape and dtype")
            # CuPy makes this copy on the current stream, whichever one is given.
            source = self.astype(self.dtype, order="C" if out.flags.c_contiguous else "F", copy=False)
            stream = stream or get_current_stream()
            _memory.transfer(out.ctypes.data, source.data.ptr, self.nbytes, stream, blocking)
        return out

    def set(self, arr, stream=None):
        if (arr.shape, arr.dtype) != (self.shape, self.dtype) or not self.flags.forc:
            raise ValueError("set needs a contiguous array of the source's shape and dtype")
        arr = np.asarray(arr, order="C" if self.flags.c_contiguous else "F")
        with self.device:
            _memory.transfer(self.data.ptr, arr.ctypes.data, self.nbytes, stream or get_current_stream())

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def tobytes(self):
        return self.get().tobytes()

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        key = _index(key)
        # With an ellipsis NumPy gives a view of one element, as CuPy always does.
        return call(operator.getitem, self, key if any(part is ... for part in key) else (*key, ...))

    def __setitem__(self, key, value):
        call(operator.setitem, self, _index(key), _operand(value))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return call(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, function, types, args, options):
        return call(function, *args, **options)

    def __dlpack__(self, *, stream=None, **options):
        """Exports host memory, for `torch_on_host`."""
        _streams.torch_stream().wait_event(get_current_stream().record())
        owner = np.asarray(_Exported(self))
        return owner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._values.__dlpack_device__()

    def __reduce__(self):
        return array, (self.get(),)

    def __repr__(self):
        return f"<simulated cupy.ndarray {self.dtype} {self.shape} on device {self.device.id}>"


class _Exported:
    """Keeps an allocation out of the pool for as long as a consumer of DLPack holds it."""

    def __init__(self, held):
        self.held, self.__array_interface__ = held, held._values.__array_interface__


def call(function, *args, **options):
    """Run a NumPy function on device arrays, as one operation on the current stream."""
    if "initial" in options or ("where" in options and function is not np.copyto):
        raise TypeError("CuPy's ufuncs and reductions take neither `where` nor `initial`")
    if isinstance(function, np.ufunc):
        args = [_operand(value) for value in args]
    inputs = []
    with np.errstate(all="ignore"):
        result = function(*_unwrap(args, inputs), **{k: _unwrap(v, inputs) for k, v in options.items()})
    written = []
    _unwrap([options.get("out"), args[function.nin :] if isinstance(function, np.ufunc) else ()], written)
    if function.__name__ in _WRITE_TO_FIRST:
        written.append(args[0])
    result = _wrap(result, inputs, written)
    if written:  # and not merely a new view
        for value in inputs:
            if value.device.id != _devices.current():
                raise Fault(f"an array is on device {value.device.id}, but {_devices.current()} is current")
        get_current_stream()._run([a._memory for a in inputs], [a._memory for a in written])
    return result


def _unwrap(value, found):
    if isinstance(value, ndarray):
        found.append(value)
        return value._values
    if isinstance(value, np.ndarray) or type(value).__module__.startswith("torch"):
        raise TypeError(f"Unsupported type {type(value)}: it does not mix with device arrays")
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_unwrap(item, found) for item in value)
    return value


def _wrap(result, inputs, written):
    if isinstance(result, tuple | list):
        return (list if isinstance(result, list) else tuple)(_wrap(item, inputs, written) for item in result)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    values = _supported(np.asarray(result))
    for source in inputs:
        if values is source._values:
            return source
        if np.may_share_memory(values, source._values):
            return adopt(values, source._memory)
    written.append(new := adopt(values, _memory.PooledMemory(values)))
    return new


def adopt(values, memory):
    new = ndarray.__new__(ndarray)
    new._values, new._memory = values, memory
    return new


def _supported(values):
    if values.dtype.char not in "?bBhHiIlLqQefdFD" or not values.dtype.isnative:
        raise ValueError(f"Unsupported dtype {values.dtype}")
    return values


def _operand(value):
    if isinstance(value, tuple | list):
        raise TypeError(f"Unsupported type {type(value)}: it does not mix with device arrays")
    return value


def _index(key):
    """Indices are the one place where CuPy takes host arrays."""
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(array(part) if isinstance(part, np.ndarray) else part for part in parts)


def array(obj, dtype=None, copy=True, order="K", *, blocking=False):
    if isinstance(obj, ndarray):
        return obj.astype(dtype or obj.dtype, order=order or "K", copy=bool(copy))
    host = np.asarray(obj, dtype)
    result = ndarray(host.shape, host.dtype.newbyteorder("="), order="F" if host.flags.fnc else "C")
    result.set(host.astype(result.dtype, copy=False))
    if blocking:
        get_current_stream().synchronize()
    return result


def _method(name):
    return lambda *args, **options: call(getattr(np.ndarray, name), *args, **options)


def _operator(name):
    def apply(self, *others):
        if name.startswith("__i") and others:
            call(operator.setitem, self, ..., self)  # so that it counts as a write
        return call(getattr(np.ndarray, name), self, *map(_operand, others))

    return apply


for _name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_values.{_name}")))
for _name in _METHODS.split():
    setattr(ndarray, _name, _method(_name))
for _name in ["eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"]:
    setattr(ndarray, f"__{_name}__", _operator(f"__{_name}__"))
for _name in (prefix + name for name in _BINARY.split() for prefix in ("", "r", "i")):
    if _name != "imatmul":
        setattr(ndarray, f"__{_name}__", _operator(f"__{_name}__"))
for _kind in (bool, int, float, complex):
    setattr(ndarray, f"__{_kind.__name__}__", lambda self, kind=_kind: kind(self.get()))

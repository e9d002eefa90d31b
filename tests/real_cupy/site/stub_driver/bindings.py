"""Puts Python functions in the place of those in one of CuPy's compiled bindings.

Cython modules call each other through `__pyx_capi__`, a dict of capsules that each hold a function's address
and are named by its C signature. The importer copies the addresses, so it must be imported after the change.
"""

import ctypes
import traceback

from cuda_on_host import _counts

_signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_SCALARS = {
    "double": ctypes.c_double,
    "float": ctypes.c_float,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
}
_alive = []
"""A capsule owns neither its function nor its name."""


def _c_type(declared):
    return ctypes.py_object if declared.endswith("*") else _SCALARS.get(declared, ctypes.c_ssize_t)


def _callback(function, signature):
    result, _, parameters = signature.removesuffix(")").partition("(")
    # From this flag on, the parameters are Cython's own or optional. C lets a callee ignore the last ones.
    own = parameters.partition("int __pyx_skip_dispatch")[0].removesuffix("void")
    types = [_c_type(declared) for declared in own.split(", ") if declared]

    def call(*args):
        try:
            return function(*args) or 0
        except Exception:  # ctypes can't raise through its caller, so the test is told another way
            _counts.add("faults", name=repr(traceback.format_exc()))
            return 0

    return ctypes.PYFUNCTYPE(_c_type(result.strip()), *types)(call)


def replace(module, functions):
    table = getattr(module, "__pyx_capi__", {})
    for name, function in functions.items():
        setattr(module, name, function)
        if name in table:
            signature = _signature(table[name])
            callback = _callback(function, signature.decode())
            _alive.append((callback, signature))
            table[name] = _capsule(ctypes.cast(callback, ctypes.c_void_p), signature, None)


def ignore(*_):
    pass

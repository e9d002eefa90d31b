"""Every error that gpujobs raises."""

import reprlib
from importlib import import_module
from numbers import Real
from typing import Any


class GpujobsError(Exception):
    """The base of all our errors."""


class InputError(GpujobsError, ValueError):
    """The caller's files or options can't work. The message names the cause and the fix (exit code 2)."""


class DeviceError(InputError):
    """The device list doesn't fit the machine, or a framework can't use its GPUs."""


class MissingExtraError(InputError, ImportError):
    """An optional dependency is needed and not installed."""


class JobError(GpujobsError):
    """A unit of work failed on a device. The original exception, if there was one, is `__cause__`."""

    def __init__(self, message: str, index: int = -1, device: str = "", traceback: str = "") -> None:
        super().__init__(message)
        self.reason = message
        """What went wrong, without the words that name the job and the device."""
        self.index = index
        self.device = device
        self.traceback = traceback
        self.results: dict[int, Any] = {}
        if traceback:
            self.add_note(f"In the worker:\n{traceback.rstrip()}")


class CollectiveError(GpujobsError):
    """The ranks disagree about a collective, or one that should take part in it has left."""


def require(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        how = f"pip install 'gpujobs[{extra}]'"
        if extra == "chainer":  # that command alone fails, deep in Chainer's setup.py
            how += " with the build constraint setuptools<81 (see Chainer in docs/install.md)"
        raise MissingExtraError(f"{purpose} needs {error.name}: {how}") from None


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Return an option as an int, or refuse it."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def check_positive(name: str, value: Any) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0):
        raise InputError(f"{name} must be a number above 0, not {value!r}")


def check_function(name: str, value: Any, *, classes: bool = True) -> None:
    """Without `classes`, a class is taken for an instance that the caller forgot to make."""
    if isinstance(value, type) and not classes:
        raise InputError(f"{name} is the class {value.__name__}; pass an instance of it")
    if not callable(value):
        raise InputError(f"{name} must be a function, not {reprlib.repr(value)}")

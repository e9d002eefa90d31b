"""Every error that gpujobs raises."""

import reprlib
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from importlib import import_module
from numbers import Real
from types import MemberDescriptorType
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

    def like_its_cause(self) -> "JobError":
        """This error as an instance of the job's own exception too, with that one's `args` and attributes."""
        cause = self.__cause__
        # Those that steer a loop or a future would be swallowed, and a timeout of ours has no traceback.
        steers = (
            isinstance(cause, StopIteration | StopAsyncIteration) or type(cause).__name__ == "CancelledError"
        )
        if self.traceback and isinstance(cause, Exception) and not steers:
            with suppress(Exception):  # a class that allows no subclass
                return _joined(str(self), vars(self), cause)
        return self


class _JoinedError(JobError):
    _parts: tuple[str, dict[str, Any], Exception]

    def __str__(self) -> str:
        return self._parts[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _joined, self._parts, {"results": self.results}


@cache
def _joined_class(kind: type) -> Any:
    if issubclass(kind, _JoinedError):  # from a job's own call
        return kind
    return type(JobError.__name__, (_JoinedError, kind), {"__module__": __name__})


def _joined(message: str, attributes: dict[str, Any], cause: Exception) -> JobError:
    original: Any = type(cause)
    kind = _joined_class(original)
    builtin = next(base for base in original.__mro__ if base.__module__ == "builtins")
    error: JobError = builtin.__new__(kind, *cause.args)
    for base in original.__mro__:  # such as `errno` and `filename`, which aren't in its `vars`
        for member in vars(base).values():
            if isinstance(member, MemberDescriptorType):
                with suppress(AttributeError):
                    member.__set__(error, member.__get__(cause))
    vars(error).update(vars(cause) | attributes, _parts=(message, attributes, cause))
    error.args, error.__cause__ = cause.args, cause
    return error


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


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")

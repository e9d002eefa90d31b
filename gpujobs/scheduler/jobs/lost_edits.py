"""A job that changes an argument or a global and returns nothing was probably meant to fill the caller's."""

import zlib
from functools import partial
from types import FunctionType
from typing import Any

from gpujobs.scheduler.jobs.messages import arguments_of
from gpujobs.scheduler.large_arguments import is_edited, is_large
from gpujobs.scheduler.mapped_arguments import writes_to_file

REMARK = (
    "a job changed an argument or a global and returned None, but such a change stays in its worker; "
    "if you need it, return the value, or write to a numpy.memmap"
)
_MOST = 32


class EditCheck:
    """Made before a job, for what it was given directly."""

    def __init__(self, function: Any, job: Any) -> None:
        values = arguments_of(job)
        if isinstance(function, partial):
            values, function = [*values, *function.args, *function.keywords.values()], function.func
        if type(function) is FunctionType and function.__globals__.get("__name__") == "__main__":
            values += [
                function.__globals__.get(name) for name in function.__code__.co_names if name[0] != "_"
            ]
        self._values = values[:_MOST]
        self._before = list(map(mark, self._values))

    def finds_edit(self) -> bool:
        return self._before != list(map(mark, self._values))


def mark(value: Any) -> object:
    """Something quick to get that an edit changes."""
    kind = type(value)
    if kind in (list, dict):
        return len(value), [*map(id, value.values() if kind is dict else value)] if len(
            value
        ) < 10_000 else None
    if kind.__name__ == "Tensor" and kind.__module__ == "torch":
        return None if value.is_inference() else value._version
    if kind.__name__ == "ndarray" and kind.__module__ == "numpy" and not writes_to_file(value):
        return is_edited(value) if is_large(value) else zlib.crc32(value.tobytes())
    return None

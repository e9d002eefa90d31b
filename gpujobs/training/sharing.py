"""What `on_step` has in common with the training or the loader, and so may read or change."""

from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from gpujobs.kernels.frameworks.learner import Learner
from gpujobs.scheduler.bytecode import codes_in, names_in, steps_in
from gpujobs.training import changes

_ASSIGNING = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_INTO_OPTIMIZER = {"params", "state", "state_dict", "load_state_dict", "add_param_group", "target"}
"""The names that lead from an optimizer to more than its settings."""


def shared(function: Any, roots: Mapping[str, Any], learner: Learner) -> str:
    """The function's name for an object or a variable that the roots lead to as well, if there is one."""
    theirs, own = changes.reach(roots, learner), changes.reach({"": function}, learner)
    held = {id(item) for item in theirs.values() if _can_change(item, learner)}
    for path, item in own.items():
        if id(item) in held:
            return changes.spelt(path[1:]) or "itself"
    # A number is no object that both hold, but a variable or a class's attribute that one assigns.
    variables = {
        changes.spelt(path[-1:]).rpartition(".")[2]
        for path in theirs
        if isinstance(theirs.get(path[:-1]), FunctionType | type)
    }
    codes = (item.__code__ for item in own.values() if isinstance(item, FunctionType))
    return next((name for code in codes for name in _assigned(code) if name in variables), "")


def shared_optimizer(function: Any, learner: Learner) -> str:
    """The function's name for the optimizer, if it seems to use that one's parameters or state."""
    own = changes.reach({"": function}, learner)
    codes = (item.__code__ for item in own.values() if isinstance(item, FunctionType))
    if not any(word in _INTO_OPTIMIZER for code in codes for word in _words(code)):
        return ""
    return next((changes.spelt(path[1:]) for path, item in own.items() if item is learner.optimizer), "")


def _words(code: CodeType) -> Iterator[str]:
    """Its attributes, globals and texts."""
    yield from names_in(code)
    yield from (part for each in codes_in(code) for part in each.co_consts if isinstance(part, str))


def _can_change(item: Any, learner: Learner) -> bool:
    if isinstance(item, dict | list | set | np.ndarray) or learner.is_array(item):
        return True
    is_code = isinstance(item, type | FunctionType | MethodType)
    return not (is_code or changes.is_opaque(item) or item is learner.optimizer)


def _assigned(code: CodeType) -> Iterator[str]:
    return (step.argval for step in steps_in(code) if step.opname in _ASSIGNING)

"""Functions and classes that a worker can't import, and that so travel by value.

Stored results name this module and `_fill_unless_ours`, so neither may be moved or renamed.
"""

import copyreg
import sys
import threading
import weakref
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import cloudpickle

_sent: weakref.WeakSet[type] = weakref.WeakSet()
_registering = threading.Lock()
_STATE, _SETTER = 2, 5
"""Places in a pickle reduction. Only a class that goes by value has its own setter."""


def reduce_outgoing(definition: Any, reduce: Callable[[Any], Any]) -> Any:
    """cloudpickle's `reduce`, but by value also for a module whose top-level code is making the call.

    A worker that imported that module would make the call again, without end.
    """
    if (module := _being_imported(definition.__module__)) is None:
        reduction = reduce(definition)
    else:
        with _registering:
            reduction = _by_value(module, definition, reduce)
    if isinstance(definition, type) and reduction is not NotImplemented:
        _sent.add(definition)
    return reduction


def allow_module_proxies() -> None:
    """Let every pickler send by name a module with a class of its own, such as `torch.backends.cudnn`."""
    kinds = ModuleType.__subclasses__()
    for kind in kinds:  # the list grows meanwhile
        kinds += type.__subclasses__(kind)
        if kind not in copyreg.dispatch_table and kind.__reduce__ is object.__reduce__:
            copyreg.pickle(kind, _reduce_proxy)


def _reduce_proxy(proxy: Any) -> Any:
    for name, module in list(sys.modules.items()):
        if module is proxy:
            return import_module, (name,)
    return object.__reduce_ex__(proxy, 4)


def _being_imported(name: object) -> ModuleType | None:
    """The module, or a package around it, whose import has not ended."""
    while isinstance(name, str) and name:
        module = sys.modules.get(name)
        if getattr(getattr(module, "__spec__", None), "_initializing", False):
            return module
        name = name.rpartition(".")[0]
    return None


def _by_value(module: ModuleType, definition: Any, reduce: Callable[[Any], Any]) -> Any:
    if module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return reduce(definition)
    cloudpickle.register_pickle_by_value(module)
    try:
        return reduce(definition)
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def sparing_the_original(reduction: Any) -> Any:
    """A class's reduction for the way back.

    cloudpickle would write the worker's copy over the caller's class, whose methods would from then on
    see the globals as they were when the job was sent.
    """
    if reduction is NotImplemented or len(reduction) <= _SETTER:
        return reduction
    return (*reduction[:_STATE], (reduction[_SETTER], reduction[_STATE]), None, None, _fill_unless_ours)


def _fill_unless_ours(kind: type, filling: tuple[Callable[[type, Any], Any], Any]) -> None:
    if kind not in _sent:
        fill, state = filling
        fill(kind, state)

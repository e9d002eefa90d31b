"""What a model of transformers keeps in that library's globals, and so would lack in a worker.

Without it the model gives no hidden states or attentions, and a mixture of experts drops its balancing loss.
Stored results name this module, `_registered` and `_global`, so those can't be moved or renamed.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

_MODELS, _REGISTRY = "transformers.modeling_utils", "_CAN_RECORD_REGISTRY"
_CAPTURING, _COLLECTOR = "transformers.utils.output_capturing", "_active_collector"


def reduce_hub(value: Any) -> Any:
    """A reduction that also registers a model's outputs, as its constructor does, or `NotImplemented`."""
    if (registry := getattr(sys.modules.get(_MODELS), _REGISTRY, None)) is None:
        return NotImplemented
    if value is getattr(sys.modules.get(_CAPTURING), _COLLECTOR, None):  # a used model's hooks refer to it
        return _global, (_CAPTURING, _COLLECTOR)
    if (key := str(type(value))) not in registry:
        return NotImplemented
    make, arguments, *rest = value.__reduce_ex__(5)
    return _registered, (key, registry[key], make, arguments), *rest


def _registered(key: str, outputs: Any, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    _global(_MODELS, _REGISTRY).setdefault(key, outputs)
    return make(*arguments)


def _global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)

"""What a model of transformers keeps in that library's globals, and so would lack in a worker.

Without it the model gives no hidden states or attentions, and a mixture of experts drops its balancing loss.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

_MODELS, _REGISTRY = "transformers.modeling_utils", "_CAN_RECORD_REGISTRY"
_CAPTURING, _COLLECTOR = "transformers.utils.output_capturing", "_active_collector"


def of_layer(layer: Any) -> Any:
    """A reduction that also registers the class's outputs, as its constructor does. None for other layers."""
    registry, key = getattr(sys.modules.get(_MODELS), _REGISTRY, None), str(type(layer))
    if not isinstance(registry, dict) or key not in registry:
        return None
    make, arguments, *rest = layer.__reduce_ex__(5)
    return _registered, (key, registry[key], make, arguments), *rest


def of_globals() -> dict[int, Any]:
    """By its id, a reduction for the global that the hooks of a model that has been used refer to."""
    collector = getattr(sys.modules.get(_CAPTURING), _COLLECTOR, None)
    return {} if collector is None else {id(collector): (_global, (_CAPTURING, _COLLECTOR))}


def _registered(key: str, outputs: Any, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    _global(_MODELS, _REGISTRY).setdefault(key, outputs)
    return make(*arguments)


def _global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)

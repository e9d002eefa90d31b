"""Pickles that name the parts of a model and leave them out, for a worker that builds the model itself."""

from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.pytorch import common, placement

_built: ContextVar[tuple[Any, str]] = ContextVar("built")


def dumps(value: Any, model: Any, keys: Collection[str] | None) -> bytes:
    """Without the parameters that have these keys or, for None, without any of the model."""
    parameters = {name: p for name, p in model.named_parameters() if keys is None or name in keys}
    named: dict[int, Any] = {id(p): (_parameter, (name, p.requires_grad)) for name, p in parameters.items()}
    if keys is None:
        named |= {id(layer): (_layer, (name, layer.training)) for name, layer in model.named_modules()}
    return common.dumps(value, named)


def loads(data: bytes, model: Any, device: str) -> Any:
    token = _built.set((common.without_data_parallel(model), device))
    try:
        return common.loads(data, device)
    except AttributeError as error:
        raise InputError(f"the factory builds another model in a worker than it did here: {error}") from error
    finally:
        _built.reset(token)


def _parameter(name: str, requires_grad: bool) -> Any:
    model, device = _built.get()
    placement.move([parameter := model.get_parameter(name)], device)
    for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
        if hooks:  # the learner runs them, on the whole batch's gradient
            hooks.clear()
    parameter.requires_grad = requires_grad
    return parameter


def _layer(name: str, training: bool) -> Any:
    model, device = _built.get()
    if not name:
        placement.move(placement.tensors_of(model), device)
    (layer := model.get_submodule(name)).training = training
    return layer

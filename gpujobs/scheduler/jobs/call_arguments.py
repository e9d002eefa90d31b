"""From a job to a call of the user's function."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def caller(function: Callable[..., Any], extras: dict[str, Any]) -> Callable[[Any], Any]:
    """Wrap `function` to take one job. It gets the extras that it names, and `state` also by `**kwargs`."""
    parameters = _parameters(function) if extras else {}
    bound = function.keywords if isinstance(function, partial) else {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    takes = {*parameters, "state"} if takes_any else set(parameters)
    wanted = [name for name in extras if name in takes and name not in bound]
    if wanted:
        function = _with_extras(function, {name: extras[name] for name in wanted}, parameters)

    def call(job: Any) -> Any:
        kind = type(job)
        if kind is tuple or kind is list:
            return function(*job)
        return function(**job) if kind is dict else function(job)

    return call


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # some built-ins have no signature
        return {}


def _with_extras(
    function: Callable[..., Any], extras: dict[str, Any], parameters: dict[str, inspect.Parameter]
) -> Callable[..., Any]:
    """The job's arguments fill the parameters around the extras. A job may also give its own extras."""
    names = [name for name, each in parameters.items() if each.kind in _POSITIONAL]
    places = [(place, name) for place, name in enumerate(names) if name in extras]
    open_ended = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())

    def call(*args: Any, **kwargs: Any) -> Any:
        keywords = {**extras, **kwargs}
        gives_its_own = not open_ended and len(args) > len(names) - len(places)
        for place, name in places:
            if place <= len(args):
                value = keywords.pop(name)
                if not gives_its_own or place == len(args):
                    args = (*args[:place], value, *args[place:])
        return function(*args, **keywords)

    return call

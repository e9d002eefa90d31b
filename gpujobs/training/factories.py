"""A model that is given as a function, which each rank calls, so that its frozen weights never travel."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks import FRAMEWORKS, is_instance
from gpujobs.kernels.frameworks.learner import Learner, learner_for, training_framework
from gpujobs.scheduler.seeding import generators_restored, seed_host


@dataclass
class ModelFactory:
    function: Callable[[], Any]
    seed: int
    frozen: dict[str, str] = field(default_factory=dict)
    """The digests of the frozen weights that it gave the caller."""
    outdated: bool = False
    """Whether a callback has changed the caller's model, of which a rank then builds only those weights."""

    def build(self) -> Any:
        """What it initialises at random is the same in every rank, and in a run that is continued."""
        with generators_restored():
            seed_host(self.seed, "model")
            return self.function()


def made_learner(model: Any, optimizer: Any, seed: int) -> tuple[Learner, ModelFactory | None, Any]:
    """The learner, the model's factory, and the scheduler that the optimizer's factory may give with it."""
    factory, scheduler = None, None
    if not is_instance(model, *(name for each in FRAMEWORKS for name in each.model_classes)) and _takes(
        model
    ):
        model = (factory := ModelFactory(model, seed)).build()
        training_framework(model, "what the model's factory returns")
        if optimizer is not None and not _takes(optimizer, model):
            raise InputError(
                "with a factory for the model, the optimizer must be one too, such as "
                "lambda model: AdamW(model.parameters())"
            )
    if inspect.isclass(optimizer):
        raise InputError(
            f"the optimizer must be an instance or a function, not the class {optimizer.__name__}"
        )
    if _takes(optimizer, model):
        optimizer = optimizer(model)
        if optimizer is None:
            raise InputError("the optimizer's factory must return the optimizer, or that and a scheduler")
        optimizer, scheduler = optimizer if isinstance(optimizer, tuple) else (optimizer, None)
    return learner_for(model, optimizer), factory, scheduler


def _takes(function: Any, *arguments: Any) -> bool:
    with suppress(TypeError, ValueError):
        inspect.signature(function).bind(*arguments)
        return True
    return False

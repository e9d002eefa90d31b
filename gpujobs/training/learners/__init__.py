"""A model with its optimizer, behind one interface. Each framework's name appears in its own modules only."""

import sys
from importlib import import_module
from typing import Any

from gpujobs.errors import InputError
from gpujobs.training.learners.base import Learner

_CLASSES = (("torch.nn", "Module", "pytorch"), ("chainer", "Link", "chainer_link"))


def learner_for(model: Any, optimizer: Any) -> Learner:
    """A learner around the caller's own objects, which are checked to belong together."""
    for library, kind, name in _CLASSES:
        if library in sys.modules and isinstance(model, getattr(sys.modules[library], kind)):
            learner: Learner = import_module(f"{__name__}.{name}").adapt(model, optimizer)
            return learner
    found = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
    raise InputError(f"model must be an instance of torch.nn.Module or chainer.Link, not {found}")

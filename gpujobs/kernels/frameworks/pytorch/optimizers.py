"""PyTorch's optimizers and schedulers: checking them, and moving their state."""

import inspect
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.pytorch.common import with_arrays, with_tensors
from gpujobs.kernels.frameworks.schedule import Schedule
from gpujobs.kernels.frameworks.trainable import Settings

_NOT_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
_LENGTHS = ("step_size", "T_max", "T_0", "total_iters", "total_steps", "total_size")
_Plateau = torch.optim.lr_scheduler.ReduceLROnPlateau


def checked(optimizer: Any, model: Any) -> Any:
    """The optimizer, Adam by default, if it is of a kind that can be used."""
    if optimizer is None:
        if not any(p.requires_grad for p in model.parameters()):
            raise InputError("the model has no parameters to train")
        return torch.optim.Adam(model.parameters())
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"a PyTorch model needs a torch.optim optimizer on its parameters, not {optimizer!r}"
        )
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise InputError(
            f"{type(optimizer).__name__} can't work from one dense gradient a step; take another"
        )
    optimizer._opt_called = (
        True  # the steps happen on the workers' copies, and a scheduler would warn of that
    )
    return optimizer


class WithAttributes:
    """Pickles as the optimizer with all its attributes. Its own pickle drops those of a subclass."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def __reduce__(self) -> tuple[Any, ...]:
        # A scheduler leaves a wrapper of `step` here, which refers to the original.
        attributes = {name: value for name, value in vars(self._optimizer).items() if name != "step"}
        return _rebuilt, (type(self._optimizer), attributes)


def _rebuilt(kind: Any, attributes: dict[str, Any]) -> Any:
    optimizer = kind.__new__(kind)
    optimizer.__setstate__(attributes)
    return optimizer


def fuse(optimizer: Any) -> None:
    """Take the single-pass kernel of Adam, several times as fast on a CPU, unless the user chose another."""
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        for group in optimizer.param_groups:
            unchosen = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
            if unchosen and all(p.is_floating_point() for p in group["params"]):
                group["fused"] = True


def is_plain(optimizer: Any) -> bool:
    """One of PyTorch's own, without hooks."""
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return type(optimizer).__module__.startswith("torch.optim.") and not hooked


def is_fused_adam(optimizer: Any) -> bool:
    return isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW) and all(
        group["fused"] for group in optimizer.param_groups
    )


def settings(optimizer: Any) -> Settings:
    return [
        {name: plain for name, value in group.items() if name not in _NOT_SETTINGS for plain in _plain(value)}
        for group in optimizer.param_groups
    ]


def _plain(value: Any) -> list[Any]:
    """The value as numbers and text, or nothing if it is something else."""
    if isinstance(value, np.generic) or (torch.is_tensor(value) and value.numel() == 1):
        return [value.item()]
    if isinstance(value, tuple | list):
        parts = [plain for part in value for plain in _plain(part)]
        return [tuple(parts)] if len(parts) == len(value) else []
    return [value] if value is None or isinstance(value, int | float | str) else []


def load_state(optimizer: Any, states: dict[Any, dict[str, Any]]) -> None:
    """Unlike `load_state_dict`, this keeps scalars' types, and gives moments their parameter's layout."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            if states.get(p):
                state = with_tensors(states[p])
                optimizer.state[p] = {name: _placed(name, value, p, group) for name, value in state.items()}
            elif p in states:
                optimizer.state.pop(p, None)


def _placed(name: str, value: Any, parameter: Any, group: dict[str, Any]) -> Any:
    if not torch.is_tensor(value):
        return value
    if name == "step" and group.get("fused"):
        return value.to(parameter.device, torch.float32)
    if name != "step" and value.shape == parameter.shape and value.is_floating_point():
        return torch.empty_like(parameter, requires_grad=False).copy_(value)
    return value.to(parameter.device) if value.ndim or group.get("capturable") else value


def moments(state: dict[str, Any]) -> tuple[float, list[Any]]:
    arrays = [value for name, value in sorted(state.items()) if name != "step" and torch.is_tensor(value)]
    return float(state.get("step", 0)), [a for a in arrays if a.is_floating_point() or a.is_complex()]


def scheduler_for(option: Any, optimizer: Any) -> Schedule | None:
    if not isinstance(option, torch.optim.lr_scheduler.LRScheduler | _Plateau):
        return None
    if option.optimizer is not optimizer:
        raise InputError("the scheduler was set up on another optimizer; pass its optimizer as well")
    return _Scheduler(option)


def counts_epochs(scheduler: Any, epochs: int, steps: int) -> bool:
    """Whether its course fits the run's epochs, or else takes the rate to nothing in half of the updates."""
    lengths, factor = [], 1.0
    for part in _parts(scheduler):
        held = vars(part)
        own = [held[name] for name in _LENGTHS if held.get(name)]
        lengths += [*own, *held.get("milestones", ()), *held.get("_milestones", ())]
        if isinstance(part, torch.optim.lr_scheduler.StepLR | torch.optim.lr_scheduler.ExponentialLR):
            factor *= min(1.0, part.gamma) ** (steps // 2 // held.get("step_size", 1))
        if isinstance(part, torch.optim.lr_scheduler.LambdaLR) and part is scheduler:
            with suppress(Exception):  # it may be defined for the epochs only
                early = max(map(part.lr_lambdas[0], range(min(epochs, 1000))))
                factor *= part.lr_lambdas[0](steps // 2) / early
    return factor < 1e-3 or (bool(lengths) and max(lengths) <= epochs < steps / 2)


class _Scheduler(Schedule):
    """A PyTorch scheduler. It changes the caller's optimizer, whose settings are sent with every step."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self.kind = scheduler, type(scheduler).__name__
        self._by_score = "metrics" in inspect.signature(scheduler.step).parameters

    def after_step(self) -> None:
        if not self._by_score:
            self._scheduler.step()

    def after_epoch(self, score: float, stale: int) -> None:
        if self._by_score:
            self._scheduler.step(score)

    def state(self) -> Any:
        return with_arrays(self._scheduler.state_dict())

    def load(self, state: Any) -> None:
        self._scheduler.load_state_dict(with_tensors(state))
        for part in _parts(self._scheduler):
            if isinstance(getattr(part, "milestones", None), dict):
                part.milestones = Counter(part.milestones)

    def catch_up(self, steps: int, scores: Sequence[float]) -> bool:
        if any(getattr(part, "last_epoch", 0) > 0 for part in _parts(self._scheduler)):
            return False
        for arguments in [(score,) for score in scores] if self._by_score else [()] * steps:
            self._scheduler.step(*arguments)
        return True


def _parts(scheduler: Any) -> list[Any]:
    """The scheduler, and those that it is composed of."""
    return [scheduler, *(part for inner in getattr(scheduler, "_schedulers", ()) for part in _parts(inner))]

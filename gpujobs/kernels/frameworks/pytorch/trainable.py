"""What a PyTorch module and its optimizer are made of, and their state."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.pytorch import common, digests, optimizers
from gpujobs.kernels.frameworks.pytorch.inventory import Inventory
from gpujobs.kernels.frameworks.schedule import Schedule
from gpujobs.kernels.frameworks.trainable import Place, Settings, Trainable

_BatchNorm = torch.nn.modules.batchnorm._BatchNorm
_Norm, _Dropout = torch.nn.modules.batchnorm._NormBase, torch.nn.modules.dropout._DropoutNd


class TorchTrainable(Trainable):
    LAYER = torch.nn.Module

    def __init__(self, model: Any, optimizer: Any) -> None:
        model = common.without_data_parallel(model)
        self.model, self.optimizer = model, optimizers.checked(optimizer, model)
        self.buffer_rules = {}
        self._modes: dict[Any, bool] = {}
        """Each layer's mode when the model was last seen in training mode."""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"optimizer": optimizers.WithAttributes(self.optimizer)}

    def take_stock(self, functions: Sequence[Any]) -> None:
        self.forget()
        own, parameters = set(self.model.modules()), set(self.model.parameters())
        self._loss_modules = [m for m in Inventory(functions, self.model).modules if m not in own]
        others = [p for group in self.optimizer.param_groups for p in group["params"] if p not in parameters]
        self._loss_parameters = {f"loss/{number}": p for number, p in enumerate(others)}
        # A parameter's own pickle drops its hooks, such as one that masks its gradient.
        self._hooks = [
            (p, [*(p._backward_hooks or {}).values()], [*(p._post_accumulate_grad_hooks or {}).values()])
            for p in self._named.values()
            if p._backward_hooks or p._post_accumulate_grad_hooks
        ]

    def check(self, functions: Sequence[Any] | None = None) -> None:
        others = set(map(id, self._loss_parameters.values()))
        left_out = any(p.requires_grad and name not in self._optimized for name, p in self._named.items())
        all_foreign = len(others) == len(self._optimized)
        # A layer that was replaced may stay in the optimizer, if its successor is there too.
        if functions is not None and others and (left_out or all_foreign):
            used = others <= Inventory([self.model, *functions]).tensors
            # A teacher that the loss refers to doesn't make its optimizer the model's.
            if not used or (all_foreign and left_out):
                raise InputError(
                    "the optimizer was set up on another model; "
                    "create it from the parameters() of this model, and of its loss if that has any"
                )
        if not self._trained:
            raise InputError("all of the optimizer's parameters are frozen, so there is nothing to train")

    @cached_property
    def _named(self) -> dict[str, Any]:
        return dict(self.model.named_parameters()) | self._loss_parameters

    @cached_property
    def _optimized(self) -> dict[str, Any]:
        optimized = {p for group in self.optimizer.param_groups for p in group["params"]}
        return {name: p for name, p in self._named.items() if p in optimized}

    @cached_property
    def _trained(self) -> dict[str, Any]:
        return {name: p for name, p in self._optimized.items() if p.requires_grad}

    @cached_property
    def _renormed(self) -> dict[Any, None]:
        tables = (
            m for m in self.model.modules() if isinstance(m, torch.nn.Embedding | torch.nn.EmbeddingBag)
        )
        return dict.fromkeys(table.weight for table in tables if table.max_norm is not None)

    def loss_parameters(self) -> dict[str, Place]:
        return {name: (self._loss_parameters, name) for name in self._loss_parameters}

    def loose_buffers(self) -> dict[str, Place]:
        of_loss = ((f"loss/{number}", module) for number, module in enumerate(self._loss_modules))
        return {
            f"{prefix}.{name}".lstrip("."): (module._buffers, name)
            for prefix, module in [*self.model.named_modules(), *of_loss]
            if not isinstance(module, _Norm) and type(module).__module__ != "torch.nn.modules.loss"
            for name, buffer in module._buffers.items()
            if buffer is not None and buffer.layout == torch.strided
        }

    def frozen(self) -> list[str]:
        return [
            name for name, p in self._named.items() if name not in self._trained and p not in self._renormed
        ]

    def frozen_keys(self) -> list[str]:
        changing = {*self._trained.values(), *self._renormed}
        # PEFT keeps the original of a head that it trains. That is random, so no script could make it again.
        saved = {
            k: v for k, v in common.sized(self.model.state_dict()).items() if ".original_module." not in k
        }
        named = self.model.named_parameters(remove_duplicate=False)
        return [
            key for key, p in named if p not in changing and key in saved and digests.is_dense(saved[key])
        ]

    def parameter_bytes(self) -> tuple[int, int]:
        keys, sizes = (
            set(self.frozen_keys()),
            {name: p.numel() * p.itemsize for name, p in self.model.named_parameters()},
        )
        return sum(sizes[name] for name in keys & sizes.keys()), sum(sizes.values())

    def digests(self, keys: Collection[str]) -> dict[str, str]:
        return digests.of_weights(self.model, keys)

    def saved_buffers(self) -> list[Place]:
        return [
            (module._buffers, name)
            for module in self.model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]

    def _buffers(self) -> list[Any]:
        return [holder[key] for holder, key in self.buffers_by_rule[0]]

    def is_array(self, value: Any) -> bool:
        return bool(torch.is_tensor(value))

    def describe(self, array: Any) -> Any:
        hooks = list(array._backward_hooks or ())
        return common.to_array(array.to_dense()), str(array.dtype), array.requires_grad, hooks

    def switches(self, array: Any) -> dict[str, Any]:
        return {"requires_grad": array.requires_grad} if array.is_leaf else {}

    def put(self, holder: Any, key: Any, values: np.ndarray) -> None:
        old, new = holder[key], torch.tensor(values)
        if torch.is_tensor(old) and old.shape == new.shape:
            old.detach().copy_(new)
        else:
            holder[key] = new.to(old) if torch.is_tensor(old) else new

    @contextmanager
    def layers_as_trained(self) -> Iterator[None]:
        left = {} if self.model.training else self._current_modes()
        self._train_layers()
        try:
            yield
        finally:
            self._modes = self._current_modes()
            if left:
                self.model.eval()
                set_modes(left)

    def _current_modes(self) -> dict[Any, bool]:
        return {module: module.training for module in self.model.modules()}

    def _train_layers(self) -> None:
        if not self.model.training:  # otherwise a layer in evaluation mode was frozen on purpose
            self.model.train()
            set_modes(self._modes)
        self._modes = self._current_modes()

    @contextmanager
    def sample_by_sample(self) -> Iterator[None]:
        modules = [*self.model.modules(), *self._loss_modules]
        before = {module: module.training for module in modules if isinstance(module, _Norm | _Dropout)}
        set_modes(dict.fromkeys(before, False))
        try:
            yield
        finally:
            set_modes(before)

    def optimizer_attributes(self) -> dict[str, Any]:
        return vars(self.optimizer)

    def has_optimizer_modes(self) -> bool:
        return all(callable(getattr(self.optimizer, name, None)) for name in ("train", "eval"))

    def switch_optimizer(self, training: bool) -> bool:
        if not self.has_optimizer_modes():
            return False

        def flags() -> Any:
            return self.settings(), {
                n: v for n, v in vars(self.optimizer).items() if isinstance(v, bool | str)
            }

        before = flags()
        self.optimizer.train() if training else self.optimizer.eval()
        return bool(flags() != before)

    @contextmanager
    def kept_weights(self) -> Iterator[None]:
        # Swapping there and back rounds, which would make the result depend on how often it is done.
        weights = [p.detach() for p in self._optimized.values()] if self.has_optimizer_modes() else []
        copies = [array.clone() for array in weights]
        self.switch_optimizer(training=False)
        try:
            yield
        finally:
            self.switch_optimizer(training=True)
            self.assign([p.detach() for p in self._optimized.values()] if copies else [], copies)

    def groups(self) -> list[list[str]]:
        names = {p: name for name, p in self._named.items()}
        return [[names[p] for p in group["params"]] for group in self.optimizer.param_groups]

    def mark(self) -> object:
        parameters = (p for group in self.optimizer.param_groups for p in group["params"])
        return [(p.requires_grad, p._version) for p in parameters]

    def add_groups(self, groups: list[list[str]]) -> None:
        for names in groups[len(self.optimizer.param_groups) :]:
            if not self._named.keys() - set().union(*self.groups()) >= set(names):
                raise InputError(
                    "on_epoch had given the optimizer a group of new parameters; "
                    "to continue the run, make the same changes before the call"
                )
            with_names = "param_names" in self.optimizer.param_groups[0]
            parameters = [(name, self._named[name]) if with_names else self._named[name] for name in names]
            self.optimizer.add_param_group({"params": parameters})
        self.forget()

    def layers(self) -> list[tuple[str, str]]:
        return [(name, type(module).__name__) for name, module in self.model.named_modules()]

    def unsized(self) -> list[str]:
        tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
        return [name for name, tensor in tensors if torch.nn.parameter.is_lazy(tensor)]

    def has_batch_norm(self) -> bool:
        norms = (m for m in (*self.model.modules(), *self._loss_modules) if isinstance(m, _BatchNorm))
        return any(norm.training or norm.running_mean is None for norm in norms)

    def least_piece(self) -> int:
        return 2 if any(isinstance(module, torch.nn.BatchNorm1d) for module in self.model.modules()) else 1

    def too_fast(self, scheduler: Any, epochs: int, steps: int) -> bool:
        return optimizers.counts_epochs(scheduler, epochs, steps)

    def schedule(self, option: Any) -> Schedule | None:
        return optimizers.scheduler_for(option, self.optimizer)

    def weights(self, without: Collection[str] = ()) -> dict[str, Any]:
        return common.with_arrays({k: v for k, v in self.model.state_dict().items() if k not in without})

    def shapes(self) -> dict[str, list[int]]:
        return {key: list(getattr(value, "shape", ())) for key, value in self.model.state_dict().items()}

    def load_weights(self, weights: dict[str, Any]) -> None:
        state = self.model.state_dict()  # for its metadata, which tells each module what version this is
        state.update(common.with_tensors(weights))
        self.model.load_state_dict(state)
        for module in self.model.modules():  # these derive a `weight`, which a callback may read
            for hook in module._forward_pre_hooks.values():
                if isinstance(hook, BasePruningMethod | WeightNorm):
                    hook(module, ())

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        return common.with_arrays(self._states())

    def _states(self) -> dict[str, dict[str, Any]]:
        return {name: state for name, p in self._optimized.items() if (state := self.optimizer.state.get(p))}

    def load_optimizer_state(self, state: dict[str, dict[str, Any]]) -> None:
        optimizers.load_state(self.optimizer, {p: state[n] for n, p in self._optimized.items() if n in state})

    def settings(self) -> Settings:
        return optimizers.settings(self.optimizer)

    def change_settings(self, changes: Settings) -> None:
        for group, changed in zip(self.optimizer.param_groups, changes, strict=True):
            group.update(changed)

    def to_host(self, value: Any) -> Any:
        if torch.is_tensor(value):
            return common.to_array(value)
        return value.get() if hasattr(value, "__cuda_array_interface__") else np.asarray(value)

    def assign(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        if targets:
            torch._foreach_copy_(list(targets), list(sources))


def set_modes(modes: dict[Any, bool]) -> None:
    for module, training in modes.items():
        module.training = training

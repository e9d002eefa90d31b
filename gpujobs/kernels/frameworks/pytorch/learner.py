"""Training PyTorch modules."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.learner import Learner, Loss, Place, Schedule, Settings
from gpujobs.kernels.frameworks.pytorch import common, cpu_linear, loss_counts, optimizers
from gpujobs.kernels.frameworks.pytorch.inventory import Inventory
from gpujobs.nested import map_leaves

_BatchNorm = torch.nn.modules.batchnorm._BatchNorm
_Norm, _Dropout = torch.nn.modules.batchnorm._NormBase, torch.nn.modules.dropout._DropoutNd


class TorchLearner(Learner):
    PRECISIONS = ("fp32", *common.HALF_TYPES)
    LAYER = torch.nn.Module

    def __init__(self, model: Any, optimizer: Any) -> None:
        model = common.without_data_parallel(model)
        self.model, self.optimizer = model, optimizers.checked(optimizer, model)
        self._device = next(model.parameters(), torch.empty(0)).device
        self._half: Any = None
        self.buffer_rules = {}
        self._modes: dict[Any, bool] = {}
        """Each layer's mode when the model was last seen in training mode."""
        # Workers are new processes, which would otherwise miss what the script has set.
        self._default_dtype = torch.get_default_dtype()
        self._cudnn_benchmark = torch.backends.cudnn.benchmark
        self._onednn = torch.backends.mkldnn.enabled

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"optimizer": optimizers.WithAttributes(self.optimizer)}

    def take_stock(self, functions: Sequence[Any]) -> None:
        self.forget()
        own, parameters = set(self.model.modules()), set(self.model.parameters())
        self._loss_modules = [m for m in Inventory(functions, self.model).modules if m not in own]
        others = [p for group in self.optimizer.param_groups for p in group["params"] if p not in parameters]
        self._loss_parameters = {f"loss/{number}": p for number, p in enumerate(others)}
        # A parameter's own pickle drops its hooks, such as one that masks its gradient.
        self._hooks = [(p, hook) for p in self._named.values() for hook in (p._backward_hooks or {}).values()]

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
        return [name for name in self._named if name not in self._trained]

    def saved_buffers(self) -> list[Place]:
        return [
            (module._buffers, name)
            for module in self.model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]

    @cached_property
    def _buffer_places(self) -> tuple[list[Place], list[Place]]:
        return self.buffers_by_rule()

    def _buffers(self) -> list[Any]:
        return [holder[key] for holder, key in self._buffer_places[0]]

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
                _set_modes(left)

    def _current_modes(self) -> dict[Any, bool]:
        return {module: module.training for module in self.model.modules()}

    def _train_layers(self) -> None:
        if not self.model.training:  # otherwise a layer in evaluation mode was frozen on purpose
            self.model.train()
            _set_modes(self._modes)
        self._modes = self._current_modes()

    @contextmanager
    def sample_by_sample(self) -> Iterator[None]:
        modules = [*self.model.modules(), *self._loss_modules]
        before = {module: module.training for module in modules if isinstance(module, _Norm | _Dropout)}
        _set_modes(dict.fromkeys(before, False))
        try:
            yield
        finally:
            _set_modes(before)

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

    @cached_property
    def _float(self) -> Any:
        return next(p.dtype.to_real() for p in self._trained.values() or self._optimized.values())

    def layers(self) -> list[tuple[str, str]]:
        return [(name, type(module).__name__) for name, module in self.model.named_modules()]

    def unsized(self) -> list[str]:
        tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
        return [name for name, tensor in tensors if torch.nn.parameter.is_lazy(tensor)]

    def has_batch_norm(self) -> bool:
        modules = [*self.model.modules(), *(module for module in self._loss_modules if module.training)]
        return any(isinstance(module, _BatchNorm) for module in modules)

    def least_piece(self) -> int:
        return 2 if any(isinstance(module, torch.nn.BatchNorm1d) for module in self.model.modules()) else 1

    def too_fast(self, scheduler: Any, epochs: int, steps: int) -> bool:
        return optimizers.counts_epochs(scheduler, epochs, steps)

    def schedule(self, option: Any) -> Schedule | None:
        return optimizers.scheduler_for(option, self.optimizer)

    def weights(self) -> dict[str, Any]:
        return common.with_arrays(dict(self.model.state_dict()))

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

    dumps = staticmethod(common.dumps)

    @staticmethod
    def loads(data: bytes, device: Device) -> Any:
        common.check_device(device)
        return common.loads(data, str(device))  # tensors that a loss holds move to the device too

    @contextmanager
    def set_up_on(self, device: Device, precision: str, deterministic: bool) -> Iterator[None]:
        self._device, self._half = torch.device(str(device)), common.HALF_TYPES.get(precision)
        torch.set_default_dtype(self._default_dtype)
        self._train_layers()
        torch.backends.mkldnn.enabled = self._onednn
        if self._onednn and not device.is_gpu and cpu_linear.pays_here():
            cpu_linear.reroute(self.model)
        for parameter, hook in self._hooks:
            if parameter.requires_grad:
                parameter.register_hook(hook)
        optimizers.fuse(self.optimizer)
        self.load_optimizer_state(self.optimizer_state())  # puts each tensor where this optimizer wants it
        with _kernel_choice(deterministic and device.is_gpu, self._cudnn_benchmark):
            yield

    def counting_loss(self, loss: Loss | None) -> Callable[..., tuple[Any, Any]]:
        return loss_counts.CountingLoss(
            torch.nn.functional.cross_entropy if loss is None else loss, self.model
        )

    def seed_gpu(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    @contextmanager
    def mode(self, training: bool) -> Iterator[None]:
        before = {} if training else self._current_modes()
        if not training:
            self.model.eval()
        try:
            with torch.set_grad_enabled(training):
                yield
        finally:
            _set_modes(before)

    def from_host(self, array: np.ndarray) -> Any:
        return torch.tensor(array)

    def to_device(self, array: np.ndarray) -> Any:
        # Always a new, aligned tensor: the bits of a matrix product can depend on where its input lies.
        native = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
        dtype = self._float if array.dtype.kind == "f" else None
        return torch.from_numpy(native).to(self._device, dtype, copy=True)

    def mixed_precision(self) -> AbstractContextManager[None]:
        return torch.autocast(self._device.type, self._half, bool(self._half))

    def forward(self, x: Any) -> Any:
        inputs = x if isinstance(x, tuple) else (x,)
        if self._half is None:
            return self.model(*inputs)
        with self.mixed_precision():
            output = self.model(*inputs)
        return map_leaves(lambda y: y.float() if getattr(y, "dtype", None) == self._half else y, output)

    def without_graph(self) -> AbstractContextManager[None]:
        return torch.no_grad()

    def detach(self, value: Any) -> Any:
        return value.detach() if torch.is_tensor(value) else value

    def backward(self, value: Any, factor: float) -> None:
        if not torch.is_tensor(value):
            raise InputError(f"a loss or penalty must give a tensor, not a {type(value).__name__}")
        if value.requires_grad:  # a piece may have nothing to learn from
            (value * factor).backward()

    def clip(self, norm: float) -> None:
        torch.nn.utils.clip_grad_norm_(self._trained.values(), norm)

    def update(self) -> None:
        self.optimizer.step()

    def parameters(self) -> list[Any]:
        return [p.detach() for p in self._trained.values()]

    def gradients(self) -> list[Any]:
        return [None if p.grad is None else p.grad.to_dense() for p in self._trained.values()]

    def set_gradients(self, gradients: Sequence[Any]) -> None:
        for p, gradient in zip(self._trained.values(), gradients, strict=True):
            p.grad = None if gradient is None else gradient.to(p)

    def statistics(self) -> list[Any]:
        return [buffer.detach() for buffer in self._buffers() if buffer.is_floating_point()]

    def _counters(self) -> list[Any]:
        return [
            b for b in self._buffers() if b.numel() == 1 and not (b.is_floating_point() or b.is_complex())
        ]

    def counters(self) -> list[Any]:
        counters = self._counters()
        numbers = torch.stack([c.reshape(()) for c in counters]).tolist() if counters else []
        return numbers + [common.to_array(holder[key], copy=True) for holder, key in self._buffer_places[1]]

    def set_counters(self, values: Sequence[Any]) -> None:
        counters = self._counters()
        for counter, value in zip(counters, values, strict=False):
            counter.fill_(value)
        for place, value in zip(self._buffer_places[1], values[len(counters) :], strict=True):
            self.put(*place, value)

    def moments(self) -> dict[str, tuple[float, list[Any]]]:
        return {name: optimizers.moments(state) for name, state in self._states().items()}

    def set_updates(self, updates: dict[str, float]) -> None:
        for name, count in updates.items():
            if "step" in (state := self.optimizer.state[self._optimized[name]]):
                state["step"] = state["step"].fill_(count) if torch.is_tensor(state["step"]) else int(count)

    def flat_size(self, array: Any) -> tuple[int, bool]:
        return array.numel() * (1 + array.is_complex()), array.dtype in (torch.float64, torch.complex128)

    def view(self, flat: Any, like: Any) -> Any:
        tensor = torch.from_numpy(flat) if isinstance(flat, np.ndarray) else torch.from_dlpack(flat)
        tensor = torch.view_as_complex(tensor.view(-1, 2)) if like.is_complex() else tensor
        # Fused optimizers take it for granted that a gradient is laid out like its parameter.
        return tensor.as_strided(like.shape, torch.empty_like(like, device="meta").stride())

    def assign(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        if targets:
            torch._foreach_copy_(list(targets), list(sources))


def _set_modes(modes: dict[Any, bool]) -> None:
    for module, training in modes.items():
        module.training = training


@contextmanager
def _kernel_choice(deterministic: bool, benchmark: bool) -> Iterator[None]:
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic
    switch_on = deterministic and not torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark = benchmark and not deterministic
    cudnn.deterministic = cudnn.deterministic or deterministic
    if switch_on:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)  # some layers have no such kernel
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before
        if switch_on:
            torch.use_deterministic_algorithms(False)

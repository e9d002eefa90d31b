"""Training PyTorch modules."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.learner import Learner, Loss, Schedule, Settings
from gpujobs.kernels.frameworks.pytorch import common, cpu_linear, loss_counts, optimizers
from gpujobs.nested import map_leaves

_BatchNorm = torch.nn.modules.batchnorm._BatchNorm


class TorchLearner(Learner):
    PRECISIONS = ("fp32", *common.HALF_TYPES)

    def __init__(self, model: Any, optimizer: Any) -> None:
        model = common.without_data_parallel(model)
        self.model, self.optimizer = model, optimizers.checked(optimizer, model)
        self._device = next(model.parameters()).device
        self._half: Any = None
        # A parameter's own pickle drops its hooks, such as one that masks its gradient.
        self._hooks = [(p, hook) for p in model.parameters() for hook in (p._backward_hooks or {}).values()]
        # Workers are new processes, which would otherwise miss what the script has set.
        self._default_dtype = torch.get_default_dtype()
        self._matmul_precision = torch.get_float32_matmul_precision()
        self._cudnn_benchmark = torch.backends.cudnn.benchmark
        self._onednn = torch.backends.mkldnn.enabled

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"optimizer": optimizers.WithAttributes(self.optimizer)}

    @cached_property
    def _trained(self) -> dict[str, Any]:
        optimized = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
        parameters = self.model.named_parameters()
        return {name: p for name, p in parameters if id(p) in optimized and p.requires_grad}

    @cached_property
    def _buffer_places(self) -> list[tuple[Any, str]]:
        """Each buffer's module and name. The tensor isn't kept, since a forward pass may replace it."""
        return [
            (module, name)
            for module in self.model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]

    def _buffers(self) -> list[Any]:
        return [module._buffers[name] for module, name in self._buffer_places]

    @cached_property
    def _float(self) -> Any:
        return next(p.dtype.to_real() for p in self._trained.values())

    def layers(self) -> list[tuple[str, str]]:
        return [(name, type(module).__name__) for name, module in self.model.named_modules()]

    def unsized(self) -> list[str]:
        tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
        return [name for name, tensor in tensors if torch.nn.parameter.is_lazy(tensor)]

    def has_batch_norm(self) -> bool:
        return any(isinstance(module, _BatchNorm) for module in self.model.modules())

    def least_piece(self) -> int:
        return 2 if any(isinstance(module, torch.nn.BatchNorm1d) for module in self.model.modules()) else 1

    def schedule(self, option: Any) -> Schedule | None:
        return optimizers.scheduler_for(option, self.optimizer)

    def weights(self) -> dict[str, Any]:
        return common.with_arrays(dict(self.model.state_dict()))

    def load_weights(self, weights: dict[str, Any]) -> None:
        state = self.model.state_dict()  # for its metadata, which tells each module what version this is
        state.update(common.with_tensors(weights))
        self.model.load_state_dict(state)

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        return common.with_arrays(self._states())

    def _states(self) -> dict[str, dict[str, Any]]:
        return {name: state for name, p in self._trained.items() if (state := self.optimizer.state.get(p))}

    def load_optimizer_state(self, state: dict[str, dict[str, Any]]) -> None:
        optimizers.load_state(self.optimizer, {p: state[n] for n, p in self._trained.items() if n in state})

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
        torch.set_float32_matmul_precision(self._matmul_precision)
        if not self.model.training:  # otherwise a layer in evaluation mode was frozen on purpose
            self.model.train()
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

    def counting_loss(self, loss: Loss | None) -> Loss:
        return partial(loss_counts.with_count, torch.nn.functional.cross_entropy if loss is None else loss)

    def seed_gpu(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    @contextmanager
    def mode(self, training: bool) -> Iterator[None]:
        before = {} if training else {module: module.training for module in self.model.modules()}
        if not training:
            self.model.eval()
        try:
            with torch.set_grad_enabled(training):
                yield
        finally:
            for module, was_training in before.items():
                module.training = was_training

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
        return torch.stack([c.reshape(()) for c in counters]).tolist() if counters else []

    def set_counters(self, values: Sequence[Any]) -> None:
        for counter, value in zip(self._counters(), values, strict=True):
            counter.fill_(value)

    def moments(self) -> dict[str, tuple[float, list[Any]]]:
        return {name: optimizers.moments(state) for name, state in self._states().items()}

    def set_updates(self, updates: dict[str, float]) -> None:
        for name, count in updates.items():
            if "step" in (state := self.optimizer.state[self._trained[name]]):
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

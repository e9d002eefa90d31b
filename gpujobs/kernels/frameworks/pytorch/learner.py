"""Training PyTorch modules."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.late import Late, T
from gpujobs.kernels.frameworks.learner import Learner
from gpujobs.kernels.frameworks.losses import Loss
from gpujobs.kernels.frameworks.pytorch import common, cpu_linear, loss_counts, optimizers, rebuilding
from gpujobs.kernels.frameworks.pytorch.gpu_queue import GpuQueue
from gpujobs.kernels.frameworks.pytorch.trainable import TorchTrainable, set_modes
from gpujobs.nested import map_leaves


class TorchLearner(TorchTrainable, Learner):
    PRECISIONS = ("fp32", *common.HALF_TYPES)
    AUGMENTS = REBUILDS = True

    def __init__(self, model: Any, optimizer: Any) -> None:
        super().__init__(model, optimizer)
        self._device = next(self.model.parameters(), torch.empty(0)).device
        self._half: Any = None
        # Workers are new processes, which would otherwise miss what the script has set.
        self._default_dtype = torch.get_default_dtype()
        self._cudnn_benchmark = torch.backends.cudnn.benchmark
        self._onednn = torch.backends.mkldnn.enabled

    @cached_property
    def _float(self) -> Any:
        return next(p.dtype.to_real() for p in self._trained.values() or self._optimized.values())

    dumps = staticmethod(common.dumps)

    @staticmethod
    def loads(data: bytes, device: Device) -> Any:
        common.check_device(device)
        return common.loads(data, str(device))  # tensors that a loss holds move to the device too

    def dumps_around(self, value: Any, keys: Collection[str] | None) -> bytes:
        return rebuilding.dumps(value, self.model, keys)

    @staticmethod
    def loads_around(data: bytes, model: Any, device: Device) -> Any:
        common.check_device(device)
        return rebuilding.loads(data, model, str(device))

    @contextmanager
    def set_up_on(self, device: Device, precision: str, deterministic: bool) -> Iterator[None]:
        self._device, self._half = torch.device(str(device)), common.HALF_TYPES.get(precision)
        self.gpu = GpuQueue() if device.is_gpu else None
        torch.set_default_dtype(self._default_dtype)
        self._train_layers()
        torch.backends.mkldnn.enabled = self._onednn
        if self._onednn and not device.is_gpu and cpu_linear.pays_here():
            cpu_linear.reroute(self.model)
        optimizers.fuse(self.optimizer)
        self.load_optimizer_state(self.optimizer_state())  # puts each tensor where this optimizer wants it
        with _kernel_choice(deterministic and device.is_gpu, self._cudnn_benchmark):
            yield

    def counting_loss(self, loss: Loss | None) -> loss_counts.CountingLoss:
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
            set_modes(before)

    def trial_modes(self) -> list[Callable[[], AbstractContextManager[None]]]:
        @contextmanager
        def trial(training: bool) -> Iterator[None]:
            with self.mode(training), self.sample_by_sample(), torch.enable_grad():
                yield

        return [partial(trial, True), partial(trial, False)]

    def among(self, before: list[np.ndarray], own: Any, after: list[np.ndarray], factor: float) -> Any:
        if (own := own.clone()).requires_grad:
            own.register_hook(lambda gradient: gradient * factor)
        first, last = ([torch.tensor(rows).to(own) for rows in part] for part in (before, after))
        return torch.cat([*first, own, *last])

    def edits_itself(self) -> bool:
        return bool(self._renormed)

    def watch_edits(self) -> None:
        self._unedited = [(table.detach(), table.detach().clone()) for table in self._renormed]

    def take_edits(self) -> Any:
        edits = []
        for table, before in self._unedited:
            rows = (table != before).any(1).nonzero()[:, 0]
            edits.append((common.to_array(rows), common.to_array(table[rows])))
            table[rows] = before[rows]
        return edits

    def put_edits(self, edits: Any) -> None:
        for table, (rows, values) in zip(self._renormed, edits, strict=True):
            table.detach()[torch.tensor(rows)] = torch.tensor(values).to(table)

    def from_host(self, array: np.ndarray, dtype: Any = None) -> Any:
        # NumPy has no bfloat16, so an output of that type is float32 by now, and its labels must match.
        return torch.tensor(array, dtype=None if dtype is torch.bfloat16 else dtype)

    def to_device(self, array: np.ndarray, dtype: Any = None) -> Any:
        # Always a new, aligned tensor: the bits of a matrix product can depend on where its input lies.
        if not (array.flags.carray and array.dtype.isnative):
            array = np.array(array, array.dtype.newbyteorder("="), order="C")
        dtype = dtype or (self._float if array.dtype.kind == "f" else None)
        tensor = torch.from_numpy(array)
        return self.gpu.upload(tensor, dtype) if self.gpu else tensor.to(self._device, dtype, copy=True)

    def read_later(self, values: Sequence[Any], use: Callable[..., T]) -> Late[T]:
        if not self.gpu or not any(map(torch.is_tensor, values)):
            # The quickest way out for a single number.
            return super().read_later(
                [v.item() if torch.is_tensor(v) and not v.ndim else v for v in values], use
            )
        given = [v if torch.is_tensor(v) else torch.tensor(self.to_host(v)) for v in values]
        copies, event = self.gpu.download(given)
        return Late(lambda: use(*(common.to_array(each, copy=True) for each in copies)), event)

    def mixed_precision(self) -> AbstractContextManager[None]:
        return torch.autocast(self._device.type, self._half, bool(self._half))

    def forward(self, x: Any) -> Any:
        if self._half is None:
            return super().forward(x)
        with self.mixed_precision():
            output = super().forward(x)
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

    def watch_gradients(self, arrived: Callable[[int], None]) -> None:
        for index, parameter in enumerate(self._trained.values()):
            parameter.register_post_accumulate_grad_hook(lambda _, index=index: arrived(index))

    def mark_gradients(self, part: slice) -> Callable[[], bool]:
        marks = [(p, p.grad, p.grad._version) for p in [*self._trained.values()][part] if p.grad is not None]
        return lambda: any(p.grad is not was or was._version != version for p, was, version in marks)

    @torch.no_grad()
    def run_gradient_hooks(self) -> None:
        for parameter, on_gradient, on_parameter in self._hooks:
            if parameter.grad is not None:
                for hook in on_gradient:
                    if (gradient := hook(parameter.grad)) is not None:
                        parameter.grad.copy_(gradient)
                for hook in on_parameter:
                    hook(parameter)

    def clip(self, norm: float) -> None:
        torch.nn.utils.clip_grad_norm_(self._trained.values(), norm)

    def update(self) -> None:
        self.optimizer.step()

    def has_plain_update(self) -> bool:
        return not self._hooks and optimizers.is_plain(self.optimizer)

    def can_skip_updates(self) -> bool:
        return optimizers.is_fused_adam(self.optimizer)

    def update_if(self, flag: Any) -> None:
        self.optimizer.found_inf = (~flag).float()  # as `GradScaler` tells a fused optimizer
        self.update()
        del self.optimizer.found_inf

    def parameters(self) -> list[Any]:
        return [p.detach() for p in self._trained.values()]

    def gradients(self, part: slice = slice(None)) -> list[Any]:
        return [None if p.grad is None else p.grad.to_dense() for p in [*self._trained.values()][part]]

    def unused(self) -> list[int]:
        return [i for i, p in enumerate(self._trained.values()) if p.grad is None]

    def set_gradients(self, gradients: Sequence[Any]) -> None:
        for p, gradient in zip(self._trained.values(), gradients, strict=True):
            p.grad = None if gradient is None else gradient.to(p)

    def statistics(self) -> list[Any]:
        return [b.detach() if b.requires_grad else b for b in self._buffers() if b.is_floating_point()]

    def _counters(self) -> list[Any]:
        return [
            b for b in self._buffers() if not (b.is_floating_point() or b.is_complex()) and b.numel() == 1
        ]

    def counters(self, on_gpu: bool = False) -> list[Any]:
        numbers: Any = []
        if counters := self._counters():
            stacked = torch.stack([c.reshape(()) if c.ndim else c for c in counters])
            numbers = stacked.long() if on_gpu else stacked.tolist()
        return [
            numbers,
            *(common.to_array(holder[key], copy=True) for holder, key in self.buffers_by_rule[1]),
        ]

    def set_counters(self, values: Sequence[Any]) -> None:
        numbers, *arrays = values
        if torch.is_tensor(numbers):
            self.assign(self._counters(), numbers.unbind())
        else:
            for counter, number in zip(self._counters(), numbers, strict=True):
                counter.fill_(number)
        for place, value in zip(self.buffers_by_rule[1], arrays, strict=True):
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
        tensor = torch.from_numpy(flat) if isinstance(flat, np.ndarray) else flat
        tensor = torch.view_as_complex(tensor.view(-1, 2)) if like.is_complex() else tensor
        # Fused optimizers take it for granted that a gradient is laid out like its parameter.
        return tensor.as_strided(like.shape, torch.empty_like(like, device="meta").stride())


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

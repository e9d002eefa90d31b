"""Training Chainer links."""

import io
import pickle
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

import chainer
import chainer.functions as F
import cloudpickle
import numpy as np

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.chainer.common import check_device, to_array
from gpujobs.kernels.frameworks.chainer.loss_counts import CountingLoss, on_any_labels
from gpujobs.kernels.frameworks.learner import Learner
from gpujobs.kernels.frameworks.losses import Loss
from gpujobs.kernels.frameworks.trainable import Place, Settings
from gpujobs.scheduler.tensors import reduce_to_send

_BATCH_NORMS = (chainer.links.BatchNormalization, chainer.links.DecorrelatedBatchNormalization)
_UPDATES = "t"
_OPTIMIZER = ""
"""The name under which the optimizer's own state stands beside the parameters'."""


class _ScaleGradient(chainer.FunctionNode):
    def __init__(self, factor: float) -> None:
        self._factor = factor

    def forward(self, inputs: Any) -> Any:
        return inputs

    def backward(self, indices: Any, gradients: Any) -> Any:
        return (gradients[0] * self._factor,)


class ChainerLearner(Learner):
    def __init__(self, model: Any, optimizer: Any) -> None:
        if isinstance(model, chainer.links.Classifier):
            raise InputError("a Classifier computes its own loss; train its .predictor, and pass loss=")
        if not list(model.params()):
            raise InputError("the model has no parameters to train")
        self.model = model
        self.optimizer = chainer.optimizers.Adam().setup(model) if optimizer is None else optimizer
        if not isinstance(self.optimizer, chainer.optimizer.GradientMethod):
            raise InputError(f"a Chainer model needs one of chainer.optimizers, not {optimizer!r}")
        if self.optimizer.target is not model:
            which = "not set up" if self.optimizer.target is None else "set up on another model"
            raise InputError(f"the optimizer was {which}; call optimizer.setup(model)")
        self.rate_name = next((name for name in ("lr", "alpha") if name in self.settings()[0]), None)
        self._default_dtype = chainer.get_dtype()
        self.buffer_rules = {}

    @cached_property
    def _optimized(self) -> dict[str, Any]:
        named = sorted(self.model.namedparams(), key=lambda item: item[0])
        return {name: p for name, p in {id(p): (name, p) for name, p in named}.values() if p.update_rule}

    @cached_property
    def _trained(self) -> dict[str, Any]:
        # A hook on the whole model, such as GradientClipping, reads the frozen parameters' gradients too.
        hookable = self.optimizer._hookable
        hooks = [*hookable._pre_update_hooks.values(), *hookable._post_update_hooks.values()]
        frozen_too = not all(getattr(hook, "call_for_each_param", False) for hook in hooks)
        return {name: p for name, p in self._optimized.items() if p.update_rule.enabled or frozen_too}

    def _persistent(self) -> Iterator[tuple[str, Any, str]]:
        links = sorted(self.model.namedlinks(), key=lambda item: item[0])  # sets differ in order by process
        return ((path, link, name) for path, link in links for name in sorted(link._persistent))

    def loose_buffers(self) -> dict[str, Place]:
        return {
            f"{path}/{name}".lstrip("/"): (vars(link), name)
            for path, link, name in self._persistent()
            if not isinstance(link, _BATCH_NORMS)
            and np.asarray(self.to_host(vars(link)[name])).dtype.kind in "biuf"
        }

    def frozen(self) -> list[str]:
        return [name.lstrip("/") for name in self._optimized if name not in self._trained]

    def saved_buffers(self) -> list[Place]:
        return [(vars(link), name) for _, link, name in self._persistent()]

    def is_array(self, value: Any) -> bool:
        return isinstance(value, (chainer.Variable, *chainer.get_array_types()))

    def describe(self, array: Any) -> Any:
        return self.to_host(array), self.switches(array)

    def switches(self, array: Any) -> dict[str, Any]:
        return {"update_rule": array.update_rule} if isinstance(array, chainer.Parameter) else {}

    def put(self, holder: Any, key: Any, values: np.ndarray) -> None:
        if np.isscalar(old := holder[key]):
            holder[key] = values.item() if isinstance(old, int | float | str) else values[()]
        elif self.is_array(old) and old.shape == values.shape:
            chainer.backend.copyto(to_array(old), values)
        else:
            holder[key] = self.model.device.send(values.copy())

    def from_host(self, array: np.ndarray) -> Any:
        return array

    def layers(self) -> list[tuple[str, str]]:
        return sorted((name, type(link).__name__) for name, link in self.model.namedlinks())

    def unsized(self) -> list[str]:
        return sorted(name for name, p in self.model.namedparams() if p.array is None)

    def has_batch_norm(self) -> bool:
        return any(isinstance(link, _BATCH_NORMS) for link in self.model.links())

    def least_piece(self) -> int:
        """BatchNorm turns a lone row into zeros. Only its size tells that it follows a dense layer."""
        links = list(self.model.links())
        dense = {link.out_size for link in links if isinstance(link, chainer.links.Linear)}
        return 1 + any(np.size(getattr(link, "avg_mean", ())) in dense for link in links)

    def weights(self, without: Collection[str] = ()) -> dict[str, Any]:
        (serializer := chainer.serializers.DictionarySerializer()).save(self.model)
        saved = sorted(serializer.target.items())
        return {key: np.array(value) for key, value in saved if value.dtype != object and key not in without}

    def load_weights(self, weights: dict[str, Any]) -> None:
        copies = {key: np.array(value) for key, value in weights.items()}
        chainer.serializers.NpzDeserializer(copies, strict=False).load(self.model)

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        rules = {name: p.update_rule for name, p in self._optimized.items() if p.update_rule.t}
        return {_OPTIMIZER: {_UPDATES: self.optimizer.t}} | {
            name: {_UPDATES: rule.t}
            | {key: np.array(self.to_host(v)) for key, v in (rule.state or {}).items()}
            for name, rule in rules.items()
        }

    def load_optimizer_state(self, state: dict[str, dict[str, Any]]) -> None:
        self.optimizer.t = state.get(_OPTIMIZER, {}).get(_UPDATES, self.optimizer.t)
        for name in state.keys() & self._optimized.keys():
            p, saved = self._optimized[name], state[name]
            arrays = {key: p.device.send(value.copy()) for key, value in saved.items() if key != _UPDATES}
            p.update_rule.t, p.update_rule._state = saved.get(_UPDATES, 0), arrays or None

    def settings(self) -> Settings:
        values = self.optimizer.hyperparam.get_dict()
        return [{name: v.item() if isinstance(v, np.generic) else v for name, v in values.items()}]

    def settings_holders(self) -> tuple[Any, ...]:
        return self.optimizer, self.optimizer.hyperparam  # each parameter's update rule refers to the latter

    def change_settings(self, changes: Settings) -> None:
        vars(self.optimizer.hyperparam).update(changes[0])

    def to_host(self, value: Any) -> Any:
        array = to_array(value)
        return array.get() if isinstance(array, chainer.cuda.ndarray) else np.asarray(array)

    @staticmethod
    def dumps(value: Any) -> bytes:
        file = io.BytesIO()
        _Pickler(file, protocol=4).dump(value)  # arrays from protocol 5 can come back read-only
        return file.getvalue()

    @staticmethod
    def loads(data: bytes, device: Device) -> Any:
        check_device(device)
        return pickle.loads(data)

    @contextmanager
    def set_up_on(self, device: Device, precision: str, deterministic: bool) -> Iterator[None]:
        self.model.cleargrads()  # a new parameter's gradient is NaN
        self.model.to_device(int(device))
        self.load_optimizer_state(self.optimizer_state())
        with (
            chainer.using_config("dtype", self._default_dtype),
            chainer.using_config("cudnn_deterministic", deterministic),
        ):
            yield

    def counting_loss(self, loss: Loss | None) -> CountingLoss:
        function: Any = loss or F.softmax_cross_entropy
        options: dict[str, Any] = {}
        if isinstance(function, partial) and not function.args:
            function, options = function.func, dict(function.keywords)
        if function in (F.softmax_cross_entropy, F.sigmoid_cross_entropy):
            if options.get("class_weight") is not None:
                options["class_weight"] = self.to_device(self.to_host(options["class_weight"]))
            loss = partial(on_any_labels, function, options)
        return CountingLoss(loss or function)

    def seed_gpu(self, seed: int) -> None:
        self.model.xp.random.seed(seed)

    @contextmanager
    def mode(self, training: bool) -> Iterator[None]:
        with chainer.using_config("train", training), chainer.using_config("enable_backprop", training):
            yield

    def trial_modes(self) -> list[Callable[[], AbstractContextManager[None]]]:
        @contextmanager
        def trial(training: bool) -> Iterator[None]:
            with self.mode(training), chainer.force_backprop_mode():
                yield

        return [partial(trial, training) for training in (True, False)[self.has_batch_norm() :]]

    def among(self, before: list[np.ndarray], own: Any, after: list[np.ndarray], factor: float) -> Any:
        first, last = ([self.model.device.send(rows) for rows in part] for part in (before, after))
        if not isinstance(own, chainer.Variable):
            return self.model.xp.concatenate([*first, own, *last])
        return F.concat([*first, _ScaleGradient(factor).apply((own,))[0], *last], 0)

    def to_device(self, array: np.ndarray) -> Any:
        dtype = self._float if array.dtype.kind == "f" else array.dtype.newbyteorder("=")
        return self.model.device.send(np.array(array, dtype, order="C"))

    @cached_property
    def _float(self) -> Any:
        """The model's float type is its narrowest, since BatchNorm keeps float32 in a float16 model."""
        sized = [p.dtype for p in self._trained.values() if p.array is not None]
        return min(sized, key=lambda dtype: dtype.itemsize, default=self._default_dtype)

    def without_graph(self) -> AbstractContextManager[None]:
        return chainer.no_backprop_mode()

    def detach(self, value: Any) -> Any:
        return to_array(value)

    def backward(self, value: Any, factor: float) -> None:
        if not isinstance(value, chainer.Variable):
            raise InputError(f"a loss or penalty must give a Variable, not a {type(value).__name__}")
        (value * factor).backward()

    def clip(self, norm: float) -> None:
        gradients = [gradient for gradient in self.gradients() if gradient is not None]
        found = float(sum((gradient.astype(np.float64) ** 2).sum() for gradient in gradients)) ** 0.5
        for gradient in gradients if found > norm else ():
            gradient *= norm / found

    def update(self) -> None:
        # Chainer takes a missing gradient for zero, so weight decay would shrink a part that is never used.
        unused = [p.update_rule for p in self._trained.values() if p.grad is None]
        idle = [rule for rule in unused if rule.enabled and not rule.state]
        for rule in idle:
            rule.enabled = False
        self.optimizer.update()
        for rule in idle:
            rule.enabled, rule.t = True, rule.t + 1
        self.model.cleargrads()

    def parameters(self) -> list[Any]:
        return [p.array for p in self._trained.values()]

    def gradients(self, part: slice = slice(None)) -> list[Any]:
        return [p.grad for p in self._trained.values()][part]

    def unused(self) -> list[int]:
        return [i for i, gradient in enumerate(self.gradients()) if gradient is None]

    def set_gradients(self, gradients: Sequence[Any]) -> None:
        for p, gradient in zip(self._trained.values(), gradients, strict=True):
            p.grad = None if gradient is None else p.device.send(gradient).astype(p.dtype, copy=False)

    def statistics(self) -> list[Any]:
        values = (holder[key] for holder, key in self.buffers_by_rule[0])
        return [v for v in values if isinstance(v, chainer.get_array_types()) and v.dtype.kind == "f"]

    def _counters(self) -> list[Place]:
        averaged, copied = self.buffers_by_rule
        return [(holder, key) for holder, key in averaged if np.isscalar(holder[key])] + copied

    def counters(self, on_gpu: bool = False) -> list[Any]:
        return [np.array(self.to_host(holder[key])) for holder, key in self._counters()]

    def set_counters(self, values: Sequence[Any]) -> None:
        for place, value in zip(self._counters(), values, strict=True):
            self.put(*place, value)

    def moments(self) -> dict[str, tuple[float, list[Any]]]:
        rules = {name: p.update_rule for name, p in self._trained.items() if p.update_rule.state}
        return {name: (r.t, [r.state[key] for key in sorted(r.state)]) for name, r in rules.items()}

    def set_updates(self, updates: dict[str, float]) -> None:
        for name, count in updates.items():
            self._trained[name].update_rule.t = int(count)

    def flat_size(self, array: Any) -> tuple[int, bool]:
        return array.size, array.dtype == np.float64

    def view(self, flat: Any, like: Any) -> Any:
        return flat.reshape(like.shape)

    def assign(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        for target, source in zip(targets, sources, strict=True):
            chainer.backend.copyto(target, source.astype(target.dtype, copy=False))


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        reduction = reduce_to_send(value)
        return super().reducer_override(value) if reduction is NotImplemented else reduction

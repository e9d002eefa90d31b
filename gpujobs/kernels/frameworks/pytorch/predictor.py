"""Inference with PyTorch modules, TorchScript files and `torch.export` programs."""

import io
import pickle
import sys
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpujobs.errors import InputError, require
from gpujobs.kernels.frameworks.predictor import Predictor, PredictorOptions, Signature, check_weights
from gpujobs.kernels.frameworks.pytorch import common
from gpujobs.kernels.frameworks.pytorch.cpu_convolutions import ConvolutionTuning
from gpujobs.nested import map_leaves

_NESTED_UNDER = ("state_dict", "model_state_dict", "model", "network_weights")
_LIVE_ACTIVATIONS = 4
"""About how many tensors of the largest size a network holds at once: input, output, a skip, a copy."""


class TorchPredictor(Predictor):
    input_errors = (*Predictor.input_errors, RuntimeError, torch.jit.Error)

    def __init__(self, model: Any, options: PredictorOptions) -> None:
        self._device = device = options.device
        common.check_device(device)
        model = _load_file(model) if isinstance(model, Path) else model
        if exported := isinstance(model, torch.export.ExportedProgram):
            from torch.export.passes import move_to_device_pass

            self.signature = _exported_signature(model)
            self._net = move_to_device_pass(model, str(device)).module()  # it has no eval(): it was traced
        else:
            parameters = _sized(dict(model.named_parameters())).items()
            self.signature = Signature.of_weights(p.ndim for name, p in parameters if name.endswith("weight"))
            self._net = model.eval().float().to(device)
        if options.weights is not None:
            _load_weights(self._net, options.weights)
        self._tuning = None if exported else ConvolutionTuning(self._net, options)
        half, kind = common.HALF_TYPES.get(options.precision), "cuda" if device.is_gpu else "cpu"
        self._precision = partial(torch.autocast, kind, half) if half else nullcontext
        # Choosing kernels by timing them, or by re-optimising after a few calls, would change the last bits.
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True

    @staticmethod
    def pack(model: Any) -> bytes:
        if isinstance(model, torch.jit.ScriptModule):
            torch.jit.save(model, buffer := io.BytesIO())
        elif isinstance(model, torch.export.ExportedProgram):
            torch.export.save(model, buffer := io.BytesIO())
        else:
            return common.dumps(common.without_data_parallel(model))
        return buffer.getvalue()

    @staticmethod
    def unpack(data: bytes) -> Any:
        """The model arrives on the CPU, whichever GPU it was on."""
        program = _load_program(io.BytesIO(data))
        return common.loads(data, "cpu") if program is None else program

    @staticmethod
    def identity(model: Any) -> list[Any]:
        if isinstance(model, torch.jit.ScriptModule):
            return [str(model.inlined_graph), _values(model.state_dict())]
        if isinstance(model, torch.export.ExportedProgram):
            return [model.graph_module.code, _values(model.state_dict), _values(model.constants)]
        return list(model.modules())

    def __call__(self, batch: Any) -> Any:
        if self._tuning is None:
            return self._forward(batch)
        self._tuning.finite = self._device.is_gpu or bool(np.isfinite(batch).all())
        try:
            return self._forward(batch.copy())  # the net may overwrite it, and then fail
        except RuntimeError as error:
            if not self._tuning.give_up_layout(error):
                raise
        return self._forward(batch)

    def _forward(self, batch: Any) -> Any:
        # CuPy and PyTorch both work on the default stream here, so DLPack shares memory without a wait.
        tensor = torch.from_dlpack(batch) if self._device.is_gpu else torch.from_numpy(batch)
        with torch.no_grad(), torch.jit.optimized_execution(False), self._precision():
            return map_leaves(self._output, self._net(tensor))

    def _output(self, value: Any) -> Any:
        """A contiguous array that stays on the device. Floats become float32, and whole numbers are kept."""
        if not isinstance(value, torch.Tensor):
            return value
        tensor = value.detach().as_subclass(torch.Tensor)
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        tensor = tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()
        return self._device.xp.from_dlpack(tensor) if tensor.is_cuda else tensor.numpy()

    def weights(self) -> Any:
        return _values(self._net.state_dict())

    def working_bytes(self, batch: Any) -> int:
        # The compiler, where a model uses it, would try to compile the observer too.
        eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
        with eager, _LargestTensor() as largest:
            self(batch)
        return _LIVE_ACTIVATIONS * largest.nbytes

    def release(self) -> None:
        if self._device.is_gpu:
            torch.cuda.empty_cache()


class _LargestTensor(TorchDispatchMode):
    nbytes = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # guarding against the compiler would import it, which takes a second

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        # Views and casts of weights don't grow with the input.
        if isinstance(result, torch.Tensor) and not (args and isinstance(args[0], torch.nn.Parameter)):
            self.nbytes = max(self.nbytes, result.numel() * result.element_size())
        return result


def _sized(state: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors of a state dict, without the lazy ones that have no shape yet."""
    tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
    return {name: tensor for name, tensor in tensors.items() if not torch.nn.parameter.is_lazy(tensor)}


def _values(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: common.to_array(tensor, torch.float64) for name, tensor in _sized(state).items()}


def _load_program(file: Any) -> Any:
    """The TorchScript module or exported program in an archive; None if it holds something else."""
    with zipfile.ZipFile(file) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
    file.seek(0)
    if "archive_format" in names or "serialized_exported_program.json" in names:
        return torch.export.load(file)
    return torch.jit.load(file, map_location="cpu") if "constants.pkl" in names else None


def _load_file(path: Path) -> Any:
    with open(path, "rb") as file:
        program = _load_program(file) if zipfile.is_zipfile(file) else None
    if program is None:
        raise InputError(
            f"{path} is no TorchScript or torch.export file. "
            f"If it holds weights, name the network too: --model file.py:name --weights {path}"
        )
    return program


def read_weights(path: Path) -> Mapping[str, Any]:
    if path.suffix.lower() == ".safetensors":
        return require("safetensors.torch", "torch", f"reading {path.name}").load_file(path)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than weights, or is damaged; save the net's state_dict()"
        ) from None
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}, not a state dict")
    return next((state[key] for key in _NESTED_UNDER if isinstance(state.get(key), Mapping)), state)


def _load_weights(net: Any, weights: Mapping[str, Any]) -> None:
    state = net.state_dict()
    if prefix := _wrapper_prefix(state, weights):
        weights = {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
    counters = {name: value for name, value in state.items() if name.endswith("num_batches_tracked")}
    tensors = counters | common.with_tensors(dict(weights))
    shapes = {name: tuple(tensor.shape) for name, tensor in _sized(state).items()}
    check_weights({name: shapes.get(name) for name in state}, tensors)
    net.load_state_dict(tensors)


def _wrapper_prefix(state: Mapping[str, Any], weights: Mapping[str, Any]) -> str:
    """What DDP, torch.compile or a Lightning module put before every name, if there is one such prefix."""
    first = next(iter(state), "")
    prefixes = [name.removesuffix(first) for name in weights if name.endswith(f".{first}")]
    needed = [name for name in state if not name.endswith("num_batches_tracked")]
    whole = [prefix for prefix in prefixes if all(prefix + name in weights for name in needed)]
    return whole[0] if len(whole) == 1 and first not in weights else ""


def _exported_signature(program: Any) -> Signature:
    name = program.graph_signature.user_inputs[0]
    example = next(node.meta["val"] for node in program.graph.nodes if node.name == name)
    return Signature.of_shape([length if isinstance(length, int) else None for length in example.shape])

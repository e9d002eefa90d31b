"""PyTorch modules, TorchScript files and `torch.export` programs."""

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

from gpujobs.errors import DeviceError, InputError
from gpujobs.kernels.frameworks.predictor import (
    Predictor,
    PredictorOptions,
    Signature,
    check_weights,
)
from gpujobs.kernels.frameworks.pytorch import pickling
from gpujobs.kernels.frameworks.pytorch.cpu_convolutions import ConvolutionTuning
from gpujobs.nested import map_leaves

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NESTED_UNDER = ("state_dict", "model_state_dict", "model", "network_weights")
_LIVE_ACTIVATIONS = 4
"""About how many tensors of the largest size a network holds at once: input, output, a skip, a copy."""


def pack(model: Any) -> bytes:
    """Serialise a model so that it loads on the CPU, whichever GPU it is on now."""
    buffer = io.BytesIO()
    if isinstance(model, torch.jit.ScriptModule):
        torch.jit.save(model, buffer)
    elif isinstance(model, torch.export.ExportedProgram):
        torch.export.save(model, buffer)
    else:
        while isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            model = model.module
        pickling.save(model, buffer)
    return buffer.getvalue()


def unpack(data: bytes) -> Any:
    # These bytes come from our own `pack`, never from a file.
    program = _load_program(io.BytesIO(data))
    return torch.load(io.BytesIO(data), "cpu", pickle, weights_only=False) if program is None else program


def identity(model: Any) -> list[Any]:
    """What a fingerprint has to cover. Each layer is listed, so that the code of its class counts."""
    if isinstance(model, torch.jit.ScriptModule):
        return [str(model.inlined_graph), _values(model.state_dict())]
    if isinstance(model, torch.export.ExportedProgram):
        return [model.graph_module.code, _values(model.state_dict), _values(model.constants)]
    return list(model.modules())


def _values(state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value.detach().to("cpu", torch.float64).numpy()
        for name, value in state.items()
        if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)
    }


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
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than weights, or is damaged; save the net's state_dict()"
        ) from None
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}, not a state dict")
    return next((state[key] for key in _NESTED_UNDER if isinstance(state.get(key), Mapping)), state)


def read_safetensors(path: Path) -> Mapping[str, Any]:
    from safetensors.torch import load_file

    return dict(load_file(path))


class TorchPredictor(Predictor):
    input_errors = (*Predictor.input_errors, RuntimeError, torch.jit.Error)

    def __init__(self, model: Any, options: PredictorOptions) -> None:
        self._device = device = options.device
        if device.is_gpu and not torch.cuda.is_available():
            raise DeviceError(
                f"PyTorch {torch.__version__} can't use GPUs; install its CUDA build, or use --devices cpu"
            )
        model = _load_file(model) if isinstance(model, Path) else model
        if isinstance(model, torch.export.ExportedProgram):
            self.signature = _exported_signature(model)
            self._net = _move_program(model, device).module()  # traced in its mode: it has no eval()
        else:
            self.signature = _layer_signature(model)
            self._net = model.eval().float().to(device)
        if options.weights is not None:
            _load_weights(self._net, options.weights)
        self._tuning = (
            None if isinstance(model, torch.export.ExportedProgram) else ConvolutionTuning(self._net, options)
        )
        half = _HALF.get(options.precision)
        self._precision = (
            partial(torch.autocast, "cuda" if device.is_gpu else "cpu", half) if half else nullcontext
        )
        # Choosing kernels by timing them, or by re-optimising after a few calls, would change the last bits.
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True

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
            return map_leaves(self._to_array, self._net(tensor))

    def _to_array(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        tensor = value.detach().as_subclass(torch.Tensor)
        tensor = tensor.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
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


adapt = TorchPredictor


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


def _load_weights(net: Any, weights: Mapping[str, Any]) -> None:
    state = net.state_dict()
    if prefix := _wrapper(state, weights):
        weights = {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
    counters = {name: value for name, value in state.items() if name.endswith("num_batches_tracked")}
    tensors = counters | {
        name: torch.tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in weights.items()
    }
    sized = {
        name
        for name, value in state.items()
        if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)
    }
    check_weights({name: tuple(state[name].shape) if name in sized else None for name in state}, tensors)
    net.load_state_dict(tensors)


def _wrapper(state: Mapping[str, Any], weights: Mapping[str, Any]) -> str:
    """What DDP, torch.compile or a Lightning module put before every name, if there is one such prefix."""
    first = next(iter(state), "")
    prefixes = [name.removesuffix(first) for name in weights if name.endswith(f".{first}")]
    needed = [name for name in state if not name.endswith("num_batches_tracked")]
    whole = [prefix for prefix in prefixes if all(prefix + name in weights for name in needed)]
    return whole[0] if len(whole) == 1 and first not in weights else ""


def _layer_signature(net: Any) -> Signature:
    """A network whose convolutions are all 2-D, or all 3-D, visibly takes such input."""
    ranks = {parameter.ndim - 2 for name, parameter in _sized_parameters(net) if name.endswith("weight")}
    ranks &= {2, 3}
    return Signature(rank=ranks.pop() if len(ranks) == 1 else None)


def _sized_parameters(net: Any) -> list[tuple[str, Any]]:
    return [item for item in net.named_parameters() if not torch.nn.parameter.is_lazy(item[1])]


def _exported_signature(program: Any) -> Signature:
    name = program.graph_signature.user_inputs[0]
    example = next(node.meta["val"] for node in program.graph.nodes if node.name == name)
    return Signature.of_shape([length if isinstance(length, int) else None for length in example.shape])


def _move_program(program: Any, device: str) -> Any:
    from torch.export.passes import move_to_device_pass

    return move_to_device_pass(program, str(device))

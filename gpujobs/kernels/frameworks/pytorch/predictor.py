"""Inference with PyTorch modules, TorchScript files and `torch.export` programs."""

import io
import sys
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.kernels.frameworks.predictor import (
    Predictor,
    PredictorOptions,
    Signature,
    rounded_for,
    with_keys,
)
from gpujobs.kernels.frameworks.pytorch import common, placement
from gpujobs.kernels.frameworks.pytorch.arrays import TorchArrays
from gpujobs.kernels.frameworks.pytorch.checkpoints import completed, load_weights
from gpujobs.kernels.frameworks.pytorch.cpu_convolutions import ConvolutionTuning
from gpujobs.kernels.frameworks.pytorch.fixed_shapes import FixedShapes
from gpujobs.kernels.frameworks.pytorch.modes import Evaluation
from gpujobs.nested import map_leaves

_OTHER_FLOATS = {"bfloat16": torch.bfloat16, "half": torch.float16, "double": torch.float64}
_TOLERANCE, _HALF_TOLERANCE = 1e-2, 1e-1
"""The share of its largest value by which compiling may move an output. GPUs convolve in TF32."""
_LIVE_ACTIVATIONS = 4
"""About how many tensors of the largest size a network holds at once: input, output, a skip, a copy."""


class TorchPredictor(Predictor):
    input_errors = (*Predictor.input_errors, RuntimeError, torch.jit.Error)

    def __init__(self, model: Any, options: PredictorOptions) -> None:
        self._device = device = options.device
        common.check_device(device)
        model = read_program(model) if isinstance(model, Path) else model
        self._saved_types: list[tuple[Any, Any]] = []
        if exported := isinstance(model, torch.export.ExportedProgram):
            from torch.export.passes import move_to_device_pass

            self.signature, self._dtype = _exported_input(model)
            model = move_to_device_pass(model, str(device)).module()
        evaluation = Evaluation(model)
        changed = placement.set_script_devices(model, str(device)) or evaluation.graph_changed
        if changed and isinstance(model, torch.jit.ScriptModule):
            model = self.unpack(self.pack(model))  # one that has run keeps a compiled copy of its graph
        # Before the network changes its type, after which its frozen weights couldn't be recognised.
        weights = None if options.weights is None else completed(model, options.weights)
        if not exported:
            placement.move(tensors := placement.tensors_of(model), str(device))
            self._convert(model.to(device), tensors, options.precision)
        self._net = model
        self.notes = evaluation.notes
        if evaluation.mixes_samples:
            self.signature = replace(self.signature, batch=self.signature.batch or 1)
        if weights is not None:
            self.notes = [*self.notes, *load_weights(self._net, weights, options.weights_key)]
        self._tuning = None if exported else ConvolutionTuning(self._net, options)
        half, kind = common.HALF_TYPES.get(options.precision), "cuda" if device.is_gpu else "cpu"
        self._precision = partial(torch.autocast, kind, half) if half else nullcontext
        wanted = options.compile or (options.cuda_graphs and device.is_gpu)
        self._fixed = FixedShapes(model, self._run, options) if wanted else None
        # Choosing kernels by timing them, or by re-optimising after a few calls, would change the last bits.
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True

    def _convert(self, model: Any, held: list[Any], precision: str) -> None:
        """A network that is float64 throughout stays so. Any other gets float32, which holds half exactly."""
        parameters = dict(model.named_parameters())
        ndims = (p.ndim for name, p in common.sized(parameters).items() if name.endswith("weight"))
        self.signature = Signature.of_weights(ndims)
        tensors = [*parameters.values()] or [*model.buffers()]
        types = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        self._dtype = torch.float64 if types == {torch.float64} and precision == "fp32" else torch.float32
        if self._dtype == torch.float32:
            # Other tensors follow the weights, unless their type was their own already.
            every = [*parameters.values(), *model.buffers(), *(t for t in held if t.dtype in types)]
            self._saved_types = [(t, t.dtype) for t in every if t.dtype in common.HALF_TYPES.values()]
            for tensor in every:
                if tensor.is_floating_point() and tensor.dtype != torch.float32:
                    tensor.data = tensor.data.float()

    def _return_to_own_type(self, error: RuntimeError) -> bool:
        """Go back to the saved type if `error` shows that the network's code or constants need it."""
        cause = str(error).strip().rpartition("\n")[2].lower()
        wanted = next(
            (dtype for name, dtype in _OTHER_FLOATS.items() if name in cause and "type" in cause), None
        )
        own = {dtype for _, dtype in self._saved_types}
        frozen = isinstance(self._net, torch.jit.ScriptModule) and not self._net.state_dict()
        if wanted is None or self._dtype != torch.float32 or not (wanted in own or frozen):
            return False
        for tensor, dtype in self._saved_types:
            tensor.data = tensor.data.to(dtype)
        self._dtype = wanted
        return True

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

    def arrays(self, device: Device) -> HostArrays:
        return TorchArrays() if device.is_gpu else HostArrays()

    def __call__(self, batch: Any) -> Any:
        if self._tuning is None:
            return self._forward(batch)
        self._tuning.finite = self._device.is_gpu or bool(np.isfinite(batch).all())
        try:
            # The net may overwrite the batch, and then fail.
            return self._forward(batch.clone() if self._device.is_gpu else batch.copy())
        except RuntimeError as error:
            if not (self._tuning.give_up_layout(error) or self._return_to_own_type(error)):
                raise
        self.release()
        return self(batch)

    def _forward(self, batch: Any) -> Any:
        tensor = rounded_for(torch.as_tensor(batch), self.signature.whole)
        tensor = tensor.to(self._dtype)
        if self._fixed and self.recurring and (self._tuning is None or self._tuning.finite):
            half = self._precision is not nullcontext or self._dtype in common.HALF_TYPES.values()
            outputs = self._fixed(tensor.contiguous(), _HALF_TOLERANCE if half else _TOLERANCE)
        else:
            outputs = self._run(self._net, tensor)
        return map_leaves(self._output, outputs)

    def _run(self, net: Any, tensor: Any) -> Any:
        with torch.no_grad(), torch.jit.optimized_execution(False), self._precision():
            return with_keys(net(tensor))

    def release(self) -> None:
        if self._fixed:
            self._fixed.clear()

    def _output(self, value: Any) -> Any:
        """A contiguous array that stays on the device. Floats become float32, and whole numbers are kept."""
        if not isinstance(value, torch.Tensor):
            return value
        tensor = value.detach().as_subclass(torch.Tensor)
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        tensor = tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()
        return tensor if tensor.is_cuda else tensor.numpy()

    def weights(self) -> Any:
        return _values(self._net.state_dict())

    def working_bytes(self, batch: Any) -> int:
        # The compiler, where a model uses it, would try to compile the observer too.
        eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
        with eager, _LargestTensor() as largest:
            self(batch)
        self.bytes_per_element = _LIVE_ACTIVATIONS * largest.nbytes // largest.elements
        return _LIVE_ACTIVATIONS * largest.nbytes


class _LargestTensor(TorchDispatchMode):
    nbytes = elements = 1

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # guarding against the compiler would import it, which takes a second

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        # Views and casts of weights don't grow with the input.
        if isinstance(result, torch.Tensor) and not (args and isinstance(args[0], torch.nn.Parameter)):
            self.nbytes = max(self.nbytes, result.numel() * result.element_size())
            self.elements = max(self.elements, result.numel())
        return result


def _values(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: common.to_array(tensor, torch.float64) for name, tensor in common.sized(state).items()}


def _load_program(file: Any) -> Any:
    """The TorchScript module or exported program in an archive; None if it holds something else."""
    with zipfile.ZipFile(file) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
    file.seek(0)
    if "archive_format" in names or "serialized_exported_program.json" in names:
        return torch.export.load(file)
    return torch.jit.load(file, map_location="cpu") if "constants.pkl" in names else None


def read_program(path: Path, file: BinaryIO | None = None) -> Any:
    """With `file`, the path only names it."""
    with file or open(path, "rb") as opened:
        program = _load_program(opened) if zipfile.is_zipfile(opened) else None
    if program is None:
        raise InputError(
            f"{path} is no TorchScript or torch.export file. "
            f"If it holds weights, name the network too: --model file.py:name --weights {path}"
        )
    return program


def _exported_input(program: Any) -> tuple[Signature, Any]:
    name = program.graph_signature.user_inputs[0]
    example = next(node.meta["val"] for node in program.graph.nodes if node.name == name)
    whole = None if example.is_floating_point() else str(example.dtype).removeprefix("torch.")
    shape = [length if isinstance(length, int) else None for length in example.shape]
    return Signature.of_shape(shape, whole), example.dtype

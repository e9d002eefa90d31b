"""Inference with ONNX files, on ONNX Runtime."""

import math
import mmap
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from gpujobs.devices import Device
from gpujobs.errors import DeviceError, InputError
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.kernels.frameworks import PYTORCH
from gpujobs.kernels.frameworks.predictor import (
    Predictor,
    PredictorOptions,
    Shape,
    Signature,
    refuse_options,
    rounded_for,
    training_statistics,
)

_WHOLE = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_DTYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64"}
_DTYPES |= {f"tensor({name})": name for name in _WHOLE}
_TRAINING_MODE = (b"\x0a\x0dtraining_mode\x18\x01", b"BatchNormalization_output_4")
"""The runtime shows no graph. A file has `training_mode=1`, or before opset 14 PyTorch's fifth output."""
_CUDA = "CUDAExecutionProvider"
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "user_compute_stream": "1"}
"""1 is `cudaStreamLegacy`, the default stream that CuPy and PyTorch use. The runtime takes 0 for none."""
_ON_HOST = (
    "without CuPy or a CUDA build of PyTorch, each batch goes to the GPU and back, and is blended on the "
    "host, which is slower; pip install 'gpujobs[cuda13]' (or cuda12)"
)
_ASSUMED_BYTES_PER_VOXEL = 512
"""The runtime doesn't tell what it needs; this is four tensors of 32 channels."""


class OnnxPredictor(Predictor):
    input_errors = (InvalidArgument, Fail, RuntimeException)
    bytes_per_element = 16

    def __init__(self, path: Path | bytes, options: PredictorOptions) -> None:
        refuse_options(options, "an ONNX file")
        self._arrays = self._choose_arrays(options.device)
        self._session = _open(path, options)
        self._without_wait = onnxruntime.RunOptions()
        self._without_wait.add_run_config_entry("disable_synchronize_execution_providers", "1")
        with _content(path) as content:
            if any(content.find(sign) >= 0 for sign in _TRAINING_MODE):
                raise training_statistics()
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        if len(inputs) != 1 or inputs[0].type not in _DTYPES:
            found = ", ".join(f"{item.name}: {item.type}" for item in inputs)
            raise InputError(f"an ONNX model must take one input of numbers, but takes {found}")
        self._input, self._dtype = inputs[0].name, np.dtype(_DTYPES[inputs[0].type]).type
        self._outputs = [item.name for item in outputs]
        self.output_shapes = {item.name if len(outputs) > 1 else None: _shape(item) for item in outputs}
        whole = name if (name := _DTYPES[inputs[0].type]) in _WHOLE else None
        shape = _shape(inputs[0])
        self.signature = Signature.of_shape(shape, whole) if shape else Signature(whole=whole)

    def _choose_arrays(self, device: Device) -> HostArrays:
        if not device.is_gpu or find_spec("cupy"):
            return super().arrays(device)
        if find_spec(PYTORCH.library) and import_module(PYTORCH.library).cuda.is_available():
            return PYTORCH.module("arrays").TorchArrays()
        self.notes = [_ON_HOST]
        return HostArrays()

    def arrays(self, device: Device) -> HostArrays:
        return self._arrays

    def __call__(self, batch: Any) -> Any:
        xp = self._arrays.xp
        batch = xp.ascontiguousarray(xp.asarray(rounded_for(batch, self.signature.whole), self._dtype))
        on_gpu = self._arrays.is_gpu
        outputs = self._run_on_gpu(batch) if on_gpu else self._session.run(None, {self._input: batch})
        return outputs[0] if len(outputs) == 1 else dict(zip(self._outputs, outputs, strict=True))

    def _run_on_gpu(self, batch: Any) -> list[Any]:
        """Nothing waits: the runtime shares our stream, so freed memory is reused only after its last use."""
        binding = self._session.io_binding()
        address = batch.data_ptr() if hasattr(batch, "data_ptr") else batch.data.ptr
        binding.bind_input(self._input, "cuda", 0, self._dtype, tuple(batch.shape), address)
        for name in self._outputs:
            binding.bind_output(name, "cuda", 0)  # memory of ours would need a run to find each shape
        self._session.run_with_iobinding(binding, self._without_wait)
        return [self._arrays.adopt(_Output(value)) for value in binding.get_outputs()]

    def working_bytes(self, batch: Any) -> int:
        return math.prod(batch.shape) // int(batch.shape[self.channel_axis]) * _ASSUMED_BYTES_PER_VOXEL


def _shape(item: Any) -> Shape:
    return tuple(length if isinstance(length, int) else None for length in item.shape or ())


def _content(path: Path | bytes) -> AbstractContextManager[bytes | mmap.mmap]:
    if isinstance(path, bytes):
        return nullcontext(path)
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _open(path: Path | bytes, options: PredictorOptions) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    settings.log_severity_level = 4  # failures are raised, so printing them would say it twice
    settings.use_deterministic_compute = True
    no_cuda = DeviceError(
        "this ONNX Runtime can't use the GPUs; uninstall it, and then: pip install 'gpujobs[onnx-gpu]'"
    )
    providers: list[Any] = ["CPUExecutionProvider"]
    if options.device.is_gpu:
        if _CUDA not in onnxruntime.get_available_providers():
            raise no_cuda
        onnxruntime.preload_dlls()
        providers.insert(0, (_CUDA, _CUDA_OPTIONS))
    session = onnxruntime.InferenceSession(path, settings, providers=providers)
    if options.device.is_gpu and _CUDA not in session.get_providers():
        raise no_cuda
    session.disable_fallback()
    return session


class _Output:
    """The runtime's memory, for CuPy or PyTorch to use in place. Their array keeps this alive."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self.__cuda_array_interface__ = {
            "shape": tuple(value.shape()),
            "typestr": np.dtype(_DTYPES[value.data_type()]).str,
            "data": (value.data_ptr(), False),
            "version": 2,
        }

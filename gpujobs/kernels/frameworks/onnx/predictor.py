"""Inference with ONNX files, on ONNX Runtime."""

import mmap
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from gpujobs.devices import Device
from gpujobs.errors import DeviceError, InputError
from gpujobs.kernels.device_arrays import HostArrays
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
_ASSUMED_BYTES_PER_VOXEL = 512
"""The runtime doesn't tell what it needs; this is four tensors of 32 channels."""


class OnnxPredictor(Predictor):
    input_errors = (InvalidArgument, Fail, RuntimeException)
    bytes_per_element = 16

    def __init__(self, path: Path, options: PredictorOptions) -> None:
        refuse_options(options, "an ONNX file")
        self._device = options.device
        self._session = _open(path, options)
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if any(content.find(sign) >= 0 for sign in _TRAINING_MODE):
                raise training_statistics()
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        if len(inputs) != 1 or inputs[0].type not in _DTYPES:
            found = ", ".join(f"{item.name}: {item.type}" for item in inputs)
            raise InputError(f"{path} must take one input of numbers, but takes {found}")
        self._input, self._dtype = inputs[0].name, np.dtype(_DTYPES[inputs[0].type]).type
        self._outputs = [item.name for item in outputs]
        self.output_shapes = {item.name if len(outputs) > 1 else None: _shape(item) for item in outputs}
        whole = name if (name := _DTYPES[inputs[0].type]) in _WHOLE else None
        shape = _shape(inputs[0])
        self.signature = Signature.of_shape(shape, whole) if shape else Signature(whole=whole)

    def arrays(self, device: Device) -> HostArrays:
        """Without CuPy, the runtime moves each batch itself."""
        return super().arrays(device) if find_spec("cupy") else HostArrays()

    def __call__(self, batch: Any) -> Any:
        batch = rounded_for(batch, self.signature.whole).astype(self._dtype, order="C", copy=False)
        on_host = isinstance(batch, np.ndarray)
        outputs = self._session.run(None, {self._input: batch}) if on_host else self._run_on_gpu(batch)
        return outputs[0] if len(outputs) == 1 else dict(zip(self._outputs, outputs, strict=True))

    def _run_on_gpu(self, batch: Any) -> list[Any]:
        cupy = self._device.xp
        binding = self._session.io_binding()
        binding.bind_input(self._input, "cuda", 0, self._dtype, batch.shape, batch.data.ptr)
        for name in self._outputs:
            binding.bind_output(name, "cuda", 0)
        # The runtime has a stream of its own, and may reuse the memory of the last call's outputs.
        cupy.cuda.get_current_stream().synchronize()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return [_view(cupy, value) for value in binding.get_outputs()]

    def working_bytes(self, batch: Any) -> int:
        return int(batch.size // batch.shape[self.channel_axis]) * _ASSUMED_BYTES_PER_VOXEL


def _shape(item: Any) -> Shape:
    return tuple(length if isinstance(length, int) else None for length in item.shape or ())


def _open(path: Path, options: PredictorOptions) -> Any:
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
        providers.insert(0, (_CUDA, {"cudnn_conv_algo_search": "HEURISTIC"}))
    session = onnxruntime.InferenceSession(path, settings, providers=providers)
    if options.device.is_gpu and _CUDA not in session.get_providers():
        raise no_cuda
    session.disable_fallback()
    return session


def _view(cupy: Any, value: Any) -> Any:
    """A CuPy array on the runtime's memory, which it keeps alive."""
    dtype = np.dtype(_DTYPES[value.data_type()])
    memory = cupy.cuda.UnownedMemory(value.data_ptr(), int(np.prod(value.shape())) * dtype.itemsize, value)
    return cupy.ndarray(tuple(value.shape()), dtype, cupy.cuda.MemoryPointer(memory, 0))

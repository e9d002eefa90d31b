"""ONNX Runtime's CUDA provider for the simulated GPU. The real runtime computes, on its CPU provider.

It works on a stream of its own unless it is given one, and waits for that unless it is told not to.
"""

import numpy as np
import onnxruntime
from cuda_on_host import _memory, _streams

_CUDA, _CPU, _LEGACY_STREAM = "CUDAExecutionProvider", "CPUExecutionProvider", 1


class _Value:
    """An output, whose memory belongs to the runtime's stream."""

    def __init__(self, real, stream):
        self._real = real
        self.memory = _memory.PooledMemory(_memory.at(real.data_ptr(), real.tensor_size_in_bytes()), stream)

    def __getattr__(self, name):
        return getattr(self._real, name)


class _Binding(onnxruntime.IOBinding):
    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        self.input = _memory.find(buffer_ptr, int(np.prod(shape)) * np.dtype(element_type).itemsize)
        if (device_type, device_id) != ("cuda", 0) or self.input is None:
            raise _streams.Fault("the bound input is not on this GPU")
        super().bind_input(name, "cpu", 0, element_type, shape, buffer_ptr)

    def bind_output(self, name, device_type, device_id):
        assert (device_type, device_id) == ("cuda", 0)
        super().bind_output(name)

    def get_outputs(self):
        return self.outputs


class _Session(onnxruntime.InferenceSession):
    def __init__(self, path, settings=None, providers=()):
        super().__init__(path, settings, providers=[_CPU])
        self._cuda = dict(each for each in providers if isinstance(each, tuple)).get(_CUDA)

    def get_providers(self):
        return [_CPU] if getattr(self, "_cuda", None) is None else [_CUDA, _CPU]

    def io_binding(self):
        return _Binding(self)

    def run_with_iobinding(self, binding, options=None):
        super().run_with_iobinding(binding, options)
        given = int(self._cuda.get("user_compute_stream", 0))
        stream = _streams.Stream(non_blocking=True)
        if given:
            stream = _streams.by_pointer(0 if given == _LEGACY_STREAM else given)
        binding.outputs = [_Value(each, stream) for each in onnxruntime.IOBinding.get_outputs(binding)]
        stream._run([binding.input], [each.memory for each in binding.outputs])
        if not options or options.get_run_config_entry("disable_synchronize_execution_providers") != "1":
            stream.synchronize()


def install():
    onnxruntime.InferenceSession = _Session
    onnxruntime.get_available_providers = lambda: [_CUDA, _CPU]
    onnxruntime.preload_dlls = lambda: None

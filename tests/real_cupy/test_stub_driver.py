"""The stub driver is worth only what CuPy and NVRTC refuse over it."""

import cupy
import numpy as np
import pytest


def test_copies_carry_values_and_kernels_are_counted_but_not_run(gpu_counts):
    array = cupy.asarray(np.arange(4, dtype="f4"))
    assert (array.get().tolist(), (array + array).get().tolist()) == ([0, 1, 2, 3], [0] * 4)
    counts = gpu_counts()
    assert (counts.uploaded, counts.downloaded, counts.waits) == (16, 32, 2)
    assert counts.kernels == {"cupy_add__float32_float32_float32": 1}


def test_a_kernel_that_does_not_compile_is_refused():
    with pytest.raises(cupy.cuda.compiler.CompileException, match="undeclared"):
        cupy.ElementwiseKernel("T x", "T y", "y = undeclared(x)")(cupy.zeros(3))


def test_a_copy_past_its_allocation_fails_the_test(gpu_counts):
    memory, host = cupy.cuda.Memory(8), np.zeros(16, "u1")
    cupy.cuda.MemoryPointer(memory, 0).copy_from_host(host.ctypes.data, 16)
    with pytest.raises(AssertionError, match="past the end"):
        gpu_counts()


def test_nccl_s_arguments_are_checked():
    from cupy.cuda import nccl

    with pytest.raises(TypeError):
        nccl.NcclCommunicator(1, nccl.get_unique_id(), 0).send(cupy.zeros(3).data, 3, nccl.NCCL_UINT8, 0)

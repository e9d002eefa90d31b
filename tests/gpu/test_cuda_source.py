"""CUDA source in the package is compiled with NVRTC, which needs no GPU."""

import ast
import re

import pytest

from tests.support import ROOT

_COMPILED_BY_CUPY = {
    "ElementwiseKernel",
    "ReductionKernel",
    "elementwise",
    "rawkernel",
    "fuse",
    "load_inline",
}
"""These take fragments or Python, which become source only once there is a GPU to compile for."""


def cuda_sources(folder):
    for path in sorted(folder.rglob("*")):
        if path.suffix in (".cu", ".cuh"):
            yield path.read_text()
        elif path.suffix == ".py":
            for node in ast.walk(ast.parse(path.read_text())):
                name = getattr(node, "attr", None) or getattr(node, "id", None)
                assert name not in _COMPILED_BY_CUPY or not _mentions_cupy(node), f"{path}: use a RawKernel"
                if isinstance(node, ast.Constant) and re.search("__(global|device)__", str(node.value)):
                    yield node.value


def _mentions_cupy(node):
    return re.search("xp|cupy|cuda|jit|Kernel|load_inline", ast.unparse(node))


def compile_errors(folder):
    nvrtc = pytest.importorskip("cupy.cuda").nvrtc
    errors = []
    for source in cuda_sources(folder):
        program = nvrtc.createProgram(source, "kernel.cu", (), ())
        try:
            nvrtc.compileProgram(program, ["-arch=sm_90"])
        except nvrtc.NVRTCError:
            errors.append(nvrtc.getProgramLog(program))
        nvrtc.destroyProgram(program)
    return errors


def test_the_package_s_cuda_source_compiles():
    assert compile_errors(ROOT / "gpujobs") == []


def test_a_kernel_with_a_mistake_would_be_found(tmp_path):
    kernel = 'extern "C" __global__ void fill(float* x) { x[threadIdx.x] = %s; }'
    (tmp_path / "good.cu").write_text(kernel % "1")
    (tmp_path / "bad.py").write_text(f"kernel = xp.RawKernel({kernel % 'one'!r}, 'fill')")
    (error,) = compile_errors(tmp_path)
    assert '"one" is undefined' in error


def test_a_kernel_that_could_not_be_compiled_here_is_refused(tmp_path):
    (tmp_path / "fragment.py").write_text("xp.ElementwiseKernel('T x', 'T y', 'y = x')")
    with pytest.raises(AssertionError, match="use a RawKernel"):
        compile_errors(tmp_path)

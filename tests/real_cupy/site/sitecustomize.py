"""In every process of `make test-cupy`, CuPy's bindings get the stub driver as soon as each is imported."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

_STAND_INS = [str(Path(__file__).parents[2] / "cupy_on_host")]
_AFTER = {
    "cupy": ("memory", "clear_pool_blocks"),
    "cupy_backends.cuda.api.driver": ("kernels", "replace_driver"),
    "cupy_backends.cuda.api.runtime": ("runtime", "replace_runtime"),
    "cupy_backends.cuda.libs.cublas": ("kernels", "replace_cublas"),
    "cupy_backends.cuda.libs.curand": ("kernels", "replace_curand"),
    "cupy_backends.cuda.libs.nccl": ("kernels", "replace_nccl"),
}


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in ("pynvml", "cuda_on_host"):  # the list of GPUs and the counters are the simulation's
            return PathFinder.find_spec(name, _STAND_INS)
        if name not in _AFTER or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute, (part, function) = spec.loader.exec_module, _AFTER[name]

        def execute_and_replace(module):
            execute(module)
            getattr(import_module(f"stub_driver.{part}"), function)(module)

        spec.loader.exec_module = execute_and_replace
        return spec


sys.meta_path.insert(0, _Finder)

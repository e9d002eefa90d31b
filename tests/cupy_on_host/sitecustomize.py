"""In every process that a test with simulated GPUs starts, PyTorch and ONNX Runtime get them too."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder


class _AfterImport:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in ("torch", "onnxruntime") or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_simulate(module):
            execute(module)
            if name == "torch" and "multiprocess.forkserver" in sys.modules and os.getsid(0) == os.getpid():
                import_module("torch._dynamo")  # once in the forkserver, rather than in every replica
            import_module(f"{name}_on_host").install()

        spec.loader.exec_module = execute_and_simulate
        return spec


sys.meta_path.insert(0, _AfterImport)
if os.environ.get("PYTHON_WITHOUT_CUPY"):
    sys.meta_path[:] = import_module("without_cupy").finders()

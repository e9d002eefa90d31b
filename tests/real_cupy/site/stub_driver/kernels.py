"""Whatever would compute is counted under its name, and not run: kernels, cuBLAS, cuRAND and NCCL."""

from contextlib import suppress
from functools import partial

from cuda_on_host import _counts, _devices

from stub_driver import memory
from stub_driver.bindings import ignore, replace
from stub_driver.runtime import new_handle

_names = {}


def _launch(name, *_):
    _counts.add("kernels", name=name)


def _get_function(module, name):
    _names[handle := new_handle()] = name
    return handle


def _launch_kernel(handle, *args):
    grid, block = args[:3], args[3:6]
    assert min(*grid, *block) > 0 and max(grid[1:]) < 1 << 16, f"CUDA refuses a grid of {grid} × {block}"
    _launch(_names[handle])


def replace_driver(driver):
    functions = {
        "ctxGetCurrent": lambda: 1 + _devices.current(),
        "ctxGetDevice": _devices.current,
        "funcGetAttribute": lambda attribute, function: 1024,
        "launchKernel": _launch_kernel,
        "moduleGetFunction": _get_function,
        "moduleLoadData": new_handle,
        "moduleUnload": ignore,
    }
    replace(driver, functions)


def _replace_library(library, names, prefix):
    def stub(name):
        if name.startswith("create"):
            return new_handle
        return ignore if name.startswith(("destroy", "get", "set")) else partial(_launch, f"{prefix}_{name}")

    replace(library, {name: stub(name) for name in names})


def replace_cublas(cublas):
    _replace_library(cublas, list(cublas.__pyx_capi__), "cublas")


def replace_curand(curand):
    names = [name for name in vars(curand) if name.startswith(("create", "destroy", "generate", "set"))]
    _replace_library(curand, names, "curand")


def replace_nccl(nccl):
    """No data moves between the ranks."""
    real = nccl.NcclCommunicator

    class Communicator:
        def __init__(self, ndev, commId, rank):
            assert 0 <= rank < ndev and commId == bytes(128)

        def __getattr__(self, name):
            def call(*args):
                with suppress(nccl.NcclError):  # CuPy converts the arguments; NCCL finds no communicator
                    getattr(real.__new__(real), name)(*args)
                if args and args[0]:
                    assert memory.device_of(memory.on_device, args[0]) == _devices.current()
                    _launch(f"nccl_{name}")

            return call

    # The real `get_unique_id` would listen on a port.
    functions = {"NcclCommunicator": Communicator, "get_unique_id": lambda: bytes(128)}
    replace(nccl, functions | {"groupStart": ignore, "groupEnd": ignore})

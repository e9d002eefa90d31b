"""Seeding the global generators from a key, so that no draw depends on the worker or on earlier draws.

Every seed is a part of the SHA-256 digest of a text. Results depend on those texts and on which bytes each
library gets, so neither may change.
"""

import hashlib
import random
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import Any, TypeVar

from gpujobs.devices import current_device
from gpujobs.scheduler.import_hook import Execute, ImportHook

T = TypeVar("T")

_globals_in_use = threading.RLock()
_restore = True


def _seeds(key: str, layout: str) -> tuple[int, ...]:
    """Integers for this key, laid out in the notation of `struct`."""
    return struct.unpack_from(layout, hashlib.sha256(key.encode()).digest())


def _seed_cpu(python: int, numpy: tuple[int, int], pytorch: int) -> None:
    import numpy as np  # here, so that a worker whose jobs don't use it starts without it

    random.seed(python)
    np.random.seed(numpy)
    if torch := sys.modules.get("torch"):  # a loader may draw from it whichever framework trains
        torch.default_generator.manual_seed(pytorch)


def seed_host(*key: int | str) -> int:
    """Seed `random`, NumPy and PyTorch's CPU generator, and return a further seed for a GPU."""
    python, low, high, pytorch, gpu = _seeds(repr(key), "<QIIQQ")
    _seed_cpu(python, (high, low), pytorch)
    return gpu >> 1


def with_seeded_globals(action: Callable[[], T], seed: int, epoch: int, index: int) -> T:
    """Call `action` with those generators seeded for one of a loader's batches, then restore them."""
    python, low, high, pytorch = _seeds(f"loader {seed} {epoch} {index}", "<QIIQ")
    had_torch = "torch" in sys.modules
    with generators_borrowed():
        _seed_cpu(python, (low, high), pytorch)
        result = action()
    if not had_torch and "torch" in sys.modules:  # imported by `action`, so that its draws were not seeded
        return with_seeded_globals(action, seed, epoch, index)
    return result


def generators_restored() -> ExitStack:
    """For a `with` block that is to leave the caller's generators as they were."""
    import numpy as np

    undo = ExitStack()
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    if torch := sys.modules.get("torch"):
        undo.callback(torch.set_rng_state, torch.get_rng_state())
    return undo


@contextmanager
def generators_borrowed() -> Iterator[None]:
    """Likewise, for a block that seeds them: other threads that borrow them wait until it ends."""
    with _globals_in_use, generators_restored() if _restore else nullcontext():
        yield


def take_over_globals() -> None:
    """For a process that only makes batches, and so can spare itself restoring the generators."""
    global _restore
    _restore = False


def _seed_cupy(cupy: Any, number: int) -> None:
    if current_device().is_gpu:
        cupy.random.seed(number)


_LIBRARIES: dict[str, Callable[[Any, int], object]] = {
    "numpy.random": lambda module, number: module.seed(divmod(number, 1 << 32)),
    "torch": lambda torch, number: torch.manual_seed(number),
    "cupy": _seed_cupy,
}


class Seeder:
    """Seeds the libraries that are loaded, and as an import hook those that a job goes on to import."""

    def __init__(self) -> None:
        self._job: str | None = None
        self.hook = ImportHook(self._around)

    def seed(self, seed: int, index: int | str) -> None:
        self._job = f"{seed} {index}"
        self.hook.install()
        random.seed(self._number("random"))
        for name, seed_library in _LIBRARIES.items():
            if module := sys.modules.get(name):
                seed_library(module, self._number(name))

    def _number(self, library: str) -> int:
        # One for each library: several use the same generator, and would draw the same numbers.
        return _seeds(f"{self._job} {library}", ">Q")[0] >> 1

    def _around(self, name: str) -> Callable[[Execute, ModuleType], None] | None:
        return self._import if name in _LIBRARIES else None

    def _import(self, execute: Execute, module: ModuleType) -> None:
        # What an import draws would otherwise shift the streams of a worker's first job only.
        state = random.getstate()
        execute(module)
        random.setstate(state)
        _LIBRARIES[module.__name__](module, self._number(module.__name__))


def seeded_setup(setup: Callable[[Any], Any], seed: int, device: Any) -> Any:
    """Every worker draws the same, or a model that `setup` initialises would make results depend on them."""
    seeder = Seeder()
    seeder.seed(seed, "setup")
    try:
        return setup(device)
    finally:
        sys.meta_path.remove(seeder.hook)

"""Random streams that follow from a seed and a job's index, whichever worker runs the job."""

import hashlib
import importlib.util
import random
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gpujobs.devices import current_device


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
        self._finding: set[str] = set()

    def seed(self, seed: int, index: int | str) -> None:
        self._job = f"{seed} {index}"
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        random.seed(self._number("random"))
        for name in _LIBRARIES:
            if module := sys.modules.get(name):
                self._seed_library(name, module)

    def _number(self, library: str) -> int:
        # One for each library: several use the same generator, and would draw the same numbers.
        return int.from_bytes(hashlib.sha256(f"{self._job} {library}".encode()).digest()[:8]) >> 1

    def _seed_library(self, name: str, module: ModuleType) -> None:
        _LIBRARIES[name](module, self._number(name))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _LIBRARIES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                # What an import draws would otherwise shift the streams of a worker's first job only.
                state = random.getstate()
                execute(module)
                random.setstate(state)
                self._seed_library(name, module)

            loader.exec_module = execute_and_seed
        return spec


def seeded_setup(setup: Callable[[Any], Any], seed: int, device: Any) -> Any:
    """Every worker draws the same, or a model that `setup` initialises would make results depend on them."""
    seeder = Seeder()
    seeder.seed(seed, "setup")
    try:
        return setup(device)
    finally:
        sys.meta_path.remove(seeder)

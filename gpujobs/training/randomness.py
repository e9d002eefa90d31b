"""Global generators that follow from the run's seed and a place in the run, so there is no state to save."""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def seed_host(*key: int | str) -> int:
    """Seed `random`, NumPy and PyTorch's CPU generator, and return a further seed for a GPU."""
    python, numpy, framework, gpu = np.frombuffer(hashlib.sha256(repr(key).encode()).digest(), "<u8").tolist()
    random.seed(python)
    np.random.seed(divmod(numpy, 1 << 32))
    if torch := sys.modules.get("torch"):  # a loader may draw from it whichever framework trains
        torch.default_generator.manual_seed(framework)
    return int(gpu >> 1)


@contextmanager
def generators_restored() -> Iterator[None]:
    """Leave the caller's generators as they were."""
    torch = sys.modules.get("torch")
    python, numpy, framework = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if torch:
            torch.set_rng_state(framework)

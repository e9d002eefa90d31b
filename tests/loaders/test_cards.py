import gc
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from gpujobs import devices
from gpujobs.loaders import ArrayLoader, prefetch
from tests.loaders import cupy_on_host


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request, tmp_path, monkeypatch):
    if request.param == "real":
        return pytest.importorskip("cupy")
    shutil.copy(Path(cupy_on_host.__file__), tmp_path / "cupy.py")  # for the loader processes
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "cupy", cupy_on_host)
    monkeypatch.setattr(devices, "visible_cards", lambda: ["0"])
    return cupy_on_host


@pytest.mark.parametrize("ipc", [False, True])
def test_batches_arrive_on_the_card_and_stay_as_they_are(cupy, ipc):
    def grow(x, y):
        return np.tile(x, 1 + y // 4 * 100), y

    plain = ArrayLoader(np.arange(600.0).reshape(200, 3), np.arange(200), 4, shuffle=False, augment=grow)
    with prefetch(plain, 2, device=0, ipc=ipc) as loader:
        next(iter(loader.get(3)))  # leaves uploads that nobody takes
        kept = list(loader.get(0))
        if cupy is cupy_on_host:
            assert (bool(cupy.opened), bool(cupy.pinned)) == (ipc, not ipc)
    assert all(isinstance(array, cupy.ndarray) for batch in kept for array in batch)
    np.testing.assert_equal([(x.get(), y.get()) for x, y in kept], list(plain.get(0)))
    gc.collect()
    assert not (cupy_on_host.pinned or cupy_on_host.opened or cupy_on_host.queued)


def test_the_simulation_has_only_what_cupy_has():
    real = pytest.importorskip("cupy").cuda
    for ours, theirs in ((cupy_on_host.cuda, real), (cupy_on_host.runtime, real.runtime)):
        assert set(vars(ours)) <= set(dir(theirs))

import gc

import numpy as np
import pytest

from gpujobs.loaders import ArrayLoader, prefetch


@pytest.mark.parametrize("ipc", [False, True])
def test_batches_arrive_on_the_gpu_and_stay_as_they_are(cupy, ipc):
    def grow(x, y):
        return np.tile(x, 1 + y // 4 * 100), y

    plain = ArrayLoader(np.arange(600.0).reshape(200, 3), np.arange(200), 4, shuffle=False, augment=grow)
    with prefetch(plain, 2, device=0, ipc=ipc) as loader:
        next(iter(loader.get(3)))  # leaves uploads that nobody takes
        kept = list(loader.get(0))
        if simulated := "simulated" in cupy.__version__:
            assert (bool(cupy.cuda.runtime._opened), bool(cupy._memory.pinned)) == (ipc, not ipc)
    assert all(isinstance(array, cupy.ndarray) for batch in kept for array in batch)
    np.testing.assert_equal([(x.get(), y.get()) for x, y in kept], list(plain.get(0)))
    gc.collect()
    assert not (simulated and (cupy._memory.pinned or cupy.cuda.runtime._opened or cupy._streams.in_flight))

"""Jobs that use their GPU."""

import numpy as np
import pytest

from gpujobs import task_parallel


def test_device_arrays_travel_to_a_job_s_gpu_and_back(cupy):
    def double(array, device):
        return array * 2, array.device.id == int(device)

    results = task_parallel(double, [cupy.arange(n) for n in (3, 100_000)], [0, 0])
    for (array, on_own_gpu), n in zip(results, (3, 100_000), strict=True):
        assert on_own_gpu
        assert isinstance(array, cupy.ndarray)
        np.testing.assert_array_equal(array.get(), np.arange(n) * 2)


def test_each_job_sees_only_its_own_gpu(simulated_gpus):
    def gpus(_, device):
        return device.id, device.xp._devices.visible()

    assert all(seen == [id] for id, seen in task_parallel(gpus, range(8), [3, 1]))


def test_a_seed_covers_cupy(cupy):
    def draw(_, device):
        return float(device.xp.random.random())

    one, two = (task_parallel(draw, range(4), devices, seed=1) for devices in ([0], [0, 0]))
    assert one == two
    assert len(set(one)) == 4


def test_a_tensor_from_a_gpu_arrives(cupy):
    torch = pytest.importorskip("torch")
    (result,) = task_parallel(lambda n, device: torch.ones(n, device=device) * 2, [3], [0])
    assert result.tolist() == [2, 2, 2]

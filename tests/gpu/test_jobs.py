"""Jobs that use their GPU."""

import gc
import os
import subprocess
import sys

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


def test_a_tensor_from_a_gpu_arrives(gpus):
    torch = pytest.importorskip("torch")
    (result,) = task_parallel(lambda n, device: torch.ones(n, device=device) * 2, [3], [0])
    assert result.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("mask", "devices", "on_gpu"),
    [
        (None, [0, 1], False),  # the simulated CUDA's first GPU is NVML's last
        (None, [3], True),
        ("GPU-simulated-1,GPU-simulated-2", [1], False),
        ("GPU-simulated-1,GPU-simulated-2", [0], True),
    ],
)
def test_a_result_stays_off_a_gpu_that_is_not_listed(
    simulated_gpus, monkeypatch, capsys, mask, devices, on_gpu
):
    if mask:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)

    def run(devices, **options):
        (result,) = task_parallel(lambda n, device: {"x": [device.xp.ones(n)]}, [2], devices, **options)
        return type(result["x"][0])

    assert run(None, run_dir="run") is simulated_gpus.ndarray
    for options in ({}, {"run_dir": "run"}):
        gc.collect()
        simulated_gpus.get_default_memory_pool().free_all_blocks()
        assert run(devices, **options) is (simulated_gpus.ndarray if on_gpu else np.ndarray)
        assert capsys.readouterr().err.count("arrive on the host") == (not on_gpu)


def test_so_do_tensors_and_modules(simulated_gpus, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-simulated-1,GPU-simulated-2")
    script = """
import gc, gpujobs, torch
def job(device):
    return torch.ones(2, device=device), torch.nn.Linear(1, 1).to(device), torch.eye(2).to_sparse()
for devices, folder in (([1], None), ([0], "run"), ([1], "run")):
    ((tensor, layer, sparse),) = gpujobs.task_parallel(job, [()], devices, run_dir=folder)
    assert tensor.is_cuda == layer.weight.is_cuda == (devices == [0]) and sparse.to_dense().sum() == 2
    del tensor, layer  # a caller that has memory on a GPU would get its results there
    gc.collect(), torch.cuda.empty_cache()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_gpu_worker_needs_no_cupy_and_is_replaced_when_cudnn_finds_no_room(simulated_gpus):
    def job(fails, device):
        if fails:
            raise RuntimeError("FIND was unable to find an engine to execute this computation")
        return str(device), os.getpid(), sys.modules["cupy"]

    def without_cupy(_):
        assert sys.modules.setdefault("cupy", None) is None

    first, _, last = task_parallel(job, [0, 1, 0], [0], setup=without_cupy, on_error="collect", seed=1)
    assert first[::2] == last[::2] == ("cuda:0", None) and first[1] != last[1]

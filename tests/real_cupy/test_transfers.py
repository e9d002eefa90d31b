"""Jobs, copies, prefetching and collectives. Copies carry values over the stub driver, but NCCL does not."""

import cupy
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpujobs
from gpujobs.loaders import ArrayLoader, prefetch
from tests.real_cupy.models import link

DTYPES = ["bool", "uint8", "int16", "int64", "float16", "float32", "float64", "complex64"]
VALUES = np.arange(24).reshape(4, 6)


def test_device_arrays_travel_to_a_job_s_gpu_and_back():
    sent = [VALUES.astype(dtype, order=order) for dtype in DTYPES for order in "CF"] + [np.arange(100_000)]
    results = gpujobs.task_parallel(lambda array: (type(array), array), map(cupy.asarray, sent), [0, 1])
    for (kind, array), expected in zip(results, sent, strict=True):
        assert kind is cupy.ndarray
        assert_array_equal(array.get(order="A"), expected, strict=True)


@pytest.mark.parametrize(("device", "name"), [(1, "@cupy:0"), ("cpu", "@numpy")])
def test_a_link_on_a_gpu_arrives_on_the_job_s_device(device, name):
    def run(model, device):
        return model.device.name, model(device.xp.zeros((2, 1, 4, 4, 4), "f4")).shape

    assert gpujobs.task_parallel(run, [link().to_device(1)], [device]) == [(name, (2, 3, 4, 4, 4))]


def test_a_seed_is_one_that_cupy_takes(gpu_counts):
    def draw(n, device):
        return device.xp.random.random(n, "f4").shape

    assert gpujobs.task_parallel(draw, [2, 4, 6], [1], seed=2**40) == [(2,), (4,), (6,)]
    assert gpu_counts().kernels["curand_generateUniform"] == 3


def test_a_copy_from_the_host_over_two_gpus_and_back(gpu_counts):
    on_second = gpujobs.copy(gpujobs.copy(VALUES, 0), 1)
    assert on_second.device.id == 1
    assert_array_equal(gpujobs.copy(on_second, "cpu"), VALUES, strict=True)
    counts = gpu_counts()
    assert counts.uploaded == counts.downloaded == VALUES.nbytes


@pytest.mark.parametrize("ipc", [False, True])
def test_prefetched_batches_go_up_from_pinned_memory(gpu_counts, ipc):
    plain = ArrayLoader(np.arange(600, dtype="f2").reshape(200, 3), np.arange(200), 50)
    with prefetch(plain, 2, device=1, ipc=ipc) as loader:
        batches = list(loader.get(0))
    counts = gpu_counts()
    assert counts.uploaded >= 200 * 14 and not counts.unpinned and not counts.downloaded
    np.testing.assert_equal([(x.get(), y.get()) for x, y in batches], list(plain.get(0)))


@pytest.mark.parametrize("devices", [[0, 1], [0, 0], [0, "cpu"]], ids=["NCCL", "a shared GPU", "with a CPU"])
def test_collectives_keep_shapes_and_dtypes(gpu_counts, devices):
    def take_part(comm):
        xp, results = comm.device.xp, []
        for dtype in DTYPES[1:-1]:
            x = xp.zeros((500, 300), dtype).T
            found = [comm.broadcast(x), *comm.allgather(x), comm.scatter([x, x]), *(comm.gather(x) or [])]
            found += [comm.allreduce(x, op) for op in ("sum", "prod", "min", "max")]
            found.append(comm.reduce(x, root=0))
            results.append({(each.shape, each.dtype.name) for each in found if each is not None})
        return results, type(comm.allreduce(x)) is xp.ndarray, xp.shape(comm.allreduce(x, "mean"))

    expected = [{((300, 500), dtype)} for dtype in DTYPES[1:-1]], True, (300, 500)
    assert gpujobs.launch(take_part, devices) == [expected] * 2
    used = {name for name in gpu_counts().kernels if name.startswith("nccl")}
    assert used == ({"nccl_allReduce", "nccl_send", "nccl_recv"} if devices == [0, 1] else set())

import os
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from gpujobs import DevicePool, task_parallel
from tests.gpus import need_card
from tests.support import killed, wait_until

torch = pytest.importorskip("torch")


def test_tensors_travel_both_ways_and_a_jobs_writes_stay_its_own():
    large = torch.arange(600_000.0).reshape(1000, 600)
    tensors = [large, large.T, large.bfloat16(), torch.tensor(True), torch.ones(2, dtype=torch.complex64)]
    tensors += [torch.ones(3, requires_grad=True), torch.nn.Parameter(torch.ones(2)), torch.empty(0, 3)]
    for sent, back in zip(
        tensors, task_parallel(lambda t: torch.as_tensor(t), tensors, ["cpu"]), strict=True
    ):
        assert torch.equal(back, sent) and (back.dtype, back.requires_grad) == (
            sent.dtype,
            sent.requires_grad,
        )
    assert task_parallel(lambda t: float(torch.add(t, 1, out=t)[0, 0]), [large] * 3, ["cpu"]) == [1, 1, 1]


def test_thousands_of_tensor_results_hold_no_descriptors():
    before = psutil.Process().num_fds()
    results = task_parallel(lambda i: torch.full((70_000 if i % 16 == 0 else 9,), i), range(5000), ["cpu"])
    assert [int(result[-1]) for result in results] == list(range(5000))
    assert psutil.Process().num_fds() < before + 20


def test_torch_is_seeded_by_the_index_even_when_a_job_is_the_one_to_import_it():
    def imports_it(_):
        return __import__("torch").rand(1).item()

    preloaded = task_parallel(lambda _: torch.rand(1).item(), range(4), ["cpu", "cpu"], seed=5)
    assert preloaded == task_parallel(imports_it, range(4), ["cpu"], seed=5) and len(set(preloaded)) == 4


def test_a_job_may_use_a_dataloader_whose_workers_end_when_the_job_is_stopped():
    def job(stall):
        if stall is None:
            wait_until(Path("pids").exists)
            raise ValueError("stop")
        batches = iter(torch.utils.data.DataLoader(range(10), batch_size=2, num_workers=2))
        if stall:
            Path("pids.new").write_text(" ".join(str(child.pid) for child in psutil.Process().children()))
            os.rename("pids.new", "pids")
            time.sleep(1000)
        return sum(int(batch.sum()) for batch in batches)

    assert task_parallel(job, [False], ["cpu"]) == [45]
    with pytest.raises(Exception, match="stop"):
        task_parallel(job, [True, None], ["cpu", "cpu"])
    pids = [int(pid) for pid in Path("pids").read_text().split()]
    assert len(pids) >= 2 and all(map(killed, pids))


@pytest.mark.gpu
def test_a_job_sees_one_gpu_and_cupy_arrays_travel_both_ways():
    cupy = pytest.importorskip("cupy")

    def double(array, device):
        return device.xp.cuda.runtime.getDeviceCount(), isinstance(array, device.xp.ndarray), array * 2

    with DevicePool([0]) as pool:
        count, on_gpu, back = pool.submit(double, cupy.arange(1e6)).result()
    assert (count, on_gpu) == (1, True) and np.array_equal(back.get(), np.arange(1e6) * 2)


@pytest.mark.gpu
def test_cuda_tensors_travel_and_a_device_assert_costs_one_job():
    need_card()
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    jobs = [(torch.arange(3.0).cuda(), torch.tensor([index]).cuda()) for index in (1, 99, 2)]
    first, failed, last = task_parallel(lambda t, i: t[i] + t[i].item(), jobs, [0], on_error="collect")
    assert first.is_cuda and (first.item(), last.item()) == (2, 4) and "CUDA" in str(failed)

"""The simulation of PyTorch's streams and pinned memory refuses what a GPU would get wrong."""

from importlib.util import find_spec

import numpy as np
import pytest

from gpujobs import task_parallel

torch = pytest.importorskip("torch")


def _in_a_worker(function):
    return task_parallel(lambda _: function(), [0], [0])[0]


def test_cupy_can_be_hidden(without_cupy):
    def look():
        with pytest.raises(ModuleNotFoundError):
            import cupy  # noqa: F401
        return find_spec("cupy"), torch.cuda.is_available()

    assert look()[0] is None
    assert _in_a_worker(look) == (None, True)


def test_streams_must_be_ordered_and_told_of_the_tensors_they_use(without_cupy):
    def mistakes():
        side, a, b = torch.cuda.Stream(), torch.ones(4, device="cuda"), torch.ones(4, device="cuda")
        with torch.cuda.stream(side), pytest.raises(AssertionError, match="may still be writing"):
            a + 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            assert torch.cuda.current_stream() == side
            a + b
        a.record_stream(side)
        del a
        torch.ones(4, device="cuda")
        del b
        with pytest.raises(AssertionError, match="since freed"):
            torch.ones(4, device="cuda")

    _in_a_worker(mistakes)


def test_pinned_memory_is_read_and_written_as_late_as_cuda_allows(without_cupy):
    def mistakes():
        host, a, done = torch.empty(4, pin_memory=True), torch.ones(4, device="cuda"), torch.cuda.Event()
        host.copy_(a, non_blocking=True)
        other = a.to("cpu", non_blocking=True)
        done.record()
        assert not done.query() and host.isnan().all() and other.isnan().all()
        assert done.query() and host.tolist() == other.tolist() == [1] * 4
        torch.ones(4).pin_memory().cuda(non_blocking=True)  # freeing it is safe
        torch.cuda.synchronize()
        torch.from_numpy(host.numpy()).to("cuda", non_blocking=True)
        host[0] = 2
        with pytest.raises(AssertionError, match="changed or freed"):
            torch.cuda.synchronize()

    _in_a_worker(mistakes)


def test_memory_runs_out(without_cupy, monkeypatch):
    def fill():
        a = torch.empty(600, dtype=torch.uint8, device="cuda")
        for too_much in (lambda: a + 1, lambda: torch.empty(1 << 50, device="cuda")):
            with pytest.raises(torch.cuda.OutOfMemoryError):
                too_much()
        return torch.cuda.memory_allocated(), torch.cuda.mem_get_info()

    monkeypatch.setenv("SIMULATED_GPU_BYTES", "1000")
    assert _in_a_worker(fill) == (600, (400, 1000))


def test_a_hook_in_the_backward_pass_finds_its_gradient_on_the_gpu(without_cupy):
    def backward():
        weight, seen = torch.tensor([1.0], device="cuda", requires_grad=True), []
        weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.is_cuda))
        weight.sum().backward()
        return seen

    assert _in_a_worker(backward) == [True]


def test_waits_and_bytes_are_counted_in_all_workers(simulated_gpus, gpu_counts):
    def with_pytorch(_):
        a = torch.ones(4, pin_memory=True).to("cuda", non_blocking=True)
        a.cpu(), a.sum().item(), a[a > 0], torch.as_tensor(np.ones(1), device="cuda")

    task_parallel(with_pytorch, range(2), [0, 1])
    counts = gpu_counts()
    assert (counts.waits, counts.uploaded, counts.downloaded, counts.unpinned) == (8, 48, 32, 48)
    assert all(place.startswith("tests/gpu/test_torch_stand_in.py:") for place in counts.waits_at)
    simulated_gpus.asarray(np.ones(3)).get()
    counts = gpu_counts()
    assert (counts.waits, counts.uploaded, counts.downloaded) == (1, 24, 24)

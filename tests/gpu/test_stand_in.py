"""The stand-in is worth only what it refuses."""

import numpy as np
import pytest

import gpujobs


@pytest.fixture
def xp(simulated_gpus):
    return simulated_gpus


@pytest.mark.parametrize(
    "mistake",
    [
        lambda xp, a: a + np.ones(4),
        lambda xp, a: np.ones(4) * a,
        lambda xp, a: a + [1, 2, 3, 4],  # noqa: RUF005
        lambda xp, a: np.asarray(a),
        lambda xp, a: np.copyto(np.ones(4), a),
        lambda xp, a: np.ones(4).__setitem__(..., a),
        lambda xp, a: a.__setitem__(..., np.ones(4)),
        lambda xp, a: xp.concatenate([a, np.ones(4)]),
        lambda xp, a: xp.sum([1, 2]),
        lambda xp, a: xp.divide(a, a, where=a > 0),
        lambda xp, a: range(a.argmax()),
    ],
)
def test_host_and_device_arrays_do_not_mix(xp, mistake):
    with pytest.raises(TypeError):
        mistake(xp, xp.ones(4))


def test_it_computes_as_numpy_does_and_keeps_results_on_the_device(xp):
    a = xp.arange(6.0).reshape(2, 3)
    a[0] += 1
    a[1, 2][...] = 9
    assert isinstance(a.sum(), xp.ndarray)
    assert xp.maximum(a, 2).tolist() == [[2, 2, 3], [3, 4, 9]]
    assert np.isnan(xp.empty(3, "f4").get()).all()


def test_streams_must_be_ordered(xp):
    side, a = xp.cuda.Stream(non_blocking=True), xp.ones(4)
    with side, pytest.raises(AssertionError, match="may still be writing"):
        a + 1
    side.wait_event(xp.cuda.get_current_stream().record())
    with side:
        a + 1
    with pytest.raises(AssertionError, match="may still be reading"):
        a += 1
    side.synchronize()
    a += 1
    with xp.cuda.Stream():  # a blocking stream waits for the default one
        a += 1


def test_a_freed_block_may_still_be_in_use_on_another_stream(xp):
    with xp.cuda.Stream(non_blocking=True) as side:
        a = xp.ones(4)
    side.synchronize()
    a.sum()
    del a
    with side, pytest.raises(AssertionError, match="since freed"):
        xp.zeros(4)


def test_pinned_memory_is_read_and_written_as_late_as_cuda_allows(xp):
    host, a = np.frombuffer(xp.cuda.alloc_pinned_memory(32)), xp.ones(4)
    a.get(out=host, blocking=False)
    assert np.isnan(host).all()
    xp.cuda.Device().synchronize()
    assert (host == 1).all()
    a.set(host)
    host[0] = 2
    with pytest.raises(AssertionError, match="changed or freed"):
        xp.cuda.Device().synchronize()


def test_arrays_belong_to_one_device(xp):
    with xp.cuda.Device(1):
        a = xp.ones(4)
    with pytest.raises(AssertionError, match="on device 1"):
        a + 1


def test_memory_runs_out(xp, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_BYTES", "1000")
    for _ in range(2):
        xp.empty(600, "u1")
    with pytest.raises(xp.cuda.memory.OutOfMemoryError):
        xp.empty(600, "u1") + 1


def test_a_missing_wait_in_the_package_would_be_found(xp):
    def sabotage(batch):
        from gpujobs.kernels.device_arrays import GpuArrays

        GpuArrays.wait = lambda *_: None
        return batch

    with pytest.raises(gpujobs.JobError, match="may still be"):
        gpujobs.infer(
            np.ones((32, 32)), gpujobs.Model(sabotage, on_device=True), [0], tiling=gpujobs.Windows(16)
        )


def test_tensors_on_a_simulated_gpu_do_not_mix_with_the_host_s_either(xp):
    torch = pytest.importorskip("torch")

    def mistakes(comm):
        on_gpu = torch.nn.Linear(3, 3).to(comm.device)(torch.ones(3, device=comm.device)).detach()
        with pytest.raises(RuntimeError, match="same device"):
            on_gpu + torch.ones(3)
        with pytest.raises(TypeError):
            on_gpu.numpy()
        shared = comm.device.xp.from_dlpack(on_gpu * 2)
        with comm.device.xp.cuda.Stream(non_blocking=True), pytest.raises(AssertionError):
            shared.get()
        return on_gpu.is_cuda, on_gpu.cpu().is_cuda

    assert gpujobs.launch(mistakes, [0]) == [(True, False)]

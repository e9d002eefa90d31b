"""Training's GPU path gives what CPU workers give."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

from gpujobs import train_multi
from tests.gpus import need_gpus

torch = pytest.importorskip("torch")


def _batches():
    rng = np.random.default_rng(0)
    return [(rng.standard_normal((n, 6)), rng.integers(0, 3, n)) for n in (7, 7, 2)]


def _net(*middle, dtype=torch.float64):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 8), *middle, torch.nn.Tanh(), torch.nn.Linear(8, 3)).to(
        dtype
    )


def _train(devices, net, **options):
    loss = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 0.5], dtype=next(net.parameters()).dtype))
    options = {"loss": loss, "validate": _batches(), "progress": False} | options
    history = train_multi(_batches(), devices, 2, model=net, **options)
    return np.concatenate([value.numpy().ravel() for value in net.state_dict().values()] + [history.loss])


def _in_one_process(net):
    optimizer, weights = torch.optim.Adam(net.parameters()), torch.tensor([1.0, 2.0, 0.5]).double()
    for x, y in _batches() * 2:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(torch.tensor(x)), torch.tensor(y), weights).backward()
        optimizer.step()
    return np.concatenate([value.numpy().ravel() for value in net.state_dict().values()])


@pytest.mark.parametrize("devices", [[0], [0, 0], [0, 1, 2], [0, "cpu"]], ids=str)
def test_sync_equals_one_process(cupy, devices):
    need_gpus(len(set(devices) - {"cpu"}))
    np.testing.assert_allclose(_train(devices, _net())[:-2], _in_one_process(_net()), atol=1e-8)


def test_microbatches_give_the_same_bits_on_one_gpu_a_shared_gpu_and_nccl(cupy):
    need_gpus(2)
    results = [
        _train(devices, _net(torch.nn.BatchNorm1d(8), torch.nn.Dropout(), dtype=torch.float32), microbatch=2)
        for devices in ([0], [0, 0], [0, 1])
    ]
    assert len({result.tobytes() for result in results}) == 1


def test_averaging_over_nccl_equals_averaging_over_shared_memory(cupy):
    need_gpus(2)
    shared, nccl = (_train(devices, _net(), strategy="average", sync_every=2) for devices in ([0, 0], [0, 1]))
    np.testing.assert_allclose(nccl, shared, atol=1e-8)


def test_async_on_one_gpu_equals_one_process(cupy):
    result = _train([0], _net(), strategy="async", max_staleness=0)
    np.testing.assert_allclose(result[:-2], _in_one_process(_net()), atol=1e-8)


def test_loss_scaling_and_clipping_run_on_the_gpu(cupy):
    half, full = (
        _train([0], _net(dtype=torch.float32), precision=p, clip_norm=0.5) for p in ("fp16", "fp32")
    )
    np.testing.assert_allclose(half, full, atol=0.02)


def test_a_rank_killed_under_nccl_costs_a_return_to_the_last_checkpoint(cupy):
    need_gpus(2)

    def die_once(model):
        with open("updates", "a") as file:
            file.write("x")
        if Path("updates").stat().st_size >= 8 and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return model[0].weight.sum() * 0

    result = _train([0, 1], _net(), penalty=die_once, run_dir="run")
    assert Path("died").exists()
    np.testing.assert_allclose(result[:-2], _in_one_process(_net()), atol=1e-8)

"""Training's GPU path gives what CPU workers give."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpujobs import JobError, train_multi
from gpujobs.kernels.frameworks.late import Late
from tests.comm.transports import MPIEXEC
from tests.gpus import need_gpus
from tests.support import ROOT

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
def test_sync_equals_one_process(gpus, devices):
    need_gpus(len(set(devices) - {"cpu"}))
    np.testing.assert_allclose(_train(devices, _net())[:-2], _in_one_process(_net()), atol=1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_microbatches_give_the_same_bits_on_one_gpu_a_shared_gpu_and_nccl(gpus, dtype):
    results = [
        _train(devices, _net(torch.nn.BatchNorm1d(8), torch.nn.Dropout(), dtype=dtype), microbatch=2)
        for devices in ([0], [0, 0], gpus[:2])
    ]
    assert len({result.tobytes() for result in results}) == 1


def test_averaging_over_nccl_equals_averaging_over_shared_memory(gpus):
    need_gpus(2)
    shared, nccl = (_train(devices, _net(), strategy="average", sync_every=2) for devices in ([0, 0], [0, 1]))
    np.testing.assert_allclose(nccl, shared, atol=1e-8)


def test_async_on_one_gpu_equals_one_process(gpus):
    need_gpus(1)
    result = _train([0], _net(), strategy="async", max_staleness=0)
    np.testing.assert_allclose(result[:-2], _in_one_process(_net()), atol=1e-8)


def test_loss_scaling_and_clipping_run_on_the_gpu(gpus):
    need_gpus(1)
    half, full = (
        _train([0], _net(dtype=torch.float32), precision=p, clip_norm=0.5) for p in ("fp16", "fp32")
    )
    np.testing.assert_allclose(half, full, atol=0.02)


def test_a_rank_killed_under_nccl_costs_a_return_to_the_last_checkpoint(gpus):
    def die_once(model):
        with open("updates", "a") as file:
            file.write("x")
        if Path("updates").stat().st_size >= 8 and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return model[0].weight.sum() * 0

    result = _train(gpus[:2], _net(), penalty=die_once, run_dir="run")
    assert Path("died").exists()
    np.testing.assert_allclose(result[:-2], _in_one_process(_net()), atol=1e-8)


@pytest.mark.parametrize("devices", [[0], [0, 1]], ids=str)
def test_a_loss_that_is_not_finite_stops_the_run_and_spoils_no_checkpoint(gpus, devices):
    need_gpus(len(devices))
    data, net = _batches() * 2, _net()
    data[3] = data[3][0] * np.nan, data[3][1]
    with pytest.raises(JobError, match="the loss is nan at step 3"):
        train_multi(data, devices, 1, model=net, run_dir="run", checkpoint_every=2, progress=False)
    with np.load("run/last.npz") as saved:
        assert all(np.isfinite(saved[name]).all() for name in saved if saved[name].dtype.kind == "f")
    assert all(p.isfinite().all() for p in net.parameters())


def test_an_overflow_is_skipped_on_the_gpu_as_on_the_host(gpus):
    need_gpus(2)

    def overflowing(output, target):
        output.register_hook(lambda gradient: torch.where(gradient.abs().max() > 2000, torch.inf, gradient))
        return torch.nn.functional.cross_entropy(output, target)

    options = {"loss": overflowing, "precision": "fp16", "validate": None, "loss_on": "pieces"}
    shared, nccl = (_train(devices, _net(dtype=torch.float32), **options) for devices in ([0, 0], [0, 1]))
    np.testing.assert_allclose(nccl, shared, atol=1e-6)
    assert not np.allclose(nccl, _train([0, 1], _net(dtype=torch.float32), **options | {"precision": "fp32"}))


@pytest.mark.parametrize(
    ("devices", "options"),
    [
        ([0], {"precision": "fp16", "clip_norm": 1.0}),
        ([0, 1], {"penalty": lambda model: model[0].weight.abs().sum()}),
        ([0, 1], {"microbatch": 2, "precision": "fp16"}),
    ],
    ids=["one", "buckets", "microbatch"],
)
def test_a_step_does_not_wait_for_the_gpu(without_cupy, gpu_counts, devices, options):
    class Watched(torch.nn.Sequential):
        def __setstate__(self, state):
            super().__setstate__(state)

            def get(late, original=Late.get):
                assert sys._getframe(1).f_code.co_name == "fetch", "only sending a reply may wait"
                return original(late)

            Late.get = get  # in the worker

    def counts(steps):
        net = Watched(*_net(torch.nn.BatchNorm1d(8), dtype=torch.float32))
        metrics = {"accuracy": lambda output, target: (output.argmax(1) == target).float().mean()}
        data = _batches()[:1] * steps
        train_multi(data, devices, 1, model=net, metrics=metrics, validate=data, progress=False, **options)
        return gpu_counts()

    few, many = counts(3), counts(15)
    assert many.uploaded > few.uploaded and many.unpinned == few.unpinned
    assert not [place for place in many.waits_at - few.waits_at if "frameworks/late.py" not in place]


def test_ranks_of_an_mpi_job_sum_through_nccl_in_call_after_call(without_cupy):
    pytest.importorskip("mpi4py")
    script = """
import numpy as np
from tests.gpu.test_training import _in_one_process, _net, _train
for _ in range(2):
    np.testing.assert_allclose(_train(None, _net(), cluster="mpi")[:-2], _in_one_process(_net()), atol=1e-8)
"""
    environment = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT}"}
    subprocess.run([MPIEXEC, "-n", "2", sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.parametrize("factory", [False, True])
def test_a_fine_tune_weighs_by_tokens_and_continues_on_other_devices(gpus, factory):
    from tests.training import text_kit as kit
    from tests.training.cases import assert_close
    from tests.training.torch_kit import weights

    need_gpus(2)
    for epochs, devices in enumerate(([0, 1], ["cpu"], [1]), 1):
        model = kit.lora if factory else kit.lora()
        history = train_multi(
            kit.batches(),
            devices,
            epochs,
            model=model,
            optimizer=kit.sgd,
            validate=kit.batches(),
            run_dir="run",
        )
    kit.loop(expected := kit.lora(), kit.batches() * 3)
    assert_close(weights(history.model if factory else model), weights(expected), 1e-8)
    with np.load("run/last.npz") as stored:
        assert sum(name.startswith("weights/") for name in stored) == 4

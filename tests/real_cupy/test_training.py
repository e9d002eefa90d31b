"""Training a Chainer link on GPUs launches the kernels of a whole step, and hands back host arrays."""

from functools import partial

import numpy as np
import pytest

from gpujobs import train_multi
from gpujobs.kernels import chainer
from gpujobs.loaders import ArrayLoader, prefetch
from tests.real_cupy.models import link

F = chainer.functions


def _loader():
    rng = np.random.default_rng(0)
    return ArrayLoader(rng.random((10, 1, 4, 4, 4)), rng.integers(0, 3, (10, 4, 4, 4), "i2"), minibatch=4)


def _layout(model):
    return {name: (type(p.array), p.shape, p.dtype) for name, p in model.namedparams()}


@pytest.fixture
def kernels_of(gpu_counts):
    def train(devices, model=None, loader=None, epochs=2, **options):
        before = _layout(model := model or link())
        history = train_multi(loader or _loader(), devices, epochs, model=model, progress=False, **options)
        assert len(history.loss) == epochs and _layout(model) == before
        kernels = " ".join(gpu_counts().kernels)
        assert "im2col" in kernels and "col2im" in kernels
        return kernels

    return train


# The devices, the options, and words in the names of kernels that the case must launch.
CASES = {
    "one GPU": (
        [0],
        {"clip_norm": 1.0, "validate": _loader(), "metrics": {"right": F.accuracy}},
        "adam argmax",
    ),
    "NCCL": ([0, 1], {}, "adam nccl_allReduce"),
    "microbatches over NCCL": ([0, 1], {"microbatch": 1}, "adam nccl_send"),
    "a shared GPU": ([1, 1], {"microbatch": 2}, "adam"),
    "with a CPU": ([0, "cpu"], {"penalty": lambda model: F.sum(model[0].W ** 2)}, "adam pow"),
    "averaging": ([0, 1], {"strategy": "average", "sync_every": 2}, "adam nccl"),
    "a parameter server": ([0, 1], {"strategy": "async"}, "softmax_crossent_bwd"),
    "class weights": (
        [0],
        {"loss": partial(F.softmax_cross_entropy, class_weight=np.array([1, 2, 3], "f4"))},
        "weight_bwd",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_strategies_and_options(kernels_of, case):
    devices, options, words = CASES[case]
    kernels = kernels_of(devices, **options)
    assert [word for word in words.split() if word not in kernels] == [], kernels


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_link_of_another_dtype(kernels_of, dtype):
    with chainer.using_config("dtype", np.dtype(dtype)):
        assert dtype in kernels_of([0], link(F.dropout))


def test_an_optimizer_s_state_goes_through_a_checkpoint(kernels_of):
    for epochs in (1, 2):
        optimizer = chainer.optimizers.MomentumSGD().setup(model := link())
        optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.1))
        assert "momentum_sgd" in kernels_of([0], model, epochs=epochs, optimizer=optimizer, run_dir="run")
        assert optimizer.t == 3 * epochs
        assert type(model[0].W.update_rule.state["v"]) is np.ndarray


def test_batches_that_are_on_a_gpu_already(kernels_of):
    with prefetch(_loader(), 1, device=0) as loader:
        assert "adam" in kernels_of([0], loader=loader)


@pytest.mark.parametrize("devices", [[0, 1], [0, "cpu"]], ids=str)
def test_a_link_that_is_on_another_gpu_already(kernels_of, devices):
    model = link().to_device(1)
    assert "adam" in kernels_of(devices, model)
    assert {p.array.device.id for p in model.params()} == {1}

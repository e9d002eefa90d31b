"""`average` and `async`."""

import os
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import gpujobs
from gpujobs import train_multi
from gpujobs.loaders import ArrayLoader
from gpujobs.training.asynchronous.staleness import Staleness
from tests.training.cases import assert_close, batches, cpus, die, first_time, mean_cross_entropy, samples


def test_average_with_plain_sgd_after_every_step_equals_sync(kit):
    results = []
    for options in {}, {"strategy": "average", "sync_every": 1}:
        model = kit.net(batch_norm=True)
        train_multi(batches(12, 12, 12), cpus(3), 2, model=model, optimizer=kit.sgd(model), **options)
        results.append(kit.weights(model))
    assert_close(*results)


def test_average_takes_the_mean_of_weights_and_moments_every_few_steps(kit):
    def moments(optimizer):
        if kit.NAME == "torch":
            return [state["momentum_buffer"].numpy() for state in optimizer.state.values()]
        return [p.update_rule.state["v"] for p in optimizer.target.params()]

    data, model, copies = batches(*[8] * 5), kit.net(), [kit.net(), kit.net()]
    optimizer, *optimizers = (kit.sgd(each, momentum=0.9) for each in (model, *copies))
    train_multi(data, cpus(2), 1, model=model, optimizer=optimizer, strategy="average", sync_every=2)
    for index, (x, y) in enumerate(data):
        for half, *pair in zip((slice(4), slice(4, 8)), copies, optimizers, strict=True):
            kit.step(*pair, x[half], y[half])
        if index in (1, 3, 4):
            states = (
                kit.parameters(each) + moments(its) for each, its in zip(copies, optimizers, strict=True)
            )
            for first, second in zip(*states, strict=True):
                first[:] = second[:] = (first + second) / 2
    assert_close(kit.weights(model), kit.weights(copies[0]))
    for ours, expected in zip(moments(optimizer), moments(optimizers[0]), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-12)


def test_average_copes_with_an_idle_device_and_a_head_that_only_one_has_used(kit):
    data, model = batches(2, 2, 6, 6), kit.Heads()
    data[0][0][1, 0] = 11
    options = {"optimizer": kit.adam(model, decay=0.1), "strategy": "average", "sync_every": 2}
    train_multi(data, cpus(3), 2, model=model, **options)
    for name, before in kit.weights(kit.Heads()).items():
        assert (kit.weights(model)[name] == before).all() == ("never" in name)


@pytest.mark.parametrize("strategy", ["average", "async"])
def test_it_converges_through_a_workers_death_and_continues(kit, strategy):
    def loss(output, target):
        calls.append(None)
        return die() if len(calls) == 5 and first_time("died") else kit.cross_entropy(output, target)

    calls, held_out = [], samples(100, seed=1)
    options = {"strategy": strategy, "validate": [held_out], "loss": loss, "run_dir": "run"}
    for epochs, devices in (2, 3), (4, 2):
        model = kit.net(epochs, batch_norm=True)
        loader = ArrayLoader(*samples(300), minibatch=30)
        history = train_multi(
            loader, cpus(devices), epochs, model=model, optimizer=kit.adam(model, 0.04), **options
        )
    assert Path("died").exists() and history["step"] == [10, 20, 30, 40]
    assert history.val_loss[-1] < 0.35
    assert mean_cross_entropy(kit.predict(model, held_out[0]), held_out[1]) == pytest.approx(
        history.val_loss[-1]
    )


def test_async_without_staleness_equals_one_process(kit):
    data, model, plain = batches(8) * 6, kit.net(batch_norm=True), kit.net(batch_norm=True)
    options = {"strategy": "async", "max_staleness": 0, "penalty": kit.l1}
    history = train_multi(data, cpus(3), 1, model=model, optimizer=kit.sgd(model, momentum=0.9), **options)
    optimizer = kit.sgd(plain, momentum=0.9)
    for batch in data:
        kit.step(plain, optimizer, *batch, penalty=kit.l1)
    assert_close(kit.weights(model), kit.weights(plain))
    assert history["max_staleness"] == history["staleness"] == [0]


def test_a_fast_device_runs_ahead_of_a_stalled_one_as_far_as_the_bound(any_kit):
    def loss(output, target):
        from time import sleep

        stalled, marks = gpujobs.current_device().id == 1, Path("marks")
        if stalled and first_time("stalled"):
            while not marks.exists() or len(marks.read_text()) < 5:  # four updates, and a fifth held back
                sleep(0.01)
        elif not stalled:
            while not Path("stalled").exists():
                sleep(0.01)
            with marks.open("a") as file:
                file.write(".")
        return any_kit.cross_entropy(output, target)

    options = {"strategy": "async", "max_staleness": 4, "loss": loss}
    history = train_multi(batches(*[4] * 12), [0, 1], 1, model=any_kit.net(), **options)
    assert history["max_staleness"] == [4]


def test_when_the_server_dies_the_run_goes_back_to_its_checkpoint(kit, capfd):
    def penalty(model):
        calls.append(os.getpid())
        return die() if len(calls) == 6 and first_time("died") else kit.l1(model)

    calls, model = [], kit.net()
    optimizer = kit.adam(model)
    options = {"strategy": "async", "penalty": penalty, "checkpoint_every": 4}
    train_multi(batches(*[4] * 9), cpus(2), 1, model=model, optimizer=optimizer, **options)
    assert kit.updates(optimizer) == 9
    assert "server was killed by SIGKILL; going back to the checkpoint of step 4" in capfd.readouterr().err


@pytest.mark.parametrize("seed", range(20))
def test_staleness_keeps_its_bound_and_never_blocks_everyone(seed):
    rng = np.random.default_rng(seed)
    bound, ranks = int(rng.integers(0, 8)), int(rng.integers(1, 7))
    staleness, bases, versions = Staleness(bound), {}, [0]
    speeds = rng.random(ranks) ** 3 + 0.01
    for _ in range(500):
        able = [r for r in range(ranks) if (staleness.may_apply(r) if r in bases else staleness.may_begin())]
        rank = int(rng.choice(able, p=speeds[able] / speeds[able].sum()))
        if rank not in bases:
            staleness.begin(rank)
            bases[rank] = staleness.version
        elif rng.random() < 0.05:
            staleness.forget(rank)
            del bases[rank]
        else:
            assert staleness.version - bases.pop(rank) == staleness.apply(rank) <= bound
            versions.append(staleness.version)
    assert all(after == before + 1 for before, after in pairwise(versions))

"""Frozen weights stay where they are: out of checkpoints, out of messages, and in the ranks of a factory."""

import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from gpujobs import InputError, Model, infer, load_weights, train_multi
from gpujobs.training.launchers.local import LocalLauncher
from tests.training import text_kit as kit
from tests.training.cases import assert_close, batches, bits, cpus
from tests.training.torch_kit import weights

ADAPTER = {f"query.{layer}.{name}" for layer in ("down", "up") for name in ("weight", "bias")}


def train(net, epochs=2, devices=2, **options):
    options = {"optimizer": kit.sgd, "run_dir": "run"} | options
    return train_multi(kit.batches(), cpus(devices), epochs, model=net, **options)


def plain(epochs=2, build=kit.lora):
    kit.loop(net := build(), kit.batches() * epochs)
    return weights(net)


def stored(name="last.npz"):
    """The version, and the weights' keys."""
    with np.load(Path("run", name)) as archive:
        keys = {key.removeprefix("weights/") for key in archive if key.startswith("weights/")}
        return json.loads(archive["index"].tobytes())["format"], keys


@pytest.fixture
def traffic(monkeypatch):
    """The size of what the workers were started with, and the weights that came back."""
    found, receive = {"returned": set()}, LocalLauncher.receive

    def receiving(launcher):
        found["sent"] = len(launcher._packed.data)
        found["returned"] |= set(((reply := receive(launcher)).state or {}).get("weights", ()))
        return reply

    monkeypatch.setattr(LocalLauncher, "receive", receiving)
    return found


def test_a_checkpoint_holds_what_trains_and_goes_with_its_base_only(traffic):
    train(kit.lora(), 1, validate=kit.batches())
    assert stored() == stored("best.npz") == (2, ADAPTER) and traffic["returned"] == ADAPTER
    (other := kit.lora()).query.base.weight.data[0, 0] += 1e-9
    with pytest.raises(InputError, match=r"another base.*query\.base\.weight differs\)"):
        train(other)
    with pytest.raises(InputError, match="has other frozen ones"):
        load_weights(other, "run")
    train(net := kit.lora())
    assert_close(weights(net), plain())
    assert bits(weights(load_weights(kit.lora(), "run/last.npz"))) == bits(weights(net))
    assert_close(weights(load_weights(kit.lora(), "run")), plain(1))


def test_a_whole_checkpoint_can_be_asked_for_and_its_run_stays_whole(traffic):
    train(kit.lora(), 1, save_frozen=True)
    train(net := kit.lora(seed=5))
    assert stored() == (1, set(weights(net))) and traffic["returned"] == ADAPTER
    assert_close(weights(net), plain())


@pytest.mark.parametrize("factory", [False, True])
def test_layers_that_a_callback_thaws_are_saved_from_then_on(factory):
    def run(epochs):
        made = []

        def build():
            made.append(kit.lora())
            return made[-1]

        def thaw(record):
            made[0].query.base.requires_grad_(record["epoch"] == 0)

        train(build if factory else build(), epochs, on_epoch=thaw)
        return made[0]

    run(1), run(2)
    net, expected = run(3), kit.lora()
    optimizer = kit.sgd(expected)
    for epoch in range(3):
        expected.query.base.requires_grad_(epoch == 1)
        kit.loop(expected, kit.batches(), optimizer)
    assert stored() == (2, ADAPTER | {"query.base.weight", "query.base.bias"})
    assert_close(weights(net), weights(expected))
    assert_close(weights(load_weights(kit.lora(), "run")), weights(expected))


class Drifting(kit.Text):
    def forward(self, **batch):
        self.query.base.bias.data *= 0.9
        return super().forward(**batch)


def test_a_frozen_weight_that_the_model_changes_is_saved():
    train(kit.lora(kind=Drifting), 1, devices=1)
    train(net := kit.lora(kind=Drifting), devices=1)
    assert stored() == (2, ADAPTER | {"query.base.bias"})
    assert not np.allclose(net.query.base.bias, kit.lora().query.base.bias)
    assert bits(weights(load_weights(kit.lora(), "run"))) == bits(weights(net))


def volume_net(width, seed=0):
    torch.manual_seed(seed)
    frozen = nn.Sequential(nn.Conv2d(1, width, 1), nn.Conv2d(width, width, 1)).requires_grad_(False)
    return nn.Sequential(*frozen, nn.Conv2d(width, 2, 1))


@pytest.mark.parametrize("width", [64, 512])
def test_with_other_batches_the_run_directory_is_still_the_whole_model(width):
    image = np.random.default_rng(0).random((8, 8), np.float32)

    def run(net, epochs, **options):
        train_multi(
            [(image[None, None], image[None] > 0.5)], cpus(1), epochs, model=net, run_dir="run", **options
        )

    def predict(path):
        return infer(image, Model(volume_net(width, seed=1), weights=path), cpus(1))

    run(net := volume_net(width), 1)
    assert stored()[0] == 1 + Path("run/frozen.npz").exists() == 1 + (width == 512)
    np.testing.assert_allclose(predict("run"), net(torch.tensor(image)[None, None])[0].detach(), atol=1e-5)
    if width == 512:
        run(net := load_weights(volume_net(width, seed=2), "run"), 2)
        assert bits(weights(load_weights(volume_net(width, seed=3), "run/last.npz"))) == bits(weights(net))
        Path("run/last.npz").rename("alone.npz")
        with pytest.raises(InputError, match="has other frozen ones"):
            predict("alone.npz")
        run(volume_net(width), 1, fresh=True, save_frozen=False)
        assert not Path("run/frozen.npz").exists()


def unpicklable():
    Path(f"built-{os.getpid()}").touch()
    (net := kit.lora(width=128)).lock = threading.Lock()
    net.query.up.bias.register_hook(lambda gradient: gradient / 2)
    return net


def with_scheduler(net):
    optimizer = kit.sgd(net)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def test_each_rank_calls_the_factory_and_a_run_continues(traffic):
    train(unpicklable, 1, optimizer=with_scheduler)
    assert len([*Path().glob("built-*")]) >= 3
    history = train(unpicklable, optimizer=with_scheduler)
    assert traffic["sent"] < 128 * 128 * 8 / 4
    optimizer, scheduler = with_scheduler(expected := unpicklable())
    kit.loop(expected, kit.batches() * 2, optimizer, after=lambda record: scheduler.step())
    assert_close(weights(history.model), weights(expected), 1e-8)


def test_a_factorys_random_weights_follow_the_seed():
    def build():
        return nn.Sequential(nn.Linear(5, 5).requires_grad_(False), nn.LazyLinear(3))

    first, second = (train_multi(batches(6), cpus(n), 1, model=build, microbatch=2).model for n in (1, 2))
    assert bits(weights(first)) == bits(weights(second))


def test_a_chainer_link_may_come_from_a_factory_too(any_kit):
    history = train_multi(batches(6), cpus(1), 1, model=any_kit.net, optimizer=any_kit.sgd, run_dir="run")
    any_kit.step(expected := any_kit.net(), any_kit.sgd(expected), *batches(6)[0])
    assert_close(any_kit.weights(history.model), any_kit.weights(expected))
    assert_close(any_kit.weights(load_weights(any_kit.net(seed=1), "run")), any_kit.weights(expected))


def test_a_factory_that_gives_the_ranks_another_base_or_has_a_foreign_optimizer_is_refused():
    with pytest.raises(InputError, match="same model each time"):
        train(lambda: kit.lora(seed=os.getpid()), devices=1)
    with pytest.raises(InputError, match="the optimizer must be one too"):
        train(kit.lora, optimizer=kit.sgd(kit.lora()))

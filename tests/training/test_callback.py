"""Training follows what `on_epoch` changes, also in a continued run."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from gpujobs import InputError, train_multi
from gpujobs.log.checkpoint import read_weights
from tests.training import torch_kit as kit
from tests.training.cases import assert_close, batches, cpus
from tests.training.plain_loop import Script, assert_as_plain_loop

DATA = batches(6, 5)
STRENGTH = 0.0


class Regularised(nn.Module):
    beta = 0.0

    def forward(self, output, target):
        return F.cross_entropy(output, target) + self.beta * output.square().mean()


def thaws():
    (model := kit.net())[0].requires_grad_(False)
    return Script(model, on_epoch=lambda record: model[0].requires_grad_(True))


def freezes_for_an_epoch():
    model = kit.net()
    return Script(model, kit.adam(model), on_epoch=lambda r: model[0].requires_grad_(r["epoch"] != 0))


def adds_a_group():
    optimizer = kit.sgd((model := kit.net())[2], momentum=0.5)
    group = {"params": model[0].parameters(), "lr": 0.03}
    return Script(model, optimizer, on_epoch=lambda r: r["epoch"] == 0 and optimizer.add_param_group(group))


def clips_weights_and_resets_momentum():
    def on_epoch(record):
        script.model[0].weight.data.clamp_(-0.2, 0.2)
        script.optimizer.state.clear()

    return (script := Script(kit.net(), on_epoch=on_epoch))


def sets_a_field_of_the_loss():
    loss = Regularised()
    return Script(kit.net(), loss=loss, on_epoch=lambda record: setattr(loss, "beta", loss.beta + 1))


def sets_a_closure_and_a_tensor():
    beta, weights = 0, torch.ones(3).double()

    def on_epoch(record):
        nonlocal beta
        beta, weights[0] = beta + 1, weights[0] * 2

    def loss(output, target):
        return F.cross_entropy(output * weights, target) + beta * output.square().mean()

    return Script(kit.net(), loss=loss, on_epoch=on_epoch)


def loss_with_a_global(output, target):
    return F.cross_entropy(output, target) + STRENGTH * output.square().mean()


def sets_a_global_of_an_imported_module():
    globals()["STRENGTH"] = 0.0
    return Script(
        kit.net(), loss=loss_with_a_global, on_epoch=lambda r: globals().update(STRENGTH=r["epoch"] + 1.0)
    )


class AddsInTraining(nn.Module):
    def forward(self, x):
        return x + self.training * torch.arange(3)


class CountsSteps(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.gain = 0, 1.0

    def forward(self, x):
        self.steps += 1
        return x * self.gain * min(1, self.steps / 5)


def sets_an_attribute_beside_one_that_the_model_counts():
    model = nn.Sequential(kit.net(), CountsSteps())
    return Script(model, on_epoch=lambda record: setattr(model[1], "gain", model[1].gain * 2))


def steps_a_scheduler():
    optimizer = kit.sgd(model := kit.net())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return Script(model, optimizer, on_epoch=lambda record: scheduler.step())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "build",
    [
        thaws,
        freezes_for_an_epoch,
        adds_a_group,
        clips_weights_and_resets_momentum,
        sets_a_field_of_the_loss,
        sets_a_closure_and_a_tensor,
        sets_a_global_of_an_imported_module,
        sets_an_attribute_beside_one_that_the_model_counts,
        steps_a_scheduler,
    ],
)
def test_a_change_takes_effect_and_outlasts_a_stop(build, capfd):
    assert_as_plain_loop(build, DATA, epochs=4, stop_after=2)
    assert capfd.readouterr().err.count("gpujobs:") == 1  # that the run continues


def test_a_layers_mode_counts_but_a_model_left_in_eval_still_trains():
    def build():
        def on_epoch(record):
            model.train()[1].eval()
            if record["epoch"] == 1 and "loss" in record:
                model.eval()

        model = nn.Sequential(kit.net(), AddsInTraining(), AddsInTraining())
        return Script(model, on_epoch=on_epoch)

    assert_as_plain_loop(build, DATA)


def test_a_callback_that_only_looks_or_sets_the_rate_keeps_the_workers(kit):
    def loss(output, target):
        Path(f"worker-{os.getpid()}").touch()
        return kit.cross_entropy(output, target)

    def on_epoch(record):
        kit.predict(model, DATA[0][0])
        kit.set_rate(optimizer, 0.1 / (2 + record["epoch"]))

    optimizer = kit.sgd(model := kit.net(batch_norm=True), momentum=0.5)
    train_multi(DATA, cpus(1), 3, model=model, optimizer=optimizer, loss=loss, on_epoch=on_epoch)
    assert len(list(Path().glob("worker-*"))) == 1


def test_chainer_follows_a_thaw_in_a_continued_run(any_kit):
    def build():
        optimizer = any_kit.sgd(model := any_kit.net(), momentum=0.5)
        model[0].disable_update()
        return {"model": model, "optimizer": optimizer, "on_epoch": lambda record: model[0].enable_update()}

    for epochs in (2, 3):
        train_multi(DATA, cpus(2), epochs, **(script := build()), run_dir="run")
    plain, optimizer, thaw = build().values()
    for _ in range(3):
        for batch in DATA:
            any_kit.step(plain, optimizer, *batch)
        thaw(None)
    assert_close(any_kit.weights(script["model"]), any_kit.weights(plain))


def test_a_hook_takes_effect_and_a_continued_run_tells_of_it(capfd):
    def build():
        model = kit.net()
        return Script(
            model, on_epoch=lambda record: model[0].register_forward_hook(lambda *call: call[2] / 2)
        )

    assert_as_plain_loop(build, DATA, epochs=2, run_dir="run")
    build().train(DATA, 1, 2, run_dir="run")
    assert "on_epoch had changed model.0._forward_hooks" in capfd.readouterr().err


def test_pruning_sees_the_trained_weights():
    def build():
        def on_epoch(record):
            if "loss" not in record:  # in the plain loop, validation would do this
                model(torch.zeros(1, 5).double())
            prune.l1_unstructured(model[0], "weight", 0.2)

        return Script(model := kit.net(), on_epoch=on_epoch)

    assert_as_plain_loop(build, DATA)


def test_a_new_head_is_trained_and_a_continued_run_asks_for_it():
    def build():
        def on_epoch(record):
            if record["epoch"] == 0:
                script.model[2] = kit.net(seed=1)[2]
                script.optimizer.add_param_group({"params": script.model[2].parameters()})

        return (script := Script(kit.net(), on_epoch=on_epoch))

    assert_as_plain_loop(build, DATA, epochs=2, run_dir="run")
    with pytest.raises(InputError, match="make the same changes before the call"):
        build().train(DATA, 1, 3, run_dir="run")
    (continued := build()).on_epoch({"epoch": 0})
    continued.train(DATA, 1, 3, run_dir="run")
    assert_close(continued.state(), build().loop(DATA, 3).state())


def test_a_continued_run_tells_of_the_callbacks_own_count(capfd):
    def build():
        def on_epoch(record):
            nonlocal calls
            kit.set_rate(script.optimizer, 0.1 / (calls := calls + 1))

        calls, script = 0, Script(kit.net(), on_epoch=on_epoch)
        return script

    for epochs in (2, 3):
        build().train(DATA, 1, epochs, run_dir="run")
    assert "on_epoch's own calls starts afresh" in capfd.readouterr().err


def test_a_replaced_optimizer_gets_a_note_and_freezing_everything_is_refused(capfd):
    def on_epoch(record):
        nonlocal optimizer
        optimizer = kit.adam(model.requires_grad_(False))

    optimizer = kit.sgd(model := kit.net())
    with pytest.raises(InputError, match="frozen"):
        train_multi(DATA, cpus(1), 2, model=model, optimizer=optimizer, on_epoch=on_epoch)
    assert "on_epoch set optimizer to a new object" in capfd.readouterr().err


def test_the_best_checkpoint_has_the_weights_that_were_scored():
    model = kit.net()
    Script(model, on_epoch=lambda record: model[0].weight.data.zero_()).train(
        DATA, 1, 1, validate=DATA, run_dir="run"
    )
    assert np.all(read_weights(Path("run"))["0.weight"])

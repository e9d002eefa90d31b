"""Losses, buffers, optimizers, loaders and metrics, as scripts write them, give a plain loop's result."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, Subset, SubsetRandomSampler, TensorDataset

from gpujobs import InputError, train_multi
from gpujobs.kernels.frameworks.pytorch.optimizers import counts_epochs
from gpujobs.loaders import ArrayLoader, foreign
from gpujobs.log.checkpoint import read_weights
from tests.training import torch_kit as kit
from tests.training.cases import assert_close, batches, bits, cpus, samples
from tests.training.plain_loop import Script, assert_as_plain_loop

DATA = batches(8, 7)


def own(output, target):
    return output


def masked(output, labels):
    mask = (labels != -100).double()
    return (F.cross_entropy(output, labels, reduction="none") * mask).sum() / mask.sum().clamp(min=1)


LOSSES = {
    "cross-entropy": F.cross_entropy,
    "scaled": lambda output, labels: 0.5 * F.nll_loss(output.log_softmax(1), labels.flatten()).mean(),
    "two heads": lambda output, y: F.cross_entropy(output, y[:]) + F.cross_entropy(2 * output, y[:]),
    "masked": masked,
    "over a count that a piece lacks": lambda o, y: o.square().sum() / (y >= 0).sum().clamp(min=1),
    "selected": lambda output, labels: (output[labels >= 0] - 1).square().mean(),
    "summed": lambda output, labels: F.cross_entropy(output, labels, reduction="none").sum(),
    "two sums": lambda o, y: F.cross_entropy(o, y, reduction="sum") + 0.1 * (o.square() - o).sum(),
    "summed by hand, then a mean": lambda output, labels: (output.square() / len(labels)).sum(),
}


class WithLoss(nn.Module):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def forward(self, x, labels):
        return {"loss": self.loss(logits := self.net(x), labels), "logits": logits}


def with_ignored(data):
    """The first batch's last half is ignored, and so is none of the others."""
    data = [(x, y.copy()) for x, y in data]
    data[0][1][len(data[0][1]) // 2 - 1 :] = -100
    return data


@pytest.mark.parametrize(
    ("name", "inside"),
    [*((name, False) for name in list(LOSSES)[1:]), *((name, True) for name in list(LOSSES)[:4])],
)
def test_a_mean_over_some_labels_is_that_of_the_whole_batch(name, inside, capfd):
    def build():
        if inside:
            return Script(WithLoss(kit.net(), LOSSES[name]), loss=lambda output, target: output["loss"])
        return Script(kit.net(), loss=LOSSES[name])

    data = [((x, y) if inside else x, y) for x, y in with_ignored(DATA)]
    assert_as_plain_loop(build, data, devices=1, epochs=2, microbatch=3)
    assert not capfd.readouterr().err


def test_a_chainer_model_may_compute_its_loss(any_kit):
    class Tagger(any_kit.Sum):
        def forward(self, x, labels):
            return any_kit.cross_entropy(self[0](x), labels)

    (x, y), model, plain = samples(8), Tagger([any_kit.net()]), any_kit.net()
    y[3:] = -1
    options = {"optimizer": any_kit.sgd(model), "loss": own, "validate": [((x, y), y)]}
    history = train_multi([((x, y), y)], cpus(2), 1, model=model, **options)
    any_kit.step(plain, any_kit.sgd(plain), x, y)
    assert_close(any_kit.weights(model[0]), any_kit.weights(plain))
    assert history.val_loss == pytest.approx([any_kit.step(plain, any_kit.sgd(plain), x, y)])


class Proxies(nn.Module):
    """A loss with parameters, and with a running mean."""

    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.eye(3).double())
        self.register_buffer("centre", torch.zeros(3).double())

    def forward(self, output, target):
        value = F.cross_entropy((output - self.centre) @ self.centres.T, target)
        self.centre = 0.9 * self.centre + 0.1 * output.detach().mean(0)
        return value


def with_proxies():
    model, loss = kit.net(), Proxies()
    return Script(model, torch.optim.Adam([*model.parameters(), *loss.parameters()], 0.01), loss)


def test_a_losses_own_parameters_and_buffers_are_trained_and_saved_apart_from_the_weights():
    assert_as_plain_loop(with_proxies, DATA, stop_after=1)
    kit.load(kit.net(), read_weights(Path("run")))


class Remembers(nn.Module):
    def __init__(self, start, update, persistent=True):
        super().__init__()
        self.register_buffer("memory", start.clone(), persistent)
        self.update = update

    def forward(self, x):
        output = x + self.memory.double().clamp(-1, 1).sum() * x.square() / 50
        self.memory = self.update(self.memory, x.detach())
        return output


ZEROS = torch.zeros(3).double()
BUFFERS = {
    "mean": partial(Remembers, ZEROS, lambda old, x: 0.9 * old + 0.1 * x.mean(0)),
    "unsaved mean": partial(Remembers, ZEROS, lambda old, x: 0.9 * old + 0.1 * x.mean(0), False),
    "steps": partial(Remembers, ZEROS.long(), lambda old, x: old + 1),
    "queue": partial(Remembers, ZEROS.repeat(12, 1), lambda old, x: torch.cat([x, old])[:12]),
    "growing": partial(Remembers, ZEROS.repeat(0, 1), lambda old, x: torch.cat([x, old])),
    "maximum": partial(Remembers, ZEROS - torch.inf, lambda old, x: old.maximum(x.amax(0))),
    "samples": partial(Remembers, torch.tensor(0), lambda old, x: old + len(x)),
    "histogram": partial(Remembers, ZEROS.long(), lambda old, x: old + x.argmax(1).bincount(minlength=3)),
}


@pytest.mark.parametrize("name", BUFFERS)
def test_any_buffer_ends_as_in_a_plain_loop(name, capfd):
    assert_as_plain_loop(lambda: Script(kit.net().append(BUFFERS[name]())), DATA, epochs=2, stop_after=1)
    assert ("3.memory is no running mean" in capfd.readouterr().err) == (name not in list(BUFFERS)[:3])


def test_with_microbatch_a_queue_follows_the_first_piece_on_any_devices(capfd):
    scripts = [Script(kit.net().append(BUFFERS["queue"]())) for _ in range(2)]
    for devices, script in enumerate(scripts, 1):
        script.train(DATA, devices, 1, microbatch=4)
    assert bits(scripts[0].state()) == bits(scripts[1].state())
    assert "first piece" in capfd.readouterr().err


def test_a_buffer_that_begins_to_change_later_gets_a_note(capfd):
    layer = Remembers(ZEROS, lambda old, x: old + x.sum(0) * (len(x) == 5))
    Script(kit.net().append(layer)).train(batches(8, 10), 2, 1)
    assert "3.memory is taken for a running mean" in capfd.readouterr().err


@pytest.mark.parametrize(("name", "devices", "notes"), [("steps", 2, 0), ("mean", 2, 1), ("mean", 1, 0)])
def test_a_buffer_that_validation_changes_too_ends_as_on_one_device(name, devices, notes, capfd):
    def build():
        def validate(record):
            script.model(torch.tensor(DATA[0][0]))

        return (script := Script(kit.net().append(BUFFERS[name]()), on_epoch=validate))

    (trained := Script(build().model)).train(DATA, devices, 2, validate=DATA[:1])
    assert_close(trained.state(), build().loop(DATA, 2).state())
    assert capfd.readouterr().err.count("gpujobs:") == notes


@pytest.mark.parametrize(("frozen", "message"), [(True, "its frozen 0.bias"), (False, "its own parameters")])
def test_a_model_that_sets_its_own_parameters_gets_a_note(frozen, message, capfd):
    def centre(layer, inputs):
        layer.bias.data.fill_(inputs[0].mean())

    model = kit.net().append(BUFFERS["steps"]())
    model[0].bias.requires_grad = not frozen
    model[0].register_forward_pre_hook(centre)
    Script(model).train(DATA, 2, 2, run_dir="run")
    assert capfd.readouterr().err.count(message) == 1


def test_a_script_that_uses_the_newer_precision_switch_trains():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert_as_plain_loop(lambda: Script(kit.net()), DATA, devices=1, epochs=1)
    finally:
        matmul.fp32_precision = before


def weighted(output, target, weight):
    return (F.cross_entropy(output, target, reduction="none") * weight).sum() / weight.sum()


def test_sample_weights_reach_a_loss_that_takes_them_and_else_get_a_note(capfd):
    data = [(x, y, np.maximum(x[:, 4], 0)) for x, y in DATA]
    assert_as_plain_loop(lambda: Script(kit.net(), loss=weighted), data, devices=3, epochs=1)
    assert not capfd.readouterr().err
    Script(kit.net()).train(data, 1, 2)
    assert capfd.readouterr().err.count("third item") == 1
    with pytest.raises(InputError, match="three arguments"):
        Script(kit.net(), loss=weighted).train(DATA, 1, 1)


class TwoOutputs(nn.Module):
    def forward(self, x):
        return x, x.square()


@pytest.mark.parametrize(
    ("loss", "message"),
    [(None, "several outputs"), (lambda outputs, y: (outputs[0].mean(), outputs[1].mean()), "add up")],
)
def test_several_outputs_need_a_loss_that_makes_one_number_of_them(loss, message):
    with pytest.raises(InputError, match=message):
        Script(kit.net().append(TwoOutputs()), loss=loss).train(DATA, 1, 1)


class Averaging(torch.optim.SGD):
    """Like a schedule-free optimizer, it swaps in the mean of its iterates for `eval()`."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.3)
        self.param_groups[0]["train_mode"] = False

    def step(self):
        assert self.param_groups[0]["train_mode"]
        super().step()
        for p in self.param_groups[0]["params"]:
            self.state[p]["other"] = self.state[p].get("other", p.detach()).lerp(p.detach(), 0.5)

    def train(self, mode=True):
        if self.param_groups[0]["train_mode"] != mode:
            self.param_groups[0]["train_mode"] = mode
            for p, state in self.state.items():
                p.data, state["other"] = state["other"], p.data

    def eval(self):
        self.train(False)


def test_an_optimizers_eval_weights_are_validated_and_kept():
    def build():
        return Script(model := kit.net(), Averaging(model.parameters()))

    for epochs in (1, 3):
        history = (script := build()).train(DATA, 2, epochs, validate=DATA[:1], run_dir="run")
    (plain := build()).optimizer.train()
    plain.loop(DATA, 3).optimizer.eval()
    assert_close(script.state(), plain.state())
    assert_close(read_weights(Path("run")), plain.state())
    x, y = map(torch.tensor, DATA[0])
    assert history.val_loss[-1] == pytest.approx(F.cross_entropy(plain.model(x), y).item())


@pytest.mark.parametrize(
    ("make", "in_epochs"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 30), True),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 300), False),
        (lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [5, 8]), True),
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10), True),
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 1000), False),
        (lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.95), True),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 - epoch / 10), True),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 50)), False),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, 1000), False),
        (lr_scheduler.ReduceLROnPlateau, False),
    ],
)
def test_a_scheduler_that_counts_epochs_is_recognised(make, in_epochs):
    assert counts_epochs(make(kit.sgd(kit.net())), epochs=10, steps=1000) == in_epochs


def test_a_scheduler_that_counts_epochs_gets_a_note(capfd):
    script = Script(kit.net())
    script.train(DATA * 2, 1, 2, schedule=lr_scheduler.CosineAnnealingLR(script.optimizer, 2))
    assert "seems to count epochs" in capfd.readouterr().err


class Told(TensorDataset):
    def set_epoch(self, epoch):
        self.told = epoch


def test_samplers_and_data_sets_are_told_the_epoch_unless_the_script_does_that():
    data = Told(torch.arange(8))
    loader = DataLoader(Subset(data, range(8)), 4, sampler=DistributedSampler(data, 1, 0))
    for epoch in (0, 1, 2, 0):
        foreign.open_epoch(loader, (0, "loader"), epoch, 0)
        assert data.told == loader.sampler.epoch == epoch
    loader.sampler.set_epoch(70)
    foreign.open_epoch(loader, (0, "loader"), 1, 0)
    assert loader.sampler.epoch == 70


def median(output, target):
    return np.median(np.asarray(output)[:, 0] - np.asarray(target))


class Median:
    """Like a metric of torchmetrics: a call gives one batch's value, and `compute` that of all."""

    def reset(self):
        self.seen = []

    def update(self, *batch):
        self.seen.append(batch)

    def compute(self):
        return median(*map(np.concatenate, zip(*self.seen, strict=True)))

    def __call__(self, *batch):
        return median(*batch)


@pytest.mark.parametrize(("devices", "strategy"), [(1, "sync"), (3, "sync"), (2, "async")])
def test_metrics_that_are_no_means_do_not_depend_on_the_devices(kit, devices, strategy):
    model, metric = kit.net(), Median()
    metrics = {"object": metric, "wrapped": lambda *batch: 2 * metric(*batch), "function": median}
    options = {"optimizer": kit.sgd(model, 0.0), "metrics": metrics, "validate": DATA, "strategy": strategy}
    history = train_multi(DATA, cpus(devices), 2, model=model, **options)
    x, y = map(np.concatenate, zip(*DATA, strict=True))
    by_batch = np.average([median(kit.predict(model, x), y) for x, y in DATA], weights=[8, 7])
    whole = median(kit.predict(model, x), y)
    for name, right in {"object": whole, "wrapped": 2 * whole, "function": by_batch}.items():
        assert history[name] + history[f"val_{name}"] == pytest.approx([right] * 4)


def test_a_run_on_other_data_is_refused_but_another_batch_size_or_order_is_not(any_kit, capfd):
    def run(loader):
        return train_multi(loader, cpus(1), 1, model=any_kit.net(), run_dir="run")

    x, y = samples(12)
    run(ArrayLoader(x, y, minibatch=4))
    run(ArrayLoader(x, y, minibatch=6, seed=3))
    run([(x[5:], y[5:]), (x[:5], y[:5])])
    assert "data" not in capfd.readouterr().err
    for other in ArrayLoader(x, y[::-1], minibatch=4), [(x[:11], y[:11])]:
        with pytest.raises(InputError, match="trained on other data"):
            run(other)
    run(iter([samples(4, seed=1)]))
    assert "if that is other data" in capfd.readouterr().err


@pytest.mark.parametrize(
    "fold",
    [
        lambda data, rows: DataLoader(Subset(data, rows), 4),
        lambda data, rows: DataLoader(data, 4, sampler=SubsetRandomSampler(rows)),
    ],
)
def test_another_fold_of_one_data_set_is_refused(fold):
    data = TensorDataset(*map(torch.tensor, samples(12)))
    for _ in range(2):
        Script(kit.net()).train(fold(data, range(8)), 1, 1, run_dir="run")
    with pytest.raises(InputError, match="trained on other data"):
        Script(kit.net()).train(fold(data, [0, 1, 2, 3, 8, 9, 10, 11]), 1, 1, run_dir="run")


def random_script(seed):
    """The model, the loss, the optimizer and the callback are each drawn from several."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    model, loss = kit.net(seed, hidden=int(rng.integers(2, 9))), pick(list(LOSSES.values()))
    if rng.random() < 0.5:
        model.append(pick([BUFFERS["mean"], BUFFERS["unsaved mean"], BUFFERS["steps"]])())
    first, rest = model[0].requires_grad_(bool(rng.random() < 0.7)), model[1:]
    kind = pick([partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW, torch.optim.RMSprop])
    optimizer = kind([{"params": first.parameters(), "lr": 0.02}, {"params": rest.parameters()}], 0.01)
    on_epoch = pick(
        [
            None,
            lambda record: first.requires_grad_(record["epoch"] % 2 == 0),
            lambda record: first.weight.data.mul_(0.5),
            lambda record: optimizer.param_groups[1].update(lr=0.1 / (2 + record["epoch"])),
        ]
    )
    if rng.random() < 0.5:
        return Script(model, optimizer, loss, on_epoch)
    inside = loss if loss in list(LOSSES.values())[:6] else masked
    return Script(WithLoss(model, inside), optimizer, lambda output, target: output["loss"], on_epoch)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_set_up_equals_its_plain_loop(seed):
    rng, inside = np.random.default_rng([seed, 1]), isinstance(random_script(seed).model, WithLoss)
    data = [((x, y) if inside else x, y) for x, y in with_ignored(batches(*rng.integers(4, 12, 3)))]
    options = {"microbatch": [None, None, 3][rng.integers(3)], "stop_after": rng.integers(3)}
    assert_as_plain_loop(partial(random_script, seed), data, devices=1 + seed % 3, **options)

"""Losses and models that look across a batch, or change themselves, give a plain loop's result."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gpujobs import InputError, train_multi
from tests.training import torch_kit as kit
from tests.training.cases import assert_close, batches, bits, cpus, die, first_time
from tests.training.plain_loop import Script, assert_as_plain_loop
from tests.training.test_plain_loop import BUFFERS, WithLoss, with_ignored, with_proxies

DATA = batches(12, 7, 2)


def dice(output, labels):
    found, true = output.softmax(1), F.one_hot(labels, 3)
    return 1 - ((2 * (found * true).sum(0) + 1) / (found.sum(0) + true.sum(0) + 1)).mean()


def balanced(output, labels):
    return F.cross_entropy(output, labels, weight=1 / (1 + labels.bincount(minlength=3).double()))


LOSSES = {
    "dice": dice,
    "contrastive": lambda o, y: F.cross_entropy(o @ o.roll(1, 1).T, torch.arange(len(y))),
    "rmse": lambda o, y: F.mse_loss(o, F.one_hot(y, 3).double()).sqrt(),
    "scaled sum": lambda o, y: 0.05 * (o - y[:, None]).square().sum(),
    "weights from the batch": balanced,
    "centred targets": lambda o, y: F.mse_loss(o[:, 0], y - y.double().mean()),
    "variance": lambda o, y: F.cross_entropy(o, y) - o.std(0).mean(),
    "hardest": lambda o, y: F.cross_entropy(o, y, reduction="none").topk(len(y) // 2 or 1).values.mean(),
}


@pytest.mark.parametrize(("number", "name"), list(enumerate(LOSSES)))
def test_a_loss_over_the_whole_batch_is_trained_and_scored_as_on_one_device(number, name, capfd):
    def build():
        return Script(kit.net(), loss=LOSSES[name])

    devices, microbatch = [(2, None), (3, None), (2, 3), (1, 5)][number % 4]
    history = assert_as_plain_loop(build, DATA, devices, 2, microbatch=microbatch, validate=DATA[:1])
    x, y = map(torch.tensor, DATA[0])
    assert history.val_loss[-1] == pytest.approx(LOSSES[name](build().loop(DATA, 2).model(x), y).item())
    assert not capfd.readouterr().err


@pytest.mark.parametrize("inside", [False, True])
def test_means_whose_counts_part_only_in_a_later_batch(inside):
    def loss(output, labels):
        return F.cross_entropy(output, labels) + output.square().mean()

    def build():
        return (
            Script(WithLoss(kit.net(), loss), loss=lambda o, y: o["loss"])
            if inside
            else Script(kit.net(), loss=loss)
        )

    data = [((x, y) if inside else x, y) for x, y in with_ignored(DATA)[::-1]]
    assert_as_plain_loop(build, data, epochs=2)


class Towers(nn.Module):
    """It gives rows and a learned scale, and keeps a term of the loss."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.scale = kit.net(0), kit.net(1), nn.Parameter(torch.tensor(0.5).double())

    def forward(self, x):
        self.size = (left := self.left(x)).square().mean()
        return {"left": left, "right": self.right(x), "scale": self.scale.exp()}


def test_the_parameters_and_terms_beside_the_rows_count_once(capfd):
    def build():
        model, margin = Towers(), nn.Parameter(torch.tensor(0.3).double())

        def loss(output, labels):
            logits = output["scale"] * output["left"] @ output["right"].T
            return (
                F.cross_entropy(logits - margin * torch.eye(len(labels)), torch.arange(len(labels)))
                + model.size
            )

        return Script(model, torch.optim.SGD([*model.parameters(), margin], 0.1), loss)

    assert_as_plain_loop(build, DATA, devices=3)
    assert not capfd.readouterr().err


def test_with_dropout_and_batch_norm_a_whole_batch_loss_has_the_same_bits_on_any_devices():
    def dying(output, labels):
        if len(labels) == 7 and first_time("died"):
            die()
        return dice(output, labels)

    found = []
    for devices, loss, loss_on in (1, dice, "batch"), (3, dying, None), (1, dice, "pieces"):
        script = Script(kit.net(dtype="float32", batch_norm=True, dropout=True), loss=loss)
        script.train(DATA, devices, 2, microbatch=4, loss_on=loss_on)
        found.append(bits(script.state()))
    assert found[0] == found[1] != found[2]
    with pytest.raises(InputError, match="loss_on must be"):
        script.train(DATA, 1, 1, loss_on="all")


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


MIXING = {
    "centred": lambda x: x - x.mean(0),
    "neighbours": lambda x: x + x.roll(1, 0) / 2,
    "attention": lambda x: (x @ x.T).softmax(1) @ x,
}


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_its_samples_gets_whole_batches(name, capfd):
    assert_as_plain_loop(lambda: Script(kit.net().insert(1, Applies(MIXING[name]))), DATA, validate=DATA)
    assert capfd.readouterr().err.count("runs whole on one device") == 1


def test_with_microbatch_such_a_model_gets_a_note(capfd):
    Script(kit.net().append(Applies(MIXING["centred"]))).train(DATA, 1, 1, microbatch=4)
    assert capfd.readouterr().err.count("depends on microbatch") == 1


def test_a_trial_leaves_a_random_model_with_a_mean_over_samples_as_it_was(capfd):
    def train(loss_on):
        model = kit.net(dtype="float32", batch_norm=True).append(Applies(lambda x: x + torch.randn_like(x)))
        script = Script(model, loss=lambda o, y: (o - y[:, None]).abs().mean())
        script.train(DATA, 2, 1, microbatch=4, loss_on=loss_on)
        return bits(script.state())

    assert train(None) == train("pieces")
    assert not capfd.readouterr().err


class Anneals(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.seen, self.heat, self.level = 0, 0, 2.0, 0.0

    def forward(self, x):
        output = x / self.heat + x.square() * (self.steps / 50 + self.seen / 500 + self.level)
        self.steps, self.seen, self.heat = self.steps + 1, self.seen + len(x), self.heat * 0.9
        self.level = 0.9 * self.level + 0.1 * x.mean().item()
        return output


@pytest.mark.parametrize(
    "options",
    [
        {"devices": 3, "stop_after": 1},
        {"microbatch": 3},
        {"devices": 1, "microbatch": 5, "strategy": "async"},
    ],
)
def test_python_numbers_in_a_model_change_once_for_each_batch(options):
    assert_as_plain_loop(lambda: Script(kit.net().append(Anneals())), DATA, **options)


@pytest.mark.parametrize("options", [{"devices": 3}, {"microbatch": 2}])
def test_an_embeddings_rows_are_renormed_on_all_devices(options, capfd):
    def build():
        torch.manual_seed(0)
        return Script(
            model := nn.Embedding(12, 3, max_norm=1.0).double(), on_epoch=lambda _: model(torch.arange(8, 12))
        )

    data = [
        (np.random.default_rng(seed).permutation(10)[: len(y)], y)
        for seed, (_, y) in enumerate(batches(6, 5))
    ]
    (trained := Script(build().model)).train(
        data,
        options.get("devices", 2),
        3,
        microbatch=options.get("microbatch"),
        validate=[(np.arange(8, 12), np.zeros(4, int))],
    )
    assert_close(trained.state(), build().loop(data, 3).state(), 1e-6)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", ["loss", "histogram", "unsaved mean"])
def test_any_buffer_is_kept_under_async(name):
    build = with_proxies if name == "loss" else lambda: Script(kit.net().append(BUFFERS[name]()))
    assert_as_plain_loop(build, DATA[:1] * 3, epochs=2, strategy="async", max_staleness=0)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_chainer_set_up_equals_its_plain_loop(seed):
    from tests.training import chainer_kit as kit

    C, rng = kit.F, np.random.default_rng(seed)
    loss = [
        kit.cross_entropy,
        lambda o, y: C.sqrt(C.mean_squared_error(o, np.eye(3)[y])),
        lambda o, y: 0.05 * C.sum((o - np.eye(3)[y]) ** 2),
        lambda o, y: kit.cross_entropy(o @ o.T, np.arange(len(y))),
        lambda o, y: kit.cross_entropy(o, y) + C.mean(o**2),
        kit.weighted_lambda(np.array([0.2, 1.0, 3.0])),
    ][seed]

    def centred(x):
        return x - C.mean(x, 0)

    hidden, data = int(rng.integers(2, 9)), batches(*rng.integers(4, 12, 3))
    data[1][1][2:] = kit.IGNORED
    make = [kit.adam, lambda model: kit.sgd(model, momentum=0.9)][rng.integers(2)]
    model, plain = (kit.net(seed, hidden=hidden) for _ in range(2))
    for each in (model, plain) if seed == 5 else ():
        each.append(centred)
    microbatch = None if seed == 5 else [None, 3][rng.integers(2)]

    def on_epoch(record, model=model):
        model[0].W.array *= 0.5
        model[2].b.update_rule.enabled = record["epoch"] == 1

    options = {"optimizer": make(model), "loss": loss, "on_epoch": on_epoch, "microbatch": microbatch}
    train_multi(data, cpus(1 + seed % 3), 3, model=model, **options)
    optimizer = make(plain)
    for epoch in range(3):
        for x, y in data:
            kit.step(plain, optimizer, x, y, loss)
        on_epoch({"epoch": epoch}, plain)
    assert_close(kit.weights(model), kit.weights(plain), 1e-8)


class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen, self.centre = [], torch.zeros(3).double()

    def forward(self, x):
        output = x - self.centre + sum(old.amax(0) for old in self.seen) / 5
        self.seen.append(x.detach())
        self.centre.lerp_(x.detach().mean(0), 0.1)
        return output


def test_data_that_a_pass_leaves_for_the_next_is_that_of_the_whole_batch(capfd):
    assert_as_plain_loop(lambda: Script(kit.net().append(Bank())), DATA)
    assert capfd.readouterr().err.count("carries data from one forward pass") == 1


def test_a_trial_leaves_a_counting_tensor_as_it_was(capfd):
    def build():
        steps = torch.zeros(()).double()
        return Script(kit.net(), loss=lambda o, y: (o - y[:, None]).square().mean() / steps.add_(1).item())

    assert_as_plain_loop(build, DATA)
    assert not capfd.readouterr().err


class Ramp(nn.Module):
    def __init__(self, term):
        super().__init__()
        self.steps, self.term = 0, term

    def forward(self, output, labels):
        self.steps += 1
        return (output - labels[:, None]).square().mean() + self.term(self.steps, output)


@pytest.mark.parametrize("term", [lambda n, o: (n - 1) * o.std() / 9, lambda n, o: o.std() if n > 4 else 0])
def test_a_term_over_the_whole_batch_may_come_later(term):
    assert_as_plain_loop(lambda: Script(kit.net(), loss=Ramp(term)), DATA)


def test_gradient_hooks_see_the_whole_batchs_gradient():
    def halve(parameter):
        parameter.grad /= 2

    def build():
        (model := kit.net())[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        model[2].bias.register_post_accumulate_grad_hook(halve)
        return Script(model)

    assert_as_plain_loop(build, DATA)


class Lookahead(torch.optim.SGD):
    def __init__(self, model):
        super().__init__(model.parameters(), 0.1)
        self.steps, self.slow = 0, [p.detach().clone() for p in model.parameters()]

    def step(self):
        self.steps += 1
        for p, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
            p.data -= 0.1 * p.grad
            if self.steps % 2 == 0:
                p.data.copy_(slow.lerp_(p.data, 0.5))


def test_an_optimizers_own_attributes_and_what_its_hooks_change_come_back_and_are_saved():
    averages = []

    def build():
        averages.append(average := copy.deepcopy(model := kit.net()))
        (optimizer := Lookahead(model)).register_step_post_hook(
            lambda *_: average[0].weight.data.lerp_(model[0].weight.data, 0.1)
        )
        return Script(model, optimizer, on_epoch=lambda record: model[0].bias.data.mul_(0.9))

    assert_as_plain_loop(build, DATA, stop_after=1)
    assert_close(*map(kit.weights, averages[1:]))


@pytest.mark.parametrize(("devices", "frozen"), [(1, False), (2, True)])
def test_batch_norm_that_gives_the_plain_result_gets_no_note(devices, frozen, capfd):
    def build():
        (model := kit.net(batch_norm=True))[1].train(not frozen)
        return Script(model)

    assert_as_plain_loop(build, DATA, devices, 1)
    assert not capfd.readouterr().err


def test_a_metric_that_is_zero_at_first_is_still_found_to_be_no_mean():
    def excess(output, labels):
        return output.max().clamp(min=0)

    (model := kit.net())[2].bias.data.fill_(-9)
    script = Script(model, kit.sgd(model, 0.0), on_epoch=lambda record: model[2].bias.data.fill_(0))
    history = script.train(DATA, 2, 2, metrics={"excess": excess}, validate=DATA[:1])
    assert history["val_excess"] == pytest.approx([0, kit.predict(model, DATA[0][0]).max()])

"""Runs that are counted in steps: endless streams, `validate_every` and `on_step`."""

import json
import weakref
from itertools import islice
from pathlib import Path

import pytest
import torch

from gpujobs import InputError, train_multi
from gpujobs.log.checkpoint import read_checkpoint
from gpujobs.log.report import curves
from tests.training import text_kit as kit
from tests.training.cases import assert_close, batches, bits, cpus, die, first_time
from tests.training.torch_kit import weights


def endless():
    while True:
        yield from kit.batches()


def test_a_stream_trains_logs_and_validates_as_a_plain_loop_does():
    net, expected, seen, stream, held_out = kit.model(), kit.model(), [], endless(), kit.batches()[1:2]
    options = {"steps": 7, "validate_every": 3, "validate": held_out, "run_dir": "run", "schedule": "linear"}
    history = train_multi(stream, cpus(2), model=net, optimizer=kit.sgd(net), on_step=seen.append, **options)
    scheduler, scores = torch.optim.lr_scheduler.LambdaLR(kit.sgd(expected), lambda step: 1 - step / 7), {}

    def after(record):
        scheduler.step()
        scores[record["step"]] = expected(**held_out[0]).loss.item()

    losses = kit.loop(expected, islice(endless(), 7), scheduler.optimizer, after=after)
    assert_close(weights(net), weights(expected))
    assert [record["loss"] for record in seen] == pytest.approx(losses)
    assert [record["lr"] for record in seen] == pytest.approx([0.1 * (1 - step / 7) for step in range(7)])
    validated = {record["step"]: record["val_loss"] for record in seen if "val_loss" in record}
    assert validated == pytest.approx({step: scores[step] for step in (3, 6, 7)})
    assert (history["step"], history.val_loss, history.ended_by) == (
        [3, 6, 7],
        [*validated.values()],
        "steps",
    )
    assert history.best_step == min(validated, key=validated.get)
    assert read_checkpoint(Path("run/best.npz")).state["standing"]["step"] == history.best_step
    assert [step for step, _ in curves.read_curves(Path("run"))["loss"]["validation"]] == [3, 6, 7]
    assert next(stream)["input_ids"].shape == kit.batches()[2]["input_ids"].shape  # none was read in vain


def stream_run(devices, loader=None, fault=lambda record: None, validate=None, **options):
    net = kit.model(dropout=0.3).float()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer := kit.sgd(net), 0.8)

    def on_step(record):
        scheduler.step()
        fault(record)

    options = {
        "steps": 8,
        "validate_every": 3,
        "microbatch": 2,
        "validate": validate or kit.batches(),
    } | options
    history = train_multi(
        loader or kit.stream(), cpus(devices), model=net, optimizer=optimizer, on_step=on_step, **options
    )
    return bits(weights(net)), history.val_loss[-1]


def test_a_stream_that_is_stopped_anywhere_or_extended_ends_on_the_same_bits(capfd):
    class Stopped(list):
        def __iter__(self):
            for index, batch in enumerate(super().__iter__()):
                if index == 2:
                    raise KeyboardInterrupt
                yield batch

    with pytest.raises(KeyboardInterrupt):
        stream_run(2, validate=Stopped(kit.batches()), run_dir="run")
    with pytest.raises(ZeroDivisionError):
        stream_run(1, fault=lambda record: 1 / (record["step"] - 4), run_dir="run")
    stream_run(2, steps=5, run_dir="run")
    assert stream_run(2, run_dir="run") == stream_run(1)
    lines = Path("run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [3, 5, 6, 8]
    assert all("continuing the run" in line for line in capfd.readouterr().err.splitlines())


class Stream:
    def __iter__(self):
        return kit.stream()


def dies_once(net):
    return die() if Path("due").exists() and first_time("died") else 0 * net.head.weight.sum()


def test_after_a_death_a_stream_and_its_scheduler_go_back_and_an_iterator_says_that_it_cannot(capfd):
    def fault(record):
        if record["step"] == 5:
            Path("due").touch()

    options = {"penalty": dies_once, "checkpoint_every": 3}
    expected = stream_run(1, Stream(), **options)
    assert stream_run(1, Stream(), fault, **options) == expected
    assert "going back to the checkpoint of step 3" in capfd.readouterr().err
    Path("due").unlink(), Path("died").unlink()
    stream_run(1, fault=fault, **options)
    assert "the batches since the checkpoint are lost" in capfd.readouterr().err


def test_steps_go_through_epochs_and_on_epoch_comes_only_at_their_ends(any_kit):
    net, ends = any_kit.net(), []
    options = {"model": net, "validate": batches(5), "on_epoch": lambda record: ends.append(record["step"])}
    history = train_multi(batches(4, 4, 4), cpus(1), steps=7, validate_every=2, **options)
    assert (ends, history["step"], history["epoch"]) == ([3, 6], [2, 4, 6, 7], [0, 1, 1, 2])
    history = train_multi(batches(4, 4, 4), cpus(1), 1, steps=7, validate_every=2, **options)
    assert (history["step"], history.ended_by) == ([2, 3], "num_epoch")
    assert train_multi(batches(4), cpus(1), model=net, steps=103)["step"][-1] == 103


def test_patience_a_callback_or_the_streams_end_stop_the_run(any_kit, capfd):
    def ending(loader, **options):
        net = any_kit.net()
        history = train_multi(
            loader, cpus(1), model=net, optimizer=any_kit.sgd(net, 0.0), steps=50, **options
        )
        return history.ended_by, history["step"]

    data = batches(4) * 40
    assert ending(iter(data), validate=batches(4), validate_every=2, patience=2) == ("patience", [2, 4, 6])
    assert ending(iter(data), on_step=lambda record: record["step"] == 5) == ("on_step", [5])
    assert ending(iter(data[:3])) == ("loader", [3])
    assert "run out after 3 steps" in capfd.readouterr().err


def test_under_async_on_step_sees_every_step():
    seen = []
    options = {"steps": 9, "validate_every": 4, "validate": kit.batches(), "on_step": seen.append}
    history = train_multi(endless(), cpus(2), model=kit.model(), strategy="async", **options)
    assert [record["step"] for record in seen] == [*range(1, 10)]
    assert [record["step"] for record in seen if "val_loss" in record] == history["step"] == [4, 8, 9]


def thawing():
    net, norms = kit.lora(), []

    def on_step(record):
        norms.append(net.query.up.weight.norm().item())
        net.query.base.requires_grad_(record["step"] >= 2)

    return net, None, on_step, norms


def annealing():
    factor = 1.0

    def on_step(record):
        nonlocal factor
        factor = 0.5 if record["step"] >= 2 else 1.0

    return kit.model(), lambda output, labels: output.loss * factor, on_step, []


@pytest.mark.parametrize(("build", "name"), [(thawing, "net"), (annealing, "factor")])
def test_on_step_sees_the_current_model_and_training_follows_its_changes(build, name, capfd):
    net, loss, on_step, seen = build()
    train_multi(endless(), cpus(2), model=net, optimizer=kit.sgd(net), loss=loss, on_step=on_step, steps=4)
    assert f"on_step refers to {name}," in capfd.readouterr().err
    expected, loss, on_step, wanted = build()
    plain = kit.own_loss if loss is None else lambda net, batch: loss(net(**batch), None)
    kit.loop(expected, islice(endless(), 4), loss=plain, after=on_step)
    assert_close(weights(net), weights(expected))
    assert seen == pytest.approx(wanted)


def spread(output, labels):
    return output.logits.std(0).mean()


@pytest.mark.parametrize("loss", [None, spread])
def test_workers_that_validate_before_their_first_step_score_the_whole_batch(loss):
    net, data = kit.model("contrastive"), kit.batches("contrastive")[:2]
    data = [{**batch, "labels": None} for batch in data] if loss else data

    def on_step(record):
        net.words.requires_grad_(record["step"] < 2)

    history = train_multi(data, cpus(2), 1, model=net, loss=loss, validate=data[:1], on_step=on_step)
    output = net(**data[0])
    assert history.val_loss == pytest.approx([(loss(output, None) if loss else output.loss).item()])


class Counting(kit.Text):
    def forward(self, **batch):
        self.passes += self.training
        return super().forward(**batch)


def test_the_trial_in_such_a_validation_changes_nothing_in_the_model():
    (net := kit.model(kind=Counting)).passes = 0

    def on_step(record):
        net.words.requires_grad_(record["step"] != 2)

    train_multi(kit.batches()[:2], cpus(2), 2, model=net, validate=kit.batches(), on_step=on_step)
    assert net.passes == 4


def thaw(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.requires_grad_(True)


def forget(optimizer):
    optimizer.state.clear()


@pytest.mark.parametrize("change", [thaw, forget])
def test_training_follows_what_on_step_changes_through_the_optimizer(change):
    def options(net):
        optimizer = kit.sgd(net)
        return optimizer, lambda record: change(optimizer) if record["step"] == 2 else None

    optimizer, on_step = options(net := kit.lora())
    train_multi(endless(), cpus(1), model=net, optimizer=optimizer, on_step=on_step, steps=4)
    optimizer, on_step = options(expected := kit.lora())
    kit.loop(expected, islice(endless(), 4), optimizer, after=on_step)
    assert_close(weights(net), weights(expected))


def test_a_change_that_on_step_makes_by_a_hidden_way_is_refused():
    hidden = weakref.ref(net := kit.lora())
    with pytest.raises(InputError, match="name the model in on_step"):
        train_multi(endless(), cpus(1), model=net, on_step=lambda _: hidden().requires_grad_(True), steps=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 1.5}, "steps must be a whole number"),
        ({"validate_every": 0}, "validate_every must be a whole number"),
        ({"on_step": 3}, "on_step must be a function"),
        ({"steps": 4, "validate": iter(batches(4))}, "validate is an iterator"),
        ({"tensorboard": True}, "together with run_dir"),
        ({"save_frozen": "no"}, "save_frozen must be"),
    ],
)
def test_bad_options_are_refused(any_kit, options, message):
    with pytest.raises(InputError, match=message):
        train_multi(batches(4), cpus(1), model=any_kit.net(), **options)

"""Schedules, stopping, records, the forms of loaders and batches, and what is refused."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from gpujobs import InputError, JobError, Plateau, train_multi
from gpujobs.loaders import ArrayLoader
from gpujobs.training.history import TrainingProgress
from gpujobs.training.run_options import RunOptions
from tests.training.cases import assert_close, batches, bits, cpus, samples

ONE = cpus(1)


def run_sgd(kit, data, epochs=1, rate=0.1, **options):
    model = kit.net()
    history = train_multi(data, ONE, epochs, model=model, optimizer=kit.sgd(model, rate), **options)
    return kit.weights(model), history


def plain_sgd(kit, data, rates, **options):
    model = kit.net()
    for batch, rate in zip(data, rates, strict=True):
        kit.step(model, kit.sgd(model, rate), *batch, **options)
    return kit.weights(model)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.5 + 0.5**1.5, 0.5, 0.5 - 0.5**1.5]),
        (lambda at: 0.5**at.step + at.epoch, [1, 0.5, 1.25, 1.125]),
    ],
)
def test_a_schedule_scales_each_steps_rate(kit, schedule, factors):
    data, rates = batches(4, 4), [0.1 * factor for factor in factors]
    weights, history = run_sgd(kit, data, 2, schedule=schedule)
    assert_close(weights, plain_sgd(kit, data * 2, rates))
    assert history["lr"] == pytest.approx(rates[1::2])


def test_a_plateau_lowers_the_rate_and_patience_ends_the_run(kit):
    scores = {"flat": lambda output, target: 1.0}
    options = {"schedule": Plateau(0.5, patience=2), "patience": 5, "metrics": scores, "monitor": "flat"}
    weights, history = run_sgd(kit, batches(4), None, **options)
    rates = [0.1, 0.1, 0.1, 0.05, 0.05, 0.025]
    assert (history["lr"], history.ended_by, history.best_epoch) == (rates, "patience", 0)
    assert_close(weights, plain_sgd(kit, batches(4) * 6, rates))


def test_the_callback_sees_the_current_model_and_may_change_the_rate_or_stop(kit):
    model, seen = kit.net(), []
    optimizer = kit.sgd(model)

    def on_epoch(record):
        seen.append(kit.weights(model))
        kit.set_rate(optimizer, 0.02)
        return record["epoch"] == 1

    history = train_multi(batches(4), cpus(2), model=model, optimizer=optimizer, on_epoch=on_epoch)
    assert (history.ended_by, len(history.loss)) == ("on_epoch", 2)
    assert_close(seen[0], plain_sgd(kit, batches(4), [0.1]))
    assert_close(seen[1], plain_sgd(kit, batches(4) * 2, [0.1, 0.02]))


def test_a_time_limit_ends_even_an_endless_epoch_with_a_record(any_kit):
    class Endless:
        def get(self):
            return iter(lambda: samples(4), None)

    options = {"minutes": 1e-9, "validate": batches(4), "run_dir": "run", "schedule": "cosine"}
    _, history = run_sgd(any_kit, Endless(), None, **options)
    assert (history.ended_by, history["step"], len(history.val_loss)) == ("minutes", [1], 1)
    assert Path("run/best.npz").exists()


def test_a_runs_fraction_is_that_of_its_steps_or_its_time_whichever_is_more():
    options = RunOptions(4, 2.0, "loss", False, None, None, None, None)
    progress = TrainingProgress(epoch=1, batch=5, step=15, epoch_length=10)
    assert [options.position(progress, seconds).fraction for seconds in (12, 90, 500)] == [0.375, 0.75, 1]


def test_the_run_directory_and_the_display_follow_the_run(any_kit, capfd):
    options = {"metrics": {"error": any_kit.error_rate}, "validate": batches(5), "progress": True}
    data = ArrayLoader(*samples(200), minibatch=20)
    model = any_kit.net()
    history = train_multi(
        data, cpus(2), 4, model=model, optimizer=any_kit.adam(model, 0.05), run_dir="run", **options
    )
    assert history["error"][-1] < 0.15 < history["error"][0]
    assert [
        json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()
    ] == history.records
    shown = capfd.readouterr().err
    assert all(part in shown for part in ("40/40 steps", "loss 0.", "samples/s"))
    events = [json.loads(line) for line in Path("run/events.jsonl").read_text().splitlines()]
    work = [event for event in events if event["event"] == "work" and event["worker"] == "worker 1 (cpu)"]
    assert sum(event["count"] for event in work) == 40
    assert all(event.keys() >= {"read", "compute", "exchange"} for event in work)


def test_every_form_of_loader_and_batch_gives_one_result(kit):
    class WithoutEpoch:
        def get(self):
            yield from ({"image": x, "label": y.astype(np.uint8)} for x, y in data)

    class ReusingItsArrays:
        def __iter__(self):
            x, y = np.empty((5, 6), ">f8").T, np.empty((6, 1), np.float32)
            for x[:], y[:, 0] in data:
                yield [x, y, np.arange(6)]

    data = batches(6, 6, 6, 6)
    expected = plain_sgd(kit, data, [0.1] * 4)
    for loader in WithoutEpoch(), ReusingItsArrays(), iter([*data[:2], samples(0), *data[2:]]):
        assert_close(run_sgd(kit, loader)[0], expected)


def test_a_bare_x_is_its_own_target_and_a_tuple_is_several_inputs(kit):
    def loss(output, target):
        return kit.squared_error(output, target[:, :3])

    x = samples(6)[0]
    expected = plain_sgd(kit, [(x, x)], [0.1], loss=loss)
    for batch in x, ((x / 2, x / 2), x):
        model = kit.Sum([kit.net()])
        train_multi([batch], cpus(2), 1, model=model, optimizer=kit.sgd(model), loss=loss)
        assert_close(kit.weights(model[0]), expected)


def test_batches_may_grow(kit):
    data = batches(2, 3000, 5, 20_000, 4)
    assert_close(run_sgd(kit, data)[0], plain_sgd(kit, data, [0.1] * 5))


def test_the_callers_generators_are_left_alone(kit):
    def states():
        return np.random.get_state()[1].tolist(), random.getstate(), kit.generator_state()

    model, before = kit.net(), states()
    train_multi(batches(4), ONE, 1, model=model)
    assert states() == before


@pytest.mark.parametrize("strategy", ["sync", "average", "async"])
def test_a_loss_that_is_not_finite_names_its_step_and_spoils_no_checkpoint(kit, strategy):
    class Loader:
        def get(self, epoch):
            data = batches(4, 4, 4)
            data[1][0][3, 0] = np.nan if epoch else 0
            return data

    model = kit.net()
    with pytest.raises(JobError, match=r"the loss is nan at step 4 \(epoch 1, batch 1\)") as caught:
        train_multi(Loader(), cpus(2), 3, model=model, strategy=strategy, run_dir="run")
    assert caught.value.index == 4
    assert strategy == "async" or caught.value.device == "worker 1 (cpu)"
    with np.load("run/last.npz", allow_pickle=False) as saved:
        assert all(np.isfinite(saved[name]).all() for name in saved)


@pytest.mark.parametrize("strategy", ["sync", "async"])
def test_a_workers_exception_arrives_with_its_step_and_traceback(any_kit, strategy):
    def picky(output, target):
        return any_kit.cross_entropy(output, target) if target[-1] < 3 else {}[int(target[-1])]

    data = batches(4, 4, 4)
    data[2][1][-1] = 7
    with pytest.raises(JobError, match=r"step 2 failed on worker \d \(cpu\): KeyError: 7") as caught:
        train_multi(data, cpus(2), 1, model=any_kit.net(), loss=picky, strategy=strategy, run_dir="run")
    assert isinstance(caught.value.__cause__, KeyError)
    assert "in picky" in caught.value.traceback
    assert not list(Path("run").glob("*.npz"))  # initial weights are no result


X, Y = samples(4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loader": [(X, Y[:3])]}, "x has 4 rows and its y has 3"),
        ({"loader": []}, "loader is empty"),
        ({"validate": []}, "validate is empty"),
        ({"loader": (X, Y)}, "ArrayLoader"),
        ({"loader": X}, "ArrayLoader"),
        ({"loader": "data.npy"}, r"must have \.get"),
        ({"loader": iter([(X, Y)]), "num_epoch": 2}, "one epoch uses up"),
        ({"loader": [{"x": X, "y": Y}]}, "'image' and 'label'"),
        ({"loader": [(X, ["a"] * 4)]}, "arrays of numbers"),
        ({"model": "unet"}, "must be an instance"),
        ({"optimizer": "adam"}, "optimizer"),
        ({"num_epoch": None}, "never end"),
        ({"num_epoch": 1.5}, "num_epoch must be a whole number"),
        ({"strategy": "fast"}, "sync, average, async"),
        ({"sync_every": 2}, "belongs to strategy='average'"),
        ({"strategy": "async", "max_staleness": -1}, "max_staleness"),
        ({"microbatch": 0}, "microbatch"),
        ({"minutes": float("nan")}, "minutes"),
        ({"precision": "fp8"}, "precision must be one of"),
        ({"schedule": "step"}, "schedule must be"),
        ({"loss": "mse"}, "loss must be a function"),
        ({"metrics": {"loss": len}}, "can't be named 'loss'"),
        ({"monitor": "dice"}, "monitor must be one of"),
        ({"monitor": "val_loss"}, "validate="),
        ({"cluster": "tcp://127.0.0.1:1"}, "cluster must be 'mpi'"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(kit, options, message):
    model = kit.net()
    before = bits(kit.weights(model))
    with pytest.raises(InputError, match=message):
        train_multi(**{"loader": [(X, Y)], "device_list": ONE, "num_epoch": 1, "model": model, **options})
    assert bits(kit.weights(model)) == before


def test_an_optimizer_of_another_model_is_refused(kit):
    with pytest.raises(InputError, match="set up on another model"):
        train_multi(batches(4), ONE, 1, model=kit.net(), optimizer=kit.adam(kit.net()))


def test_a_loss_for_each_sample_is_refused(kit):
    with pytest.raises(InputError, match=r"one number or \(sum, count\), not shape \(4,\)"):
        train_multi(batches(4), ONE, 1, model=kit.net(), loss=lambda output, target: output[:, 0])


@pytest.mark.parametrize(("answer", "epochs"), [(np.True_, 1), (np.False_, 2), (17, 2)])
def test_numpys_true_stops_a_run_and_a_stray_number_does_not(any_kit, answer, epochs):
    history = train_multi(batches(4), ONE, 2, model=any_kit.net(), on_epoch=lambda record: answer)
    assert len(history.loss) == epochs


def test_samples_of_unequal_shapes_are_refused(kit):
    with pytest.raises(InputError, match="one shape"):
        train_multi([([[1, 2], [3]], [0, 1])], ONE, model=kit.net())

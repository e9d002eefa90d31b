"""Several devices give what one process gives on the whole batch."""

from pathlib import Path

import numpy as np
import pytest

from gpujobs import train_multi
from gpujobs.loaders import ArrayLoader
from tests.training.cases import (
    assert_close,
    batches,
    bits,
    cpus,
    mean_cross_entropy,
    noisy_run,
    samples,
    unbroken,
)


def compare(kit, data, devices, make_optimizer, build=None, microbatch=None, **options):
    """Train on the devices and in a plain loop. Returns the weights and the history."""
    model, plain = (build or kit.net)(), (build or kit.net)()
    optimizer, plain_optimizer = make_optimizer(model), make_optimizer(plain)
    history = train_multi(
        data, cpus(devices), 1, model=model, optimizer=optimizer, microbatch=microbatch, **options
    )
    losses = [kit.step(plain, plain_optimizer, x, y, **options) for x, y in data]
    used = [name for name in kit.weights(model) if "never" not in name]
    assert_close(*({name: kit.weights(each)[name] for name in used} for each in (model, plain)))
    return kit.weights(model), history, losses


@pytest.mark.parametrize(("devices", "microbatch"), [(1, None), (2, None), (3, None), (2, 5)])
def test_sgd_equals_one_process(kit, devices, microbatch):
    _, history, losses = compare(kit, batches(*[12] * 5), devices, kit.sgd, microbatch=microbatch)
    assert history.loss == pytest.approx([np.mean(losses)], abs=1e-12)


@pytest.mark.parametrize("form", ["weighted", "weighted_lambda"])
def test_class_weights_and_a_piece_of_ignored_labels_give_the_whole_batch_gradient(kit, form):
    x, y = samples(15)
    y[[5, 6, 7, *range(10, 15)]] = kit.IGNORED  # the pieces count 5, 2 and 0 labels
    loss = getattr(kit, form)(np.array([0.2, 1.0, 3.0]))
    _, history, losses = compare(kit, [(x, y)], 3, kit.sgd, loss=loss)
    assert history.loss == pytest.approx(losses, abs=1e-12)


def test_a_weighted_sum_of_cross_entropies_counts_their_labels(kit):
    def loss(output, target):
        return sum(weight * kit.cross_entropy(output * weight, target) for weight in (1.0, 0.4)) / 2

    x, y = samples(9)
    y[4:] = kit.IGNORED
    _, history, losses = compare(kit, [(x, y)], 3, kit.sgd, loss=loss)
    assert history.loss == pytest.approx(losses, abs=1e-12)


def test_a_chainer_hook_on_the_whole_model_sees_the_frozen_layers_gradients():
    from tests.training import chainer_kit as kit

    def make_optimizer(model):
        optimizer = kit.sgd(model)
        optimizer.add_hook(kit.chainer.optimizer_hooks.GradientClipping(0.1))
        model[0].disable_update()
        return optimizer

    compare(kit, batches(7, 7), 2, make_optimizer)


def test_uneven_pieces_with_the_last_all_ignored(kit):
    x, y = samples(8)
    y[[1, 6, 7]] = kit.IGNORED
    compare(kit, [(x, y)] * 2, 3, kit.sgd)


def test_a_batch_with_nothing_to_count_changes_nothing(kit):
    model, (x, y) = kit.net(), samples(6)
    before = bits(kit.weights(model))
    train_multi([(x, y * 0 + kit.IGNORED)], cpus(2), 1, model=model, optimizer=kit.sgd(model))
    assert bits(kit.weights(model)) == before


def test_a_loss_may_give_its_sum_and_count(kit):
    def masked(output, target):
        return kit.total((output - target) ** 2 * (target > 0)), (target > 0).sum()

    x, _ = samples(7)
    model, plain = kit.net(), kit.net()
    train_multi([(x, x[:, :3])], cpus(3), 1, model=model, optimizer=kit.sgd(model), loss=masked)
    kit.step(plain, kit.sgd(plain), x, x[:, :3], lambda *pair: masked(*pair)[0] / int(masked(*pair)[1]))
    assert_close(kit.weights(model), kit.weights(plain))


def test_batches_smaller_than_the_device_list_use_each_sample_once(kit):
    def loss(output, target):
        with open("seen", "a") as file:
            file.write("".join(f"{int(number)} " for number in target[:, 0]))
        return kit.squared_error(output, target)

    loader = ArrayLoader(samples(9)[0], np.arange(9.0).repeat(3).reshape(9, 3), minibatch=4)
    model = kit.net()
    history = train_multi(loader, cpus(4), 1, model=model, optimizer=kit.sgd(model), loss=loss)
    assert history["step"] == [3]
    assert sorted(map(int, Path("seen").read_text().split())) == list(range(9))
    plain = kit.net()
    for x, y, *_ in loader.get(0):
        kit.step(plain, kit.sgd(plain), x, y, kit.squared_error)
    assert_close(kit.weights(model), kit.weights(plain))


@pytest.mark.parametrize("devices", [1, 2, 4])
def test_validation_counts_each_of_21_samples_once(kit, devices):
    def recall(output, target):
        classes = np.arange(3)[:, None]
        truth = np.asarray(target) == classes
        return (truth & (np.asarray(output).argmax(1) == classes)).sum(1), truth.sum(1)

    model, (x, y) = kit.net(dropout=True), samples(21, seed=9)
    metrics = {"error": kit.error_rate, "recall": recall}
    held_out = ArrayLoader(x, y, minibatch=9, shuffle=False)
    (record,) = train_multi(
        batches(8), cpus(devices), 1, model=model, validate=held_out, metrics=metrics
    ).records
    output = kit.predict(model, x)
    assert record["val_loss"] == pytest.approx(mean_cross_entropy(output, y), abs=1e-12)
    assert record["val_error"] == pytest.approx(np.mean(output.argmax(1) != y), abs=1e-12)
    assert record["val_recall"] == [np.mean(output[y == k].argmax(1) == k) for k in range(3)]


def test_a_head_used_on_one_device_matches_and_an_unused_one_is_untouched(kit):
    data = batches(8, 8, 8, 8)
    for x, _ in data[0], data[2]:
        x[7, 0] = 11
    weights, *_ = compare(kit, data, 2, lambda model: kit.adam(model, decay=0.1), kit.Heads)
    for name, before in kit.weights(kit.Heads()).items():
        assert (weights[name] == before).all() == ("never" in name)


def test_penalty_clipping_and_momentum_act_once_for_each_update(kit):
    options = {"penalty": kit.l1, "clip_norm": 0.2}
    _, history, losses = compare(kit, batches(7, 7, 7), 3, lambda m: kit.sgd(m, momentum=0.9), **options)
    assert history.loss == pytest.approx([np.mean(losses)])
    assert history["penalty"][0] > 0


def test_batch_norm_statistics_are_the_pieces_weighted_mean(kit, capfd):
    x, y = samples(9)
    x[:5] += 50
    model, plain = kit.net(batch_norm=True), kit.net(batch_norm=True)
    train_multi([(x, y)], cpus(2), 1, model=model)
    kit.step(plain, kit.sgd(plain), x, y)
    np.testing.assert_allclose(kit.running_means(model), kit.running_means(plain), atol=1e-12)
    assert capfd.readouterr().err.count("depends on the number of devices") == 1


def test_microbatch_gives_the_same_bits_on_one_to_four_devices(kit, capfd):
    options = {"penalty": kit.l1, "clip_norm": 1.0}
    assert [noisy_run(kit, cpus(count), **options) for count in (2, 3, 4)] == [unbroken(kit, **options)] * 3
    assert "BatchNorm" not in capfd.readouterr().err


def test_pieces_draw_different_dropout_and_the_seed_decides_it(kit):
    def loss(output, target):
        with open("outputs", "a") as file:
            file.write(f"{kit.total(output)}\n")
        return kit.cross_entropy(output, target)

    data = [(np.ones((4, 5)), np.zeros(4, int))] * 2
    for seed in (0, 1):
        model = kit.net(dropout=True, hidden=64)
        train_multi(data, cpus(2), 1, model=model, optimizer=kit.sgd(model, 0.0), loss=loss, seed=seed)
    assert len(set(Path("outputs").read_text().splitlines())) == 8


def test_layers_that_size_themselves_start_alike_on_all_devices(kit):
    results = []
    for devices in (1, 3):
        model = kit.net(dtype="float32", lazy=True)
        train_multi(batches(9, 9), cpus(devices), 2, model=model, microbatch=3)
        results.append(bits(kit.weights(model)))
    assert results[0] == results[1]


def test_model_and_optimizer_hold_the_state_from_which_a_plain_loop_goes_on(kit):
    data, model, plain = batches(6, 6, 6, 6), kit.net(), kit.net()
    optimizer, plain_optimizer = kit.adam(model), kit.adam(plain)
    kit.step(model, optimizer, *data[0])
    train_multi(data[1:3], cpus(2), 1, model=model, optimizer=optimizer)
    kit.step(model, optimizer, *data[3])
    for batch in data:
        kit.step(plain, plain_optimizer, *batch)
    assert_close(kit.weights(model), kit.weights(plain))


@pytest.mark.gpu
def test_microbatch_gives_the_same_bits_on_any_list_of_gpus(kit):
    """Every GPU joins through NCCL; a repeated one goes through shared memory."""
    assert noisy_run(kit, [0]) == noisy_run(kit, [0, 0]) == noisy_run(kit, None)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["sync", "average", "async"])
def test_gpus_equal_one_process(kit, strategy):
    data, model, plain = batches(24, 24, 24), kit.net(), kit.net()
    options = {"average": {"sync_every": 1}, "async": {"max_staleness": 0}}.get(strategy, {})
    data = data[:1] * 3 if strategy == "async" else data  # whose batches may change places
    train_multi(data, None, 1, model=model, optimizer=kit.sgd(model), strategy=strategy, **options)
    for batch in data:
        kit.step(plain, kit.sgd(plain), *batch)
    assert_close(kit.weights(model), kit.weights(plain))

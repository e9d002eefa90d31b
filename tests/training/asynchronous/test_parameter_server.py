import os
import time
from pathlib import Path

import numpy as np
import pytest

from gpujobs import InputError, JobError, ParameterServer
from tests.support import gone
from tests.training.cases import assert_close, batches, cpus, die, first_time, mean_cross_entropy, samples


def test_on_one_device_it_equals_a_plain_loop_though_the_producer_reuses_its_arrays(kit):
    data, model, plain = batches(8, 8, 5, 8), kit.net(), kit.net()
    optimizer, plain_optimizer = kit.adam(model), kit.adam(plain)
    x, y = samples(8)
    with ParameterServer(model, (x, y), cpus(1), optimizer=optimizer) as server:
        for batch in data[:3]:
            rows = slice(len(batch[1]))
            x[rows], y[rows] = batch
            assert server.submit((x[rows], y[rows]))
            x[:] = np.nan
    kit.step(model, optimizer, *data[3])
    losses = [kit.step(plain, plain_optimizer, *batch) for batch in data]
    assert_close(kit.weights(model), kit.weights(plain))
    stats = server.stats
    assert (stats.submitted, stats.updates, stats.samples, stats.dropped) == (3, 3, 21, 0)
    assert stats.loss == pytest.approx(losses[2])


def test_self_play_learns_from_what_the_newest_weights_get_wrong(kit):
    def on_start(device):
        Path(f"started-{os.getpid()}").touch()
        return {"device": device}

    def on_batch(model, batch, state):
        assert state["device"] == "cpu"
        return kit.cross_entropy(model(batch["board"]), batch["move"])

    model = kit.net()
    template = dict(zip(("board", "move"), samples(32), strict=True))
    options = {"optimizer": kit.adam(model, 0.02), "on_start": on_start, "on_batch": on_batch}
    with ParameterServer(model, template, cpus(2), max_staleness=2, **options) as server:
        for game in range(80):
            server.fetch()
            x, y = samples(48, seed=game)
            hardest = np.argsort(kit.predict(model, x)[np.arange(48), y])[:32]
            server.submit({"move": y[hardest], "board": x[hardest]})
    x, y = samples(200, seed=100)
    assert mean_cross_entropy(kit.predict(model, x), y) < 0.5
    assert server.stats.updates == 80 and server.stats.max_staleness <= 2
    started = [int(path.name.partition("-")[2]) for path in Path().glob("started-*")]
    assert len(started) == 2 and all(map(gone, started))


def test_nobody_reads_half_updated_weights(kit):
    """Every update lowers every weight by exactly 1, so whole weights are all equal."""

    def on_batch(model, batch):
        arrays = kit.parameters(model)
        assert min(array.min() for array in arrays) == max(array.max() for array in arrays)
        return sum(map(kit.total, model.parameters() if kit.NAME == "torch" else model.params()))

    model = kit.net(dtype="float32", hidden=30_000)
    for array in kit.parameters(model):
        array[:] = 0
    with ParameterServer(
        model, np.zeros(1), cpus(3), optimizer=kit.sgd(model, 1.0), on_batch=on_batch
    ) as server:
        for _ in range(60):
            server.submit(np.zeros(1))
            version = server.fetch()
            assert all((array == -version).all() for array in kit.parameters(model))
        server.wait()
        assert server.fetch() == 60


def test_a_batch_is_dropped_when_all_are_busy_and_weights_can_still_be_fetched(any_kit):
    def loss(output, target):
        while not Path("go").exists():
            time.sleep(0.01)
        return any_kit.cross_entropy(output, target)

    with ParameterServer(any_kit.net(), samples(4), cpus(2), loss=loss, when_busy="drop") as server:
        assert [server.submit(samples(4)) for _ in range(5)] == [True, True, False, False, False]
        assert server.fetch() == 0
        Path("go").touch()
        server.wait()
        assert server.submit(samples(4))
    assert (server.stats.updates, server.stats.dropped) == (3, 3)


def test_a_dead_processs_batch_makes_its_update_once(any_kit):
    def loss(output, target):
        return die() if len(target) == 3 and first_time("died") else any_kit.cross_entropy(output, target)

    optimizer = any_kit.adam(model := any_kit.net())
    with ParameterServer(model, samples(4), cpus(2), optimizer=optimizer, loss=loss) as server:
        for batch in batches(4, 4, 3, 4, 4, 4):
            server.submit(batch)
    assert Path("died").exists() and (optimizer.t, server.stats.samples) == (6, 23)


def test_a_batch_unlike_the_template_is_refused_and_the_server_goes_on(any_kit):
    x, y = samples(4)
    refused = {
        "room for 4": samples(5),
        r"shape \(2,\) where the template has float64 samples of shape \(5,\)": (x[:, :2], y),
        "float64 .* where the template has int64": (x, y + 0.5),
        "2 arrays where": ((x, x), y),
        "must have targets": x,
        "at least one sample": samples(0),
    }
    with ParameterServer(any_kit.net(), (x, y), cpus(1)) as server:
        for message, batch in refused.items():
            with pytest.raises(InputError, match=message):
                server.submit(batch)
        assert server.submit((x.astype("f4"), y.astype("u1")))
    with pytest.raises(InputError, match="closed"):
        server.submit((x, y))


def test_the_producers_error_costs_no_finished_update(any_kit):
    optimizer = any_kit.adam(model := any_kit.net())
    with pytest.raises(KeyError), ParameterServer(model, samples(4), cpus(1), optimizer=optimizer) as server:
        server.submit(samples(4))
        server.wait()
        raise KeyError
    assert optimizer.t == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_start": lambda device: 1 / 0}, "training failed on worker 0 .*ZeroDivisionError"),
        ({"on_start": lambda device: die()}, "SIGKILL.*3 times"),
        ({"on_batch": lambda model, batch: 1 / 0}, "step 0 failed on worker 0 .*ZeroDivisionError"),
        ({"on_batch": lambda model, batch: model(batch[0])[0, 0] * float("nan")}, "loss is nan at step 0"),
        ({"penalty": lambda model: die()}, "parameter server was killed by SIGKILL"),
    ],
)
def test_a_callbacks_failure_reaches_the_producer(any_kit, options, message):
    with (
        pytest.raises(JobError, match=message),
        ParameterServer(any_kit.net(), samples(4), cpus(1), **options) as server,
    ):
        server.submit(samples(4))

"""Checkpoints, stopped runs and dead workers."""

import json
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import gpujobs
from gpujobs import InputError, JobError, train_multi
from gpujobs.log.checkpoint import read_weights
from tests.support import ROOT, gone, wait_until
from tests.training import cases
from tests.training.cases import (
    Interrupted,
    batches,
    cpus,
    die,
    first_time,
    mean_cross_entropy,
    samples,
    saved_step,
    shuffled,
)

# An epoch then has 10 pieces to train on and 4 to validate.
noisy_run, unbroken = partial(cases.noisy_run, microbatch=7), partial(cases.unbroken, microbatch=7)

SCRIPT = """
import sys, time
from importlib import import_module
from gpujobs.loaders import prefetch
from tests.training.cases import Interrupted, cpus, noisy_run, shuffled

def stall():
    print("stalled", flush=True)
    time.sleep(600)

kit = import_module(f"tests.training.{sys.argv[1]}_kit")
loader = Interrupted(prefetch(shuffled()), 1, 3, stall)
noisy_run(kit, cpus(2), loader=loader, microbatch=7, run_dir="run", checkpoint_every=int(sys.argv[2]))
"""


def stop_script(kit, number, checkpoint_every):
    """Signal a script and all its processes, as Slurm does, seven steps into its run."""
    arguments = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{SCRIPT}"]
    with subprocess.Popen([*arguments, kit.NAME, str(checkpoint_every)], stdout=subprocess.PIPE) as script:
        assert script.stdout.readline() == b"stalled\n"
        descendants = psutil.Process(script.pid).children(recursive=True)
        for process in [script, *descendants] if number == signal.SIGTERM else [script]:
            process.send_signal(number)
    wait_until(lambda: all(gone(process.pid) for process in descendants))
    return script.returncode


def assert_continues_from_step_6(kit, capfd):
    assert saved_step() == 6
    with gpujobs.loaders.prefetch(shuffled()) as loader:
        assert noisy_run(kit, cpus(3), seed=5, loader=loader, run_dir="run") == unbroken(kit)
    assert "continuing the run in run after 6 steps" in capfd.readouterr().err
    records = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [record["loss"] for record in records] == unbroken(kit)[1]


def test_killed_in_mid_epoch_a_relaunch_on_other_devices_ends_on_the_bits_of_an_unbroken_run(any_kit, capfd):
    stop_script(any_kit, signal.SIGKILL, checkpoint_every=3)
    assert_continues_from_step_6(any_kit, capfd)


def test_the_files_of_a_run_in_mid_epoch_continue_to_the_bits_of_an_unbroken_one(kit, capfd):
    """They are what a kill at that moment leaves."""

    def copy_and_stop():
        shutil.copytree("running", "run")
        raise KeyboardInterrupt

    loader = Interrupted(shuffled(), 1, 3, copy_and_stop)
    with pytest.raises(KeyboardInterrupt):
        noisy_run(kit, cpus(1), loader=loader, run_dir="running", checkpoint_every=3)
    assert_continues_from_step_6(kit, capfd)


def test_saving_with_a_callback_leaves_the_scheduled_rate_alone(kit):
    assert noisy_run(kit, cpus(1), on_epoch=len, run_dir="run") == unbroken(kit)


def test_sigterm_saves_every_finished_step(any_kit):
    assert stop_script(any_kit, signal.SIGTERM, checkpoint_every=100) == 143
    assert saved_step() == 7
    assert noisy_run(any_kit, cpus(1), seed=5, run_dir="run") == unbroken(any_kit)


@pytest.mark.parametrize(("place", "error"), [((0, 1), KeyboardInterrupt), ((2, 2), OSError)])
def test_ctrl_c_or_a_loaders_error_costs_no_step(kit, place, error):
    def fault():
        raise error

    with pytest.raises(error):
        noisy_run(kit, cpus(2), loader=Interrupted(shuffled(), *place, fault), run_dir="run")
    assert saved_step() == 4 * place[0] + place[1]
    assert noisy_run(kit, cpus(1), seed=5, run_dir="run") == unbroken(kit)


def dying(function, calls):
    """The first process to call `function` so often dies in that call. Each call leaves a mark."""
    made = []

    def call(*args):
        made.append(None)
        with open("calls", "a") as file:
            file.write(".")
        if len(made) == calls and first_time("died"):
            die()
        return function(*args)

    return call


@pytest.mark.parametrize(("calls", "devices"), [(1, 2), (8, 3)])
def test_a_killed_worker_costs_at_most_one_step(kit, calls, devices, capfd):
    assert noisy_run(kit, cpus(devices), loss=dying(kit.cross_entropy, calls)) == unbroken(kit)
    assert "was killed by SIGKILL; carrying on" in capfd.readouterr().err
    assert len(Path("calls").read_text()) <= 3 * (10 + 4) + 3


def test_a_worker_killed_in_its_update_costs_nothing(kit):
    run = noisy_run(kit, cpus(2), penalty=dying(kit.l1, 6))
    assert Path("died").exists()
    assert run == unbroken(kit, penalty=kit.l1)


def test_a_worker_killed_in_validation_scores_no_sample_twice(any_kit):
    def metric(output, target):
        if not any_kit.chainer.config.train and first_time("died"):
            die()
        return 0.0

    assert noisy_run(any_kit, cpus(2), metrics={"zero": metric}) == unbroken(any_kit)
    assert Path("died").exists()


def test_without_a_survivor_the_run_goes_back_to_its_checkpoint(kit, capfd):
    loss = dying(kit.cross_entropy, 22)
    assert noisy_run(kit, cpus(1), loss=loss, checkpoint_every=5) == unbroken(kit)
    assert "going back to the checkpoint of step 5" in capfd.readouterr().err


@pytest.mark.parametrize(("strategy", "devices"), [("sync", 1), ("sync", 2), ("async", 2)])
def test_a_batch_that_always_kills_its_worker_ends_the_run(any_kit, strategy, devices):
    def loss(output, target):
        return die() if target[0] == 7 else any_kit.cross_entropy(output, target)

    data = batches(4, 4, 4)
    data[1][1][0] = 7
    with pytest.raises(JobError, match=r"step 1 failed on worker .*SIGKILL.*3 times"):
        train_multi(data, cpus(devices), 1, model=any_kit.net(), loss=loss, strategy=strategy)


def test_the_best_checkpoint_reloads_to_its_logged_score(kit):
    """With BatchNorm, on pieces with very different means. Wrong held-out labels make it get worse."""
    (x, y), (held_x, held_y) = samples(12), samples(21, seed=1)
    x[:6] += 3
    model, held_y = kit.net(batch_norm=True), (held_y + 1) % 3
    options = {"optimizer": kit.adam(model, 0.1), "validate": [(held_x, held_y)], "run_dir": "run"}
    history = train_multi([(x, y)], cpus(2), 6, model=model, keep_every=3, **options)
    assert history.best_epoch == np.argmin(history.val_loss) < 5
    files = sorted(path.name for path in Path("run").glob("*.npz"))
    assert files == ["best.npz", "epoch-0003.npz", "epoch-0006.npz", "last.npz"]
    kit.load(reloaded := kit.net(seed=1, batch_norm=True), read_weights(Path("run")))
    for net, logged in (reloaded, min(history.val_loss)), (model, history.val_loss[-1]):
        assert mean_cross_entropy(kit.predict(net, held_x), held_y) == pytest.approx(logged, abs=1e-12)


def test_more_epochs_extend_a_run_and_a_finished_one_is_only_loaded(kit):
    options = {"run_dir": "run", "schedule": None}
    noisy_run(kit, cpus(2), epochs=1, **options)
    extended = noisy_run(kit, cpus(1), seed=1, **options)
    assert extended == unbroken(kit, schedule=None)
    assert noisy_run(kit, cpus(1), seed=2, loss=lambda *_: 1 / 0, **options) == extended


def test_another_runs_checkpoints_are_refused_and_kept(kit):
    def run(model=None, make_optimizer=kit.adam, **options):
        model = model or kit.net()
        optimizer = make_optimizer(model)
        return train_multi(batches(4), cpus(1), 1, model=model, optimizer=optimizer, run_dir="run", **options)

    run()
    saved = Path("run/last.npz").read_bytes()
    changes = {
        "architecture": {"model": kit.net(hidden=9)},
        "optimizer": {"make_optimizer": kit.sgd},
        "seed": {"seed": 1},
        "strategy": {"strategy": "average"},
    }
    for name, change in changes.items():
        with pytest.raises(InputError, match=f"another {name}"):
            run(**change)
    assert Path("run/last.npz").read_bytes() == saved
    assert len(run(seed=1, fresh=True).loss) == 1


def test_a_learning_rate_edited_before_the_relaunch_takes_effect(kit, capfd):
    for epochs, rate in (1, 0.1), (2, 0.03):
        model = kit.net()
        optimizer = kit.sgd(model, rate)
        history = train_multi(batches(4), cpus(1), epochs, model=model, optimizer=optimizer, run_dir="run")
    assert history["lr"] == [0.1, 0.03]
    assert "with the new lr" in capfd.readouterr().err


def test_a_damaged_checkpoint_is_named_and_an_older_one_can_be_used(any_kit):
    noisy_run(any_kit, cpus(1), epochs=2, run_dir="run", keep_every=2, schedule=None)
    last = Path("run/last.npz")
    last.write_bytes(last.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"last\.npz is damaged"):
        noisy_run(any_kit, cpus(1), run_dir="run")
    last.unlink()
    continued = noisy_run(any_kit, cpus(1), seed=3, run_dir="run", schedule=None)
    assert continued == unbroken(any_kit, schedule=None)


def test_inference_takes_a_run_directory_as_weights(kit):
    image = np.random.default_rng(0).standard_normal((4, 1, 12, 12), np.float32)
    model = kit.convolutional()
    train_multi([(image, (image > 0).astype(int))], cpus(2), 3, model=model, run_dir="run")
    untrained = gpujobs.Model(kit.convolutional(seed=1), weights="run")
    result = gpujobs.infer(image[0, 0], untrained, cpus(1), tiling=gpujobs.Tiles(halo=1))
    np.testing.assert_allclose(result, kit.predict(model, image[:1])[0], atol=1e-5)


def test_a_stream_of_batches_continues_with_its_next_one(any_kit):
    def run(run_dir, fault=lambda: None):
        stream = Interrupted(shuffled(), 0, 2, fault).get(0)
        return noisy_run(any_kit, cpus(1), epochs=1, loader=stream, schedule=None, run_dir=run_dir)

    with pytest.raises(ZeroDivisionError):
        run("run", lambda: 1 / 0)
    assert run("run") == run(None)


def test_a_run_stopped_in_validation_records_the_scheduled_rate(kit):
    def run(fault):
        validate = Interrupted(shuffled(), 0, 1, fault)
        options = {"validate": validate, "schedule": lambda at: 0.5, "run_dir": "run"}
        return train_multi(batches(4), cpus(1), 1, model=kit.net(), **options)

    with pytest.raises(ZeroDivisionError):
        run(lambda: 1 / 0)
    assert run(lambda: None)["lr"] == [0.0005]


def test_initial_weights_do_not_pass_for_a_trained_model(any_kit):
    train_multi(batches(4), cpus(1), 0, model=any_kit.net(), run_dir="run")
    with pytest.raises(InputError, match="no trained weights"):
        read_weights(Path("run"))

"""Quick steps are queued several deep and answered together. A fault is still put down to its own step."""

import numpy as np
import pytest

import gpujobs
from tests.training.cases import batches, bits, cpus, die, first_time

STEPS = 40


def spoilt(step, value):
    data = batches(*[4] * STEPS)
    data[step][0][-1] = value
    return data


@pytest.mark.parametrize("step", [30, 31, 32])
def test_an_error_names_its_step(any_kit, step):
    data = spoilt(step, 0)
    data[step] = np.ones((4, 9)), data[step][1]
    with pytest.raises(gpujobs.JobError, match=f"step {step} failed"):
        gpujobs.train_multi(data, cpus(1), 1, model=any_kit.net())


def test_a_loss_that_is_not_finite_names_its_step_and_the_steps_after_it_are_not_saved(any_kit, capsys):
    options = {"model": any_kit.net(), "run_dir": "run", "checkpoint_every": 16}
    with pytest.raises(gpujobs.JobError, match=r"at step 30 \(epoch 0, batch 30\)"):
        gpujobs.train_multi(spoilt(30, np.nan), cpus(1), 1, **options)
    with pytest.raises(gpujobs.JobError):
        gpujobs.train_multi(spoilt(30, np.nan), cpus(1), 1, **options)
    assert "after 16 steps" in capsys.readouterr().err


def test_a_rank_that_dies_with_replies_unsent_costs_no_step_and_no_score(any_kit):
    def run(loss):
        model, data = any_kit.net(), batches(*[4] * 31, 3, *[4] * 8)
        history = gpujobs.train_multi(data, cpus(2), 1, model=model, loss=loss)
        return bits(any_kit.weights(model)), history.loss

    def dies_once(output, target):
        if len(target) == 1 and first_time("died"):
            die()
        return cross_entropy(output, target)

    cross_entropy = any_kit.cross_entropy
    assert run(dies_once) == run(cross_entropy)
    assert not first_time("died")

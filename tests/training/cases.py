"""Data, faults and comparisons that the training tests share. Workers import it, so it stays light."""

import os
import signal
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

import gpujobs
from gpujobs.loaders import ArrayLoader
from gpujobs.log.checkpoint import read_checkpoint


def samples(count, seed=0):
    """Five values each, of which the largest of the first three is the class."""
    x = np.random.default_rng(seed).standard_normal((count, 5))
    return x, x[:, :3].argmax(1)


def batches(*sizes):
    return [samples(size, seed) for seed, size in enumerate(sizes)]


def cpus(count):
    return ["cpu"] * count


def assert_close(weights, expected, tolerance=1e-10):
    assert weights.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(weights[name], expected[name], rtol=0, atol=tolerance, err_msg=name)


def bits(weights):
    return {name: value.tobytes() for name, value in weights.items()}


def mean_cross_entropy(output, labels):
    return np.mean(np.logaddexp.reduce(output, axis=1) - output[np.arange(len(labels)), labels])


def first_time(name):
    """True for one caller only, whichever process it is in."""
    with suppress(FileExistsError):
        Path(name).touch(exist_ok=False)
        return True
    return False


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def noisy_run(kit, devices, *, seed=0, epochs=3, loader=None, **options):
    """A float32 run whose bits show any change in the pieces, their order, the dropout or the statistics."""
    model = kit.net(seed, "float32", batch_norm=True, dropout=True)
    options = {"microbatch": 3, "schedule": "cosine", "validate": batches(11, 10), **options}
    optimizer = kit.adam(model)
    history = gpujobs.train_multi(
        loader or shuffled(), devices, epochs, model=model, optimizer=optimizer, **options
    )
    return bits(kit.weights(model)), history.loss, history.val_loss


@cache
def unbroken(kit, **options):
    """The run on one device that others are held to. It is made once for all the tests."""
    return noisy_run(kit, cpus(1), **options)


def saved_step():
    return read_checkpoint(Path("run/last.npz")).state["standing"]["step"]


def shuffled():
    """Epochs of four batches: three of 20 samples and one of 7."""
    return ArrayLoader(*samples(67), minibatch=20, seed=1)


class Interrupted:
    """A loader that calls `fault` in place of giving one batch."""

    def __init__(self, loader, epoch, index, fault):
        self.loader, self.place, self.fault = loader, (epoch, index), fault

    def __len__(self):
        return len(self.loader)

    def get(self, epoch, start=0):
        for index, batch in enumerate(self.loader.get(epoch, start), start):
            if (epoch, index) == self.place:
                self.fault()
            yield batch

import gc
import importlib
import os
import pickle
import random
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from gpujobs import InputError, JobError
from gpujobs.loaders import ArrayLoader, Loader, prefetch
from tests.support import wait_until


def numbers(rows=40, minibatch=4, **options):
    return ArrayLoader(np.arange(rows * 3.0).reshape(rows, 3), np.arange(rows), minibatch, **options)


def making(make, length=6):
    """A loader whose batches are `make(epoch, index)`."""

    class Made(Loader):
        def __len__(self):
            return length

        def make(self, epoch, index, rng):
            return make(epoch, index)

    return Made()


def test_draws_differ_by_sample_and_epoch_and_not_by_worker_count():
    torch = pytest.importorskip("torch")

    def draw(x, y, rng):
        return np.array([np.random.rand(), random.random(), torch.rand((), dtype=float), rng.random()]), y

    runs = []
    for workers in (0, 1, 4):
        with prefetch(numbers(16, 2, augment=draw), workers) as loader:
            runs.append(np.concatenate([x for epoch in range(2) for x, _ in loader.get(epoch)]))
    assert len(np.unique(runs[0])) == 2 * 16 * 4
    np.testing.assert_equal(runs[1:], [runs[0]] * 2)


def test_pytorch_is_seeded_even_if_the_augmentation_is_the_first_to_import_it(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    Path("late.py").write_text("def draw(x, y):\n    import torch\n    return torch.rand(3), y")
    monkeypatch.syspath_prepend(tmp_path)
    plain = numbers(8, augment=importlib.import_module("late").draw)
    with prefetch(plain) as loader:
        np.testing.assert_equal(list(loader.get(0)), list(plain.get(0)))


def test_tensors_arrive_as_tensors():
    torch = pytest.importorskip("torch")
    data = torch.utils.data.TensorDataset(torch.rand(6, 9000).bfloat16(), torch.arange(6))
    plain = torch.utils.data.DataLoader(data, batch_size=4)
    with prefetch(plain) as loader:
        torch.testing.assert_close(list(loader.get(0)), list(plain))


def test_kept_batches_and_views_of_them_never_change():
    plain = numbers(200)
    with prefetch(plain, 2) as loader:
        first = next(iter(loader.get(0)))[0][1:, ::2].T
        for _ in loader.get(1):
            pass
        kept = list(loader.get(2))
        kept[0][0][...] = -1
        again = list(loader.get(2))
    assert np.array_equal(first, plain.batch(0, 0)[0][1:, ::2].T)
    np.testing.assert_equal([kept[1:], again], [list(plain.get(2, 1)), list(plain.get(2))])


def test_a_few_buffers_go_round_without_a_copy():
    with prefetch(numbers(400), 2, depth=3) as loader:
        places = {x.ctypes.data for x, _ in loader.get(0)}
    assert len(places) <= 2 * (3 + 2)


def test_jumps_and_interleaved_epochs_give_the_loaders_own_batches():
    plain, rng = numbers(), np.random.default_rng(0)
    with prefetch(plain, 3) as loader:
        assert (len(loader), len(loader.get(1, start=7))) == (10, 3)
        for epoch, start in rng.integers(10, size=(20, 2)):
            pairs = zip(loader.get(epoch, start), loader.get(0), strict=False)
            np.testing.assert_equal(
                list(pairs), list(zip(plain.get(epoch, start), plain.get(0), strict=False))
            )


def test_it_works_ahead_into_the_next_epoch_but_no_further_than_its_depth():
    with prefetch(making(lambda *key: Path("{}-{}".format(*key)).touch()), depth=3) as loader:
        list(loader.get(0, start=4))
        wait_until(Path("1-2").exists)
    assert sorted(os.listdir()) == ["0-4", "0-5", "1-0", "1-1", "1-2"]


def test_batches_may_grow_and_hold_anything():
    def make(epoch, index):
        return {
            "image": np.ones((index * 7, 100 * index), order="F"),
            "names": [str(index)],
            "n": np.array(3),
        }

    with prefetch(making(make, 12), depth=1) as loader:
        for index, batch in enumerate(loader.get(0)):
            np.testing.assert_equal(batch, make(0, index))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: {}["scan 7"], "KeyError: 'scan 7'"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"),
        (lambda: os._exit(3), "exited with code 3"),
        (lambda: threading.Lock(), "cannot pickle"),
    ],
)
def test_an_error_or_a_death_reaches_the_caller_and_the_loader_recovers(fault, message):
    with prefetch(making(lambda *key: fault() if key == (0, 3) else key[1]), 2) as loader:
        with pytest.raises(
            JobError, match=f"batch 3 of epoch 0 failed on loader worker.*{message}"
        ) as caught:
            list(loader.get(0, start=3))
        assert list(loader.get(1)) == list(range(6))
    assert isinstance(caught.value.__cause__, KeyError) == ("KeyError" in message)


def test_an_error_in_a_batch_that_nobody_asks_for_is_not_raised():
    with prefetch(making(lambda epoch, index: index // (1 - epoch))) as loader:
        assert list(loader.get(0)) == list(loader.get(0)) == list(range(6))


def test_processes_end_with_the_loader_even_in_mid_batch():
    loader = prefetch(making(lambda epoch, index: signal.pause() if index else os.getpid()))
    pid = next(iter(loader.get(0)))
    assert pid != os.getpid()
    del loader
    gc.collect()
    assert not psutil.pid_exists(pid)


def test_any_other_loader_runs_in_one_worker():
    class ByEpoch:
        def get(self, epoch):
            return (np.full(2, 10 * epoch + index) for index in range(3))

    with prefetch(ByEpoch()) as loader, prefetch([(1, 2), None, (3, 4)]) as listed:
        firsts = [[x[0] for x in loader.get(*place)] for place in [(0, 0), (0, 0), (1, 1), (1, 3)]]
        assert list(listed.get(0)) == list(listed.get(1)) == [(1, 2), None, (3, 4)]
    assert firsts == [[0, 1, 2], [0, 1, 2], [11, 12], []]


def test_any_other_loaders_draws_follow_from_the_epoch_and_leave_the_callers_generators_alone():
    class Drawing:
        def get(self):
            first = random.random()
            return (first + np.random.rand() for _ in range(3))

    before = random.getstate()
    with prefetch(Drawing()) as loader:
        draws = [list(loader.get(epoch)) for epoch in range(2)]
        assert list(loader.get(1, start=2)) == draws[1][2:]
    assert len(np.unique(draws)) == 6
    assert [list(prefetch(Drawing(), 0).get(epoch)) for epoch in range(2)] == draws
    assert random.getstate() == before


def test_mapped_and_hdf5_arrays_stay_on_the_disk():
    h5py = pytest.importorskip("h5py")
    np.save("x.npy", np.arange(12.0))
    with h5py.File("y.h5", "w") as file:
        file["y"] = np.arange(10)
        X = np.load("x.npy", mmap_mode="r")[2:]

        def mapped_in_worker(x, y):
            return x, (y, X.filename is not None)

        with prefetch(ArrayLoader(X, file["y"], 10, augment=mapped_in_worker)) as loader:
            ((x, (y, mapped)),) = loader.get(0)
    assert np.array_equal(x, y + 2)
    assert mapped.all()


def test_a_pickled_copy_starts_its_own_workers():
    with prefetch(numbers()) as loader:
        batches = list(loader.get(0))
        with pickle.loads(pickle.dumps(loader)) as copy:
            np.testing.assert_equal(list(copy.get(0)), batches)


def test_without_a_gpu_batches_for_a_device_stay_on_the_host(capfd):
    with prefetch(numbers(), device=0, ipc=True) as loader:
        assert type(next(iter(loader.get(0)))[0]) is np.ndarray
    assert "no GPU is visible" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((iter([]),), {}, "epoch after epoch"),
        ((numbers().get(0),), {}, "epoch after epoch"),
        (([1], 2), {}, "use workers=1"),
        (([1],), {"ipc": True}, "device="),
        (([threading.Lock()],), {}, "can't be sent to a worker"),
    ],
)
def test_bad_input_is_refused(arguments, options, message):
    with pytest.raises(InputError, match=message):
        list(prefetch(*arguments, **options).get(0))


class Unsized(list):
    def __len__(self):
        raise NotImplementedError


@pytest.mark.parametrize("kind", [tuple, Unsized])
def test_an_epoch_may_be_any_iterable_whether_or_not_training_would_take_it(kind):
    by_epoch = {0: kind([np.zeros((2, 3)), np.zeros((2, 5))])}
    assert [batch.shape for batch in prefetch(by_epoch, workers=0).get(0)] == [(2, 3), (2, 5)]

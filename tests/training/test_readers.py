"""Batches that other processes make are those that the caller would make, and reach the replicas uncopied."""

import os
import random
import threading
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import gpujobs
from gpujobs import loaders
from gpujobs.scheduler.batch_slots import Slot
from gpujobs.training import readers
from gpujobs.training.batches import parse
from gpujobs.training.epoch_reader import EpochReader, Reading
from tests.training import torch_kit
from tests.training.cases import Interrupted, bits, cpus, die, first_time, noisy_run, samples, shuffled

GENERATOR, SETTINGS = np.random.default_rng(0), {"scale": 1}


@pytest.fixture(autouse=True)
def every_batch_is_large(monkeypatch):
    monkeypatch.setattr(readers, "LEAST_BYTES", 0)


class Noisy:
    """22 samples, which draw from all the global generators. `also(self, index)` is added to each."""

    def __init__(self, also=lambda self, index: 0, **attributes):
        (self.x, self.y), self.also = samples(22), also
        vars(self).update(attributes)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        return np.float32(self.x[index] + noise + self.also(self, index)), self.y[index]


def mixup(rows):
    x, y = torch.utils.data.default_collate(rows)
    return x + x[torch.randperm(len(x))] / len(x), y


def read(loader, count, between=None, start=0):
    """Three epochs' values, and for each batch whether it lay in shared memory."""
    reading = Reading(0, partial(parse, to_host=np.asarray), False, count, between is not None)
    values, shared = [], []
    with closing(EpochReader(loader, "loader", reading)) as reader:
        reader.first()
        for epoch in range(3):
            for batch in reader.epoch(epoch, 0 if epoch else start):
                values.append((batch.number, batch.x.tolist(), batch.y.tolist()))
                shared.append(bool(batch.regions))
            if between:
                between(loader)
    return values, shared


def compare(make, **options):
    expected, _ = read(make(), 0, **options)
    found, shared = read(make(), 2, **options)
    assert found == expected
    return shared


def own_loaders():
    rng, (x, y) = np.random.default_rng(0), samples(22)
    np.save("scan.npy", volume := rng.random((12, 12, 12), np.float32))
    np.savez_compressed("mask.npz", volume > 0.9)
    np.save("batch.npy", rng.random((3, 1, 6, 6)))
    yield loaders.ArrayLoader(x, y, 5, augment=lambda x, y, rng: (x + rng.random() + np.random.rand(), y))
    yield loaders.BalancedLoader(x, y, 5)
    yield loaders.CropLoader("scan.npy", "mask.npz", 6, normalize="zscore", augment=loaders.RandomAffine())
    yield loaders.PatchLoader(volume, [(6, 6, 6)], [1], 3, 4, hard_negatives=1, shift=(2, 4), batches=5)
    yield loaders.FileLoader(["batch.npy"] * 4, np.arange(12), crop=4, mirror=True)
    yield loaders.ClipLoader([volume[..., None]] * 8, np.arange(8), 3, 2)


def test_readers_make_all_but_the_first_batch_of_our_loaders():
    for loader in own_loaders():
        assert all(compare(lambda: loader)[1:]), loader  # noqa: B023


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 5, "shuffle": True, "collate_fn": mixup},
        {"batch_size": 4, "sampler": DistributedSampler(range(22), 1, 0), "drop_last": True},
        {"batch_sampler": [[3], [1, 2], [9, 9, 0], [21]]},
    ],
    ids=["mixup", "set_epoch", "batch_sampler"],
)
def test_a_data_loader_keeps_its_order_and_its_random_values(options):
    assert all(compare(lambda: DataLoader(Noisy(), **options), start=2)[1:])


def count(self, index):
    self.calls += 1
    return self.calls


def count_rarely(self, index):
    return count(self, index) if index == 17 else 0


def write_in_place(self, index):
    self.large[index] += 1
    return self.large[index]


def cache(self, index):
    self.kept[index] = self.kept[index] or index + 1
    return self.kept[index]


@lru_cache
def remembered(index):
    return index


def read_file(self, index):
    self.file.seek(index)
    return self.file.read(1)[0]


@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        (lambda: Noisy(lambda self, _: self.own.random(), own=np.random.default_rng(0)), "changes it"),
        (lambda: Noisy(lambda self, i: i == 17 and self.own.random(), own=random.Random(0)), "changes it"),
        (lambda: Noisy(lambda _, i: i == 17 and GENERATOR.random()), "changes it"),
        (lambda: Noisy(count_rarely, calls=0), "changes it"),
        (lambda: Noisy(write_in_place, large=np.zeros(100_000)), "changes it"),
        (lambda: Noisy(cache, kept=[None] * 1000), "changes it"),
        (lambda: Noisy(lambda _, index: remembered(index)), "changes it"),
        (lambda: Noisy(lambda *_: os.getpid()), "other batches"),
        (lambda: Noisy(lock=threading.Lock()), "can't be sent"),
        (lambda: Noisy(read_file, file=open(__file__, "rb")), "can't be sent"),  # noqa: SIM115
        (lambda: Noisy(huge=np.broadcast_to(0.0, 10**13)), "a copy would take"),
    ],
    ids="generator rare-draws global rare-count in-place cache memo process lock file huge".split(),  # noqa: SIM905
)
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_data_set_that_no_copy_can_stand_for_is_read_by_the_caller(dataset, reason, capsys):
    def loader():
        GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state
        return DataLoader(dataset(), 4)

    assert not any(compare(loader)[4:])
    assert capsys.readouterr().err.count(reason) == 1


def edit_array(loader):
    loader.dataset.large[17] += 1


def edit_attribute(loader):
    loader.dataset.x = loader.dataset.x + 1


def edit_global(_):
    SETTINGS["scale"] += 1


@pytest.mark.parametrize("between", [edit_array, edit_global, edit_attribute])
def test_readers_follow_what_a_callback_changes(between):
    def loader():
        SETTINGS["scale"] = 1
        dataset = Noisy(
            lambda self, i: self.large[i] + (i == 17) * SETTINGS["scale"], large=np.zeros(200_000)
        )
        return DataLoader(dataset, 4)

    assert compare(loader, between=between) == [False, *[True] * 5] * 3


def test_a_callback_that_changes_no_data_keeps_the_readers():
    with patch.object(readers, "PrefetchPool", wraps=readers.PrefetchPool) as pool:
        assert compare(lambda: DataLoader(Noisy(), 4), between=lambda _: None) == [False, *[True] * 5] * 3
    assert pool.call_count == 1


def test_readers_follow_a_callback_that_writes_to_an_hdf5_file():
    def relabel(_):
        file["y"][17] += 1

    def loader():
        file["y"][:] = 0
        return loaders.ArrayLoader(samples(22)[0], file["y"], 4, shuffle=False)

    with pytest.importorskip("h5py").File("labels.h5", "w") as file:
        file.create_dataset("y", (22,), int, chunks=True)
        assert compare(loader, between=relabel) == [False, *[True] * 5] * 3


class Growing:
    """A batch sampler that tells the data set how large to make the samples."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return 6

    def __iter__(self):
        for number in range(6):
            self.dataset.size = number // 3
            yield [number, number + 1]


def test_a_sampler_may_change_the_data_set():
    def loader():
        return DataLoader(dataset := Noisy(lambda self, _: self.size, size=0), batch_sampler=Growing(dataset))

    assert compare(loader)[:6] == [False, True, True, False, False, False]


def test_the_data_sets_error_arrives_as_it_is_after_the_steps_before_it(capsys):
    model, loader = torch_kit.net(dtype="float32"), DataLoader(Noisy(lambda _, i: 1 / (i - 17)), 4)
    with pytest.raises(ZeroDivisionError):
        gpujobs.train_multi(loader, cpus(2), 1, model=model, run_dir="run")
    assert "this process makes" not in capsys.readouterr().err
    gpujobs.train_multi(DataLoader(Noisy(), 4), cpus(1), 1, model=model, run_dir="run")
    assert "after 4 steps" in capsys.readouterr().err


def test_the_caller_takes_over_from_a_reader_that_dies(capsys):
    caller = os.getpid()
    shared = compare(
        lambda: DataLoader(Noisy(lambda _, i: (i == 17 and os.getpid() != caller and die()) or 0), 4)
    )
    assert not any(shared[4:]) and "SIGKILL" in capsys.readouterr().err


@pytest.fixture
def copied(monkeypatch):
    """The bytes of each message's arrays that the caller has copied for a replica."""
    sizes, put = [], Slot.put

    def counting(self, value, *args, **options):
        packed = put(self, value, *args, **options)
        if getattr(value, "pieces", None):
            sizes.append(packed.nbytes)
        return packed

    monkeypatch.setattr(Slot, "put", counting)
    return sizes


def started(worker):
    Path(f"worker {worker}").touch()


def dies_once(output, target):
    if len(target) == 1 and first_time("died"):
        die()
    return torch_kit.cross_entropy(output, target)


@pytest.mark.parametrize("workers", [0, 2])
def test_training_from_a_data_loader_copies_no_sample_and_outlives_a_rank(workers, copied):
    def loader():
        options = {"num_workers": workers, "worker_init_fn": started, "pin_memory": True}
        # A reader's small tensors would arrive as copies.
        collate = mixup if workers else lambda rows: [part.numpy() for part in mixup(rows)]
        return DataLoader(Noisy(), 7, shuffle=True, collate_fn=collate, **options)

    def run(devices, loss):
        model = torch_kit.net(dtype="float32")
        history = gpujobs.train_multi(
            loader(), devices, 2, model=model, loss=loss, validate=loader(), microbatch=3
        )
        return bits(torch_kit.weights(model)), history["val_loss"]

    expected = run(cpus(1), torch_kit.cross_entropy)
    copied.clear()
    assert run(cpus(3), dies_once) == expected
    assert Path("died").exists() and len(list(Path().glob("worker *"))) == workers
    assert np.count_nonzero(copied) == (0 if workers else 6)  # each loader's first batch, for three ranks


def test_prefetched_batches_are_not_copied_and_a_run_continues_with_readers(any_kit, copied):
    expected = noisy_run(any_kit, cpus(1), validate=None)
    copied.clear()
    with loaders.prefetch(shuffled(), 2) as ahead:
        assert noisy_run(any_kit, cpus(2), loader=ahead, validate=None) == expected
    assert copied and not any(copied)

    with pytest.raises(SystemExit):
        noisy_run(any_kit, cpus(1), loader=Interrupted(shuffled(), 1, 1, exit), validate=None, run_dir="run")
    assert noisy_run(any_kit, cpus(3), validate=None, run_dir="run") == expected

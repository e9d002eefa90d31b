"""Prefetching beside PyTorch's `DataLoader` with as many workers, augmentation, and feeding ranks."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

import gpujobs
from benchmarks.harness import Row, alternate, figures
from gpujobs.autotrain.segmentation import Segmentation
from gpujobs.loaders import ArrayLoader, FileLoader, Loader, RandomMirror, prefetch
from gpujobs.scheduler.batch_slots import Slot
from gpujobs.scheduler.workers.startup import keep_heap

STEP = 0.020
CROPS = 100
RANKS, IMAGES, BATCH = 8, 2048, 128


def compute(seconds: float) -> None:
    """Keep a core busy for this much of its own time, which sleeping would not."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Slow(Loader):
    """Batches of 32 volumes of 32³ (4 MB), each of which takes `STEP` to make."""

    def __len__(self) -> int:
        return 100

    def make(self, epoch: int, index: int, rng: np.random.Generator) -> Any:
        started = time.thread_time()
        batch = np.full((32, 1, 32, 32, 32), index, np.float32), np.arange(32)
        compute(STEP - (time.thread_time() - started))
        return batch


class _Batches:
    """The same batches as a PyTorch data set, which spares `DataLoader` its collating."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __getitem__(self, index: int) -> Any:
        return self.loader.batch(0, index)


def per_batch(loader: Loader, workers: int, step: float, rounds: int) -> dict[str, float]:
    from torch.utils.data import DataLoader

    def contender(epoch: Callable[[int], Iterable[Any]]) -> Callable[[], float]:
        def run() -> float:
            time.sleep(0.2)  # until the other contender's workers have stopped reading ahead
            started = time.perf_counter()
            # Not the next epoch, so that nothing was made before the clock started.
            for x, _ in epoch(0):
                np.asarray(x).ravel()[::1024].sum()  # touch every page, as a step would
                compute(step)
            return (time.perf_counter() - started) / len(loader)

        run()
        return run

    peer = DataLoader(_Batches(loader), batch_size=None, num_workers=workers, persistent_workers=True)
    with prefetch(loader, workers) as ours:
        epochs = {"DataLoader": lambda _: peer, "gpujobs": ours.get, "in turn": loader.get}
        return alternate({name: contender(epoch) for name, epoch in epochs.items()}, rounds)


def overlap(rounds: int) -> Iterator[Row]:
    seconds = per_batch(Slow(), 1, STEP, rounds)
    ours = seconds["gpujobs"]
    workload = "loader and step that each take 20 ms, per step"
    yield Row(workload, figures(seconds), f"{ours * 1000:.1f} ms", "under 22 ms", ours < 0.022)


def _throughput(workload: str, loader: Loader, rounds: int) -> Row:
    seconds = per_batch(loader, 2, 0, rounds)
    ratio = seconds["DataLoader"] / seconds["gpujobs"]
    return Row(
        f"{workload}, two workers, per batch", figures(seconds), f"{ratio:.2f}× DataLoader", "none", None
    )


def small(rounds: int) -> Iterator[Row]:
    X = np.random.default_rng(0).random((60_000, 784), np.float32)
    yield _throughput("128 rows of 784 floats", ArrayLoader(X, np.arange(len(X)) % 10, 128), rounds)


def large(rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "batch.npy")
        np.save(file, np.random.default_rng(0).integers(256, size=(64, 3, 256, 256), dtype=np.uint8))
        loader = FileLoader([file] * 24, np.zeros(64 * 24, int), mean=[124, 116, 104], crop=224, mirror=True)
        yield _throughput("64 stored images, cropped to 224² and mirrored", loader, rounds)


def _peer_augmentation() -> Any:
    """batchgeneratorsv2's steps, with the chances and ranges of `gpujobs train`."""
    from batchgeneratorsv2.transforms.intensity import brightness, gamma, gaussian_noise
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
    from batchgeneratorsv2.transforms.spatial import mirroring, spatial
    from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
    from batchgeneratorsv2.transforms.utils.random import RandomTransform

    turns = {"p_rotation": 1, "rotation": (-np.radians(20), np.radians(20))}
    zooms = {"p_scaling": 1, "scaling": (1 / 1.2, 1.2), "p_synchronize_scaling_across_axes": 1}
    affine = spatial.SpatialTransform(
        (128,) * 3, 0, False, mode_seg="nearest", padding_mode_image="reflection", **turns, **zooms
    )
    return ComposeTransforms(
        [
            RandomTransform(affine, 0.7),
            mirroring.MirrorTransform((0, 1, 2)),
            RandomTransform(gamma.GammaTransform((1 / 1.5, 1.5), 0, False, 1, p_retain_stats=1), 0.5),
            RandomTransform(GaussianBlurTransform((0.32, 0.8), True, True), 0.2),
            brightness.MultiplicativeBrightnessTransform((0.75, 1.25), False),
            brightness.BrightnessAdditiveTransform(0, 0.1),
            gaussian_noise.GaussianNoiseTransform((0, 0.15)),
        ]
    )


def augmentation(rounds: int) -> Iterator[Row]:
    """CPU seconds on one thread, with the allocator set as in a loader process."""
    import torch

    image = np.random.default_rng(0).standard_normal((1, 128, 128, 128), np.float32)
    labels = (image[0] > 1).astype(np.int16)

    def ours(rng: np.random.Generator) -> Any:
        sample = image.copy(), labels.copy()
        for step in (Segmentation.affine, RandomMirror(), Segmentation.intensity):
            sample = step(*sample, rng=rng)
        return [np.ascontiguousarray(part) for part in sample]

    def contender(augment: Callable[[np.random.Generator], Any]) -> Callable[[], float]:
        rng = np.random.default_rng(0)

        def run() -> float:
            started = time.process_time()
            for _ in range(CROPS):
                augment(rng)
            return (time.process_time() - started) / CROPS

        return run

    contenders = {"gpujobs": contender(ours)}
    if find_spec("batchgeneratorsv2"):
        peer = _peer_augmentation()
        contenders["batchgeneratorsv2"] = contender(
            lambda _: peer(image=torch.tensor(image), segmentation=torch.tensor(labels[None]))
        )
    keep_heap()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = alternate(contenders, rounds)
    torch.set_num_threads(threads)
    own, workload = seconds["gpujobs"], "default augmentation of a 128³ crop and its labels, CPU time"
    met = own <= 0.060 and own == min(seconds.values())
    yield Row(workload, figures(seconds), f"{own * 1000:.0f} ms", "60 ms, and the fastest", met)


def _feed_ranks(loader: Any) -> tuple[float, float, float]:
    """For each image after the first epoch: seconds, the caller's CPU seconds, and the bytes that it sent."""
    import torch

    class Waiting(torch.nn.Linear):
        def forward(self, x: Any) -> Any:
            time.sleep(STEP)
            return self.bias.expand(len(x), -1)

    sent, marks, put = 0, [], Slot.put

    def counting(*args: Any, **options: Any) -> Any:
        nonlocal sent
        value = put(*args, **options)
        sent += len(value.data) + value.nbytes
        return value

    def mark(_: Any) -> float:
        marks.append((time.perf_counter(), time.process_time(), sent))
        return 1.0

    with mock.patch.object(Slot, "put", counting):
        gpujobs.train_multi(loader, ["cpu"] * RANKS, 5, model=Waiting(1, 2), schedule=mark, progress=False)
    steps = IMAGES // BATCH
    return tuple(np.subtract(marks[-1], marks[steps - 1]) / (4 * IMAGES))


def ranks(rounds: int) -> Iterator[Row]:
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    X, Y = np.random.default_rng(0).random((IMAGES, 3, 224, 224), np.float32), np.arange(IMAGES) % 2
    dataset, ours = TensorDataset(torch.from_numpy(X), torch.from_numpy(Y)), ArrayLoader(X, Y, BATCH)
    with prefetch(ours, 2) as ahead:
        loaders = {
            "a loader that only the caller can read": SimpleNamespace(get=ours.get),
            "`ArrayLoader`": ours,
            "`ArrayLoader` in `prefetch`": ahead,
            "`DataLoader`": DataLoader(dataset, BATCH, shuffle=True),
            "`DataLoader` with two workers": DataLoader(dataset, BATCH, shuffle=True, num_workers=2),
        }
        runs = [[_feed_ranks(loader) for loader in loaders.values()] for _ in range(rounds)]
    for number, (name, own) in enumerate(zip(loaders, zip(*runs, strict=True), strict=True)):
        seconds, cpu, sent = map(statistics.median, zip(*own, strict=True))
        workload = f"{RANKS} ranks that wait, 3×224×224 images from {name}"
        measured = f"{1 / seconds:,.0f} images/s; the caller takes {cpu * 1e6:.0f} µs for each"
        target, met = ("no sample", sent < X[0].nbytes / 100) if number else ("none", None)
        yield Row(workload, measured, f"it sends {sent:,.0f} bytes for each", target, met)


BENCHMARKS = {
    "overlap": overlap,
    "small": small,
    "large": large,
    "augmentation": augmentation,
    "ranks": ranks,
}

"""Prefetching, beside PyTorch's `DataLoader` with as many persistent workers."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Row, alternate, figures
from gpujobs.loaders import ArrayLoader, FileLoader, Loader, prefetch

STEP = 0.020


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


BENCHMARKS = {"overlap": overlap, "small": small, "large": large}

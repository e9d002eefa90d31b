"""What a checkpoint keeps of its run's data, to tell it from other data. Making it reads no loader."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.arrays import ArrayLoader
from gpujobs.loaders.prefetching import Prefetcher
from gpujobs.loaders.unfinished import finish
from gpujobs.training.batches import Batch

MOST_ROWS, MOST_BYTES = 10_000, 32 << 20
"""Of more data than this, evenly spaced samples are read."""


def record_of(loader: Any, first: Batch, parse: Callable[[Any], Batch]) -> dict[str, Any]:
    """A digest of the `first` batch and, if they lie ready in arrays, of the `samples` in any order."""
    # Finished as on the host, so that the record doesn't depend on the devices.
    first = Batch(*finish(first.x, first.y, first.changes), first.samples)
    record: dict[str, Any] = {"first": sum(_digests(first))}
    row_bytes = sum(array.nbytes for array in first.numbers()) // first.samples
    most = max(1, min(MOST_ROWS, MOST_BYTES // max(1, row_bytes)))
    loader = loader._loader if isinstance(loader, Prefetcher) else loader
    with suppress(InputError):  # training tells of a bad batch when it gets there
        if found := _samples(loader, most, parse):
            record["samples"] = [found[0], sum(digest for batch in found[1] for digest in _digests(batch))]
    dataset, sampler = (getattr(loader, name, None) for name in ("dataset", "sampler"))
    for indices in (getattr(dataset, "indices", None), getattr(sampler, "indices", sampler)):
        if isinstance(indices, list | range) or hasattr(indices, "shape"):
            with suppress(TypeError, ValueError):
                chosen = np.sort(np.asarray(indices, np.int64))
                record["subset"] = zlib.crc32(chosen.tobytes(), record.get("subset", 0))
    return record


def differences(stored: dict[str, Any], now: dict[str, Any]) -> tuple[bool, list[str]]:
    """Whether the training data is certainly other data, and notes on what else differs.

    Another first batch may also come from another batch size, or from a generator that isn't seeded.
    """
    certain, notes = False, []
    for name in (name for name in now if name in stored):
        shared = [key for key in ("samples", "subset") if key in stored[name] and key in now[name]]
        if any(stored[name][key] != now[name][key] for key in shared):
            certain |= name == "loader"
            notes.append("the earlier epochs were validated on other data, so their scores may not compare")
        elif "samples" not in shared and stored[name]["first"] != now[name]["first"]:
            notes.append(
                f"{name} begins with another batch than it did in this run; "
                "if that is other data, choose another run directory"
            )
    return certain, notes


def _samples(loader: Any, most: int, parse: Callable[[Any], Batch]) -> tuple[int, list[Batch]] | None:
    """Their number, and at most `most` of them."""
    if type(loader) is ArrayLoader:
        return len(loader._rows), [parse(loader._rows.take(_spaced(len(loader._rows), most)))]
    if type(loader) in (list, tuple):
        batches = [parse(batch) for batch in loader]
        starts = np.cumsum([0, *(batch.samples for batch in batches)])
        rows = np.split(chosen := _spaced(starts[-1], most), np.searchsorted(chosen, starts[1:-1]))
        parts = zip(batches, rows, starts, strict=False)
        return int(starts[-1]), [_rows(batch, own - start) for batch, own, start in parts if len(own)]
    dataset, indices = getattr(loader, "dataset", None), None
    if type(dataset).__name__ == "Subset":
        dataset, indices = vars(dataset)["dataset"], np.asarray(vars(dataset)["indices"])
    if type(dataset).__name__ == "TensorDataset":
        whole = parse(vars(dataset)["tensors"])
        indices = np.arange(whole.samples) if indices is None else np.sort(indices)
        return len(indices), [_rows(whole, indices[_spaced(len(indices), most)])]
    return None


def _spaced(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _rows(batch: Batch, rows: np.ndarray) -> Batch:
    return Batch([array[rows] for array in batch.numbers()], [], len(rows))


def _digests(batch: Batch) -> Iterator[int]:
    for sample in zip(*batch.numbers(), strict=True):
        yield zlib.crc32(b"".join(part.tobytes() for part in sample))

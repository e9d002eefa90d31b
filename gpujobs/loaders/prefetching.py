"""`prefetch`: any loader, run ahead of its reader in processes of its own."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Any, Self

from gpujobs.devices import Device, Placement, place
from gpujobs.errors import InputError, whole_number
from gpujobs.loaders.base import Epoch, Loader, epoch_range
from gpujobs.loaders.foreign import END, InOrder, SeedKey
from gpujobs.loaders.prefetch_pool.gpu_upload import GpuUploader
from gpujobs.loaders.prefetch_pool.pool import PrefetchPool
from gpujobs.loaders.prefetch_pool.worker_loop import Key
from gpujobs.scheduler.batch_slots import Region


def prefetch(
    loader: Any,
    workers: int = 1,
    *,
    depth: int | None = None,
    device: int | str | None = None,
    ipc: bool = False,
) -> "Prefetcher":
    """The same batches in the same order, made in `workers` processes while the caller computes.

    Args:
        loader: one of ours, or for a single worker anything that `train_multi` takes.
        workers: 0 makes the batches in the caller's process, which helps in debugging.
        depth: how many batches are made ahead; two for each worker by default.
        device: a GPU's number, or a worker's `Device`. Arrays then arrive on that GPU, as CuPy arrays.
        ipc: the loader processes upload to the GPU themselves, and hand over through CUDA IPC.
    """
    workers = whole_number("workers", workers, least=0)
    if isinstance(loader, Iterator | Epoch) or not (hasattr(loader, "get") or isinstance(loader, Iterable)):
        raise InputError(
            f"prefetch takes a loader that can give epoch after epoch, not {type(loader).__name__}"
        )
    if workers > 1 and not isinstance(loader, Loader):
        raise InputError(
            f"a {type(loader).__name__} can't be shared among workers; "
            "use workers=1, or derive it from gpujobs.loaders.Loader"
        )
    if ipc and device is None:
        raise InputError("ipc hands batches over on a GPU; name that GPU with device=")
    if device is not None and not workers:
        raise InputError("batches reach a device through a worker; use workers=1 or more")
    depth = 2 * workers if depth is None else whole_number("depth", depth)
    return Prefetcher(loader, workers, depth, device, ipc)


class Prefetcher:
    """A loader whose processes start on first use, and end with `close`, a `with` block or the object."""

    def __init__(self, loader: Any, workers: int, depth: int, device: int | str | None, ipc: bool) -> None:
        self._loader, self._workers, self._depth = loader, workers, depth
        self._device, self._ipc = device, ipc
        self._pool: PrefetchPool | None = None
        self._served = loader if isinstance(loader, Loader) else InOrder(loader, (0, "loader"))
        self._lock = threading.RLock()
        self._lending = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self._loader, self._workers, self._depth, self._device, self._ipc)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the processes. Batches that were handed out stay valid."""
        with self._lock:
            if self._pool:
                self._pool.close()
                self._pool = None

    def _seed_as(self, key: SeedKey) -> None:
        """Training's way to have a foreign loader draw what it would draw without `prefetch`."""
        with self._lock:
            if isinstance(self._served, InOrder) and self._served.seed_key != key:
                self.close()
                self._served = InOrder(self._loader, key)

    def _lend(self, batches: Iterator[Any]) -> tuple[Any, Sequence[Region]]:
        """For training: the next of an epoch's batches or `END`, and the shared memory that it lies in."""
        with self._lock:
            self._lending = self._device is None
            try:
                return next(batches, END), self._pool.lent if self._pool else ()
            finally:
                self._lending = False

    def get(self, epoch: int = 0, start: int = 0) -> Iterable[Any]:
        """The batches of an epoch, from number `start` on."""
        if not isinstance(self._served, InOrder):
            make = self._take if self._workers else self._loader.batch
            return Epoch(make, *epoch_range(epoch, start, len(self._loader)))
        epoch_range(epoch, start, 0)
        if not self._workers:
            return self._served.epoch(epoch, start)
        return takewhile(lambda batch: batch is not END, (self._take(epoch, i) for i in count(start)))

    def _unfinished_batch(self, epoch: int, index: int) -> Any:
        if not self._workers:
            return self._loader._unfinished_batch(epoch, index)
        return self._take(epoch, index, finished=self._device is not None)

    def _take(self, epoch: int, index: int, finished: bool = True) -> Any:
        with self._lock:
            try:
                self._pool = self._pool or self._start_pool()
                following = [Key(*each, finished) for each in self._following(epoch, index)]
                return self._pool.take(Key(epoch, index, finished), following, self._lending)
            except BaseException:
                self.close()  # a message may be half read; the next use starts afresh
                raise

    def _following(self, epoch: int, index: int) -> list[tuple[int, int]]:
        ahead = range(index + 1, index + 1 + self._depth)
        if not isinstance(self._loader, Loader):  # it may have a state, which an epoch not asked for changes
            return [(epoch, number) for number in ahead]
        length = len(self._loader)
        return [(epoch + number // length, number % length) for number in ahead]

    def _start_pool(self) -> PrefetchPool:
        host = target = Placement(0, Device(), "", threads=1)
        if self._device is not None:
            # A worker's own GPU is its device 0, whatever it was called in the device list.
            own = isinstance(self._device, Device) and self._device.is_gpu
            (target,) = place([0 if own else self._device], threads=1)
        gpu = GpuUploader(target) if target.device.is_gpu else None
        ipc = self._ipc and gpu is not None
        placements = [replace(target if ipc else host, rank=rank) for rank in range(self._workers)]
        return PrefetchPool(self._served, placements, gpu, ipc)


def is_numbered(loader: Any) -> bool:
    """Whether it is a `Loader`, with or without `prefetch`, whose epochs are just its batches by number."""
    ours = loader._loader if isinstance(loader, Prefetcher) else loader
    own_get = getattr(getattr(loader, "get", None), "__func__", None) in (Loader.get, Prefetcher.get)
    return isinstance(ours, Loader) and own_get


def leaving_augmentation(loader: Any) -> Any:
    """The loader for a reader that can finish an `Unfinished` batch. One that isn't ours stays as it is."""
    return _LeavingAugmentation(loader) if is_numbered(loader) else loader


@dataclass
class _LeavingAugmentation:
    loader: Loader | Prefetcher

    def __len__(self) -> int:
        return len(self.loader)

    def get(self, epoch: int = 0, start: int = 0) -> Epoch:
        return Epoch(self.loader._unfinished_batch, *epoch_range(epoch, start, len(self)))

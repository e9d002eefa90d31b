"""PyTorch's `DataLoader`: its sampler apart from its data set, and the memory that its workers fill."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from gpujobs.loaders.foreign import has_get, parts_of
from gpujobs.nested import leaves
from gpujobs.scheduler.batch_slots import Region, address_of


def is_data_loader(loader: Any) -> bool:
    """Whether it is one, or a subclass that reads as one does."""
    kind = getattr(sys.modules.get("torch.utils.data"), "DataLoader", None)
    if kind is None or not isinstance(loader, kind) or has_get(loader):
        return False
    return all(getattr(type(loader), name) is getattr(kind, name) for name in ("__iter__", "_get_iterator"))


def unpinned(loader: Any) -> Iterator[Any]:
    """Its iterator. Pinning would start CUDA here, and copy each batch into memory that no replica sees."""
    asked, loader.pin_memory = loader.pin_memory, False
    try:
        return iter(loader)
    finally:
        loader.pin_memory = asked


def divided(loader: Any, iterator: Any) -> tuple[Iterator[Any], Callable[[Any], Any]] | None:
    """Each batch's indices and the function that makes it, if the data set is map-style."""
    if isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset):
        return None
    return iterator._sampler_iter, iterator._dataset_fetcher.fetch


def has_own_sampler(loader: Any) -> bool:
    """Whether the order comes from the user's code, which may also change the data set."""
    batches = loader.batch_sampler
    samplers = loader.sampler, batches, getattr(batches, "sampler", None)
    return any(type(each).__module__.partition(".")[0] not in ("torch", "builtins") for each in samplers)


def follows_epochs(dataset: Any) -> bool:
    """Whether it, or a data set within it, has `set_epoch`."""
    return any(hasattr(part, "set_epoch") for part in parts_of(dataset))


def regions_of(batch: Any) -> list[Region]:
    """The shared memory that holds a batch's tensors."""
    regions = []
    for tensor in filter(sys.modules["torch"].is_tensor, leaves(batch)):
        with suppress(RuntimeError, OSError):  # it is sparse, or has no descriptor
            if tensor.is_cpu and (storage := tensor.untyped_storage()).is_shared():
                address = address_of(storage._get_shared_fd())
                regions.append(Region(storage.data_ptr(), storage.nbytes(), address, False, tensor))
    return regions

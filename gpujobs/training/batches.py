"""What a loader yields, brought into one form and cut into pieces."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.grouping import groupby
from gpujobs.kernels.frameworks.keywords import TARGETS, Keywords
from gpujobs.loaders.unfinished import Changes, Unfinished
from gpujobs.nested import leaves, map_leaves, zip_leaves
from gpujobs.scheduler.batch_slots import Region
from gpujobs.training.keyword_batches import KeywordUse, is_keywords, parse_keywords

_WEIGHT_KEYS = ("weight", "weights", "sample_weight", "sample_weights")
_ANY_USE = KeywordUse()
_DROPPED = (
    "the batches' {} is left out of training; if it holds sample weights or targets, "
    "write the loss as loss(output, target, extra)"
)


@dataclass(frozen=True)
class Piece:
    """Consecutive samples of a batch, which go through the model together."""

    index: int
    x: Any
    y: Any
    samples: int
    batch_samples: int
    batch_labels: int
    """The number of target values in the whole batch."""
    extra: Any = None
    keep_outputs: bool = False
    """Whether the caller wants the model's outputs, for the metrics that it computes itself."""
    changes: Changes = ()

    @property
    def share(self) -> float:
        return self.samples / self.batch_samples


@dataclass(frozen=True)
class Batch:
    """`x` and `y` are arrays with a row per sample, or tuples or dicts of such. Keywords are both."""

    x: Any
    y: Any
    samples: int
    number: int = 0
    """The batch's index in its epoch."""
    extra: Any = None
    """The loss's third argument, such as the samples' weights."""
    note: str = ""
    """What the user should know of how it is used."""
    changes: Changes = ()
    """The augmentation that is left for the replicas to apply."""
    regions: Sequence[Region] = ()
    """The shared memory that it lies in, and that nothing changes for as long as its arrays are kept."""
    divisible: bool = True

    def numbers(self) -> list[np.ndarray]:
        """The arrays of the inputs and targets, without those of Python's objects."""
        return [array for array in leaves((self.x, self.y)) if not array.dtype.hasobject]

    def pieces(self, devices: int, microbatch: int | None, least: int = 1) -> list[Piece]:
        """One for each device, or else of `microbatch` samples each. If possible, none has under `least`."""
        rows = range(self.samples)
        if not self.divisible:
            return [self.piece(0, rows)]
        if microbatch is None:
            groups = groupby(rows, max(1, min(devices, self.samples // least)))
        else:
            groups = groupby(rows, microbatch, key="mini")
            if len(groups) > 1 and len(groups[-1]) < least <= microbatch:
                groups[-2:] = [rows[groups[-2].start :]]
        return [self.piece(index, group) for index, group in enumerate(groups)]

    def piece(self, index: int, group: range) -> Piece:
        cut = itemgetter(slice(group.start, group.stop))
        x = map_leaves(cut, self.x)
        y = x if self.y is self.x else map_leaves(cut, self.y)  # one object travels once
        target = self.y.target if isinstance(self.y, Keywords) else self.y
        labels = max(1, int(np.prod(leaves(target)[0].shape)))
        extra = None if self.extra is None else map_leaves(cut, self.extra)
        return Piece(index, x, y, len(group), self.samples, labels, extra, changes=cut(self.changes))


def joined(nests: Sequence[Any]) -> Any:
    """One nest of arrays from those of consecutive pieces."""
    return zip_leaves(np.concatenate, nests)


def as_one(pieces: Sequence[Piece]) -> Piece:
    x, y = joined([(piece.x, piece.y) for piece in pieces])
    extra = None if pieces[0].extra is None else joined([piece.extra for piece in pieces])
    samples, changes = sum(p.samples for p in pieces), [own for p in pieces for own in p.changes]
    return replace(pieces[0], x=x, y=y, extra=extra, samples=samples, changes=changes)


def takes_extra(function: Any) -> bool:
    """Whether a loss or a metric needs a third argument."""
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 3
    return False


def parse(batch: Any, to_host: Callable[[Any], Any], use: KeywordUse = _ANY_USE) -> Batch:
    """Check one of a loader's batches. `to_host` turns the framework's arrays into something that pickles."""
    if isinstance(batch, Unfinished):
        return replace(parse(batch.batch, to_host, use), changes=batch.changes)
    if is_keywords(batch):
        x, samples, uncut = parse_keywords(batch, to_host, use)
        return Batch(x, x, samples, note=_keywords_note(x, uncut if samples > 1 else ""), divisible=not uncut)
    x, y = _inputs_and_targets(batch)
    own_target = y is x
    x = _arrays(x, to_host)
    y = x if own_target else _arrays(y, to_host)
    lengths = [[len(array) for array in leaves(part)] for part in (x, y)]
    if not all(lengths) or len({*lengths[0], *lengths[1]}) > 1:
        inputs, targets = (" and ".join(map(str, part)) or "no" for part in lengths)
        raise InputError(
            f"a batch's x has {inputs} rows and its y has {targets}; give one row per sample in each"
        )
    name, extra = _extra(batch)
    if not use.with_extra:
        return Batch(x, y, lengths[0][0], note=_DROPPED.format(name) if _seems_data(extra, to_host) else "")
    if not name:
        raise InputError(
            "the loss takes three arguments, so a batch must be (x, y, weight) or have a 'weight'"
        )
    extra = _arrays(extra, to_host)
    if any(len(array) != lengths[0][0] for array in leaves(extra)):
        raise InputError(f"a batch's {name} must have one row per sample")
    return Batch(x, y, lengths[0][0], extra=extra)


def _extra(batch: Any) -> tuple[str, Any]:
    if isinstance(batch, Mapping):
        return next(((repr(key), batch[key]) for key in _WEIGHT_KEYS if key in batch), ("", None))
    return ("third item", batch[2]) if isinstance(batch, tuple | list) and len(batch) == 3 else ("", None)


def _seems_data(extra: Any, to_host: Callable[[Any], Any]) -> bool:
    """Whether it holds numbers that are no index, and so may be weights, a mask or further targets."""
    if not hasattr(extra, "shape") and not (
        isinstance(extra, list) and extra and isinstance(extra[0], float)
    ):
        return False
    array = to_host(extra)
    if array.dtype.kind in "iu" and array.ndim == 1:
        return len(array) >= 4 and 2 * len(np.unique(array)) <= len(array)
    return bool(array.ndim) and array.dtype.kind in "biuf"


def parse_whole(batch: Any, to_host: Callable[[Any], Any]) -> Batch:
    """A batch that is not divided into inputs and targets: an array, or a tuple or dict of them."""
    whole = _arrays(batch, to_host)
    lengths = [len(array) for array in leaves(whole)]
    if len(set(lengths)) != 1:
        raise InputError(f"a batch's arrays have {lengths} rows; give one row per sample in each")
    return Batch(whole, whole, lengths[0])


def _keywords_note(keywords: Keywords, uncut: str) -> str:
    if uncut:
        return f"{uncut!r} has no row for each sample, so a batch that has it runs whole on one device"
    names = ", ".join(repr(key) for key in keywords.withheld if key not in TARGETS)
    return names and f"the model takes no {names}, which only the loss and the metrics get"


def conformed(batch: Batch, template: Batch) -> Batch:
    """The batch in the template's types. It must have the template's form, and no more rows."""
    if batch.samples > template.samples:
        raise InputError(
            f"a batch has {batch.samples} rows, but the template has room for {template.samples}"
        )
    if isinstance(batch.x, Keywords) and isinstance(template.x, Keywords):
        return batch  # texts are padded to their batch's longest
    x = _like(batch.x, template.x)
    own_target = batch.y is batch.x and template.y is template.x
    if not own_target and (batch.y is batch.x or template.y is template.x):
        raise InputError("a batch must have targets if the template has, and none if it hasn't")
    return Batch(x, x if own_target else _like(batch.y, template.y), batch.samples, extra=batch.extra)


def _like(part: Any, wanted: Any) -> Any:
    if type(part) is type(wanted) and isinstance(part, dict) and part.keys() == wanted.keys():
        return {key: _like(part[key], wanted[key]) for key in wanted}
    if type(part) is type(wanted) and isinstance(part, tuple) and len(part) == len(wanted):
        return tuple(map(_like, part, wanted))
    arrays = isinstance(part, np.ndarray) and isinstance(wanted, np.ndarray)
    if arrays and part.shape[1:] == wanted.shape[1:] and np.can_cast(part.dtype, wanted.dtype, "same_kind"):
        return part.astype(wanted.dtype, copy=False)
    raise InputError(f"a batch has {_described(part)} where the template has {_described(wanted)}")


def _described(part: Any) -> str:
    if isinstance(part, np.ndarray):
        return f"{part.dtype} samples of shape {part.shape[1:]}"
    return f"the keys {list(part)}" if isinstance(part, dict) else f"{len(part)} arrays"


def _inputs_and_targets(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        return batch["image"], batch.get("label", batch["image"])
    if not isinstance(batch, tuple | list):
        return batch, batch
    if len(batch) not in (1, 2, 3):
        raise InputError(f"a batch must be (x, y), (x, y, index), a dict or x, not {len(batch)} items")
    return batch[0], batch[min(1, len(batch) - 1)]


def _arrays(part: Any, to_host: Callable[[Any], Any]) -> Any:
    if isinstance(part, Mapping):
        return {key: _arrays(value, to_host) for key, value in part.items()}
    if isinstance(part, tuple | list) and part and not np.isscalar(part[0]) and not isinstance(part[0], list):
        return tuple(_arrays(value, to_host) for value in part)
    try:
        array = to_host(part)
    except ValueError:
        raise InputError("the samples of a batch must have one shape; crop or pad them") from None
    if isinstance(array, np.ndarray) and (array.dtype.kind not in "biufc" or not array.ndim):
        found = f"{array.dtype} values" if array.ndim else f"a single {type(part).__name__}"
        raise InputError(f"a batch must hold arrays of numbers with one row per sample, not {found}")
    return array

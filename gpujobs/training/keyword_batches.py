"""Checks a dict that is to be passed as keywords, and finds which of its entries have a row per sample."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.keywords import TARGETS, Keywords
from gpujobs.nested import leaves, map_leaves


@dataclass(frozen=True)
class KeywordUse:
    """Who takes a batch's entries."""

    by_model: frozenset[str] | None = None
    """None if it takes any."""
    has_loss: bool = False
    with_extra: bool = False
    """Whether the loss or a metric takes the whole batch as a third argument."""

    def withheld(self, keys: list[str]) -> tuple[str, ...]:
        """The keys that only the loss or a metric takes. One that nothing takes is refused."""
        if self.by_model is None:
            return ()
        left = tuple(key for key in keys if key not in self.by_model)
        target = [key for key in TARGETS if key in keys][:1]
        all_reach_loss = self.with_extra or (self.has_loss and not target)
        unused = [key for key in left if not (all_reach_loss or (self.has_loss and key in target))]
        if unused or len(left) == len(keys):
            raise InputError(
                f"a batch with the keys {keys} is passed as keywords, but the model takes no "
                f"{(unused or left)[0]!r}; leave that out or, for model(image), give the keys 'image' and "
                "'label': its targets must be under 'label'"
            )
        return left


def is_keywords(batch: Any) -> bool:
    return isinstance(batch, Mapping) and not ("image" in batch and ("label" in batch or len(batch) == 1))


def keywords_of(model: Any) -> frozenset[str] | None:
    """The names of its arguments, or None if it takes any."""
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            return frozenset(
                p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
            )
    return None


def parse_keywords(
    batch: Mapping[str, Any], to_host: Callable[[Any], Any], use: KeywordUse
) -> tuple[Keywords, int, str]:
    """The keywords, the number of samples, and the key of an entry that keeps them from being cut apart."""
    withheld = use.withheld(list(batch))
    found: dict[str, set[Any]] = {key: set() for key in batch}
    entries = {key: _on_host(value, to_host, found[key]) for key, value in batch.items()}
    types = {key: each.pop() for key, each in found.items() if len(each) == 1}
    lengths = Counter(len(value) for value in entries.values() if _has_axis(value))
    if not lengths:
        raise InputError(
            f"a batch with the keys {list(batch)} holds no array with a row per sample; "
            "have the tokenizer or the collate_fn pad the samples and return tensors"
        )
    samples = lengths.most_common(1)[0][0]
    rows, common, uncut = {}, {}, ""
    for key, value in entries.items():
        parts = leaves(value)
        listed = isinstance(value, list | tuple) and len(value) == samples
        stacked = bool(parts) and all(_has_axis(part) and len(part) == samples for part in parts)
        if listed != stacked:  # if it is both, either axis may be the samples'
            rows[key] = np.fromiter(value, object, samples) if listed else value
        else:
            common[key] = value
            # Such as the patches of all the samples' images, of which nothing tells whose they are.
            if (parts and isinstance(value, list)) or not all(map(_is_setting, parts)):
                uncut = uncut or key
    # Numbers first, since the first array stands for the batch's length and type.
    ordered = sorted(rows.items(), key=lambda item: leaves(item[1])[0].dtype.hasobject)
    return Keywords(ordered, common, withheld, types), samples, uncut


def filling(x: Any) -> tuple[float, ...]:
    """For each of the masks and the labels among keywords: the share that is padding, or ignored."""
    keys = [key for key in x if "mask" in key or key in TARGETS] if isinstance(x, Keywords) else []
    arrays = ((key, array) for key in keys for array in leaves(x[key]) if array.ndim > 1 and array.size)
    return tuple(float((array == (-100 if key in TARGETS else 0)).mean()) for key, array in arrays)


def _on_host(value: Any, to_host: Callable[[Any], Any], types: set[Any]) -> Any:
    """Adds the framework's own floating-point types among it to `types`."""
    if isinstance(value, Mapping):
        return {key: _on_host(part, to_host, types) for key, part in value.items()}

    def convert(leaf: Any) -> Any:
        if not hasattr(leaf, "shape") or isinstance(leaf, np.generic):
            return leaf
        array = to_host(leaf)
        if array.dtype.kind == "f" and not isinstance(leaf.dtype, np.dtype):
            types.add(leaf.dtype)
        return array if array.dtype.kind in "biufc" else array.tolist()

    return map_leaves(convert, value)


def _has_axis(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0


def _is_setting(leaf: Any) -> bool:
    return leaf is None or np.isscalar(leaf) or (isinstance(leaf, np.ndarray) and not leaf.ndim)

"""Finds a network's weights among all that a trainer saved: under any key, behind any prefix."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpujobs.errors import InputError

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
"""What DDP, AveragedModel, torch.compile and the like put into a name, at whatever depth they wrap."""
_USUAL = ("state_dict", "model_state_dict", "model", "network_weights")
"""The keys under which trainers keep the set that they load themselves."""
_CHOOSE = "choose one with --weights-key, or Model(weights_key=...)"
Parts = tuple[str, ...]


@dataclass(frozen=True)
class Slot:
    """One of a network's arrays. It has several names where layers share it."""

    names: Sequence[str]
    shape: tuple[int, ...] | None
    """None where it isn't known yet, or the value is no array."""
    needed: bool = True
    learnt: bool = True
    """False for a buffer, which moving averages often leave out."""


@dataclass(frozen=True)
class _WeightSet:
    label: str
    """The keys that lead to it, each before a slash, and then the prefix of its names."""
    values: dict[str, Any]
    """By the network's names."""
    missing: list[str]
    misshapen: list[str]
    unused: dict[str, Any]
    """The other arrays behind its prefix."""

    @property
    def fits(self) -> bool:
        return not (self.missing or self.misshapen)


def choose_weights(
    slots: Sequence[Slot], saved: Mapping[str, Any], key: str | None, notes: list[str] | None = None
) -> dict[str, Any]:
    """The one set that fits the network, or the one that `key` names, by the network's own names.

    Of several, the trainer's own is taken if there are `notes` in which to name the others.
    """
    found = _mappings(saved, "", [slot for slot in slots if slot.learnt])
    sets = _with_buffers([each for path, entries in found for each in _sets_in(entries, path, slots)], slots)
    fitting = [each for each in sets if each.fits]
    if key is not None:
        sets = _named(sets, key, fitting)
    candidates = [each for each in sets if each.fits and not _is_layer(each, sets)]
    distinct = _distinct(candidates, slots)
    if len(distinct) > 1:
        several = f"the weights hold {len(distinct)} sets that fit: {_listed(distinct)}"
        if notes is None or key is not None or len(distinct := _usual(candidates, slots)) > 1:
            raise InputError(f"{several}; {_CHOOSE}")
        notes.append(f"{several}. {distinct[0].label!r} is used; {_CHOOSE}")
    best = distinct[0] if distinct else min(sets, key=_distance)
    others = {id(value) for each in fitting for value in each.values.values()}
    unused = [name for name, value in best.unused.items() if id(value) not in others]
    problems = [*best.missing, *(f"{name} is not in the model" for name in unused), *best.misshapen]
    if problems or not distinct:
        more = f" (and {len(problems) - 3} more)" if len(problems) > 3 else ""
        cause = "; ".join(problems[:3]) or f"{best.label} is one layer of a larger network; {_CHOOSE}"
        raise InputError(f"the weights don't fit the model: {cause}{more}")
    return best.values


def _distinct(sets: list[_WeightSet], slots: Sequence[Slot]) -> list[_WeightSet]:
    distinct: list[_WeightSet] = []
    for each in sorted(sets, key=lambda each: len(each.unused)):
        if not any(_same(each, other, slots) for other in distinct):
            distinct.append(each)
    return distinct


def _usual(sets: list[_WeightSet], slots: Sequence[Slot]) -> list[_WeightSet]:
    """The distinct ones under the first of the usual keys that has any, or else among all."""
    groups = ([each for each in sets if each.label.partition("/")[0] == key] for key in _USUAL)
    return _distinct(next(filter(None, groups), sets), slots)


def _with_buffers(sets: list[_WeightSet], slots: Sequence[Slot]) -> list[_WeightSet]:
    """A set of parameters alone takes the network's buffers, as when an average is copied into it."""
    learnt = {name for slot in slots if slot.learnt for name in slot.names}
    whole = _usual([each for each in sets if each.fits], slots)
    return [
        replace(each, values=whole[0].values | each.values, missing=[])
        if len(whole) == 1 and learnt and learnt == each.values.keys()
        else each
        for each in sets
    ]


def _mappings(saved: Any, path: str, learnt: Sequence[Slot]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each mapping in a checkpoint, with its path. torch_ema and others list the parameters without names."""
    if isinstance(saved, Mapping):
        yield path, {name: value for name, value in saved.items() if isinstance(name, str)}
    elif [getattr(value, "shape", False) for value in saved] == [slot.shape for slot in learnt]:
        yield path, {slot.names[0]: value for slot, value in zip(learnt, saved, strict=True)}
    for name, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
        if isinstance(value, Mapping | list | tuple) and path.count("/") < 8:  # a pickle may hold a cycle
            yield from _mappings(value, f"{path}{name}/", learnt)


def _sets_in(entries: dict[str, Any], path: str, slots: Sequence[Slot]) -> Iterator[_WeightSet]:
    """One for each prefix that stands before the network's first name, and one for no prefix."""
    needed = sorted((slot for slot in slots if slot.needed), key=lambda slot: not slot.learnt)
    anchors = {_plain(name) for slot in needed[:1] for name in slot.names}
    prefixes = [""] if not path or any(hasattr(value, "shape") for value in entries.values()) else []
    for name in entries:
        ends = (separator.end() for separator in re.finditer("[./]", name))
        prefixes += [name[:end] for end in ends if _plain(name[end:]) in anchors]
    for prefix in dict.fromkeys(prefixes):
        behind = {name.removeprefix(prefix): entries[name] for name in entries if name.startswith(prefix)}
        yield _matched(behind, (path + prefix).removesuffix("/") or "/", slots)


def _matched(entries: dict[str, Any], label: str, slots: Sequence[Slot]) -> _WeightSet:
    """A name is matched as it stands, or else without wrappers if that leaves no doubt."""
    own = [name for slot in slots for name in slot.names]
    found = {name: name for name in own if name in entries}
    wanted, offered = _by_plain_name(own, found), _by_plain_name(list(entries), found)
    found |= {names[0]: offered[at][0] for at, names in wanted.items() if len(names) == len(offered[at]) == 1}
    values, missing, misshapen = {}, [], []
    for slot in slots:
        if not (present := [found[name] for name in slot.names if name in found]):
            missing += [f"{slot.names[0]} is missing"] * slot.needed
            continue
        for name in slot.names:  # safetensors keeps only one name of a shared array
            value = values[name] = entries[found.get(name, present[0])]
            if slot.shape is not None and not hasattr(value, "shape"):
                misshapen.append(f"{name} is a {type(value).__name__}, not a tensor")
            elif slot.shape is not None and tuple(value.shape) != slot.shape:
                misshapen.append(f"{name} has shape {tuple(value.shape)}, not {slot.shape}")
    used = {*found.values(), *(name for name in entries if name.endswith("n_averaged"))}  # a count of updates
    unused = {name: value for name, value in entries.items() if name not in used and hasattr(value, "shape")}
    return _WeightSet(label, values, missing, misshapen, unused)


def _by_plain_name(names: Sequence[str], taken: Mapping[str, str]) -> dict[Parts, list[str]]:
    groups = defaultdict(list)
    for name in names:
        if name not in taken:
            groups[_plain(name)].append(name)
    return groups


def _parts(name: str) -> Parts:
    return tuple(filter(None, re.split("[./]", name)))


def _plain(name: str) -> Parts:
    return tuple(part for part in _parts(name) if part not in _WRAPPERS)


def _named(sets: list[_WeightSet], key: str, fitting: list[_WeightSet]) -> list[_WeightSet]:
    """Those with that label or, if none of them is whole, those whose label holds it as whole words."""
    exact = [each for each in sets if _parts(each.label) == _parts(key)]
    within = [
        each for each in sets if "/".join(("", *_parts(key), "")) in f"/{'/'.join(_parts(each.label))}/"
    ]
    if any(not each.missing for each in exact):
        return exact
    if not (exact or within):
        has = f"those that fit are {_listed(fitting)}" if fitting else "none of their sets fits the model"
        raise InputError(f"the weights hold no set {key!r} for this model; {has}")
    return within or exact


def _is_layer(one: _WeightSet, sets: list[_WeightSet]) -> bool:
    """A network of one layer would otherwise take whichever layer of a longer one has its shape."""
    numbered = one.label.endswith(".") and one.label[:-1].rpartition("/")[2].rpartition(".")[2].isdigit()
    return numbered and any(other.misshapen and not other.missing for other in sets)


def _distance(one: _WeightSet) -> tuple[int, ...]:
    return len(one.missing), len(one.misshapen), -len(one.unused)


def _same(one: _WeightSet, other: _WeightSet, slots: Sequence[Slot]) -> bool:
    pairs = ((one.values[slot.names[0]], other.values[slot.names[0]]) for slot in slots if slot.needed)
    arrays = ((a, b) for a, b in pairs if a is not b and hasattr(a, "shape"))
    return all(type(a) is type(b) and a.shape == b.shape and bool((a == b).all()) for a, b in arrays)


def _listed(sets: list[_WeightSet]) -> str:
    return ", ".join(sorted(repr(each.label) for each in sets))

"""Reading a normalisation as people write it: in Python, after `--normalize` and in `model.json`."""

import difflib
import math
import re
import unicodedata
from dataclasses import fields
from typing import Any

from gpujobs.errors import InputError
from gpujobs.loaders.volumes import intensity
from gpujobs.loaders.volumes.intensity import Normalization, Over, Step

Checked = str | tuple[float, float] | Normalization
STEPS: tuple[type[Step], ...] = (
    intensity.ZScore,
    intensity.FixedZScore,
    intensity.MinMax,
    intensity.Percentiles,
    intensity.Range,
    intensity.Clip,
    intensity.ClipPercentiles,
    intensity.Linear,
    intensity.Threshold,
    intensity.Resample,
)
_NAMES = tuple(dict.fromkeys(kind.NAME for kind in STEPS))
_OPTIONS = ("nonzero", "body", "per slice", "joint", "clipped", "epsilon")
_SPELLINGS = {
    r"z[-_ ]?score": "zscore",
    r"min[-_ ]?max": "minmax",
    r"non[-_ ]?zero": "nonzero",
    r"clip[-_ ]+percentiles?": "clip_percentiles",
    r"percentile": "percentiles",
    r"(per[-_ ]?)?slices?|slice[-_ ]?wise": "per_slice",
    r"eps": "epsilon",
    r"padding": "pad",
    r"then": ",",
}
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|(?:inf(?:inity)?|nan)(?![a-z]))"
_TOKEN = re.compile(rf"{_NUMBER}(?![\d.])|[a-z_]+|[^\s,:=%()\[\]'\"]+?(?=[\s,]|$)")


def checked_normalization(value: Any) -> Checked:
    """One plain step for all channels keeps its short form: "zscore", "minmax", "none" or `(low, high)`."""
    if isinstance(value, Normalization):
        return value
    if isinstance(value, str):
        return _shortened(_parsed(value))
    if (pair := _pair(value)) is not None:
        if not (pair[0] < pair[1] and math.isfinite(pair[1] - pair[0])):
            raise InputError(
                f"normalize needs finite intensities with low below high, not ({pair[0]:g}, {pair[1]:g})"
            )
        return pair
    items = list(value) if isinstance(value, list | tuple) else []
    if items and all(isinstance(item, list | tuple) for item in items):
        return checked_normalization("; ".join(map(_text_of, items)))
    if len(items) == 1 and isinstance(items[0], str):
        return checked_normalization(items[0])
    if any(isinstance(item, str) for item in items):
        texts = [_text_of([item]) for item in items]
        raise InputError(
            f"normalize={value!r} may be steps or channels; write {', '.join(texts)!r} for one step after "
            f"another, or {'; '.join(texts)!r} for one channel after another"
        )
    raise InputError(
        f"normalize must be zscore, minmax, other steps or intensities (low, high), not {value!r}"
    )


def stored_form(normalize: Checked | None) -> str | tuple[float, float] | None:
    """What JSON can hold, and `checked_normalization` reads back."""
    return str(normalize) if isinstance(normalize, Normalization) else normalize


def _pair(value: Any) -> tuple[float, float] | None:
    if isinstance(value, str | dict | set):
        return None
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        return None
    return low, high


def _text_of(steps: Any) -> str:
    """Of one channel's list."""
    items = [steps] if _pair(steps) else steps
    texts = ("range {!r} {!r}".format(*pair) if (pair := _pair(item)) else str(item) for item in items)
    return ", ".join(texts) or "none"


def _shortened(normalization: Normalization) -> Checked:
    if normalization.padding == "zeros" and len(normalization.channels) == 1:
        match normalization.channels[0]:
            case (intensity.Range(low, high),):
                return low, high
        if str(normalization) in ("zscore", "minmax", "none"):
            return str(normalization)
    return normalization


def _parsed(given: str) -> Normalization:
    text = " ".join(unicodedata.normalize("NFKC", given).lower().split())
    text = re.sub("[\u2018\u2019\u201c\u201d\ufeff\u200b]", "", re.sub("[\u2010-\u2015\u2212]", "-", text))
    for spelling, word in _SPELLINGS.items():
        text = re.sub(rf"(?<![a-z_])(?:{spelling})(?![a-z_])", word, text)
    text = re.sub(r"(?<=\d)_(?=\d)", "", text)
    if re.search(rf"zscore ?, ?{_NUMBER}", text):
        raise InputError(f"normalize needs 'zscore MEAN STD' or 'zscore, range LOW HIGH', not {given!r}")
    paddings = set(re.findall(padding := r"\bpad[ :=]+([a-z]+)", text))
    if len(paddings) > 1:
        raise InputError(f"normalize has one padding for all channels, not {given!r}")
    channels = re.split(r"[;/|]", re.sub(padding, "", text).strip(";, ") or "none" * len(paddings))
    if not all(map(_TOKEN.search, channels)):
        raise InputError(
            f"normalize has no step for a channel in {given!r}; write none to leave one as it is"
        )
    return Normalization(tuple(_steps(each, given) for each in channels), *paddings)


def _steps(text: str, given: str) -> tuple[Step, ...]:
    """A step's name begins it, so commas are only for the reader."""
    phrases: list[list[str]] = []
    for token in _TOKEN.findall(text):
        word = token.replace("_", " ")
        is_limit = bool(phrases) and phrases[-1][0] == "clip" and len(phrases[-1]) < 3
        if word in _NAMES or (word == "none" and not is_limit):
            phrases.append([word])
        elif not (word == "none" or word in _OPTIONS or re.fullmatch(_NUMBER, word)):
            raise _unknown(word, given)
        elif phrases:
            phrases[-1].append(word)
        else:
            phrases.append(["range", word] if word not in _OPTIONS else [word])
    return tuple(_step(phrase[0], phrase[1:], given) for phrase in phrases if phrase != ["none"])


def _unknown(word: str, given: str) -> InputError:
    near = difflib.get_close_matches(word, (*_NAMES, *_OPTIONS), 1)
    return InputError(
        f"normalize must be one of {', '.join(_NAMES)}, none or intensities (low, high), or a list of such "
        f"steps; {word!r} in {given!r} is unknown" + (f". Did you mean {near[0]}?" if near else "")
    )


def _step(name: str, words: list[str], given: str) -> Step:
    if name not in _NAMES:
        raise InputError(f"normalize needs a step before its options, as in 'zscore nonzero', not {given!r}")
    options: dict[str, Any] = {}
    if "epsilon" in words[:-1] and re.fullmatch(_NUMBER, words[(place := words.index("epsilon")) + 1]):
        options["epsilon"], words = float(words[place + 1]), words[:place] + words[place + 2 :]
    numbers = [None if word == "none" else float(word) for word in words if word not in _OPTIONS]
    if name == "clip" and len(numbers) == 2:
        numbers = [None if n == end else n for n, end in zip(numbers, (-math.inf, math.inf), strict=True)]
    kinds = [kind for kind in STEPS if name == kind.NAME]
    kind = next((kind for kind in kinds if len(kind.numbers()) == len(numbers)), None)
    if kind is None or "epsilon" in words or {"nonzero", "body"} <= set(words):
        raise _misused(name, kinds, given)
    if {"nonzero", "body", "per slice", "joint"} & set(words):
        voxels = next((word for word in words if word in intensity.VOXELS), "all")
        options["over"] = Over(voxels, "per slice" in words, "joint" in words)
    if "clipped" in words:
        options["clip"] = options.pop("over", Over()) if kind is intensity.Resample else True
    if options.keys() - {each.name for each in fields(kind)}:
        raise _misused(name, kinds, given)
    return kind(*numbers, **options)


def _misused(name: str, kinds: list[type[Step]], given: str) -> InputError:
    options = {"clip": "[clipped]", "over": "[nonzero | body] [per slice] [joint]", "epsilon": "[epsilon E]"}
    forms = (" ".join([name, *(options.get(f.name, f.name.upper()) for f in fields(kind))]) for kind in kinds)
    hint = "; write decimals with a point" if re.search(r"\d,\d", given) else ""
    hint += "; after percentiles, the word is 'clipped'" * (name == "clip" and "percentile" in given.lower())
    return InputError(f"normalize must be written as {' or '.join(map(repr, forms))}, not {given!r}{hint}")

"""Training checkpoints on disk: one `.npz` each, with no pickles in it.

`weights/KEY` are the model's arrays. `index` is UTF-8 JSON that holds the format version and everything
else, and refers to the arrays within that as `state/0`, `state/1` and so on. In version 2, `base` in
the index names the frozen weights that are left out. A `frozen.npz` beside it may hold those.
"""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.log.files import atomic_file
from gpujobs.log.stored import NewerFormatError, check_format

FORMAT = 2
LAST, BEST, FROZEN = "last.npz", "best.npz", "frozen.npz"
_WEIGHTS = "weights/"


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, np.ndarray]
    """By the keys of PyTorch's `state_dict` or Chainer's `save_npz`."""
    state: dict[str, Any]
    """Arrays, numbers, text and None, in dicts, lists and tuples."""
    base: dict[str, str] = field(default_factory=dict)
    """A digest of each weight that is left out, since it is as the script made it."""


class PartialWeights(dict[str, np.ndarray]):
    """Weights that make a model only together with those of their `base`."""

    base: dict[str, str]


def other_base(stored: dict[str, str], found: dict[str, str]) -> str:
    """Says which of the weights that were left out a model lacks, if any."""
    if not (keys := [key for key in stored if found.get(key) != stored[key]]):
        return ""
    more = f", as do {len(keys) - 1} more" if len(keys) > 1 else ""
    return f"{keys[0]} {'differs' if keys[0] in found else 'is missing'}{more}"


def epoch_name(epochs_done: int) -> str:
    return f"epoch-{epochs_done:04}.npz"


def checkpoint_files(run_dir: Path) -> list[Path]:
    named = [run_dir / LAST, run_dir / BEST, *sorted(run_dir.glob("epoch-[0-9]*.npz"))]
    return [path for path in named if path.is_file()]


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    arrays: dict[str, Any] = {}
    version = {"format": 2, "base": checkpoint.base} if checkpoint.base else {"format": 1}
    index = json.dumps(version | {"state": _encode(checkpoint.state, arrays)})
    arrays |= {_WEIGHTS + key: array for key, array in checkpoint.weights.items()}
    with atomic_file(path, durable=True) as file:
        np.savez(file, index=np.frombuffer(index.encode(), np.uint8), **arrays)


def read_checkpoint(path: Path) -> Checkpoint:
    with _opened(path) as (archive, index):
        return Checkpoint(_weights(archive), _decode(index["state"], archive), index.get("base", {}))


def weights_file(run_dir: Path) -> Path:
    """The checkpoint that inference takes from a run: its best if it was validated, else its last."""
    for name in (BEST, LAST):
        if (run_dir / name).is_file():
            return run_dir / name
    raise InputError(f"{run_dir} holds no checkpoint; give the run directory of a training run")


def read_weights(run_dir: Path) -> dict[str, np.ndarray]:
    """The model's arrays from `weights_file(run_dir)`."""
    with _opened(path := weights_file(run_dir)) as (archive, index):
        progress = dict(index["state"]["dict"]).get("standing")  # the stored name for the run's progress
        if progress and dict(progress["dict"])["step"] == 0:
            raise InputError(f"the run in {run_dir} has saved no trained weights yet; let it go on")
        return _on_base(path, archive, index) if "base" in index else _weights(archive)


def read_partial_weights(path: Path) -> dict[str, np.ndarray] | None:
    """None for any `.npz` but a checkpoint that leaves weights out."""
    try:
        with _opened(path) as (archive, index):
            return _on_base(path, archive, index) if "base" in index else None
    except NewerFormatError:
        raise
    except (InputError, TypeError):
        return None


def _on_base(path: Path, archive: Any, index: dict[str, Any]) -> dict[str, np.ndarray]:
    if path.with_name(FROZEN).is_file():
        frozen = read_checkpoint(path.with_name(FROZEN))
        if not other_base(index["base"], frozen.state["digests"]):
            return frozen.weights | _weights(archive)
    weights = PartialWeights(_weights(archive))
    weights.base = index["base"]
    return weights


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            index = json.loads(archive["index"].tobytes())
            check_format(index["format"], FORMAT, path)
            yield archive, index
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged or is no checkpoint ({error}); restore or remove it") from None


def _weights(archive: Any) -> dict[str, np.ndarray]:
    return {name.removeprefix(_WEIGHTS): archive[name] for name in archive if name.startswith(_WEIGHTS)}


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    """A JSON value in which every object has one key, which names a type that JSON lacks."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays[name := f"state/{len(arrays)}"] = value
        return {"array": name}
    if isinstance(value, dict):
        return {"dict": [[_encode(key, arrays), _encode(item, arrays)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    raise InputError(f"a checkpoint can hold arrays, numbers and text, but not a {type(value).__name__}")


def _decode(value: Any, archive: Any) -> Any:
    match value:
        case {"array": name}:
            return archive[name]
        case {"dict": pairs}:
            return {_decode(key, archive): _decode(item, archive) for key, item in pairs}
        case {"tuple": items}:
            return tuple(_decode(items, archive))
        case list():
            return [_decode(item, archive) for item in value]
    return value

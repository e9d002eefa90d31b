"""The model's folder: `training.json` holds what a continued run must keep, and `scores.json` the result."""

import hashlib
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpujobs.autotrain.dataset import BatchChoices, HeldOutScores
from gpujobs.autotrain.options import TrainOptions, flag
from gpujobs.errors import InputError
from gpujobs.kernels.sources.trained_folder import CHOICES, Description, read_description, write_description
from gpujobs.log.checkpoint import checkpoint_files
from gpujobs.log.files import read_json, write_json
from gpujobs.log.rundir import open_run
from gpujobs.log.stored import NewerFormatError, check_format, read_record
from gpujobs.training.metrics import for_json
from gpujobs.training.run_files import RunFiles

FORMAT = 1
SCORES = "scores.json"
_WAYS_OUT = "choose another -o, or add --fresh, which deletes its checkpoints"


@dataclass(frozen=True)
class Choices:
    description: Description
    batching: BatchChoices
    threads: int


def stored_choices(options: TrainOptions) -> Choices | None:
    """The choices of the run that this one continues. Another run's checkpoints are an error."""
    folder = options.out
    if not (folder / CHOICES).exists() and folder.is_dir():
        read_description(folder)  # refuses another program's model.json
    if options.fresh or not checkpoint_files(folder):
        return None
    if not (folder / CHOICES).exists() or (description := read_description(folder)) is None:
        raise InputError(f"{folder} holds a run that gpujobs train didn't start; {_WAYS_OUT}")
    _, fixed, batching, threads = _read_choices(folder)
    for name, value in options.fixed().items():
        if (earlier := fixed.get(name)) != value:
            raise InputError(f"{folder} was started {_spelt(name, earlier)}; repeat that, {_WAYS_OUT}")
    if description.builtin != (options.model is None):
        raise InputError(f"{folder} was started with{'out' * description.builtin} --model; {_WAYS_OUT}")
    return Choices(description, batching, threads)


def check_same_data(folder: Path, digest: str) -> None:
    if _read_choices(folder)[0] != _short(digest):
        raise InputError(f"{folder} was trained on other images or labels; {_WAYS_OUT}")


def begin(options: TrainOptions, digest: str, choices: Choices) -> None:
    """Old weights go first, so that they are never found beside a new description."""
    with open_run(options.out, "training") as run:
        RunFiles(run).clear()
        (run.path / SCORES).unlink(missing_ok=True)
        stored = {"data": _short(digest), "options": options.fixed(), "feeding": asdict(choices.batching)}
        write_json(run.path / CHOICES, {"format": FORMAT, **stored, "threads": choices.threads}, durable=True)
        write_description(run.path, choices.description)


def link_from(log_dir: Path, folder: Path) -> None:
    """So that `gpujobs status` and `report` find the run. Training goes on where that can't be done."""
    target = folder.resolve()
    with suppress(OSError):
        if not (target.is_relative_to(log_dir.resolve()) or log_dir.resolve().is_relative_to(target)):
            log_dir.mkdir(parents=True, exist_ok=True)
            (log_dir / f"train-{target.name[:60]}-{_short(str(target))[:6]}").symlink_to(target)


def write_scores(folder: Path, scores: HeldOutScores) -> None:
    write_json(folder / SCORES, for_json({"format": FORMAT, **asdict(scores), "mean": scores.mean}))


def _read_choices(folder: Path) -> tuple[str, dict[str, Any], BatchChoices, int]:
    try:
        stored: Any = read_json(folder / CHOICES)
        check_format(stored["format"], FORMAT, folder)
        batching = read_record(BatchChoices, stored["feeding"])
        return stored["data"], dict(stored["options"]), batching, stored["threads"]
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder / CHOICES} is damaged; restore it, {_WAYS_OUT}") from None


def _short(digest: str) -> str:
    return hashlib.sha256(os.fsencode(digest)).hexdigest()[:32]


def _spelt(name: str, value: Any) -> str:
    if value is None:
        return f"without {flag(name)}"
    if isinstance(value, bool):
        return f"with {flag(name if value else f'no_{name}')}"
    return f"with {flag(name)} {' '.join(map(str, value)) if isinstance(value, list) else value}"

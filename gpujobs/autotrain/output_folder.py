"""The model's folder: `training.json` holds what a continued run must keep, and `scores.json` the result."""

import hashlib
import math
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpujobs.autotrain.dataset import BatchChoices, Scores
from gpujobs.autotrain.options import TrainOptions, flag
from gpujobs.errors import InputError
from gpujobs.kernels.sources.trained_folder import Description, read_description, write_description
from gpujobs.log.checkpoint import checkpoint_files
from gpujobs.log.files import read_json, write_json
from gpujobs.log.rundir import open_run
from gpujobs.log.stored import NewerFormatError, check_format, read_record
from gpujobs.training.run_files import RunFiles

FORMAT = 1
CHOICES, SCORES = "training.json", "scores.json"
_WAYS_OUT = "choose another -o, or add --fresh, which deletes its checkpoints"


@dataclass(frozen=True)
class Chosen:
    description: Description
    feeding: BatchChoices
    threads: int


def recall(request: TrainOptions, digest: str) -> Chosen | None:
    """The choices of the run that this one continues. Another run's checkpoints are an error."""
    folder = request.out
    if not (folder / CHOICES).exists() and folder.is_dir():
        read_description(folder)  # refuses another program's model.json
    if request.fresh or not checkpoint_files(folder):
        return None
    stored, description = _read_choices(folder), read_description(folder)
    if stored is None or description is None:
        raise InputError(f"{folder} holds a run that gpujobs train didn't start; {_WAYS_OUT}")
    data, options, feeding, threads = stored
    for name, value in request.lasting().items():
        if (earlier := options.get(name)) != value:
            raise InputError(f"{folder} was started {_spelt(name, earlier)}; repeat that, {_WAYS_OUT}")
    if description.builtin != (request.model is None):
        raise InputError(f"{folder} was started with{'out' * description.builtin} --model; {_WAYS_OUT}")
    if data != _short(digest):
        raise InputError(f"{folder} was trained on other images or labels; {_WAYS_OUT}")
    return Chosen(description, feeding, threads)


def begin(request: TrainOptions, digest: str, chosen: Chosen) -> None:
    """Old weights go first, so that they never stand beside a new description."""
    with open_run(request.out, "training") as run:
        RunFiles(run).clear()
        (run.path / SCORES).unlink(missing_ok=True)
        choices = {"data": _short(digest), "options": request.lasting(), "feeding": asdict(chosen.feeding)}
        write_json(run.path / CHOICES, {"format": FORMAT, **choices, "threads": chosen.threads}, durable=True)
        write_description(run.path, chosen.description)


def link_from(log_dir: Path, folder: Path) -> None:
    """So that `gpujobs status` and `report` find the run. Training goes on where that can't be done."""
    target = folder.resolve()
    with suppress(OSError):
        if not (target.is_relative_to(log_dir.resolve()) or log_dir.resolve().is_relative_to(target)):
            log_dir.mkdir(parents=True, exist_ok=True)
            (log_dir / f"train-{target.name[:60]}-{_short(str(target))[:6]}").symlink_to(target)


def write_scores(folder: Path, scores: Scores) -> None:
    def plain(value: float) -> float | None:
        return None if math.isnan(value) else value

    by_class = {name: plain(value) for name, value in scores.by_class.items()}
    mean = plain(scores.mean)
    write_json(folder / SCORES, {"format": FORMAT, **asdict(scores), "by_class": by_class, "mean": mean})


def _read_choices(folder: Path) -> tuple[str, dict[str, Any], BatchChoices, int] | None:
    try:
        if (stored := read_json(folder / CHOICES)) is None:
            return None
        check_format(stored["format"], FORMAT, folder)
        feeding = read_record(BatchChoices, stored["feeding"])
        return stored["data"], dict(stored["options"]), feeding, stored["threads"]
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

"""Which folder is a result folder, and which of its checkpoints count."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from gpujobs.errors import InputError
from gpujobs.text import listed, note

PLANS, DATASET = "plans.json", "dataset.json"
FINAL, BEST = "checkpoint_final.pth", "checkpoint_best.pth"
_FOLD = re.compile(r"fold_(\d+|all)")
_NAMED_RESULT = "*__*__*"
"""Trainer, plans and configuration."""


def is_result_folder(path: Path) -> bool:
    return os.path.isfile(path / PLANS) and (os.path.isfile(path / DATASET) or bool(_folds_in(path)))


def refuse_near_miss(name: str, path: Path) -> None:
    """Say which folder to give, if `path` is within a result folder or above some."""
    fold = path.parent if path.suffix == ".pth" else path
    if _FOLD.fullmatch(fold.name) and os.path.exists(path) and is_result_folder(fold.parent):
        other = path != fold and path.name != FINAL
        choice = f"--weights {path}" if other else f"--folds {fold.name.removeprefix('fold_')}"
        raise InputError(
            f"{name} is part of an nnU-Net result folder; give that: --model {fold.parent} {choice}"
        )
    if not os.path.isdir(path):
        return
    depths = (_NAMED_RESULT, f"Dataset*/{_NAMED_RESULT}")
    if below := sorted(str(each) for depth in depths for each in path.glob(depth) if is_result_folder(each)):
        raise InputError(f"{name} holds nnU-Net's result folders; give one as the model: {listed(below)}")
    old = ("plans.pkl", "*__*/plans.pkl", "*.model.pkl")
    if any(any(path.glob(pattern)) for pattern in old):
        raise InputError(f"{name} is from nnU-Net v1, which isn't supported; only v2's folders are")
    if any(os.path.isfile(fold / each) for fold in _folds_in(path).values() for each in (FINAL, BEST)):
        raise InputError(f"{name} has nnU-Net's folds but not their {PLANS}; copy the whole result folder")


def checkpoints(folder: Path, wanted: Sequence[str] | None) -> list[Path]:
    """By default those of nnU-Net's choice: every numbered fold whose training has finished."""
    present = _folds_in(folder)
    final, best = (
        {fold: path / name for fold, path in present.items() if os.path.isfile(path / name)}
        for name in (FINAL, BEST)
    )
    if not (usable := best | final):
        raise InputError(
            f"{folder} has no fold_*/{FINAL} or {BEST}; name another checkpoint with --weights (weights=)"
        )
    if wanted is None:
        folds = [fold for fold in final or best if fold != "all"] or ["all"]
        if unfinished := [path.name for fold, path in present.items() if fold not in (*folds, "all")]:
            note(f"left out of {folder.name}, for want of a {FINAL}: {listed(unfinished)}")
    else:
        words = " ".join(wanted).replace(",", " ").replace("fold_", "").split()
        folds = list(dict.fromkeys(words))
        if missing := [fold for fold in folds if fold not in usable] or ([] if folds else ["to use"]):
            raise InputError(f"{folder} has no fold {missing[0]}; choose from {', '.join(usable)}")
    if early := [present[fold].name for fold in folds if fold not in final]:
        note(f"{BEST} is used, for want of a {FINAL}, in {listed(early)}")
    return [usable[fold] for fold in folds]


def note_postprocessing(folder: Path) -> None:
    for path in [*folder.glob("postprocessing.pkl"), *folder.glob("crossval*/postprocessing.pkl")][:1]:
        note(
            f"{path.relative_to(folder)} isn't applied, nor is it by nnU-Net's predictor; "
            "for that, run nnUNetv2_apply_postprocessing on the results"
        )


def _folds_in(folder: Path) -> dict[str, Path]:
    paths = sorted(folder.glob("fold_*"), key=lambda path: (len(path.name), path.name))
    return {found[1]: path for path in paths if (found := _FOLD.fullmatch(path.name)) and path.is_dir()}

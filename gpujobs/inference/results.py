"""Where a run's results go: one for each output of the model."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.inference.planning.layout import Head, Layout
from gpujobs.inference.request import Subject
from gpujobs.loaders.positions import write_predictions
from gpujobs.loaders.volumes import ResultSpec, plan_result, split_name
from gpujobs.loaders.volumes.boxes import extent

TABLES = (".csv", ".tsv")


def is_table(out: Path | None) -> bool:
    return out is not None and out.suffix.lower() in TABLES


def check_destination(out: Path, subject: Subject) -> None:
    """What can be refused without knowing the model's output."""
    positions = subject.positions
    _spare_inputs(out, subject)
    if is_table(out) and positions is None:
        raise InputError(f"{out.name} would be a table, which needs --positions; for a map write .npy, say")
    # A table is held to the same rules of folders and permissions as the array that it is made from.
    probe = out.with_name(f"{out.name}.npy") if is_table(out) else out
    spec = (
        ResultSpec((1,), "f4", table=True)
        if positions is not None
        else ResultSpec(subject.volume.shape, "f4")
    )
    plan_result(probe, spec, subject.volume, "check")
    if is_table(out) and out.is_dir():
        raise InputError(f"{out} is a folder: choose another name")


def _spare_inputs(out: Path, subject: Subject) -> None:
    """A Zarr store is a folder, so an input may also lie within the result, or the result within it."""
    real = Path(os.path.realpath(out))
    inside = real.is_dir() and any(path.startswith(f"{real}/") for path in subject.inputs)
    if inside or any(str(path) in subject.inputs for path in (real, *real.parents)):
        raise InputError(f"writing {out} would overwrite an input: choose another name")


class Results:
    """With `out` None or a table, the arrays are files in `folder` that the caller gets in memory."""

    def __init__(self, subject: Subject, layout: Layout, out: Path | None, folder: Path, token: str) -> None:
        self._subject, self._keys = subject, [key for key, _ in layout.heads]
        self.in_memory = out is None or is_table(out)
        self.specs = [_spec(subject, head) for head in layout.heads]
        self.arrays = self._named(folder / f"result-{token}.npy" if out is None or self.in_memory else out)
        self.paths = self.arrays if out is None else self._named(out)
        """What the user is pointed to."""
        for path in self.paths:
            _spare_inputs(path, subject)
        self.pending = tuple(
            plan_result(path, spec, subject.volume, token)
            for path, spec in zip(self.arrays, self.specs, strict=True)
        )

    def _named(self, path: Path) -> list[Path]:
        stem, suffix = split_name(path)
        words = [re.sub(r"[^\w-]", "_", str(key)) for key in self._keys]
        words = words if len(set(words)) == len(words) else list(map(str, range(len(words))))
        return (
            [path] if self._keys == [None] else [path.with_name(f"{stem}_{word}{suffix}") for word in words]
        )

    def write_tables(self) -> None:
        """The table's other columns may have changed even where the predictions haven't."""
        for path, result in zip(self.paths, self.pending, strict=True):
            if is_table(path) and self._subject.positions is not None:
                write_predictions(path, self._subject.positions, result.open_finished())

    def value(self) -> Any:
        """An array, or a dict or tuple of them if that is what the model returns."""
        values = [np.load(each.out) if self.in_memory else each.open_finished() for each in self.pending]
        if self._keys == [None]:
            return values[0]
        return (
            tuple(values)
            if self._keys == [*range(len(values))]
            else dict(zip(self._keys, values, strict=True))
        )


def _spec(subject: Subject, head: Head) -> ResultSpec:
    finish, times, (_, shape) = subject.finish, subject.volume.times, head
    classes, labelled = (shape or (1,))[0], finish.activation == "argmax"
    finish.check(classes)
    if subject.positions is not None:
        rows = (len(subject.positions), *([times] if times else []), *shape[labelled:])
        return ResultSpec(rows, finish.dtype(classes), table=True)
    channels = None if labelled or classes == 1 else classes
    origin = tuple(part.start for part in subject.region)
    return ResultSpec(extent(subject.region), finish.dtype(classes), channels, times, origin)

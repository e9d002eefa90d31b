"""A run's directory, kept or temporary, and what is said of the work that it holds."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpujobs.loaders.volumes.label_group import folder_beside
from gpujobs.log.files import temporary_folder
from gpujobs.log.rundir import RunDir, open_run
from gpujobs.text import note


@contextmanager
def open_run_dir(path: Path | None, kind: str, out: Path | None, *, shared: bool) -> Iterator[RunDir]:
    """A temporary one goes beside the result, where there is room and a cluster can see it."""
    if path is not None:
        with open_run(path, kind) as run_dir:
            yield run_dir
        return
    beside = folder_beside(out) if out else Path.cwd() if shared else None
    with temporary_folder(beside if beside and os.access(beside, os.W_OK) else None) as folder:
        yield RunDir(folder, kind, temporary=True)


def note_reuse(text: str) -> None:
    note(f"{text}; --fresh (fresh=True) starts over")


def note_finished(name: str) -> None:
    note_reuse(f"{name} is finished already, and all its work is reused")


def note_changed(name: str) -> None:
    note(f"{name}: the input, model or options changed; starting afresh")

"""A folder's entries, as a person would list them."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from gpujobs.text import listed, note, printable

_CLUTTER = {"Thumbs.db", "desktop.ini", "__MACOSX", "__pycache__"}


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def natural_order(path: Path) -> tuple[list[Any], str, Path]:
    """A key that sorts by name, with 2 before 10."""
    parts = re.split(r"(\d+)", path.name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path.name, path


def entries(folder: Path) -> list[Path]:
    """Without hidden ones, in `natural_order`."""
    shown = (path for path in folder.iterdir() if not (path.name.startswith(".") or path.name in _CLUTTER))
    return sorted(shown, key=natural_order)


def note_skipped(folder: Path, skipped: Collection[Path], reason: str, known: Iterable[Any] = ()) -> None:
    """It leaves out what is, or holds, a path `known` to be in use."""
    used = {Path(os.path.realpath(os.path.expanduser(path))) for path in known if is_path(path)}
    used |= {parent for path in used for parent in path.parents}
    if others := [path for path in skipped if Path(os.path.realpath(path)) not in used]:
        names = listed([printable(path.name) + "/" * os.path.isdir(path) for path in others])
        note(f"skipped in {folder}, {reason}: {names}")

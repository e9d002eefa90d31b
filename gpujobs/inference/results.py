"""Where a run's results go: one for each output of the model."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gpujobs.errors import InputError
from gpujobs.inference.domains.base import Domain, is_table
from gpujobs.inference.planning.layout import Layout
from gpujobs.loaders.volumes import ResultSpec, Writer
from gpujobs.loaders.volumes.destination import plan_result, refuse_overwriting
from gpujobs.loaders.volumes.formats import split_name
from gpujobs.loaders.volumes.store_results import Claim, check_url
from gpujobs.loaders.volumes.urls import Url
from gpujobs.log.stored import folder_stamp, result_stamp
from gpujobs.text import note

P = TypeVar("P", Path, Url)


def check_destination(out: Path | Claim, domain: Domain) -> None:
    """Refuse what can be refused without knowing the model's output."""
    if isinstance(out, Claim):
        check_url(out.result, domain.inputs)
        return
    refuse_overwriting(out, domain.inputs)
    # A table is held to the same rules of folders and permissions as the array that it is made from.
    array = out.with_name(f"{out.name}.npy") if is_table(out) else out
    writer = plan_result(array, domain.trial_spec(out), domain.volume, "check")
    for path in writer.beside:
        refuse_overwriting(path, domain.inputs)
    if lost := writer.lost_geometry():
        note(f"{out.name} can't keep {domain.volume.name}'s {lost}")
    if is_table(out) and out.is_dir():
        raise InputError(f"{out} is a folder: choose another name")


def _writer(path: Path, spec: ResultSpec, domain: Domain, token: str) -> Writer:
    """A model's labels are often int64, which some formats lack. Joins refuse any that int32 can't hold."""
    try:
        return plan_result(path, spec, domain.volume, token)
    except InputError:
        if domain.options.dtype or np.dtype(spec.dtype).name not in ("int64", "uint64"):
            raise
        return plan_result(path, replace(spec, dtype=np.int32), domain.volume, token)


class Results:
    """With `out` None or a table, the arrays are files in `folder` that the caller gets in memory."""

    def __init__(
        self, domain: Domain, layout: Layout, out: Path | Claim | None, folder: Path, token: str
    ) -> None:
        self._keys = [key for key, _ in layout.heads]
        for _, shape in layout.heads:
            domain.postprocess.check(shape[0] if shape else 1)
        self.in_memory = out is None or (isinstance(out, Path) and is_table(out))
        self.specs = list(map(domain.result_spec, (shape for _, shape in layout.heads), layout.whole_dtypes))
        self.paths: list[Any]
        """The files or URLs that the user is told of: the arrays, or the tables made from them."""
        if isinstance(out, Claim):
            from gpujobs.loaders.volumes.zarr_url_writer import UrlWriter

            self.paths = self._named(out.result)
            for url in self.paths:
                check_url(url, domain.inputs)
            self.writers: tuple[Writer, ...] = tuple(
                UrlWriter(url, spec, domain.volume, token, out, dense=domain.writes_all(layout))
                for url, spec in zip(self.paths, self.specs, strict=True)
            )
        else:
            arrays = self._named(folder / f"result-{token}.npy" if out is None or self.in_memory else out)
            self.paths = arrays if out is None else self._named(out)
            for path in self.paths:
                refuse_overwriting(path, domain.inputs)
            self.writers = tuple(
                _writer(path, spec, domain, token) for path, spec in zip(arrays, self.specs, strict=True)
            )
        self.beside = [path for writer in self.writers for path in writer.beside]
        """The data files of results with a detached header."""
        for path in self.beside:
            refuse_overwriting(path, domain.inputs)
        self.beside_labels: list[Path] = []
        """The same for the labels of the objects in them."""
        self.hidden = [path for writer in self.writers for path in writer.paths]
        """The files in which the arrays grow."""

    def _named(self, path: P) -> list[P]:
        if self._keys == [None]:
            return [path]
        stem, suffix = split_name(path.name)
        words = [re.sub(r"[^\w-]", "_", str(key)) for key in self._keys]
        words = words if len(set(words)) == len(words) else list(map(str, range(len(words))))
        return [path.with_name(f"{stem}_{word}{suffix}") for word in words]

    def stamps(self) -> list[list[Any] | None]:
        """Identify the files that now have the arrays' names."""
        return [writer.stamp() for writer in self.writers]

    def count_pieces(self) -> int:
        return sum(writer.count_pieces() for writer in self.writers)

    def contents(self) -> list[str]:
        """Identify what is inside those that are folders, and the files beside them."""
        folders = [stamp for writer in self.writers for stamp in writer.contents()]
        return folders + [str(result_stamp(path)) for path in self.beside]

    def edited_since(self, record: Path) -> bool:
        """Whether anything inside them is newer than that file."""
        folders = [writer.out for writer in self.writers if writer.out.is_dir()]
        return any(folder_stamp(path)[1] > record.stat().st_mtime_ns for path in folders)

    def value(self) -> Any:
        """An array, or a dict or tuple of them if that is what the model returns."""
        values = [np.load(each.out) if self.in_memory else each.open_finished() for each in self.writers]
        if self._keys == [None]:
            return values[0]
        if self._keys == [*range(len(values))]:
            return tuple(values)
        return dict(zip(self._keys, values, strict=True))

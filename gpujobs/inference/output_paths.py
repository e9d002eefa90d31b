"""Which files a command reads, and where their results and run directories are."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError
from gpujobs.inference.domains.base import is_table
from gpujobs.inference.options import as_place
from gpujobs.loaders.volumes.channel_files import channel_sets, with_sets
from gpujobs.loaders.volumes.formats import (
    DICOM,
    IMAGES,
    dicom_in,
    format_of_input,
    is_folder,
    is_plain_folder,
    is_volume_file,
    split_name,
    stacks_in,
    volumes_in,
)
from gpujobs.loaders.volumes.store_results import is_zarr_url
from gpujobs.loaders.volumes.urls import Place, Url, is_url, real_name


class OutputPaths:
    """`options` tells apart the runs of one input that have no `out`. `positions` is their table's path.

    `are_channels` says whether numbered files are one volume. `known` are the command's other files.
    With `stack`, files are slices. `as_png` says whether a PNG is sure to hold the result.
    """

    def __init__(
        self,
        names: Sequence[str],
        out: str | None,
        log_dir: Path,
        options: str,
        positions: str | None,
        are_channels: Callable[[list[Path]], bool] = lambda files: False,
        known: Sequence[Any] = (),
        *,
        stack: bool = False,
        as_png: Callable[[], bool] = lambda: False,
    ) -> None:
        if "" in (*names, out):  # as from a shell variable that isn't set; a Path would make it "."
            raise InputError("a volume or -o has an empty name; for the current folder write a dot")
        self._urls = {Path(name): Url.parse(name) for name in names if is_url(name)}
        """A `Path` does for naming a URL's result, and finds no file."""
        if self._urls and stack:
            raise InputError("--stack takes files on a disk, and no URLs")
        known = [*names, out, log_dir, positions, *known]
        self._slices: dict[Path, list[Path]] = {}
        self._stems: dict[Path, str] = {}
        self._as_png, paths = as_png, list(map(Path, names))
        # One file for the result says that a series is meant, whatever else lies in its folder.
        one_series = len(paths) == 1 and not stack and out and _names_a_file(out) and dicom_in(paths[0])
        found = paths if one_series else self._stacks(paths, known) if stack else self._volumes(paths, known)
        files = list({os.path.realpath(path): path for path in found}.values())
        present = set(files)
        self._channels = {
            scan: parts
            for scan, parts in channel_sets(files, least=1).items()
            if scan not in present and are_channels(parts)
        }
        """The files of each source that has one for each channel, and so is only a name."""
        self.sources = with_sets(files, self._channels)
        if stack:
            self.several = len(self.sources) > 1
        else:
            given = with_sets(paths, self._channels) if self._channels else names
            self.several = len(given) > 1 or (not one_series and is_folder(paths[0]))
        # A series' folder may take the result and the logs, which replace none of its files.
        files = [
            file for path in files for file in self._slices.get(path, [path]) if not is_plain_folder(file)
        ]
        self._out = as_place("-o", out)
        self._log_dir, self._options, self._tables = log_dir.absolute(), options, positions is not None
        read = [*(self._urls.get(path, path) for path in files), positions]
        self.inputs = frozenset(real_name(each) for each in read if each)
        self.folder = self._out if out is not None and self._is_for_a_folder(out) else None
        """Where results go under their inputs' names, if `out` is a folder."""

    def _volumes(self, paths: Sequence[Path], known: Sequence[Any]) -> Iterator[Path]:
        """Series deep in a folder are often called alike, so their results are named by the way to them."""
        for path in paths:
            for found in volumes_in(path, known):
                if len(way := found.relative_to(path).parts) > 1:
                    self._stems[found] = "_".join((*way[:-1], _stem(found)))
                yield found

    def _stacks(self, paths: Sequence[Path], known: Sequence[Any]) -> list[Path]:
        for path in paths:
            if is_plain_folder(path):
                self._slices |= stacks_in(path, known)
            else:
                self._slices.setdefault(path.parent, []).append(path)
        return list(self._slices)

    def name(self, source: Path) -> str:
        return str(self._urls.get(source, source))

    def to_open(self, source: Path) -> Any:
        """A source as `open_volume` takes it."""
        if source in self._urls:
            return self._urls[source]
        parts = self._channels.get(source, [source])
        return parts if len(parts) > 1 else self._slices.get(parts[0], parts[0])

    def _is_for_a_folder(self, out: str) -> bool:
        path, names_a_file = Path(out).expanduser(), _names_a_file(out)
        if not self.several and (names_a_file or not (out.endswith("/") or path.is_dir())):
            return False
        if names_a_file:
            raise InputError(f"with several volumes -o is a folder, and {out} names a file")
        name, count = Counter(map(self._result_name, self.sources)).most_common(1)[0]
        if count > 1:
            raise InputError(f"{count} results would be called {name}; give those separate folders")
        return True

    def _result_name(self, source: Path) -> str:
        first = self._channels.get(source, [source])[0]
        stem = self._stems.get(first) or _stem(first)
        stem = stem.removesuffix("_0000") if source in self._channels else stem
        file = self._slices.get(first, [first])[0]
        kind, suffix = format_of_input(file), split_name(file.absolute())[1]
        if self._tables and suffix.lower() != ".npy":
            return f"{stem}.csv"
        if kind == DICOM:
            return f"{stem}.nii.gz"
        if kind == IMAGES:
            return stem + (".png" if file == first and self._as_png() else ".tif")
        return stem + (suffix if is_volume_file(f"a{suffix}") else ".zarr")  # a store may have any name

    def of(self, source: Path) -> tuple[Place, Path]:
        """The result and the run directory. A result has one run directory, whatever the options are."""
        name = self._result_name(source)
        if self._out is None:
            run_dir = self._run_dir(name, f"{real_name(self._urls.get(source, source))} {self._options}")
            return run_dir / f"result{split_name(name)[1]}", run_dir
        out = self.folder / name if self.folder else self._out
        return out, self._run_dir(out.name, real_name(out))

    @property
    def all_in_stores(self) -> bool:
        """Whether every input and result is Zarr behind a URL."""
        return all(source in self._urls and is_zarr_url(self.of(source)[0]) for source in self.sources)

    def overall_run_dir(self) -> Path:
        """That of a command with several volumes, beside each volume's own."""
        name = (self.folder or self.sources[0].absolute().parent).name
        return self._run_dir(f"all-{name}", f"{self._out} {sorted(self.inputs)} {self._options}")

    def _run_dir(self, name: str, key: str) -> Path:
        return run_dir_for(self._log_dir, "infer", name, key)


def run_dir_for(log_dir: Path, command: str, name: str, key: str) -> Path:
    stem = re.sub(r"[^\w.-]", "_", split_name(name)[0])[:40]
    return log_dir.absolute() / f"{command}-{stem}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:8]}"


def _names_a_file(out: str) -> bool:
    path = Path(out).expanduser()
    return is_volume_file(path) or is_table(path) or path.is_file()


def _stem(path: Path) -> str:
    """DICOM's folders and files are often called by a UID, whose last dot starts no suffix."""
    path = Path(os.path.abspath(path))
    return path.name if format_of_input(path) == DICOM and not is_volume_file(path) else split_name(path)[0]

"""Which files a command reads, and where their results and run directories are."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError
from gpujobs.inference.domains.base import is_table
from gpujobs.loaders.volumes.channel_files import channel_sets, with_sets
from gpujobs.loaders.volumes.formats import is_folder, is_volume_file, split_name, volumes_in


class OutputPaths:
    """`options` tells apart the runs of one input that have no `out`. `positions` is their table's path.

    `are_channels` says whether numbered files are one volume. `known` are the command's other files.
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
    ) -> None:
        if "" in (*names, out):  # as from a shell variable that isn't set; a Path would make it "."
            raise InputError("a volume or -o has an empty name; for the current folder write a dot")
        known = [*names, out, log_dir, positions, *known]
        found = (path for name in names for path in volumes_in(Path(name), known))
        files = list({os.path.realpath(path): path for path in found}.values())
        self.channels = {
            scan: parts
            for scan, parts in channel_sets(files).items()
            if scan not in files and are_channels(parts)
        }
        """The files of each source that has one for each channel, and so is only a name."""
        self.sources = with_sets(files, self.channels)
        given = with_sets(map(Path, names), self.channels) if self.channels else names
        self.several = len(given) > 1 or is_folder(Path(names[0]))
        self._out = None if out is None else Path(out).expanduser().absolute()
        self._log_dir, self._options, self._tables = log_dir.absolute(), options, positions is not None
        self.inputs = frozenset(os.path.realpath(path) for path in [*files, positions] if path)
        self.folder = self._out if out is not None and self._is_for_a_folder(out) else None
        """Where results go under their inputs' names, if `out` is a folder."""

    def _is_for_a_folder(self, out: str) -> bool:
        path = Path(out).expanduser()
        names_a_file = is_volume_file(path) or is_table(path) or path.is_file()
        if not self.several and (names_a_file or not (out.endswith("/") or path.is_dir())):
            return False
        if names_a_file:
            raise InputError(f"with several volumes -o is a folder, and {out} names a file")
        name, count = Counter(map(self._result_name, self.sources)).most_common(1)[0]
        if count > 1:
            raise InputError(f"{count} results would be called {name}; give those separate folders")
        return True

    def _result_name(self, source: Path) -> str:
        stem, suffix = split_name(source.absolute())
        if self._tables and suffix.lower() != ".npy":
            return f"{stem}.csv"
        return stem + (suffix if is_volume_file(f"a{suffix}") else ".zarr")  # a store may have any name

    def of(self, source: Path) -> tuple[Path, Path]:
        """The result and the run directory. A result has one run directory, whatever the options are."""
        name = self._result_name(source)
        if self._out is None:
            run_dir = self._run_dir(name, f"{os.path.realpath(source)} {self._options}")
            return run_dir / f"result{split_name(name)[1]}", run_dir
        out = self.folder / name if self.folder else self._out
        return out, self._run_dir(out.name, os.path.realpath(out))

    def overall_run_dir(self) -> Path:
        """That of a command with several volumes, beside each volume's own."""
        name = (self.folder or self.sources[0].absolute().parent).name
        return self._run_dir(f"all-{name}", f"{self._out} {sorted(self.inputs)} {self._options}")

    def _run_dir(self, name: str, key: str) -> Path:
        stem = re.sub(r"[^\w.-]", "_", split_name(name)[0])[:40]
        return self._log_dir / f"infer-{stem}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:8]}"

"""A published model's files, read alike from its folder or its zip. Nothing is unpacked or written."""

import io
import os
import posixpath
import re
import sys
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from gpujobs.errors import InputError
from gpujobs.log.stored import Stamp, stamp_of

_ELSEWHERE = re.compile(r"/|\.\.(/|$)|[a-z][a-z\d+.-]*:/", re.IGNORECASE)
"""How an absolute path, one that climbs out, a drive and a URL begin."""


@dataclass(frozen=True)
class Package:
    """It holds no open file, so it can be sent to workers. Names are relative, as the package writes them."""

    path: Path
    top: str = ""
    """The folder in a zip that holds everything, with its slash."""

    @classmethod
    def holding(cls, path: Path, *names: str) -> Self | None:
        """The folder or zip at `path`, if it has one of these files. A zip may wrap them in one folder."""
        tops = {""}
        if os.path.isfile(path) and path.suffix.lower() == ".zip":
            with _archive(path) as archive:
                tops |= {entry.split("/")[0] + "/" for entry in archive.namelist()}
        elif not os.path.isdir(path):
            return None
        found = [package for top in sorted(tops) if any(map((package := cls(path, top)).has, names))]
        if len(found) > 1 and found[0].top:
            raise InputError(f"{path} holds {len(found)} models; unpack it, and name the folder of one")
        return found[0] if found else None

    @property
    def root(self) -> Path:
        """Where its files seem to lie, for messages and for `sys.path`."""
        return self.path / self.top

    def has(self, name: str) -> bool:
        if self.path.is_dir():
            return os.path.isfile(self.path / self._inside(name))
        with _archive(self.path) as archive:
            return self._inside(name) in archive.namelist()

    def open(self, name: str) -> BinaryIO:
        """A zip's file is read into memory, since readers of weights seek, and that would inflate it anew."""
        entry = self._existing(name)
        if self.path.is_dir():
            return open(self.path / entry, "rb")
        with _archive(self.path) as archive:
            try:
                return io.BytesIO(archive.read(entry))
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
                raise InputError(f"{name} in {self.path} can't be unpacked: {error}") from None

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def stamps(self, *names: str) -> dict[Path, Stamp]:
        """For `ModelSource.files`: those that hold these."""
        entries = [self._existing(name) for name in names]
        paths = [self.path / entry for entry in entries] if self.path.is_dir() else [self.path]
        return {path: stamp_of(path) for path in paths}

    def allow_imports(self) -> None:
        """Let this process import the package's modules, which leave no `__pycache__`. Only for workers."""
        sys.dont_write_bytecode = True  # for good, since a module may import another when it is called
        if str(self.root) not in sys.path:
            sys.path.insert(0, str(self.root))

    def _existing(self, name: str) -> str:
        if not self.has(name):
            raise InputError(f"{self.path} lacks its file {name}; copy or download it again")
        return self._inside(name)

    def _inside(self, name: str) -> str:
        """Only the name counts: a model hub's cache is a folder of links to files elsewhere."""
        plain = posixpath.normpath(name.replace("\\", "/"))
        if _ELSEWHERE.match(plain):
            raise InputError(f"{self.path} names {name}, which is outside it; only its own files are read")
        return self.top + plain


def _archive(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise InputError(f"{path} is cut short, or is no zip file; copy or download it again") from None

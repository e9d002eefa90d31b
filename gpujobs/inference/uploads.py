"""Results that are to be behind a URL, but are made on a disk: tables, single files, and objects' labels."""

import hashlib
import weakref
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, TypeVar

from gpujobs.loaders.volumes.store_results import Claim, check_url, upload
from gpujobs.loaders.volumes.urls import Place, Url
from gpujobs.log.files import temporary_folder
from gpujobs.nested import leaves

T = TypeVar("T")


class Uploads(AbstractContextManager["Uploads"]):
    """A context manager. With a run directory the files stay there, so that a failed upload costs no work."""

    def __init__(self, run_path: Path | None, cluster: Any, inputs: Collection[str] = ()) -> None:
        self._stack = ExitStack()
        self._folder, self._cluster, self._inputs = run_path, cluster, inputs
        self._urls: dict[Path, Url] = {}

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def on_disk(self, place: Any) -> Any:
        """The path to write for a URL, which is checked now. Anything else stays as it is."""
        if not isinstance(place, Url):
            return place
        check_url(place, self._inputs)
        Claim(place).try_writing()
        if self._folder is None:
            self._folder = self._stack.enter_context(
                temporary_folder(None if self._cluster is None else Path.cwd())
            )
        folder = self._folder.absolute() / f"upload-{hashlib.sha256(str(place).encode()).hexdigest()[:8]}"
        folder.mkdir(parents=True, exist_ok=True)
        self._urls[folder] = place.parent
        return folder / place.name

    def send(self, paths: Iterable[Place | None]) -> list[Place]:
        """Upload those that stand for URLs or lie beside one that does, in order. Says where each is."""
        places: list[Place] = []
        for path in filter(None, paths):
            if isinstance(path, Path) and path.parent in self._urls:
                upload(path, url := self._urls[path.parent] / path.name)
                path = url
            places.append(path)
        return places

    def outlasting(self, arrays: T) -> T:
        """Keep a temporary folder for as long as these lazy arrays, which read from it."""
        if self._urls:
            folder = self._stack.pop_all()
            for array in leaves(arrays):
                weakref.finalize(array, lambda _: None, folder)
        return arrays

"""Results that are to be behind a URL, but are made on a disk: tables, single files, and objects' labels."""

import hashlib
import shutil
import weakref
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, TypeVar

from gpujobs.errors import InputError
from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.on_demand.source import OnDemand
from gpujobs.loaders.volumes.store_results import Claim, check_url, upload
from gpujobs.loaders.volumes.urls import Place, Url
from gpujobs.log.files import new_token, temporary_folder
from gpujobs.nested import leaves

T = TypeVar("T")


class Uploads(AbstractContextManager["Uploads"]):
    """A context manager. With a run directory the files stay there, so that a failed upload costs no work."""

    def __init__(self, run_path: Path | None, cluster: Any, inputs: Collection[str] = ()) -> None:
        self._stack = ExitStack()
        self._folder, self._cluster, self._inputs = run_path, cluster, inputs
        self._is_temporary = run_path is None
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

    def send(self, paths: Iterable[Place | None], beside: Iterable[Path] = ()) -> list[Place]:
        """Upload those that stand for URLs, in order and after their data files. Says where each is."""
        shown = [*filter(None, paths)]
        files = [path for path in (*beside, *shown) if isinstance(path, Path) and path.parent in self._urls]
        urls: dict[Any, Url] = {path: self._urls[path.parent] / path.name for path in files}
        taken = {*self._inputs, *(str(each) for each in shown if isinstance(each, Url))}
        try:
            for url in urls.values():  # a model's several outputs have names of their own
                check_url(url, taken)
            for path, url in urls.items():
                upload(path, url)
        except InputError as error:
            if not self._is_temporary:
                raise
            (kept := Path(f"gpujobs-{new_token()}").absolute()).mkdir()
            for path in filter(Path.exists, urls):
                shutil.move(path, kept)
            raise InputError(f"{error}; the result is kept in {kept}") from None
        return [urls.get(each, each) for each in shown]

    def outlasting(self, arrays: T) -> T:
        """Keep a temporary folder for as long as these lazy arrays, which read from it."""
        if self._urls:
            folder = self._stack.pop_all()
            for array in leaves(arrays):
                weakref.finalize(array, lambda _: None, folder)
        return arrays


def lazy_urls(volumes: Iterable[Volume], *results: Any) -> set[str]:
    """What lazy arrays read by URL. It takes a walk over their graphs, so only if a result is a URL too."""
    sources = [each.source for each in volumes] if any(isinstance(each, Url) for each in results) else []
    return {url for source in sources if isinstance(source, OnDemand) for url in source.urls()}

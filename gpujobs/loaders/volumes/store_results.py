"""A result's name in object storage: who may write it, and how it comes to hold a whole result."""

import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.formats import ZARR, split_name
from gpujobs.loaders.volumes.urls import WEB, Url, storing

UNFINISHED = "UNFINISHED"
"""It lies among a Zarr result's chunks while they have no metadata, and says that they may be replaced."""
_OWNER = "owner"
_METADATA = (*ZARR.markers, ".zattrs", ".zmetadata")


def is_zarr_url(place: object) -> bool:
    return isinstance(place, Url) and split_name(place.name)[1].lower().endswith(".zarr")


def check_url(url: Url, inputs: Collection[str]) -> None:
    """Refuse what can't be a result. `inputs` has the URLs that are read, as text."""
    if url.protocol in WEB or len(url.parts) < 2:
        raise InputError(f"can't write to {url}: a result's URL is s3://BUCKET/NAME or gs://BUCKET/NAME")
    if re.search(r"[*?\[]", str(url)) or {".", ".."} & set(url.parts):
        raise InputError(f"{url} has *, ?, [ or a part of dots, which a result's URL can't; rename it")
    if any(f"{a}/".startswith(f"{b}/") for one in inputs for a, b in ((one, url), (url, one))):
        raise InputError(f"writing {url} would overwrite an input: choose another name")
    with storing(url):
        if is_zarr_url(url):
            check_replaceable(url)


def check_replaceable(url: Url) -> None:
    if not url.having([*ZARR.markers, UNFINISHED]) and url.listing():
        raise InputError(f"{url} is a folder and not an earlier result: choose another name")


def clear_result(url: Url) -> None:
    """Its metadata goes first, so that what is left is never taken for a result."""
    check_replaceable(url)
    (url / UNFINISHED).write(b"gpujobs hasn't finished this result. The same command continues it.\n")
    if older := url.listing().keys() - {UNFINISHED}:
        url.remove_each(name for name in older if name.rpartition("/")[2] in _METADATA)
        url.clear(but={UNFINISHED})


def publish(url: Url, metadata: dict[str, bytes]) -> None:
    """The document by which a reader knows the result comes last."""
    last = {name: text for name, text in metadata.items() if name in ZARR.markers}
    url.write_each({name: text for name, text in metadata.items() if name not in last})
    url.write_each(last)
    url.remove_each([UNFINISHED])


def upload(path: Path, url: Url) -> None:
    """A file, which a store takes in one step, or a Zarr folder. Without any, an older file is removed."""
    with storing(url):
        if not path.exists():
            url.remove_each([""])
            return
        if not path.is_dir():
            url.upload_each({"": path})
            return
        (claim := Claim(url)).take()
        files = {each.relative_to(path).as_posix(): each for each in path.rglob("*") if each.is_file()}
        metadata = {name: each.read_bytes() for name, each in files.items() if each.name in _METADATA}
        clear_result(url)
        url.upload_each({name: each for name, each in files.items() if name not in metadata})
        claim.check()
        publish(url, metadata)
        claim.give_up()


@dataclass(frozen=True)
class Claim:
    """A store has no locks, and can't tell a live run from a dead one. So the latest run takes over."""

    result: Url
    owner: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def folder(self) -> Url:
        """Beside the result. It has the run's record, and its work until that is finished."""
        return self.result.with_name(f".{self.result.name}.gpujobs")

    def take(self) -> None:
        with storing(self.result):
            (self.folder / _OWNER).write(self.owner.encode())

    def try_writing(self) -> None:
        """Before any work, and without disturbing another run."""
        with storing(self.result):
            (self.folder / self.owner).write(b"")
            self.folder.remove_each([self.owner])

    def check(self) -> None:
        if (self.folder / _OWNER).read() != self.owner.encode():
            raise InputError(f"another gpujobs run has taken over {self.result}, or removed its record")

    def clear(self, *but: str) -> None:
        """Remove the work of all attempts."""
        with storing(self.result):
            self.check()
            self.folder.clear(but={_OWNER, *but})

    def give_up(self) -> None:
        self.folder.remove_each([_OWNER])

"""Folders in object storage or on a web server. Credentials, endpoints and retries are fsspec's."""

import asyncio
import functools
import hashlib
import os
import re
import secrets
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from gpujobs.errors import GpujobsError, InputError, require
from gpujobs.loaders.volumes.source import brief

T = TypeVar("T")
AT_ONCE = 64
"""The requests that one process has under way."""
WEB = {"http", "https"}
_PACKAGES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")} | dict.fromkeys(WEB, ("aiohttp", "http"))
"""For each protocol: the package that fsspec needs for it, and our extra."""
_BUCKET, _HOST = re.compile(r"[\w.-]+|arn:[\w:.-]+"), re.compile(r"([\w.-]+|\[[\w:]+\])(:\d+)?")
_URL = re.compile(r"[a-zA-Z][\w+]+://")


def is_url(value: Any) -> bool:
    return isinstance(value, str) and _URL.match(value) is not None


@dataclass(frozen=True)
class Url:
    """It can be joined and taken apart like a `Path`."""

    protocol: str
    parts: tuple[str, ...]
    """The bucket or host comes first."""
    options: dict[str, Any] = field(repr=False, hash=False)
    """For fsspec. They may be secret, so they go nowhere but to the workers."""
    visit: str = field(default_factory=lambda: secrets.token_hex(8), repr=False)
    """Chunks that were fetched are kept under it, so a URL that is given again sees what has changed."""

    @classmethod
    def parse(cls, text: str, options: dict[str, Any] | None = None) -> Self:
        protocol, _, rest = text.partition("://")
        protocol, parts = protocol.lower(), tuple(filter(None, rest.split("/")))
        if protocol not in _PACKAGES or not parts:
            raise InputError("a URL is s3://BUCKET/..., gs://BUCKET/... or https://HOST/...")
        if "?" in rest or not (_HOST if protocol in WEB else _BUCKET).fullmatch(parts[0]):
            raise InputError(
                "a URL can't hold a login or a query, which would reach the logs; put credentials "
                "in fsspec's configuration, or in storage_options="
            )
        package, extra = _PACKAGES[protocol]
        for module in (package, "fsspec", "zarr"):
            require(module, extra, f"{protocol}://")
        from fsspec import config, get_filesystem_class

        # What a script has configured doesn't reach the workers by itself.
        return cls(protocol, parts, config.apply_config(get_filesystem_class(protocol), dict(options or {})))

    @classmethod
    def of_folder(cls, file_system: Any, path: str) -> Self | None:
        """None for a kind of file system that a worker may not have, such as one in memory."""
        if not file_system.async_impl or file_system.storage_args:
            return None
        protocol, _, rest = file_system.unstrip_protocol(path).partition("://")
        protocol = "gs" if protocol == "gcs" else protocol
        if protocol not in _PACKAGES or "?" in rest or "@" in rest.partition("/")[0]:
            return None
        options = {name: value for name, value in file_system.storage_options.items() if name != "loop"}
        return cls(protocol, tuple(filter(None, rest.split("/"))), options)

    def __str__(self) -> str:
        return f"{self.protocol}://{'/'.join(self.parts)}"

    def __truediv__(self, key: str) -> Self:
        return replace(self, parts=(*self.parts, *filter(None, key.split("/"))))

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parents(self) -> list[Self]:
        return [replace(self, parts=self.parts[:count]) for count in range(len(self.parts) - 1, 0, -1)]

    @property
    def parent(self) -> Self:
        return replace(self, parts=self.parts[:-1])

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1]

    def with_name(self, name: str) -> Self:
        return self.parent / name

    @property
    def path(self) -> str:
        """As its file system takes it."""
        return str(self) if self.protocol in WEB else "/".join(self.parts)

    def file_system(self) -> Any:
        """It works in zarr's event loop. fsspec would make one for each thread, which takes a while."""
        made = _file_systems(os.getpid())
        if (key := (self.protocol, repr(self.options))) not in made:
            import fsspec

            options: dict[str, Any] = {"use_listings_cache": False} | self.options | {"asynchronous": True}
            if self.protocol == "s3":
                # s3fs would first ask for each chunk's size, to see whether to fetch it in parts.
                options.setdefault("max_concurrency", 1)
                given = options.get("config_kwargs") or {}
                options["config_kwargs"] = {"max_pool_connections": AT_ONCE} | given
            made[key] = fsspec.filesystem(self.protocol, **options)
        return made[key]

    def listing(self) -> dict[str, str]:
        """Every object under it, with the tag that its store changes along with its bytes."""
        found, start = _wait(self.file_system()._find(self.path, detail=True)), f"{self.path}/"
        return {
            name.removeprefix(start): str(info.get("ETag") or info.get("etag"))
            for name, info in found.items()
            if name.startswith(start) and not name.endswith("/")  # which some programs write for a folder
        }

    def stamp(self) -> str:
        """Changes when any object under it does."""
        return hashlib.sha256(repr(sorted(self.listing().items())).encode()).hexdigest()

    def version(self) -> list[str]:
        """An object's tag, and the time at which it was written."""
        info = _wait(self.file_system()._info(self.path))
        return [str(info[name]) for name in ("ETag", "etag", "LastModified", "updated") if name in info]

    def having(self, names: Collection[str]) -> list[str]:
        """Those of these small objects that it has. To list an empty folder, s3fs would list its parent."""
        found = together(lambda name: (self / name)._read(), names)
        return [name for name, data in zip(names, found, strict=True) if data is not None]

    def read(self) -> bytes | None:
        """None if there is no such object."""
        return _wait(self._read())

    async def _read(self) -> bytes | None:
        try:
            return await self.file_system()._cat_file(self.path)
        except FileNotFoundError:
            return None

    def read_each(self, names: Iterable[str]) -> list[bytes]:
        files = self.file_system()
        return together(lambda name: files._cat_file((self / name).path), names)

    def write(self, data: bytes) -> None:
        self.write_each({"": data})

    def write_each(self, objects: dict[str, bytes]) -> None:
        files = self.file_system()
        together(lambda name: files._pipe_file((self / name).path, objects[name]), objects)

    def upload_each(self, paths: dict[str, Path]) -> None:
        files = self.file_system()
        together(lambda name: files._put_file(str(paths[name]), (self / name).path), paths)

    def download(self, path: Path) -> None:
        _wait(self.file_system()._get_file(self.path, str(path)))

    def remove_each(self, names: Iterable[str]) -> None:
        """Many in one request, whose single failures go unreported: `clear` looks for them."""
        if paths := [(self / name).path for name in names]:
            with suppress(FileNotFoundError):
                _wait(self.file_system()._rm(paths))

    def clear(self, but: Collection[str] = ()) -> None:
        """Remove the objects under it."""
        if names := self.listing().keys() - but:
            self.remove_each(names)
            if left := self.listing().keys() - but:
                raise InputError(f"{self / min(left)} can't be removed")


@functools.cache
def _file_systems(pid: int) -> dict[tuple[str, str], Any]:
    return {}


def _wait(coroutine: Any) -> Any:
    from zarr.core.sync import sync

    return sync(coroutine)


def together(request: Callable[[Any], Awaitable[T]], items: Iterable[Any], at_once: int = AT_ONCE) -> list[T]:
    """Make a request for each item. After a failure, none is begun and none is left under way."""
    waiting, replies, errors = enumerate(items), dict[int, T](), list[Exception]()

    async def take_turns() -> None:
        for index, item in waiting:
            if errors:
                return
            try:
                replies[index] = await request(item)
            except Exception as error:
                errors.append(error)

    async def run() -> None:
        await asyncio.gather(*(take_turns() for _ in range(at_once)))

    try:
        _wait(run())
    except BaseException:  # an interrupt, which the event loop's thread doesn't get
        errors.append(InterruptedError())
        raise
    if errors:
        raise errors[0]
    return [replies[index] for index in range(len(replies))]


@contextmanager
def fetching(url: Url, done: str = "read") -> Iterator[None]:
    """Each store has its own exceptions. They aren't chained, since some hold a request's headers."""
    try:
        yield
    except (GpujobsError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{url} can't be {done}: {brief(error)}") from None


def storing(url: Url) -> AbstractContextManager[None]:
    return fetching(url, "written")


Place = Path | Url


def parsed(given: Any, options: dict[str, Any] | None = None) -> Any:
    """A `Url` for the text of one, and anything else as it is."""
    return Url.parse(given, options) if is_url(given) else given


def real_name(place: Any) -> str:
    """One text for all ways to write a path or a URL."""
    place = parsed(place)
    return str(place) if isinstance(place, Url) else os.path.realpath(os.path.expanduser(place))


def as_typed(place: Place) -> str:
    if isinstance(place, Path) and place.is_relative_to(Path.cwd()):
        return str(place.relative_to(Path.cwd()))
    return str(place)

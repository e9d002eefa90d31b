"""Folders in object storage or on a web server. Credentials, endpoints and retries are fsspec's."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gpujobs.errors import GpujobsError, InputError, require
from gpujobs.loaders.volumes.source import brief

WEB = {"http", "https"}
_PACKAGES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")} | dict.fromkeys(WEB, ("aiohttp", "http"))
"""For each protocol: the package that fsspec needs for it, and our extra."""
_URL = re.compile(r"[a-zA-Z][\w+]+://")


def is_url(value: Any) -> bool:
    return isinstance(value, str) and _URL.match(value) is not None


def refuse_url(name: str, value: Any) -> None:
    if is_url(value):
        raise InputError(f"{name} can't be a URL: write it to a disk, and copy it from there")


@dataclass(frozen=True)
class Url:
    """It can be joined and taken apart like a `Path`."""

    protocol: str
    parts: tuple[str, ...]
    """The bucket or host comes first."""
    options: dict[str, Any] = field(repr=False, hash=False)
    """For fsspec. They may be secret, so they go nowhere but to the workers."""

    @classmethod
    def parse(cls, text: str, options: dict[str, Any] | None = None) -> Self:
        protocol, _, rest = text.partition("://")
        protocol, parts = protocol.lower(), tuple(filter(None, rest.split("/")))
        if protocol not in _PACKAGES or not parts:
            raise InputError("a volume's URL is s3://BUCKET/..., gs://BUCKET/... or https://HOST/...")
        if "@" in parts[0] or (protocol in WEB and "?" in rest):
            raise InputError(
                "a volume's URL can't hold a login or a query, which would reach the logs; put credentials "
                "in fsspec's configuration, or in storage_options="
            )
        package, extra = _PACKAGES[protocol]
        for module in (package, "fsspec"):
            require(module, extra, f"reading from {protocol}://")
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

    def file_system(self, *, asynchronous: bool) -> Any:
        import fsspec

        # s3fs would first ask for each chunk's size, to see whether to fetch it in parts.
        options = ({"max_concurrency": 1} if self.protocol == "s3" else {}) | self.options
        return fsspec.filesystem(self.protocol, **options | {"asynchronous": asynchronous})

    def versions(self) -> list[tuple[str, str]]:
        """Every object under it, with the tag that its store changes along with its bytes."""
        file_system = self.file_system(asynchronous=False)
        file_system.invalidate_cache()
        found = file_system.find(str(self), detail=True)
        return sorted((name, str(info.get("ETag") or info.get("etag"))) for name, info in found.items())


@contextmanager
def fetching(url: Url) -> Iterator[None]:
    """Each store has its own exceptions. They aren't chained, since some hold a request's headers."""
    try:
        yield
    except (GpujobsError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{url} can't be read: {brief(error)}") from None

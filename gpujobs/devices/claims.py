"""The folder in which all users of a machine say which cards they hold, and which they wait for.

A claim is a file that counts while it is locked, so the kernel ends it when its last holder dies. Anybody can
put anything there. We therefore write only to files that we have just created, and follow no link.
"""

import fcntl
import json
import os
import re
import secrets
import stat
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace

from gpujobs.errors import DeviceError

FORMAT = 1
DEFAULT_FOLDER = "/tmp/gpujobs-locks"
LEASE = 5.0
"""A wait that has not been renewed for so many seconds is passed over, as after Ctrl-Z."""
_NAME = re.compile(r"[0-9a-f]{24}\.claim")
_MOST_BYTES = 1 << 16


@dataclass(frozen=True)
class Claim:
    cards: tuple[str, ...]
    """Their UUIDs. Within a card that a job has inherited, the name of that claim follows after a space."""
    count: int = 0
    """How many of the cards it waits for. Zero if it holds them."""
    memory: int = 0
    """The bytes of its share of a card, or zero for whole cards."""
    named: bool = False
    """The cards were named by number, and taken without waiting for a turn."""
    holds_more: bool = False
    """Its process keeps other cards until this wait is over."""
    collects: bool = False
    """A card has stood idle for it, so no later wait passes it any more."""
    since: float = 0.0
    party: str = field(default_factory=lambda: str(os.getpid()))
    """A process or a queue. One user's parties take turns, as users do."""
    pid: int = field(default_factory=os.getpid)
    user: int = field(default_factory=os.geteuid)
    name: str = ""
    """Like `user`, it is the file's, and is not stored in it."""


def kind_of(card: str) -> str:
    """Only cards of one kind compete with each other."""
    return "inherited" if " " in card else "cpu" if card.startswith("cpu") else "gpu"


class PostedClaim:
    """A claim of ours. It lasts until `withdraw`, or until every process that has `fd` has closed it."""

    def __init__(self, claim: Claim) -> None:
        self.claim = replace(claim, name=f"{secrets.token_hex(12)}.claim")
        with _folder() as folder:
            draft = f".{self.claim.name}"
            self.fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            self.close = weakref.finalize(self, os.close, self.fd)
            """Leave it to the other processes that have the descriptor."""
            self._path, self._owner = os.path.join(folder_path(), self.claim.name), os.getpid()
            try:
                fcntl.flock(self.fd, fcntl.LOCK_EX)
                self._write()
                os.fchmod(self.fd, 0o644)
                os.rename(draft, self.claim.name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                with suppress(OSError):
                    os.unlink(draft, dir_fd=folder)
                raise

    def take_over(self, pid: int) -> None:
        """In a forked child: be the one who withdraws it, and show the process `pid` as its holder."""
        self.claim, self._owner = replace(self.claim, pid=pid), os.getpid()
        with suppress(OSError):
            self._write()

    def renew(self) -> bool:
        """False if somebody has deleted the file, as a cleaner of /tmp does with old ones."""
        os.utime(self.fd)
        return os.fstat(self.fd).st_nlink > 0

    def withdraw(self) -> None:
        if self.close.alive and os.getpid() == self._owner:
            with suppress(OSError):
                os.unlink(self._path)
        self.close()

    def _write(self) -> None:
        stored = {name: value for name, value in asdict(self.claim).items() if name not in ("user", "name")}
        os.write(self.fd, f"{json.dumps({'format': FORMAT, **stored})}\n".encode())


def folder_path() -> str:
    return os.path.abspath(os.environ.get("GPUJOBS_LOCKS") or DEFAULT_FOLDER)


def read_claims() -> list[Claim]:
    """Those that count now. The files of ended ones are removed, where we may."""
    with _folder() as folder:
        claims = (_read(folder, name) for name in os.listdir(folder) if _NAME.fullmatch(name))
        return [claim for claim in claims if claim]


@contextmanager
def _folder() -> Iterator[int]:
    path = folder_path()
    try:
        folder = _open_folder(path)
        try:
            yield folder
        finally:
            os.close(folder)
    except OSError as error:
        raise DeviceError(
            f"can't keep reservations in {path}: {error.strerror}; it must be a folder with mode 1777, "
            "or GPUJOBS_LOCKS must name one"
        ) from None


def _open_folder(path: str) -> int:
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        with suppress(FileExistsError):
            os.makedirs(path)
            os.fchmod(folder := os.open(path, flags), 0o1777)
            return folder
        return os.open(path, flags)
    if stat.S_ISLNK(status.st_mode) and status.st_uid in (0, os.geteuid()):
        flags &= ~os.O_NOFOLLOW
    return os.open(path, flags)


def _read(folder: int, name: str) -> Claim | None:
    with suppress(OSError):
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
        try:
            if not stat.S_ISREG((status := os.fstat(fd)).st_mode):
                return None
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.unlink(name, dir_fd=folder)
        except BlockingIOError:
            claim = _parse(os.read(fd, _MOST_BYTES), status.st_uid, name)
            return None if claim and claim.count and time.time() - status.st_mtime > LEASE else claim
        finally:
            os.close(fd)
    return None


def _parse(data: bytes, user: int, name: str) -> Claim | None:
    """The last whole line counts. A later release may add fields, and keeps the meaning of these."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        stored = {"collects": False, **json.loads(data.split(b"\n")[-2])}
        blank = Claim((), user=user, name=name)
        values = {key: stored[key] for key in vars(blank) if key not in ("cards", "user", "name")}
        if all(type(value) is type(getattr(blank, key)) for key, value in values.items()):
            sound = 0 < values["pid"] < 1 << 31 and all(0 <= values[k] < 1 << 63 for k in ("count", "memory"))
            cards = tuple(map(str, stored["cards"]))
            return replace(blank, cards=cards, **values) if cards and sound else None
    return None

"""The queue's folder and its SQLite file. Every change of a job's state is one transaction here."""

import hashlib
import json
import os
import socket
import sqlite3
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import Any

from gpujobs.errors import GpujobsError, InputError
from gpujobs.log.stored import check_format
from gpujobs.scheduler.queue.job import ACTIVE, Job, Need, Outcome, Settings, past

FORMAT = 1
DATABASE = "queue.sqlite"
BUSY_SECONDS = 60.0
_SCHEMA = f"""
PRAGMA user_version = {FORMAT};
CREATE TABLE submissions (
    id INTEGER PRIMARY KEY, submitted REAL NOT NULL, directory BLOB NOT NULL, umask INTEGER NOT NULL,
    name TEXT NOT NULL, timeout REAL, grace REAL NOT NULL, retries INTEGER NOT NULL, environment BLOB NOT NULL
);
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, submission INTEGER NOT NULL, state TEXT NOT NULL DEFAULT 'waiting',
    arguments BLOB NOT NULL, need TEXT NOT NULL, priority INTEGER NOT NULL, tries INTEGER NOT NULL DEFAULT 0,
    devices TEXT NOT NULL DEFAULT '[]', exit_code INTEGER, reason TEXT NOT NULL DEFAULT '', started REAL,
    ended REAL, cancelling INTEGER NOT NULL DEFAULT 0, supervisor TEXT NOT NULL DEFAULT '',
    process TEXT NOT NULL DEFAULT ''
);
CREATE INDEX jobs_in_order ON jobs (state, need, priority DESC, id, submission);
CREATE INDEX jobs_by_submission ON jobs (submission);
CREATE TABLE unmet (job INTEGER NOT NULL, submission INTEGER NOT NULL, PRIMARY KEY (job, submission));
PRAGMA journal_mode = WAL;
"""
_JOBS = f"""
SELECT jobs.{", ".join(Job._fields)} FROM jobs JOIN submissions ON submissions.id = submission
"""
_AMONG = "IN (SELECT value FROM json_each(?))"


class QueueError(GpujobsError):
    """The queue's file can't be read or written."""


def queue_folder() -> Path:
    """One for each host, since a home folder is often shared by several, and their cards are not."""
    home = Path(os.environ.get("GPUJOBS_HOME") or "~/.gpujobs").expanduser().absolute()
    return home / f"queue-{socket.gethostname()}-{os.geteuid()}"


class Store:
    """It connects on first use. SQLite allows no connection to be open during a fork, so `close` first."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / DATABASE
        self._connection: sqlite3.Connection | None = None
        self._seen: object = None

    @cached_property
    def party(self) -> str:
        """How its claims name this queue."""
        return hashlib.sha256(os.fsencode(self.folder.resolve())).hexdigest()[:16]

    def create(self) -> None:
        """Make it if it isn't there. It appears whole, and of two who race, the first one's stays."""
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        self._check_owner()
        (self.folder / "logs").mkdir(0o700, exist_ok=True)
        if not self.path.exists():
            (draft := self.folder / f".draft-{os.getpid()}").unlink(missing_ok=True)
            draft.touch(0o600)
            try:
                with self._errors(), closing(sqlite3.connect(draft)) as connection:
                    connection.executescript(_SCHEMA)
                with suppress(FileExistsError):
                    os.link(draft, self.path)
            finally:
                draft.unlink()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = self._seen = None

    def log(self, job: int) -> Path:
        return self.folder / "logs" / f"{job}.log"

    def has_changed(self) -> bool:
        """Since the last call, through this connection or another."""
        seen, self._seen = self._seen, (self._run("PRAGMA data_version"), self._connect().total_changes)
        return seen != self._seen

    def jobs(self, ids: Collection[int] | None = None, states: Collection[str] | None = None) -> list[Job]:
        filters = {name: each for name, each in (("jobs.id", ids), ("state", states)) if each is not None}
        where = " AND ".join(f"{name} {_AMONG}" for name in filters) or "1"
        rows = self._run(f"{_JOBS} WHERE {where} ORDER BY jobs.id", *map(_listed, filters.values()))
        return [*map(Job._make, rows)]

    def ids(self, states: Collection[str] | None = None) -> set[int]:
        return {id for id, state in self.states().items() if states is None or state in states}

    def states(self) -> dict[int, str]:
        return dict(self._run("SELECT id, state FROM jobs"))

    def has_work(self) -> bool:
        return bool(self._run("SELECT 1 FROM jobs WHERE state IN ('waiting', 'running') LIMIT 1"))

    def first_in_line(self) -> list[Job]:
        """For each kind of need, the first job that waits for nothing else. They come in their order."""
        rows = self._run(
            """SELECT (
                SELECT id FROM jobs WHERE state = 'waiting' AND need = needs.need
                AND submission NOT IN (SELECT submission FROM unmet) ORDER BY priority DESC, id LIMIT 1
            ) FROM (SELECT DISTINCT need FROM jobs WHERE state = 'waiting') AS needs"""
        )
        return sorted(self.jobs([id for (id,) in rows if id], ["waiting"]), key=lambda job: -job.priority)

    def unmet(self) -> dict[int, list[int]]:
        """By submission, the jobs that it still waits for."""
        found: dict[int, list[int]] = {}
        for submission, job in self._run("SELECT submission, job FROM unmet ORDER BY job"):
            found.setdefault(submission, []).append(job)
        return found

    def settings(self, job: Job) -> tuple[Settings, dict[bytes, bytes]]:
        """With its environment."""
        columns = "directory, umask, name, timeout, grace, retries, environment"
        *values, variables = self._run(f"SELECT {columns} FROM submissions WHERE id = ?", job.submission)[0]
        return Settings(*values), dict(each.split(b"=", 1) for each in variables.split(b"\0") if each)

    def add(
        self,
        commands: Sequence[Sequence[str]],
        settings: Settings,
        environment: Mapping[str, str],
        need: Need,
        priority: int = 0,
        after: Collection[int] = (),
    ) -> list[int]:
        variables = os.fsencode("\0".join(f"{name}={value}" for name, value in environment.items()))
        with self._transaction():
            earlier = self.jobs(after)
            if unknown := set(after).difference(job.id for job in earlier):
                raise InputError(f"there is no job {min(unknown)}")
            values = (time.time(), *astuple(settings), variables)
            submission = self._insert("submissions VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", *values)
            into, needed = "jobs (submission, arguments, need, priority) VALUES (?, ?, ?, ?)", need.text()
            packed = (os.fsencode("\0".join(words)) for words in commands)
            ids = [self._insert(into, submission, arguments, needed, priority) for arguments in packed]
            for job in earlier:
                self._insert("unmet VALUES (?, ?)", job.id, submission)
            for job in (job for job in earlier if job.state not in ACTIVE):
                self._pass_on(job.id, job.state)
        return ids

    def begin(self, job: Job, devices: list[int | str], supervisor: str, process: str) -> bool:
        """Mark it as running. False if it has been cancelled, or if another process has had this try."""
        with self._transaction():
            self._run(
                """UPDATE jobs SET state = 'running', tries = tries + 1, devices = ?, supervisor = ?,
                process = ?, started = ?, exit_code = NULL, reason = ''
                WHERE id = ? AND state = 'waiting' AND tries = ?""",
                *(json.dumps(devices), supervisor, process, time.time(), job.id, job.tries),
            )
            return self._has_updated()

    def adopt(self, job: Job, supervisor: str) -> bool:
        """Take the place of its supervisor, which has died."""
        with self._transaction():
            where = "WHERE id = ? AND state = 'running' AND supervisor = ?"
            self._run(f"UPDATE jobs SET supervisor = ? {where}", supervisor, job.id, job.supervisor)
            return self._has_updated()

    def finish(self, id: int, supervisor: str, outcome: Outcome) -> None:
        """End the try that this supervisor had, if it had one and nobody has ended it."""
        with self._transaction():
            for job in (job for job in self.jobs([id], ["running"]) if job.supervisor == supervisor):
                state = "cancelled" if job.cancelling and outcome.state != "done" else outcome.state
                if state == "failed" and outcome.may_retry and job.tries <= self.settings(job)[0].retries:
                    state = "waiting"
                ended = None if state == "waiting" else time.time()
                self._run(
                    "UPDATE jobs SET state = ?, exit_code = ?, reason = ?, ended = ? WHERE id = ?",
                    *(state, outcome.exit_code, outcome.reason, ended, id),
                )
                if ended:
                    self._pass_on(id, state)

    def cancel(self, ids: Collection[int]) -> None:
        """A running job is only marked. The scheduler then tells its supervisor."""
        with self._transaction():
            waiting, where = self.ids(["waiting"]).intersection(ids), f"WHERE id {_AMONG}"
            self._run(f"UPDATE jobs SET cancelling = 1 {where} AND state = 'running'", _listed(ids))
            now = time.time()
            self._run(
                f"UPDATE jobs SET state = 'cancelled', reason = '', ended = ? {where}", now, _listed(waiting)
            )
            for id in sorted(waiting):
                self._pass_on(id, "cancelled")

    def clear(self) -> int:
        """Forget the jobs that have ended, with their logs. Their ids are never used again."""
        with self._transaction():
            ended = self.ids() - self.ids(ACTIVE)
            self._run(f"DELETE FROM jobs WHERE id {_AMONG}", _listed(ended))
            self._run("DELETE FROM submissions WHERE id NOT IN (SELECT submission FROM jobs)")
            self._run("DELETE FROM unmet WHERE submission NOT IN (SELECT id FROM submissions)")
        for id in ended:
            self.log(id).unlink(missing_ok=True)
        return len(ended)

    def _pass_on(self, id: int, state: str) -> None:
        """Release the jobs that wait for this one, which has ended, or skip them and all that follow them."""
        ended = [(id, state)]
        for job, how in ended:  # the list grows meanwhile
            waiting = "state = 'waiting' AND submission IN (SELECT submission FROM unmet WHERE job = ?)"
            if how != "done" and (
                rows := self._run(f"SELECT id FROM jobs INDEXED BY jobs_by_submission WHERE {waiting}", job)
            ):
                reason = f"job {job} {past(how)}"
                update = f"UPDATE jobs SET state = 'skipped', reason = ?, ended = ? WHERE id {_AMONG}"
                self._run(update, reason, time.time(), _listed([each for (each,) in rows]))
                ended += [(each, "skipped") for (each,) in rows]
            self._run("DELETE FROM unmet WHERE job = ?", job)

    def _check_owner(self) -> None:
        """Whoever can write there can have us run anything, and the file holds whole environments."""
        if (status := self.folder.lstat()).st_uid != os.geteuid():
            raise InputError(
                f"{self.folder} belongs to another user; set GPUJOBS_HOME to a folder of your own"
            )
        if status.st_mode & 0o077:
            self.folder.chmod(0o700)

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            self._check_owner()
            uri = f"{self.path.as_uri()}?mode=rw"
            connection = sqlite3.connect(uri, BUSY_SECONDS, uri=True, isolation_level=None)
            check_format(connection.execute("PRAGMA user_version").fetchone()[0], FORMAT, self.path)
            connection.execute("PRAGMA synchronous = FULL")  # or a power cut could make a job run again
            self._connection = connection
        return self._connection

    def _run(self, statement: str, *values: Any) -> list[Any]:
        with self._errors():
            return self._connect().execute(statement, values).fetchall()

    def _insert(self, into: str, *values: Any) -> int:
        with self._errors():
            return self._connect().execute(f"INSERT INTO {into}", values).lastrowid or 0

    def _has_updated(self) -> bool:
        return bool(self._run("SELECT changes()")[0][0])

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._run("BEGIN IMMEDIATE")
        with self._errors(), self._connect():  # which commits, or rolls back
            yield

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise QueueError(f"can't use the queue in {self.path}: {error}") from error


def _listed(values: Collection[object]) -> str:
    return json.dumps(list(values))

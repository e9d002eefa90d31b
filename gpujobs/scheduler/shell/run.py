"""`gpujobs run`: commands over the devices, each with a log, continued when the run is repeated.

`commands.jsonl` only grows. Each line is a `CommandRecord`, and of those with one key the latest counts.
"""

import hashlib
import json
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from gpujobs.devices import DeviceList
from gpujobs.errors import JobError
from gpujobs.log.rundir import RunDir, open_run, read_manifest
from gpujobs.log.stored import append_lines, read_lines, read_record
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.inputs import describe_change, note_unchecked
from gpujobs.scheduler.jobs.engine import open_engine
from gpujobs.scheduler.jobs.job_reader import JobReader
from gpujobs.scheduler.jobs.parallel import track, track_outcomes
from gpujobs.scheduler.jobs.submission import JobOptions, Outcomes
from gpujobs.scheduler.shell.command_inputs import current_digest
from gpujobs.scheduler.shell.commands import Command
from gpujobs.scheduler.shell.execute import CommandError, execute, last_lines
from gpujobs.scheduler.shell.named_gpus import warn_of_named_gpus
from gpujobs.scheduler.shell.order import Order
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.text import clipped, counted, duration, note, printable, table

COMMAND_LOG = "commands.jsonl"
TABLE_ROWS = 50


@dataclass(frozen=True)
class CommandRecord:
    key: str
    time: float
    state: Literal["waiting", "done", "failed"]
    command: str
    log: str
    worker: str = ""
    seconds: float | None = None
    reason: str = ""
    files: dict[str, str] = field(default_factory=dict)
    """The digests of its inputs: paths, variables as `$NAME`, and the places of programs as `$(NAME)`.
    Its outputs are here as `>PATH`."""


def run_folder(log_dir: Path, name: str, origin: str, commands: Sequence[Command] = ()) -> Path:
    """The run directory for commands from `origin`.

    With `commands`, each list has a folder of its own, so that two can run at once. Such folders differ
    only after the dot, and reuse each other's finished jobs.
    """
    stem = f"run-{re.sub(r'[^A-Za-z0-9_]+', '-', name).strip('-')[:40]}-{_digest(os.getcwd(), origin)[:8]}"
    return log_dir / (f"{stem}.{_digest(*(each.script for each in commands))[:8]}" if commands else stem)


def _digest(*texts: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(texts))).hexdigest()


def run_commands(
    commands: Sequence[Command],
    folder: Path,
    label: str,
    device_list: DeviceList,
    options: JobOptions,
    *,
    fresh: bool = False,
    show: bool = True,
    **engine_options: Any,
) -> list[CommandRecord]:
    """Run those that have not succeeded yet, and return what became of all."""
    with ExitStack() as stack:
        run = stack.enter_context(open_run(folder, "commands"))
        order = Order(commands)
        entries = _plan(commands, order, run, {} if fresh else read_entries(run.path))
        todo = {i: (commands[i], entry.log) for i, entry in enumerate(entries) if entry.state == "waiting"}
        if reused := len(entries) - len(todo):
            note(f"reusing {reused:,} of {len(entries):,} jobs, which are done; --fresh runs them again")
        if not todo:
            _begin(run, label, [])
            with Tracker(run, label, total=reused, unit="jobs", workers=[], done=reused):
                return entries
        warn_of_named_gpus(commands, engine_options.get("gpus_per_job", 1))
        paths = [Path.cwd(), run.path]
        engine = stack.enter_context(
            open_engine(
                device_list, paths=paths, preload=[execute.__module__], elastic=True, **engine_options
            )
        )
        _begin(run, label, [entries[index] for index in todo])
        tracker = stack.enter_context(track(engine, run, label, len(entries), reused, show))
        digest_once = cache(current_digest)
        for _, stage in groupby(sorted(todo, key=order.stages.__getitem__), order.stages.__getitem__):
            reader = JobReader(
                engine, execute, [(index, todo[index]) for index in stage], options, fixed=True
            )
            reader.reports_each = True
            reader.drain(lambda outcomes: _record(outcomes, entries, run, tracker, digest_once))
    return entries


def read_entries(folder: Path) -> dict[str, CommandRecord]:
    """The latest entry for each key, from this run and from those whose names differ only after the dot."""
    latest: dict[str, CommandRecord] = {}
    runs = [each for each in folder.parent.glob(f"{folder.stem}*") if each.is_dir() and read_manifest(each)]
    for run in runs:
        for line in read_lines(run / COMMAND_LOG):
            with suppress(TypeError):  # damaged: that job runs again
                entry = read_record(CommandRecord, line)
                if entry.time >= latest.get(entry.key, entry).time:
                    latest[entry.key] = entry
    return latest


def _append_entries(folder: Path, entries: list[CommandRecord]) -> None:
    append_lines(folder / COMMAND_LOG, (json.dumps(vars(entry)) for entry in entries))


def _plan(
    commands: Sequence[Command], order: Order, run: RunDir, earlier: dict[str, CommandRecord]
) -> list[CommandRecord]:
    """An entry for each command: the earlier one if that still holds, else one that is waiting."""
    digest_now = cache(current_digest)
    changes: list[str] = []
    counts: Counter[str] = Counter()
    keys, stale = [], set()
    for index, command in enumerate(commands):
        counts[command.script] += 1  # equal lines are separate jobs
        key = _digest(command.script, str(counts[command.script]))[:32]
        keys.append(key)
        entry = earlier.get(key)
        changed = entry and next((name for name, old in entry.files.items() if digest_now(name) != old), None)
        changes += [changed] if changed else []
        if not entry or entry.state != "done" or changed:
            stale.add(index)
    if changes:
        others = " and more" if len(set(changes)) > 1 else ""
        count = counted(len(changes), "finished jobs")
        note(f"running {count} again, after {describe_change(changes[0])}{others}")
    stale = order.with_dependents(stale)
    note_unchecked(earlier[key].files for index, key in enumerate(keys) if index not in stale)

    def waiting(index: int, key: str) -> CommandRecord:
        log = run.path / "logs" / f"{index:04}-{key[:8]}.log"
        return CommandRecord(key, time.time(), "waiting", commands[index].text, str(log))

    return [waiting(index, key) if index in stale else earlier[key] for index, key in enumerate(keys)]


def _begin(run: RunDir, label: str, waiting: list[CommandRecord]) -> None:
    run.write_manifest(source=label, directory=os.getcwd())
    (run.path / "logs").mkdir(exist_ok=True)
    _append_entries(run.path, waiting)  # from here on, their earlier successes don't count


def _record(
    outcomes: Outcomes,
    entries: list[CommandRecord],
    run: RunDir,
    tracker: Tracker,
    digest: Callable[[str], Any],
) -> None:
    """Each command is reported alone, so there is one outcome, or none for a try that will be repeated."""
    command = ""
    for index, value in zip(outcomes.indices, outcomes.values, strict=True):
        seconds, command = round(outcomes.end - outcomes.start, 3), entries[index].command
        entry = replace(entries[index], time=time.time(), worker=outcomes.worker, seconds=seconds)
        if isinstance(value, JobError):
            # A command's exit code and the end of its log say more than our own traceback.
            reason = value.__cause__.reason if isinstance(value.__cause__, CommandError) else value.reason
            error = Failure(reason, last_lines(entry.log)).error(index, value.device)
            outcomes = replace(outcomes, errors=[error])
            entries[index] = replace(entry, state="failed", reason=reason)
            note(f"{error}; see {_shown(entry.log)}")
        else:
            files, variables = value  # the values are the caller's, since a cluster's worker has others
            files |= {name: digest(name) for name in sorted(variables)}
            entries[index] = replace(entry, state="done", files=files)
        _append_entries(run.path, [entries[index]])
    track_outcomes(tracker, outcomes, command)


def closing_table(entries: Sequence[CommandRecord]) -> str:
    """A row for each job; of a long run, for its failed ones."""
    failed = [index for index, entry in enumerate(entries) if entry.state == "failed"]
    listed = range(len(entries)) if len(entries) <= TABLE_ROWS else failed[:TABLE_ROWS]
    rows = [_row(index, entries[index]) for index in listed]
    lines = [table([["job", "result", "time", "worker", "log", "command"], *rows])] if rows else []
    unlisted = "; commands.jsonl in the run's folder lists them all" if len(rows) < len(entries) else ""
    return "\n".join([*lines, f"{len(entries) - len(failed):,} done, {len(failed):,} failed{unlisted}"])


def _row(index: int, entry: CommandRecord) -> list[str]:
    result = f"failed: {entry.reason}" if entry.state == "failed" else entry.state
    seconds = "-" if entry.seconds is None else duration(entry.seconds)
    command = clipped(printable(entry.command[:201]), 200)
    return [str(index), result, seconds, entry.worker, _shown(entry.log), command]


def _shown(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)

"""A pool's worker: it runs batches of jobs, and gives back those that wait behind a slow one."""

import inspect
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from types import FunctionType
from typing import Any

from gpujobs.devices import current_device
from gpujobs.scheduler import large_arguments
from gpujobs.scheduler.jobs import file_use
from gpujobs.scheduler.jobs.lost_edits import REMARK, EditCheck
from gpujobs.scheduler.jobs.messages import JobResults, Left, Ready, Remark, RunJobs
from gpujobs.scheduler.jobs.setup_globals import SetupGlobals
from gpujobs.scheduler.pickling import NUMBERS, Packed, is_plain, pack_result
from gpujobs.scheduler.seeding import Seeder
from gpujobs.scheduler.shared_memory import Segment
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.script_state import follow, has_other_code

POSITION, STARTED = 0, 1
"""A worker's progress, which the parent can read even when the worker is stuck or dead: the current job's
place in its batch, and its `time.monotonic()` start (zero while none of the job's own code runs)."""
_NO_FUNCTION = Failure("no function was sent")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_rank = -1


def current_rank() -> int:
    """In a job, the rank by which the pool knows its worker."""
    return _rank


def serve(channel: Channel, progress: Segment, setup: Packed | None, limit: float) -> None:
    """The main function of the worker. A batch that takes over `limit` seconds is cut short."""
    global _rank
    extras: dict[str, Any] = {"device": current_device()}
    try:
        function: Any = setup and setup.unpack()
        shared = SetupGlobals(function)
        if setup:
            extras["state"] = function(current_device())
            shared.setup_has_run()
    except BaseException as error:
        channel.send(Left(Failure.of(error, "setup raised")))
        return
    channel.send(Ready())
    runner = _JobRunner(channel, progress, extras, shared)
    watched: SimpleQueue[_RunningBatch] = SimpleQueue()
    watcher = threading.Thread(target=_watch, args=(watched, limit), name="gpujobs-watcher", daemon=True)
    while True:
        message = channel.recv()
        batch, _rank = _RunningBatch(channel, message), message.rank
        if len(message.jobs) > 1:
            if watcher.ident is None:
                watcher.start()
            watched.put(batch)
        runner.run(message, batch)
        del message, batch
        large_arguments.forget_unused(channel.stays_quiet)


class _RunningBatch:
    """The jobs left and the outcomes not yet sent. Jobs run from the left and go back from the right."""

    def __init__(self, channel: Channel, message: RunJobs) -> None:
        self.jobs = deque(message.jobs)
        self.values: list[Any] = []
        self.over = threading.Event()
        self._channel = channel
        self._since = time.time()
        self._lock = threading.Lock()

    def report(self, *, give_back: bool = False, last: bool = False, restarting: bool = False) -> None:
        with self._lock:
            if self.over.is_set():
                return
            returned = []
            with suppress(IndexError):  # the main thread may take the last job at any time
                while give_back and self.jobs:
                    returned.append(self.jobs.pop())
            values, end = self.values[:], time.time()
            try:
                self._channel.send(JobResults(values, self._since, end, len(returned), last, restarting))
            except BaseException:
                # The parent matches outcomes to jobs by counting, so none may go missing.
                self.jobs.extend(reversed(returned))
                raise
            del self.values[: len(values)]
            if values:
                self._since = end
            if last:
                self.over.set()


def _watch(batches: SimpleQueue[_RunningBatch], limit: float) -> None:
    """A thread that gives back the jobs of a batch that is late."""
    while True:
        batch = batches.get()
        if not batch.over.wait(limit):
            with suppress(EOFError, OSError):  # the running job may hold every descriptor
                batch.report(give_back=True)


class _JobRunner:
    def __init__(
        self, channel: Channel, progress: Segment, extras: dict[str, Any], shared: SetupGlobals
    ) -> None:
        self._progress = memoryview(progress.memory).cast("d")
        self._channel, self._extras, self._pid = channel, extras, os.getpid()
        self._seeder, self._shared = Seeder(), shared
        self._unchecked: Any = None
        self._checked: set[str] = set()
        """The functions, by name, whose first job has had an `EditCheck`."""
        self._call: Callable[[Any], Any] | Failure = _NO_FUNCTION

    def run(self, message: RunJobs, batch: _RunningBatch) -> None:
        self._progress[POSITION] = 0
        if message.script and has_other_code(message.script):
            batch.report(give_back=True, last=True, restarting=True)
            return
        if message.function:
            self._call = _NO_FUNCTION  # lets go of the last one's arrays
            try:
                if message.script:
                    follow(message.script)
                self._call = taking_a_job(function := message.function.unpack(), self._extras)
                self._shared.give_to(function)
                if (name := str(getattr(function, "__qualname__", ""))) not in self._checked:
                    self._checked.add(name)
                    self._unchecked = function
            except BaseException as error:
                self._call = Failure.of(error, "the function could not be loaded in the worker")
        progress, values, take, restarting = self._progress, batch.values, batch.jobs.popleft, False
        for position, index in enumerate(message.indices):
            try:
                job = take()
            except IndexError:
                break
            progress[POSITION] = position
            value = self._outcome(index, job, message.seed)
            values.append(value)
            if type(value) is Failure and (restarting := value.spoils_worker):
                break
            if (message.reports_each or (type(value) is Packed and value.buffers)) and batch.jobs:
                batch.report()
        _flush_output()
        batch.report(give_back=True, last=True, restarting=restarting)

    def _outcome(self, index: int, job: Any, seed: int | None) -> Any:
        call, progress, files = self._call, self._progress, file_use.watcher
        if isinstance(call, Failure):
            return call
        context = "its arguments could not be unpickled"
        try:
            if files.is_on:
                files.begin_job()
            if type(job) is Packed:
                job = job.unpack()
            context = ""
            if seed is not None:
                self._seeder.seed(seed, index)
            check, self._unchecked = self._unchecked is not None and EditCheck(self._unchecked, job), None
            progress[STARTED] = time.monotonic()
            try:
                value = call(job)
            finally:
                progress[STARTED] = 0.0
            if check and value is None and check.finds_edit():
                self._channel.send(Remark(REMARK))
            if files.is_on:
                value = files.end_job(job, value)
            context = "its result could not be pickled"
            return value if type(value) in NUMBERS or is_plain(value) else pack_result(value)
        except BaseException as error:  # sys.exit() too ends only the job
            if os.getpid() != self._pid:  # a fork of the job's own, which must not go on to other jobs
                raise
            return Failure.of(error, context)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # the job may have closed or replaced it
            stream.flush()


def taking_a_job(function: Callable[..., Any], extras: dict[str, Any]) -> Callable[[Any], Any]:
    """Wrap `function` to take one job. It gets the extras that it names, and `state` also by `**kwargs`."""
    parameters: dict[str, inspect.Parameter] = {}
    code = function.__code__ if type(function) is FunctionType and not vars(function) else None
    # A pool's `submit` sends the function each time, and asking for a signature takes longer than a tiny job.
    if not code or code.co_flags & inspect.CO_VARKEYWORDS or extras.keys() & code.co_varnames:
        with suppress(TypeError, ValueError):  # some built-ins have no signature
            parameters = dict(inspect.signature(function).parameters)
    bound = function.keywords if isinstance(function, partial) else {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    takes = {*parameters, "state"} if takes_any else set(parameters)
    wanted = [name for name in extras if name in takes and name not in bound]
    if wanted:
        function = _with_extras(function, {name: extras[name] for name in wanted}, parameters)

    def call(job: Any) -> Any:
        kind = type(job)
        if kind is tuple or kind is list:
            return function(*job)
        return function(**job) if kind is dict else function(job)

    return call


def _with_extras(
    function: Callable[..., Any], extras: dict[str, Any], parameters: dict[str, inspect.Parameter]
) -> Callable[..., Any]:
    """The job's arguments fill the parameters around the extras. A job may also give its own extras."""
    names = [name for name, each in parameters.items() if each.kind in _POSITIONAL]
    places = [(place, name) for place, name in enumerate(names) if name in extras]
    open_ended = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())

    def call(*args: Any, **kwargs: Any) -> Any:
        keywords = {**extras, **kwargs}
        gives_its_own = not open_ended and len(args) > len(names) - len(places)
        for place, name in places:
            if place <= len(args):
                value = keywords.pop(name)
                if not gives_its_own or place == len(args):
                    args = (*args[:place], value, *args[place:])
        return function(*args, **keywords)

    return call

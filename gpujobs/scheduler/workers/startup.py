"""A worker's first moments: tie its life to the parent's, then take on the caller's state and its device."""

import atexit
import ctypes
import fcntl
import gc
import os
import signal
import socket
import sys
import traceback
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from gpujobs.devices import Placement, set_current_device
from gpujobs.errors import InputError
from gpujobs.scheduler.workers.channel import Channel, readable
from gpujobs.scheduler.workers.log_records import send_records
from gpujobs.scheduler.workers.script_state import ScriptState, follow, script_state

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_HEAP = 1 << 30

_calling_modules: set[str] = set()
"""In a worker: the modules whose top-level code started it."""


def _modules_being_imported() -> frozenset[str]:
    """The modules whose import this thread is running. `__main__` isn't one, as no worker imports it."""
    tops = (frame.f_globals for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
    specs = (names.get("__spec__") for names in tops)
    modules = frozenset(spec.name for spec in specs if spec and getattr(spec, "_initializing", False))
    if again := modules & _calling_modules:
        raise InputError(
            f"importing {min(again)} starts workers, and each would have to import it in turn; "
            "move that call into a function"
        )
    return modules


@dataclass(frozen=True)
class CallerState:
    """The caller's environment, directory, import path and settings, as they are when this is created."""

    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    directory: str = field(default_factory=os.getcwd)
    path: list[str] = field(default_factory=lambda: list(sys.path))
    argv: list[str] = field(default_factory=lambda: list(sys.argv))
    modules: frozenset[str] = field(default_factory=_modules_being_imported)
    script: ScriptState = field(default_factory=script_state)


def run(*handles: Any) -> None:
    """The target of every worker process."""
    connection, death_pipe, stdout, stderr = (handle.detach() for handle in handles)
    gc.enable()  # the server imports faster without it
    _die_with(death_pipe)
    _print_to(stdout, stderr)
    # The worker got /dev/null in place of a resource tracker. Forget it, so that a job can start a real one.
    sys.modules["multiprocess.resource_tracker"]._resource_tracker._fd = None
    # The server lives while any process holds this pipe, so the job's own children must not get it.
    alive = open(sys.modules["multiprocess.forkserver"]._forkserver._forkserver_alive_fd, "wb", 0)  # noqa: SIM115
    os.set_inheritable(alive.fileno(), False)
    os.register_at_fork(after_in_child=alive.close)
    os.set_inheritable(connection, False)
    channel = Channel(socket.socket(fileno=connection))
    os.register_at_fork(after_in_child=channel.close)
    with suppress(EOFError):  # the parent has closed the channel, which asks the worker to end
        caller, placement = channel.recv()
        _enter(caller)
        occupy(placement)
        _reseed()
        send_records(channel.send)
        follow(caller.script)
        main, args = channel.recv()
        try:
            main(channel, *args)
        finally:
            warnings.simplefilter("ignore", ResourceWarning)  # what is still open closes with the process
    atexit._run_exitfuncs()  # a forked process skips them, and libraries remove their scratch files there


def occupy(placement: Placement) -> ExitStack:
    """Confine this process to a placement, until the result is closed. CUDA must not have started yet."""
    undo = limit_threads(placement.threads)
    variables = placement.environment()
    undo.callback(os.environ.update, {name: os.environ[name] for name in variables if name in os.environ})
    for name in variables:
        undo.callback(os.environ.pop, name, None)
    os.environ.update(variables)
    set_current_device(placement.device)
    return undo


def limit_threads(threads: int) -> ExitStack:
    """Limit the loaded libraries, which no longer read the variables, until the result is closed."""
    undo = ExitStack()
    if torch := sys.modules.get("torch"):
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
    if "numpy" in sys.modules:
        from threadpoolctl import threadpool_limits

        undo.enter_context(threadpool_limits(threads))
    return undo


def _reseed() -> None:
    """A preloaded library would give every worker the same random stream."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.manual_seed(int.from_bytes(os.urandom(7)))


def keep_heap() -> None:
    """Have glibc reuse large freed blocks. A model that faults in fresh pages for each layer is slow."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _KEPT_HEAP)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_HEAP)


def _die_with(death_pipe: int) -> None:
    """Have the kernel kill this worker and its children when the parent's end of the pipe closes.

    No code of ours has to run for that, so it works while a job is stuck or holds the GIL.
    """
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.set_inheritable(death_pipe, False)
    fcntl.fcntl(death_pipe, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(death_pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(death_pipe, fcntl.F_SETFL, os.O_ASYNC)
    if readable([death_pipe], 0):  # it was closed already
        os._exit(1)


def _print_to(stdout: int, stderr: int) -> None:
    for fd, number in ((stdout, 1), (stderr, 2)):
        os.dup2(fd, number)
        os.close(fd)
    # Buffered by line, so that a worker that is killed loses no output.
    sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115


def _enter(caller: CallerState) -> None:
    os.environ.clear()
    os.environ.update(caller.environment)
    os.chdir(caller.directory)
    sys.path[:] = caller.path
    sys.argv[:] = caller.argv
    _calling_modules.update(caller.modules)
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = None  # it may have cached the server's TMPDIR

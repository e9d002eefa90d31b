"""New processes from multiprocess's forkserver.

We keep servers of our own rather than the library's global one: one per set of preloaded modules, in a
session that the terminal's Ctrl-C doesn't reach, and with children that never import `__main__`.
"""

import atexit
import io
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from multiprocess import context, forkserver, popen_forkserver, reduction, util

from gpujobs.scheduler.workers.orphans import SERVER_MARK

# Read once by the interpreter or a preloaded library, so a change needs a new server.
_READ_AT_START = (
    *("LD_", "PYTHON", "MALLOC_", "TZ", "LANG", "LC_"),
    *("OMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "TORCH", "PYTORCH"),
)
_LONGEST_SOCKET_FOLDER = 70  # a socket's whole path must fit in 108 bytes

# Slurm sends SIGTERM to every process; the server stays so that the parent can still save its work.
# It ends when the parent and all workers are gone, however they went, and takes along its socket and
# whatever the workers left running. The path comes first, or a signal.py in the directory would be imported.
_SERVER = f"""{SERVER_MARK}
import sys
address, listener, alive, preload, *sys.path[:] = sys.argv[1:]
import os, signal
signal.signal(signal.SIGTERM, lambda *_: None)
try:
    from multiprocess.forkserver import main
    from gpujobs.scheduler.workers import orphans
    orphans.adopt_orphans()
    main(int(listener), int(alive), preload.split())
except Exception:
    sys.excepthook(*sys.exc_info())
finally:
    try:
        os.unlink(address)
        os.rmdir(os.path.dirname(address))
    finally:
        try:
            orphans.kill_orphans()
        finally:
            os._exit(0)
"""


class _Server(forkserver.ForkServer):
    def __init__(self, preload: tuple[str, ...]) -> None:
        super().__init__()
        self._modules = ("gpujobs.scheduler.workers.startup", *preload)
        self._process: subprocess.Popen[bytes] | None = None
        self._settings: object = None
        self._forkserver_address = ""

    def ensure_running(self) -> None:
        settings = _inherited()
        alive = self._process and self._process.poll() is None and os.path.exists(self._forkserver_address)
        if alive and settings == self._settings:
            return
        self.release()
        self._settings = settings
        parent = tempfile.gettempdir()
        short = len(os.fsencode(parent)) <= _LONGEST_SOCKET_FOLDER
        folder = tempfile.mkdtemp(prefix="gpujobs-", dir=parent if short else "/tmp")
        self._forkserver_address = os.path.join(folder, "server")
        alive_r, self._forkserver_alive_fd = os.pipe()
        with socket.socket(socket.AF_UNIX) as listener, open(alive_r, "rb"):
            listener.setblocking(True)
            listener.bind(self._forkserver_address)
            listener.listen()
            fds = (listener.fileno(), alive_r)
            arguments = [self._forkserver_address, *map(str, fds), " ".join(self._modules), *_import_path()]
            self._process = subprocess.Popen(
                [sys.executable, *util._args_from_interpreter_flags(), "-c", _SERVER, *arguments],
                pass_fds=fds,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def connect_to_new_process(self, fds: Sequence[int]) -> tuple[int, int]:
        """As the library's, but without starting its resource tracker: we make nothing that it tracks."""
        self.ensure_running()
        with ExitStack() as theirs, ExitStack() as ours, socket.socket(socket.AF_UNIX) as client:
            (status, status_end), (data_end, data) = os.pipe(), os.pipe()
            no_tracker = os.open(os.devnull, os.O_WRONLY)
            theirs.callback(util.close_fds, status_end, data_end, no_tracker)
            ours.callback(util.close_fds, status, data)
            client.connect(self._forkserver_address)
            reduction.sendfds(client, [data_end, status_end, self._forkserver_alive_fd, no_tracker, *fds])
            ours.pop_all()
        return status, data

    def release(self) -> None:
        """Let the server end once its workers have."""
        if self._process:
            os.close(self._forkserver_alive_fd)
            _released.append(self._process)
            self._process = None
        _released[:] = [process for process in _released if process.poll() is None]


_servers: dict[tuple[str, ...], _Server] = {}
_released: list[subprocess.Popen[bytes]] = []
_lock = threading.Lock()


class Child(popen_forkserver.Popen):
    """A process that runs `target(*fds)`, with `.pid`, `.sentinel`, `.wait()` and `.close()`."""

    def __init__(self, target: Callable[..., None], fds: Sequence[int], preload: tuple[str, ...]) -> None:
        self._target, self._passed, self._preload = target, fds, preload
        super().__init__(None)

    def _launch(self, _: Any) -> None:
        handles = [self.DupFd(self.duplicate_for_child(fd)) for fd in self._passed]
        process = context.ForkServerProcess(target=self._target, args=handles, daemon=False)
        data = io.BytesIO()
        context.set_spawning_popen(self)
        try:
            reduction.dump({"sys_path": _import_path()}, data)
            reduction.dump(process, data)
        finally:
            context.set_spawning_popen(None)
        with _lock:
            self.sentinel, pipe = _server(self._preload).connect_to_new_process(self._fds)
        self.finalizer = util.Finalize(self, util.close_fds, (self.sentinel,))
        with open(pipe, "wb") as file:
            file.write(data.getbuffer())
        self.pid = forkserver.read_signed(self.sentinel)


def warm_up(preload: Sequence[str] = ()) -> None:
    """Start the server now, so that it imports `preload` while the caller does something else."""
    with _lock:
        _server(tuple(preload)).ensure_running()


def _server(preload: tuple[str, ...]) -> _Server:
    if preload not in _servers:
        _servers[preload] = _Server(preload)
    return _servers[preload]


def _inherited() -> object:
    """What workers take from the server as it was started, and not from the caller."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}
    with open("/proc/thread-self/status", "rb") as status:
        return variables, [line for line in status if line.startswith((b"Umask:", b"Cpus_allowed:"))]


def _import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


@atexit.register
def _disown() -> None:
    """The servers end just after this process, which `Popen` would otherwise warn of."""
    for process in (*_released, *(server._process for server in _servers.values())):
        if process:
            process.returncode = 0


def _forget_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    while _servers:
        _servers.popitem()[1].release()


os.register_at_fork(after_in_child=_forget_in_child)

"""New processes from multiprocess's forkserver.

We keep servers of our own rather than the library's global one: one for each set of frameworks, in a
session that the terminal's Ctrl-C doesn't reach, and with children that never import `__main__`.
"""

import atexit
import gc
import io
import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from multiprocess import context, forkserver, popen_forkserver, reduction, util

from gpujobs.devices.processes import SERVER_MARK
from gpujobs.scheduler.workers.preload import FRAMEWORKS, Preload, skip_slow_finalizers

# The interpreter or NumPy reads these once, so another value needs another server.
_READ_AT_START = "LD_|PYTHON|MALLOC_|TZ|LANG|LC_|OMP_|KMP_|MKL_|OPENBLAS_|NPY_"
# Importing a library sets these in the caller just as it does in the server, so they are no change.
_SET_ON_IMPORT = "KMP_DUPLICATE_LIB_OK=True|CHAINER_CUDNN=0|TORCHINDUCTOR_CACHE_DIR={tmp}/torchinductor_[^/]*"
_LONGEST_SOCKET_FOLDER = 70  # a socket's whole path must fit in 108 bytes

# Slurm sends SIGTERM to every process; the server stays so that the parent can still save its work.
# So do its workers at a warning, SIGUSR1 or SIGUSR2, which is the parent's to act on.
# It ends when the parent and all workers are gone, however they went, and takes along its socket and
# whatever the workers left running. The path comes first, or a signal.py in the directory would be imported.
_SERVER = f"""{SERVER_MARK}
import sys
address, caller, listener, alive, preload, *sys.path[:] = sys.argv[1:]
import gc, os, shutil, signal
gc.disable()
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda *_: None)
def leave():
    signal.signal(signal.SIGRTMIN, lambda *_: None)
    try:
        shutil.rmtree(os.path.dirname(address), ignore_errors=True)
        orphans.kill_orphans()
    finally:
        os._exit(0)
try:
    from gpujobs.scheduler.workers import orphans
    orphans.adopt_orphans()
    orphans.when_orphaned(int(caller), int(alive), leave)
    from gpujobs.scheduler.workers import forkserver, startup
    forkserver.serve(int(listener), int(alive), preload.split())
except Exception:
    if os.getppid() == int(caller):
        sys.excepthook(*sys.exc_info())
finally:
    leave()
"""


def serve(listener: int, alive: int, modules: list[str]) -> None:
    """The library's server, which before each fork also imports the modules that the request names."""
    receive_fds = reduction.recvfds

    def receive_and_import(connection: socket.socket, most: int) -> list[int]:
        *fds, request = receive_fds(connection, most)
        with open(request, "rb") as file, suppress(Exception):  # a worker then meets the error itself
            sys.path[:], wanted = pickle.load(file)
            if missing := [name for name in wanted if name not in sys.modules]:
                os.chdir(f"/proc/{os.getppid()}/cwd")  # the server's own directory may have been deleted
                for name in missing:
                    __import__(name)
        skip_slow_finalizers()
        gc.freeze()  # or a worker's collections would visit, and so copy, all that was imported
        return fds

    reduction.recvfds = receive_and_import
    os.register_at_fork(after_in_child=lambda: setattr(reduction, "recvfds", receive_fds))
    forkserver.main(listener, alive, modules)


class _Server:
    def __init__(self, modules: Sequence[str]) -> None:
        parent = tempfile.gettempdir()
        short = len(os.fsencode(parent)) <= _LONGEST_SOCKET_FOLDER
        folder = tempfile.mkdtemp(prefix="gpujobs-", dir=parent if short else "/tmp")
        self._address = os.path.join(folder, "server")
        alive_r, self._alive_fd = os.pipe()
        with socket.socket(socket.AF_UNIX) as listener, open(alive_r, "rb"):
            listener.setblocking(True)
            listener.bind(self._address)
            listener.listen()
            fds = (listener.fileno(), alive_r)
            arguments = [self._address, *map(str, (os.getpid(), *fds)), " ".join(modules), *_import_path()]
            self.process = subprocess.Popen(
                [sys.executable, *util._args_from_interpreter_flags(), "-c", _SERVER, *arguments],
                pass_fds=fds,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def is_reachable(self) -> bool:
        return self.process.poll() is None and os.path.exists(self._address)

    def fork(self, fds: Sequence[int], modules: Sequence[str]) -> tuple[int, int]:
        """As the library's `connect_to_new_process`, but without starting a resource tracker."""
        with ExitStack() as theirs, ExitStack() as ours, socket.socket(socket.AF_UNIX) as client:
            (status, status_end), (data_end, data) = os.pipe(), os.pipe()
            no_tracker, request = os.open(os.devnull, os.O_WRONLY), os.memfd_create("gpujobs")
            theirs.callback(util.close_fds, status_end, data_end, no_tracker, request)
            ours.callback(util.close_fds, status, data)
            os.pwrite(request, pickle.dumps((_import_path(), modules)), 0)
            client.connect(self._address)
            reduction.sendfds(client, [data_end, status_end, self._alive_fd, no_tracker, *fds, request])
            ours.pop_all()
        return status, data

    def release(self) -> None:
        """Let the server end once its workers have."""
        os.close(self._alive_fd)
        _released[:] = [process for process in (*_released, self.process) if process.poll() is None]


_servers: dict[tuple[object, object], _Server] = {}
"""By frameworks and by what the server inherited, with the one that was used last at the end."""
_released: list[subprocess.Popen[bytes]] = []
_lock = threading.Lock()


class Child(popen_forkserver.Popen):
    """A process that runs `target(*fds)`, with `.pid`, `.sentinel`, `.wait()` and `.close()`."""

    def __init__(self, target: Callable[..., None], fds: Sequence[int], preload: Preload) -> None:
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
            self.sentinel, pipe = _server(self._preload).fork(self._fds, self._preload.modules)
        self.finalizer = util.Finalize(self, util.close_fds, (self.sentinel,))
        with open(pipe, "wb") as file:
            file.write(data.getbuffer())
        self.pid = forkserver.read_signed(self.sentinel)


def warm_up(preload: Preload) -> None:
    """Start the server now, so that its imports pass while the caller does something else."""
    with _lock:
        _server(preload)


def _server(preload: Preload) -> _Server:
    kind = (preload.frameworks, preload.on_gpu)
    key = (kind, _inherited(preload.frameworks))
    if key in _servers and not _servers[key].is_reachable():
        _servers.pop(key).release()
    _servers[key] = _servers.pop(key) if key in _servers else _Server(preload.modules)
    # The previous environment's server stays, for a program that changes a variable and changes it back.
    for old in [other for other in _servers if other[0] == kind][:-2]:
        _servers.pop(old).release()
    return _servers[key]


def _inherited(frameworks: Sequence[str]) -> object:
    """What workers take from the server as it was started, and not from the caller."""
    read = re.compile("|".join([_READ_AT_START, *(FRAMEWORKS[name] for name in frameworks)]))
    default = re.compile(_SET_ON_IMPORT.format(tmp=re.escape(tempfile.gettempdir())))
    variables = (f"{name}={os.environ[name]}" for name in os.environ if read.match(name))
    with open("/proc/thread-self/status", "rb") as status:
        limits = tuple(line for line in status if line.startswith((b"Umask:", b"Cpus_allowed:")))
    return frozenset(each for each in variables if not default.fullmatch(each)), limits


def _import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


@atexit.register
def _disown() -> None:
    """The servers end just after this process, which `Popen` would otherwise warn of."""
    for process in (*_released, *(server.process for server in _servers.values())):
        process.returncode = 0


def _forget_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    while _servers:
        _servers.popitem()[1].release()


os.register_at_fork(after_in_child=_forget_in_child)

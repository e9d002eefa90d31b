"""A Dask cluster of our own under Slurm: in jobs that we submit, or on the nodes of the caller's allocation.

dask-jobqueue writes the job script and runs the scheduler. It neither tells why a job waits, nor passes on a
refusal, nor gives up on jobs that keep failing, so we submit and watch them ourselves.
"""

import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from gpujobs.devices import PLACEMENT_VARIABLES
from gpujobs.errors import GpujobsError, InputError, require
from gpujobs.log.files import run_afterwards, temporary_folder
from gpujobs.scheduler.dask import slurm_node
from gpujobs.scheduler.dask.slurm_settings import Slurm
from gpujobs.scheduler.shell.execute import last_lines
from gpujobs.text import counted, note

JOBS, DEFAULTS = 4, {"cores": 4, "memory": "16GB"}
MOST_FAILURES = 3
"""So many jobs in a row that end without ever having connected end the run."""
LOOK_SECONDS, LONGEST_PAUSE = 0.2, 15.0
"""Slurm is asked ever more rarely while nothing changes, since its controller is everybody's."""
_ASKS_FOR_GPUS = re.compile(r"--gres\b.*gpu|--gpus|(^|\s)-G")


@contextmanager
def slurm_cluster(asked: Slurm, gpus_per_job: int, fail: Callable[[GpujobsError], None]) -> Iterator[Any]:
    """`fail` is called, from another thread, if there will be no more workers."""
    if not shutil.which("sbatch"):
        raise InputError("the cluster 'slurm' needs Slurm's commands, and there is no sbatch here")
    require("cryptography", "slurm", "a cluster that only its own workers can join")
    name = f"gpujobs-{secrets.token_hex(4)}"
    with ExitStack() as stack:
        # Only its owner can enter it. It holds the workers' keys, so the nodes must see it.
        folder = stack.enter_context(temporary_folder(_shared_folder(asked)))
        cluster = stack.enter_context(_open_cluster(asked, gpus_per_job, name, folder))
        inside = "SLURM_JOB_ID" in os.environ and asked.jobs is None
        workers = _Allocation(cluster, folder) if inside else _Jobs(cluster, asked.jobs or JOBS, name)
        stack.enter_context(workers.running())
        over = threading.Event()
        watcher = threading.Thread(
            target=_watch, args=(workers, over, fail), name="gpujobs-slurm", daemon=True
        )
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(over.set)
        yield cluster


def _setting(asked: Slurm, key: str) -> Any:
    require("dask_jobqueue", "slurm", "the cluster 'slurm'")  # which loads its configuration
    section = asked.settings.get("config_name", "slurm")
    return asked.settings.get(key, sys.modules["dask"].config.get(f"jobqueue.{section}.{key}", None))


def _shared_folder(asked: Slurm) -> Path:
    folder = Path(os.path.expandvars(_setting(asked, "shared_temp_directory") or ".")).expanduser().absolute()
    # dask-jobqueue puts paths into its script without quotes.
    if not re.fullmatch(r"[\w@+=:,./-]+", str(folder)) or not os.access(folder, os.W_OK):
        raise InputError(
            f"the workers' keys can't be kept in {folder}; give --slurm shared_temp_directory=FOLDER, "
            "which is writable, is seen by the nodes, and has no space in its path"
        )
    return folder


def _open_cluster(asked: Slurm, gpus_per_job: int, name: str, folder: Path) -> Any:
    directives = list(_setting(asked, "job_extra_directives") or ())
    if asked.gpus is not None or not any(map(_ASKS_FOR_GPUS.search, directives)):
        gpus = gpus_per_job if asked.gpus is None else asked.gpus
        directives = [each for each in directives if not _ASKS_FOR_GPUS.search(each)] + [
            f"--gres=gpu:{gpus}"
        ] * bool(gpus)
    scheduler = {
        "dashboard": False,
        "dashboard_address": "127.0.0.1:0",
        **(_setting(asked, "scheduler_options") or {}),
    }
    settings = {
        **asked.settings,
        **{key: _setting(asked, key) or value for key, value in DEFAULTS.items()},
        "log_directory": _setting(asked, "log_directory") or str(folder),
        "job_extra_directives": directives,
        "worker_extra_args": [
            *(_setting(asked, "worker_extra_args") or ()),
            slurm_node.GROUP,
            str(gpus_per_job),
        ],
        "scheduler_options": scheduler,
        "job_name": name,
    }
    try:
        return sys.modules["dask_jobqueue"].SLURMCluster(
            **settings, processes=1, security=_credentials(folder), worker_command=slurm_node.__name__
        )
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"the settings for Slurm can't be used: {str(error).splitlines()[0]}") from None


def _credentials(folder: Path) -> Any:
    """Dask's temporary ones, as files. A peer without them can't connect."""
    security = sys.modules["distributed"].Security
    texts = security.temporary().get_tls_config_for_role("worker")
    paths = {name: folder / f"{name}.pem" for name in ("ca_file", "cert", "key")}
    for name, path in paths.items():
        path.touch(0o600)
        path.write_text(texts[name])
    roles = ("client", "scheduler", "worker")
    files = {f"tls_{role}_{name}": str(paths[name]) for role in roles for name in ("cert", "key")}
    return security(require_encryption=True, tls_ca_file=str(paths["ca_file"]), **files)


def _environment() -> dict[str, str]:
    """Without the caller's own cards and threads, which Slurm would pass on."""
    ours = PLACEMENT_VARIABLES if "GPUJOBS_CORES" in os.environ else ("CUDA_VISIBLE_DEVICES",)
    return {name: value for name, value in os.environ.items() if name not in ours}


def _ask(*words: str, script: str = "") -> subprocess.CompletedProcess[str]:
    """Out of the terminal's reach, so that Ctrl-C isn't taken for Slurm's answer."""
    options: dict[str, Any] = {"env": _environment(), "start_new_session": True, "errors": "replace"}
    return subprocess.run(words, input=script, capture_output=True, text=True, **options)


class _Jobs:
    def __init__(self, cluster: Any, count: int, name: str) -> None:
        self._cluster, self._count, self._own = cluster, count, [f"--name={name}", f"--user={os.geteuid()}"]
        self._script, self._name = cluster.job_script(), name
        self._alive: set[str] = set()
        self._connected: set[str] = set()
        self._failures, self._pause, self._next_question = 0, LOOK_SECONDS, 0.0
        self._names: set[str] = set()
        self._told: set[str] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        with run_afterwards("scancel", *self._own):
            self._submit()
            note(f"submitted {counted(len(self._alive), 'Slurm jobs')} called {self._name}")
            yield

    def _submit(self) -> None:
        """A limit on a user's jobs may refuse only the later ones."""
        while len(self._alive) < self._count:
            if not (answer := _ask("sbatch", "--parsable", script=self._script)).returncode:
                self._alive.add(answer.stdout.strip().splitlines()[-1].partition(";")[0])
                continue
            refusal = f"Slurm refused a job: {' '.join(answer.stderr.split())}"
            if not self._alive:
                raise InputError(refusal)
            self._tell(refusal)
            return

    def look(self) -> None:
        names = {str(worker.name) for worker in list(self._cluster.scheduler.workers.values())}
        if names != self._names:
            self._failures *= names <= self._names
            self._connected.update(name.partition("-")[0] for name in names)
            self._names, self._pause, self._next_question = names, LOOK_SECONDS, 0.0
        if time.monotonic() >= self._next_question:
            self._follow_queue()
            self._pause = min(LONGEST_PAUSE, 1.5 * self._pause)
            self._next_question = time.monotonic() + self._pause

    def _follow_queue(self) -> None:
        answer = _ask("squeue", *self._own, "--noheader", "--format=%i|%T|%r")
        if answer.returncode:  # a busy controller; the jobs are as they were
            return
        rows = [line.split("|", 2) for line in answer.stdout.splitlines() if line.count("|") >= 2]
        states = {id: (state, reason) for id, state, reason in rows}
        for id in sorted(self._alive - states.keys()):
            self._alive.remove(id)
            self._failures += id not in self._connected
            if self._failures >= MOST_FAILURES and not self._names:
                raise GpujobsError(
                    f"Slurm's jobs end before their workers connect. Job {id} wrote:\n{self._log(id)}"
                )
        for state, reason in () if self._names else set(states.values()):
            if state == "PENDING" and reason != "None":
                self._tell(f"waiting for Slurm, whose reason is: {reason}")
        if self._failures < MOST_FAILURES or not self._names:
            self._submit()

    def _log(self, id: str) -> str:
        folder = self._cluster._job_kwargs["log_directory"]
        return last_lines(f"{folder}/{self._name}-{id}.err") or f"nothing in {folder}; do the nodes see it?"

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            note(text)


class _Allocation:
    """One task on each node, with all that the allocation has there."""

    def __init__(self, cluster: Any, folder: Path) -> None:
        self._command, self._log = (
            shlex.split(cluster.job_script().strip().splitlines()[-1]),
            folder / "srun.log",
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        nodes = os.environ.get("SLURM_JOB_NUM_NODES", "1")
        shape = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--whole", "--overlap"]
        words = ["srun", *shape, "--kill-on-bad-exit=0", "--wait=0", "--mpi=none", *self._command]
        with open(self._log, "wb") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._step = subprocess.Popen(words, env=_environment(), start_new_session=True, **streams)
        note(f"using the {counted(int(nodes), 'nodes')} of this allocation")
        try:
            yield
        finally:
            self._step.terminate()
            self._step.wait()

    def look(self) -> None:
        if self._step.poll() is not None:
            raise GpujobsError(f"the workers in this allocation have ended:\n{last_lines(str(self._log))}")


def _watch(workers: _Jobs | _Allocation, over: threading.Event, fail: Callable[[GpujobsError], None]) -> None:
    try:
        while not over.wait(LOOK_SECONDS):
            workers.look()
    except Exception as error:
        fail(
            error if isinstance(error, GpujobsError) else GpujobsError(f"Slurm can't be followed: {error!r}")
        )

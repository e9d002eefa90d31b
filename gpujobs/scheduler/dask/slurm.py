"""A Dask cluster of our own under Slurm: in jobs that we submit, or on the nodes of the caller's allocation.

dask-jobqueue writes the job script and runs the scheduler. It neither tells why a job waits, nor passes on a
refusal, nor gives up on jobs that keep failing, so we submit and watch them ourselves.
"""

import os
import secrets
import shlex
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from gpujobs.errors import GpujobsError, InputError, require
from gpujobs.log.files import temporary_folder
from gpujobs.scheduler.dask import slurm_node
from gpujobs.scheduler.dask.slurm_settings import Slurm, own_job, with_gpus
from gpujobs.scheduler.dask.slurm_workers import LOOK_SECONDS, Allocation, Jobs
from gpujobs.text import note

JOBS, DEFAULTS = 4, {"cores": 4, "memory": "16GB"}
_OLD_NAMES = {"job_extra_directives": "job_extra", "worker_extra_args": "extra"}
"""dask-jobqueue reads these only if the new ones are empty, and we add to those."""
_FOR_SUBMITTING = ("queue", "account", "walltime", "job_extra_directives")


@contextmanager
def slurm_cluster(asked: Slurm, gpus_per_job: int, fail: Callable[[GpujobsError], None]) -> Iterator[Any]:
    """`fail` is called, from another thread, if there will be no more workers."""
    if not shutil.which("sbatch"):
        raise InputError("the cluster 'slurm' needs Slurm's commands, and there is no sbatch here")
    require("cryptography", "slurm", "a cluster that only its own workers can join")
    _import_jobqueue()
    with ExitStack() as stack:
        # Only its owner can enter it. It holds the workers' keys, so the nodes must see it.
        folder = stack.enter_context(temporary_folder(_shared_folder(asked)))
        logs = _folder(asked, "log_directory") or folder
        cluster = stack.enter_context(_open_cluster(asked, gpus_per_job, folder, logs))
        # dask-jobqueue puts paths into its script without quotes.
        script = cluster.job_script().replace(str(folder), shlex.quote(str(folder)))
        workers: Jobs | Allocation
        if asked.jobs is None and (job := own_job()):
            _note_unused(asked)
            workers = Allocation(script, job, folder)
        else:
            name = f"{asked.settings.get('job_name') or 'gpujobs'}-{secrets.token_hex(4)}".replace(",", "-")
            workers = Jobs(script, partial(_worker_names, cluster), asked.jobs or JOBS, name, logs)
        stack.enter_context(workers.running())
        over = threading.Event()
        watcher = threading.Thread(
            target=_watch, args=(workers, over, fail), name="gpujobs-slurm", daemon=True
        )
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(over.set)
        yield cluster


def _import_jobqueue() -> None:
    """On import it would make Ctrl-C exit with 0, like a finished run, or fail outside the main thread."""
    require("distributed", "slurm", "the cluster 'slurm'")
    with patch.object(signal, "signal"):
        require("dask_jobqueue", "slurm", "the cluster 'slurm'")  # which loads its configuration


def _worker_names(cluster: Any) -> set[str]:
    return {str(worker.name) for worker in list(cluster.scheduler.workers.values())}


def _note_unused(asked: Slurm) -> None:
    if unused := [key for key in _FOR_SUBMITTING if key in asked.settings] + ["gpus"] * (
        asked.gpus is not None
    ):
        note(f"inside an allocation, {', '.join(unused)} can't apply; with jobs=N, new jobs are submitted")


def _setting(asked: Slurm, key: str) -> Any:
    section = asked.settings.get("config_name", "slurm")
    value = asked.settings.get(key, sys.modules["dask"].config.get(f"jobqueue.{section}.{key}", None))
    return value or _setting(asked, _OLD_NAMES[key]) if key in _OLD_NAMES else value


def _folder(asked: Slurm, key: str) -> Path | None:
    given = _setting(asked, key)
    return Path(os.path.expandvars(given)).expanduser().absolute() if given else None


def _shared_folder(asked: Slurm) -> Path:
    folder = _folder(asked, "shared_temp_directory") or Path.cwd()
    # Slurm drops a backslash from the name of a job's log.
    if "\\" in str(folder) or not os.access(folder, os.W_OK):
        raise InputError(
            f"the workers' keys can't be kept in {folder}; give --slurm shared_temp_directory=FOLDER, "
            "which is writable, is seen by the nodes, and has no backslash in its path"
        )
    return folder


def _open_cluster(asked: Slurm, gpus_per_job: int, folder: Path, logs: Path) -> Any:
    def listed(key: str) -> list[str]:
        return list(_setting(asked, key) or ())

    scheduler = _setting(asked, "scheduler_options") or {}
    # Its web pages would need no key, and a login node has other users.
    pages = {} if scheduler.get("dashboard") else {"distributed.scheduler.http.routes": list[str]()}
    settings = {
        **asked.settings,
        **{key: _setting(asked, key) or value for key, value in DEFAULTS.items()},
        "python": _setting(asked, "python") or shlex.quote(sys.executable),
        "log_directory": str(logs),
        "local_directory": _setting(asked, "local_directory") or str(folder),  # a killed worker leaves it
        "job_directives_skip": [*listed("job_directives_skip"), *(f"#SBATCH -{each} " for each in "Jeo")],
        "job_extra_directives": with_gpus(listed("job_extra_directives"), asked.gpus, gpus_per_job),
        "worker_extra_args": [*listed("worker_extra_args"), slurm_node.GROUP, str(gpus_per_job)],
        "scheduler_options": {"dashboard": False, "dashboard_address": "127.0.0.1:0", **scheduler},
    }
    try:
        with sys.modules["dask"].config.set(pages):
            return sys.modules["dask_jobqueue"].SLURMCluster(
                **settings, processes=1, security=_credentials(folder), worker_command=slurm_node.__name__
            )
    except (ValueError, TypeError, RuntimeError, OSError) as error:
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


def _watch(workers: Jobs | Allocation, over: threading.Event, fail: Callable[[GpujobsError], None]) -> None:
    try:
        while not over.wait(LOOK_SECONDS):
            workers.look()
    except Exception as error:
        fail(
            error if isinstance(error, GpujobsError) else GpujobsError(f"Slurm can't be followed: {error!r}")
        )

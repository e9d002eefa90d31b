"""From `cluster=` to a Dask client, and what must be asked of a worker before it can run our code."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module
from typing import Any

from gpujobs.errors import GpujobsError, InputError, require
from gpujobs.scheduler.dask.slurm_settings import Slurm

CONNECT_SECONDS = 10
_ADDRESS = re.compile(r"\w+://.+|[^/]+:\d+")


@contextmanager
def connect(cluster: Any, gpus_per_job: int, fail: Callable[[GpujobsError], None]) -> Iterator[Any]:
    """A client, with a cluster of our own for Slurm. `fail` hears if that will have no more workers."""
    with ExitStack() as stack:
        cluster = Slurm() if isinstance(cluster, str) and cluster.lower() == "slurm" else cluster
        if isinstance(cluster, Slurm):
            from gpujobs.scheduler.dask.slurm import slurm_cluster

            cluster = stack.enter_context(slurm_cluster(cluster, gpus_per_job, fail))
        yield stack.enter_context(_client(cluster))


@contextmanager
def _client(cluster: Any) -> Iterator[Any]:
    """The caller's own client, or a new one, which takes its TLS settings from Dask's configuration."""
    if isinstance(cluster, str) and cluster.lower() == "mpi":
        raise InputError(
            "the cluster 'mpi' is for training; jobs and volumes take a Dask scheduler's address"
        )
    distributed = require("distributed", "dask", "running on a cluster")
    if isinstance(cluster, distributed.Client):
        if cluster.asynchronous or cluster.status != "running":
            raise InputError("the Dask client must be connected, and not asynchronous")
        yield cluster
        return
    import dask

    target, configured = _target(cluster), dask.config.get("distributed.comm.timeouts.connect")
    timeout = CONNECT_SECONDS if configured == "30s" else configured  # the default is long for a typing error
    try:
        client = distributed.Client(**target, set_as_default=False, timeout=timeout)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"can't connect to the Dask scheduler {cluster}: {error}") from None
    with closing(client):
        yield client


def _target(cluster: Any) -> dict[str, Any]:
    if hasattr(cluster, "scheduler_address") or (isinstance(cluster, str) and _ADDRESS.fullmatch(cluster)):
        return {"address": cluster}
    if not isinstance(cluster, str | os.PathLike):
        raise InputError(f"cluster must be a Dask client, address or scheduler file, not {cluster!r}")
    # Dask would wait for ever for a file that is missing or holds no address.
    if not os.path.isfile(cluster):
        raise InputError(f"{cluster} is neither a scheduler file nor an address such as tcp://host:8786")
    with open(cluster, "rb") as file:
        if b'"address"' not in file.read(1 << 16):
            raise InputError(f"{cluster} is not a Dask scheduler file: it names no address")
    return {"scheduler_file": os.fspath(cluster)}


# Inner functions are pickled by value, so these also run where gpujobs is missing or another version.


def remote_greeting() -> Callable[[], str]:
    """A task that has a Dask worker accept our streams, or says what makes it unfit."""
    version = sys.modules["gpujobs"].__version__

    def greet() -> str:
        try:
            gpujobs = import_module("gpujobs")
        except ImportError:
            return "has no gpujobs installed"
        if gpujobs.__version__ != version:
            return f"has gpujobs {gpujobs.__version__}, not {version}"
        import_module("gpujobs.scheduler.dask.remote_worker").listen()
        return ""

    return greet


def remote_hold() -> Callable[[str], None]:
    """`remote_worker.hold` as a task that the scheduler needn't import."""

    def hold(name: str) -> None:
        import_module("gpujobs.scheduler.dask.remote_worker").hold(name)

    return hold

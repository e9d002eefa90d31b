"""Options that several commands share."""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError

GRACE = 30.0


def add_devices(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("devices")
    group.add_argument(
        "--devices",
        nargs="+",
        metavar="N",
        help="GPU numbers or cpu, one for each worker; or free, or free:N (default: every GPU)",
    )
    group.add_argument("--threads", type=int, metavar="N", help="threads per worker (default: an even share)")
    group.add_argument("--require-gpu", action="store_true", help="fail rather than fall back to the CPU")


def add_log_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--log-dir", type=Path, default=Path("log"), metavar="DIR", help="where runs live (default: ./log)"
    )


def add_run_options(parser: argparse.ArgumentParser) -> None:
    add_log_dir(parser)
    parser.add_argument("--fresh", action="store_true", help="start over rather than continue an earlier run")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress and no summary")


def add_grid(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--grid",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=A,B",
        help="run the command after -- for every combination, with {NAME} replaced",
    )


def add_job_limits(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--timeout", type=float, metavar="SECONDS", help="stop a job that takes longer")
    add("--retries", type=int, default=0, metavar="N", help="reruns of a job that fails (default: 0)")
    add(
        "--grace",
        type=_seconds,
        default=GRACE,
        metavar="SECONDS",
        help="a stopped job's time to save, from SIGTERM to SIGKILL (default: %(default)g)",
    )


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


@contextmanager
def until_pipe_closes() -> Iterator[None]:
    """A reader such as `head` may leave early, which is no error."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def add_cluster(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cluster", metavar="ADDRESS", help="slurm, or a Dask scheduler's address or file")
    parser.add_argument(
        "--slurm",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="jobs, gpus, or a setting of dask-jobqueue such as queue, walltime, cores or memory",
    )


def with_slurm(args: argparse.Namespace) -> argparse.Namespace:
    if getattr(args, "slurm", None):
        from gpujobs.scheduler.dask.slurm_settings import Slurm

        if (args.cluster or "slurm").lower() != "slurm":
            raise InputError("--slurm goes with --cluster slurm")
        args.cluster = Slurm.parse(args.slurm)
    return args


def add_normalize(group: Any) -> None:
    group.add_argument(
        "--normalize",
        nargs="+",
        metavar="X",
        help="zscore, minmax, none, LOW HIGH, or steps: 'percentiles 1 99.8', 'clip -1000 400, zscore'",
    )


def normalization(args: argparse.Namespace) -> str | tuple[float, float] | None:
    from gpujobs.loaders.volumes.intensity_text import checked_normalization, stored_form

    return None if args.normalize is None else stored_form(checked_normalization(" ".join(args.normalize)))

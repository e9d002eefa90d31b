"""`Slurm`: what to ask of Slurm, beyond dask-jobqueue's own configuration."""

import ast
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self

from gpujobs.errors import InputError, whole_number

_LISTS = ("job_extra_directives", "job_script_prologue", "job_directives_skip", "worker_extra_args")
_ALIASES = {"partition": "queue", "time": "walltime", "mem": "memory", "n_workers": "jobs"}
_REQUEST = re.compile(r"(?<!\S)(?:--(gres|gpus(?:-per-\w+)?)(?:=|\s+)|-G\s*)(\S+)")
_ASKS_FOR_GPUS = re.compile(r"--[gt]res\S*[=\s]\S*(gpu|shard|mps)|--gpus|(^|\s)-G")
_OTHER_CLUSTER = re.compile(r"--clusters?[=\s]|(^|\s)-M")


class Slurm:
    """For `cluster=`. It keeps `jobs` Slurm jobs alive, each with `gpus` cards.

    The other settings are those of dask-jobqueue's `SLURMCluster`, and override its configuration files.
    """

    def __init__(self, *, jobs: int | None = None, gpus: int | None = None, **settings: Any) -> None:
        settings = {_ALIASES.get(key, key): value for key, value in settings.items()}
        jobs = settings.pop("jobs", jobs)
        settings |= {key: [settings[key]] for key in _LISTS if isinstance(settings.get(key), str)}
        if str(memory := settings.get("memory")).isdecimal() and int(str(memory)) < 1 << 24:
            raise InputError(f"memory={memory} would be bytes; give a unit, as in memory={memory}MB")
        self.jobs = None if jobs is None else whole_number("jobs", jobs)
        self.gpus = None if gpus is None else whole_number("gpus", gpus, 0)
        self.settings = settings
        if ours := {"security", "protocol", "processes", "nanny", "worker_command"}.intersection(settings):
            raise InputError(
                f"gpujobs sets {min(ours)} itself; for your own, pass a SLURMCluster as the cluster"
            )

    @classmethod
    def parse(cls, words: Iterable[str]) -> Self:
        """From `KEY=VALUE`. A key that takes a list may be repeated."""
        settings: dict[str, Any] = {}
        for word in words:
            key, equals, text = word.partition("=")
            key = _ALIASES.get(key := key.strip().lower().replace("-", "_"), key)
            if not (equals and key.isidentifier() and text):
                raise InputError(f"--slurm takes KEY=VALUE, such as queue=gpu or jobs=8, not {word!r}")
            value: Any = text
            if key in ("jobs", "gpus", "cores", "job_cpu", "death_timeout") or text.startswith(
                ("['", '["', "{")
            ):
                with suppress(ValueError, SyntaxError):
                    value = ast.literal_eval(text)
            if key in _LISTS:
                value = [*settings.get(key, []), *(value if isinstance(value, list) else [value])]
            settings[key] = value
        return cls(**settings)


def own_job() -> str:
    """The job that this process runs in, if any, as Slurm's commands take it."""
    job, task = os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_ARRAY_TASK_ID")
    # The id of one of an array's tasks also stands for the whole array.
    return f"{os.environ.get('SLURM_ARRAY_JOB_ID', job)}_{task}" if job and task else job


def with_gpus(directives: list[str], gpus: int | None, needed: int) -> list[str]:
    """The directives with `gpus` cards of the type that they name, or else with their own, or `needed`."""
    if any(map(_OTHER_CLUSTER.search, directives)):
        raise InputError(
            "with --clusters among the directives, the jobs could be neither followed nor cancelled; "
            "set SLURM_CLUSTERS instead, which all of Slurm's commands read"
        )
    if gpus is None and any(map(_ASKS_FOR_GPUS.search, directives)):
        return directives
    kind, resources = "gpu", []
    for option, value in _REQUEST.findall(" ".join(directives)):
        for item in value.split(",") if option == "gres" else [f"gpu:{value}"]:
            if item.partition(":")[0] == "gpu":
                kind = re.sub(r":\d+$", "", item)
            else:
                resources.append(item)
    if count := needed if gpus is None else gpus:
        resources.append(f"{kind}:{count}")
    others = filter(None, (_REQUEST.sub("", each).strip() for each in directives))
    return [*others, *([f"--gres={','.join(resources)}"] if resources else [])]  # only the last --gres counts

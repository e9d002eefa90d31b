"""`Slurm`: what to ask of Slurm, beyond dask-jobqueue's own configuration."""

import ast
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self

from gpujobs.errors import InputError, whole_number

_LISTS = ("job_extra_directives", "job_script_prologue", "job_directives_skip", "worker_extra_args")
_ALIASES = {"partition": "queue", "time": "walltime", "mem": "memory", "n_workers": "jobs"}


class Slurm:
    """For `cluster=`. It keeps `jobs` Slurm jobs alive, each with `gpus` cards.

    The other settings are those of dask-jobqueue's `SLURMCluster`, and override its configuration files.
    """

    def __init__(self, *, jobs: int | None = None, gpus: int | None = None, **settings: Any) -> None:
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

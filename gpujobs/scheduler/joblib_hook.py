"""Makes the backend "gpujobs" known to joblib, whichever of the two is imported first."""

import sys
from types import ModuleType
from typing import Any

from gpujobs.scheduler.import_hook import Execute, ImportHook


def register_on_import() -> None:
    if joblib := sys.modules.get("joblib"):
        _register(joblib)
    else:
        ImportHook(lambda name: _import_and_register if name == "joblib" else None).install()


def _import_and_register(execute: Execute, joblib: ModuleType) -> None:
    execute(joblib)
    _register(joblib)


def _register(joblib: ModuleType) -> None:
    if register := getattr(joblib, "register_parallel_backend", None):  # a user's own joblib.py has none
        register("gpujobs", _backend)


def _backend(**options: Any) -> Any:
    from gpujobs.scheduler.jobs.joblib_backend import JoblibBackend

    return JoblibBackend(**options)

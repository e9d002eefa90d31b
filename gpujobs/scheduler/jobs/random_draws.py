"""A loop draws from one random stream in turn, and jobs can't. Where the code shows that, a note says so."""

import re
import sys
from contextlib import suppress
from functools import cache, partial
from types import FunctionType
from typing import Any

from gpujobs.scheduler.bytecode import names_in
from gpujobs.scheduler.module_changes import script_source
from gpujobs.scheduler.own_modules import loaded_modules
from gpujobs.text import note

_GENERATORS = {"numpy.Generator", "numpy.RandomState", "random.Random", "torch.Generator"}
_DRAWS = {"random", "rand", "randn", "randint", "randperm", "rand_like", "randn_like"}
_COPIED = (
    "jobs get copies of one random generator, and so would repeat each other's numbers; "
    "give each its own, as in numpy.random.default_rng([seed, job])"
)
_UNSEEDED = "the script's random seed doesn't reach jobs, so their numbers differ from run to run; pass seed="


def warn_of_draws(f: Any, seed: int | None, setup: Any = None, jobs: Any = None) -> None:
    values: list[Any] = []
    while isinstance(f, partial):
        values, f = [*values, *f.args, *f.keywords.values()], f.func
    if type(f) is not FunctionType:
        return
    names = set(names_in(f.__code__))
    if any("seed" in name.lower() for name in names):  # it sees to that itself
        return
    for cell in f.__closure__ or ():
        with suppress(ValueError):
            values.append(cell.cell_contents)
    values += [f.__globals__[name] for name in names if _is_same_everywhere(f, name)]
    if type(jobs) in (list, tuple) and len(jobs) > 1:
        second = set(map(id, _arguments(jobs[1])))
        values += [value for value in _arguments(jobs[0]) if id(value) in second]
    if any(map(_is_generator, values)):
        note(_COPIED)
    elif (
        seed is None and names & _DRAWS and not names & {"default_rng", "RandomState", "Random", "Generator"}
    ):
        of_setup = set(names_in(setup.__code__)) if type(setup) is FunctionType else ()
        if "seed" not in " ".join(of_setup) and _script_seeds():
            note(_UNSEEDED)


def _arguments(job: Any) -> list[Any]:
    return [*job.values()] if type(job) is dict else [*job[:32]] if type(job) in (tuple, list) else [job]


def _is_generator(value: Any) -> bool:
    kind = type(value)
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__name__}" in _GENERATORS


def _is_same_everywhere(f: FunctionType, name: str) -> bool:
    """Each worker imports a module anew, so a generator in it is the same only if it has a seed."""
    if not _is_generator(f.__globals__.get(name)):
        return False
    if f.__globals__ is vars(sys.modules["__main__"]):
        return True
    module = loaded_modules()[1].get(f.__module__)
    return bool(module and re.search(rb"(?m)^%s *=.*\([^)]" % name.encode(), module.source))


@cache
def _script_seeds() -> bool:
    return bool(
        re.search(rb"(?m)^[^#\n]*(random\.seed|manual_seed|set_seed|seed_everything)\(\w", script_source())
    )

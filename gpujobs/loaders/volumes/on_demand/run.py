"""A run's lazy arrays, from the check of an earlier attempt's chunks to the removal of this one's."""

import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpujobs.errors import JobError
from gpujobs.loaders.volumes.on_demand.cache import CacheSpec, ChunkCache
from gpujobs.loaders.volumes.on_demand.recipe import Recipe
from gpujobs.loaders.volumes.on_demand.record import ChunkRecord
from gpujobs.loaders.volumes.on_demand.source import OnDemand
from gpujobs.loaders.volumes.on_demand.value_folder import UnpicklableError
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.log.files import sync, temporary_folder
from gpujobs.log.rundir import RunDir
from gpujobs.scheduler.jobs.engine import Done, Engine
from gpujobs.scheduler.workers.waiting import as_they_end, result_of
from gpujobs.text import counted, note

DISK_SHARE = 0.25
"""Of the free disk, for the chunks of all of a run's arrays."""
_MOST_IN_A_JOB, _MOST_TRIED = 64, 8


@contextmanager
def on_demand(volumes: Iterable[Volume], run_dir: RunDir, engine: Engine, fresh: bool) -> Iterator[None]:
    """Meanwhile, these volumes are staged without a copy, and have fingerprints without being read."""
    lazy = {each.source: index for index, each in enumerate(volumes) if isinstance(each.source, OnDemand)}
    with ExitStack() as stack:
        for source, index in lazy.items():
            name = "the second array" if index else "the array"
            # Only its owner can enter it, which matters since a recipe may hold a store's credentials.
            scratch = stack.enter_context(temporary_folder(run_dir.path))
            room = int(shutil.disk_usage(scratch).free * DISK_SHARE / len(lazy))
            spec = CacheSpec(scratch / "chunks", source.shape, source.dtype, room)
            stack.callback(_withdraw, spec.folder)
            cache = _open_cache(name, spec, source.recipe(), engine)
            if not run_dir.temporary:
                cache.record = _open_record(name, run_dir.path / f"chunks-{index}.bin", cache, engine, fresh)
                sync(cache.record.path)
            source.cache = cache
            stack.callback(setattr, source, "cache", None)
        yield


def _withdraw(folder: Path) -> None:
    """After an error, a worker may still be adding files, and the folder couldn't be removed."""
    with suppress(FileNotFoundError):
        folder.rename(folder.with_name("withdrawn"))


def _open_cache(name: str, spec: CacheSpec, recipe: Recipe, engine: Engine) -> ChunkCache:
    cache = ChunkCache.create(spec, recipe)
    if not (refusal := _refusal(cache, engine)):
        cache.delegate = partial(_delegate, cache, engine)
        return cache
    shutil.rmtree(spec.folder)
    cache = ChunkCache.create(replace(spec, folder=spec.folder.with_name("copy"), room=0), recipe)
    cache.value(_middle(cache))  # an array that fails here too is not the workers' fault
    note(f"the workers can't read {name}, so all of it is copied for them: {refusal}")
    return cache


def _refusal(cache: ChunkCache, engine: Engine) -> str:
    """Why the workers can't make chunks. They may lack a file, a library, or something that the script set.

    So all load the recipe, and one makes a chunk. The caller repeats it, and a shared value of each kind.
    """
    recipe, middle = cache.recipe, _middle(cache)
    try:
        cache.made.put("recipe", recipe)
    except UnpicklableError as error:
        return str(error)
    trials = [engine.submit_unit(_load, cache, rank=worker.rank) for worker in engine.workers]
    trials.append(engine.submit_unit(_make, cache, None, [middle]))
    for _ in as_they_end(trials):
        pass
    try:
        for trial in trials:
            trial.result()
    except JobError as error:
        return error.reason.partition("\n")[0]
    kinds = {recipe.kind(number): number for number in sorted(cache.made.numbers(), reverse=True)}
    tried = [n for n in sorted(kinds.values()) if len(recipe.inputs(n)) <= _MOST_IN_A_JOB][:_MOST_TRIED]
    return "" if all(map(cache.repeats, tried)) else "they get other values than this process does"


def _middle(cache: ChunkCache) -> int:
    """The chunk that a model's trial needs anyway."""
    return next(cache.grid.touched(tuple(slice(n // 2, n // 2 + 1) for n in cache.shape)))


def _open_record(name: str, path: Path, cache: ChunkCache, engine: Engine, fresh: bool) -> ChunkRecord:
    """An earlier attempt's, and with it that attempt's fingerprint, only if its chunks are as they were."""

    def holds(record: ChunkRecord) -> bool:
        # The chunks that were made before there was a record are entered on the way.
        numbers = sorted({*record.numbers(), *(n for n in cache.made.numbers() if n < cache.grid.count)})
        return (
            _on_workers(cache, engine, record, numbers) if cache.delegate else _make(cache, record, numbers)
        )

    why = f"only its values can tell whether {name} has changed"
    if not fresh and (record := ChunkRecord.found(path, cache.grid, cache.dtype)):
        note(f"{why}, so what the earlier run read is read again: {counted(len(record.numbers()), 'chunks')}")
        if holds(record):
            return record
        note(f"{name} has other values than in the earlier run; starting afresh")
    else:
        note(f"{why}, so a later run will read this one's chunks again before it reuses any work")
    holds(record := ChunkRecord.new(path, cache.grid, cache.dtype))
    return record


def _delegate(cache: ChunkCache, engine: Engine, numbers: list[int]) -> None:
    with suppress(JobError):  # the caller then meets the error itself, with its own traceback
        _on_workers(cache, engine, None, numbers)


def _on_workers(cache: ChunkCache, engine: Engine, record: ChunkRecord | None, numbers: list[int]) -> bool:
    size = min(_MOST_IN_A_JOB, 1 + len(numbers) // (4 * _workers(engine)))
    running: deque[Future[Done]] = deque()
    for start in range(0, len(numbers), size):
        running.append(engine.submit_unit(_make, cache, record, numbers[start : start + size]))
        while running and (len(running) > 2 * _workers(engine) or start + size >= len(numbers)):
            if not result_of(running.popleft()).value:
                wait(running)  # none may write to the record that replaces this one
                return False
    return True


def _load(cache: ChunkCache) -> None:
    _ = cache.recipe


def _make(cache: ChunkCache, record: ChunkRecord | None, numbers: list[int]) -> bool:
    """False at the first chunk that isn't as the record has it."""
    for number in numbers:
        values = cache.value(number)
        if record and not record.accepts(number, values):
            return False
    return True


def _workers(engine: Engine) -> int:
    return max(1, len(engine.workers))

"""The stage in which the workers compute the plan's blocks and join them into the results.

Its record has two parts. The manifest has the joins that are safe on the disk. `progress.json` is written
after every join without waiting for the disk, and is believed only if the host has not restarted since.
"""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field

from gpujobs.errors import InputError
from gpujobs.inference.dispatch import BlockDispatcher
from gpujobs.inference.resource_estimate import ResourceEstimate
from gpujobs.inference.stages.base import Stage, VolumeRun
from gpujobs.inference.stages.statistics import GatherStatistics, ToMeasure
from gpujobs.log.files import boot_id, read_json, write_json
from gpujobs.log.stored import folder_stamp
from gpujobs.text import note

PROGRESS = "progress.json"
SYNC_INTERVAL = 30.0
"""Seconds of work that a power cut can cost."""


@dataclass
class ComputeBlocks(Stage):
    synced: int = 0
    """All joins before this one are on the disk."""
    synced_beyond: list[int] = field(default_factory=list)
    """So are these later ones."""
    at_rest: bool = False
    """The run stopped in good order, with any files of shards on the disk too."""
    left: list[str] | None = None
    """With `at_rest`, the stamps of the partial results that are folders."""
    pieces: int = 0
    """In object storage, how many there were when the workers last stopped. 0 once they are assembled."""

    def is_as_left(self, run: VolumeRun) -> bool:
        """A chunk that was removed, as by a scratch disk's purge, would read as zeros."""
        if self.pieces:
            return self.pieces <= run.results.count_pieces()
        return not self.at_rest or self.left is None or self.left == _folder_stamps(run)

    def progress(self, run: VolumeRun) -> tuple[int, list[int], bool]:
        """The joins that are done, as in the fields, and whether files of shards can be believed."""
        with suppress(ValueError, KeyError, TypeError):
            stored = read_json(run.run_dir.path / PROGRESS)
            is_current = (stored["token"], stored["boot"]) == (run.manifest.token, boot_id())
            if is_current and stored["joined"] >= self.synced:
                return stored["joined"], stored.get("beyond", []), True
        return self.synced, list(self.synced_beyond), self.at_rest

    def prepare(self, run: VolumeRun) -> int:
        ResourceEstimate(run).check()
        joined, beyond, trust_files = self.progress(run)
        self._dispatcher = BlockDispatcher(run, joined, beyond, trust_files=trust_files)
        return run.plan.count - self._dispatcher.queue.reused

    def run(self, run: VolumeRun) -> None:
        self._dispatcher.remove_other_files()
        self._note_progress(run)
        self.at_rest = False
        run.save()
        with ThreadPoolExecutor(1, "gpujobs-sync") as background:
            try:
                scalings = run.stage(GatherStatistics).scalings_of(ToMeasure.of(run))
                with closing(self._dispatcher.run(scalings)) as joins:
                    self._record(run, joins, background)
            except BaseException:
                self._dispatcher.halt()
                background.shutdown()
                with suppress(OSError, InputError):  # the disk or the store may be why we stop
                    self._stop_in_order(run)
                raise
        if run.in_store:
            self.pieces = run.results.count_pieces()
            self._sync(run, *self._note_progress(run))

    def _record(self, run: VolumeRun, joins: Iterator[None], background: ThreadPoolExecutor) -> None:
        syncing: Future[None] | None = None
        due = time.monotonic() + SYNC_INTERVAL
        for _ in joins:
            done = self._note_progress(run)
            if time.monotonic() > due and not run.run_dir.temporary and (syncing is None or syncing.done()):
                if syncing:
                    syncing.result()
                syncing, due = background.submit(self._sync, run, *done), time.monotonic() + SYNC_INTERVAL

    def _note_progress(self, run: VolumeRun) -> tuple[int, list[int]]:
        joined, beyond = self._dispatcher.queue.joined, sorted(self._dispatcher.queue.beyond)
        if not run.run_dir.temporary:
            attempt = {"token": run.manifest.token, "boot": boot_id()}
            write_json(run.run_dir.path / PROGRESS, attempt | {"joined": joined, "beyond": beyond})
        return joined, beyond

    def _sync(self, run: VolumeRun, joined: int, beyond: list[int], *, at_rest: bool = False) -> None:
        for writer in run.results.writers:
            writer.sync()
        run.shards.settle(joined, at_rest=at_rest)
        self.synced, self.synced_beyond, self.at_rest = joined, beyond, at_rest
        # What other hosts wrote last may not show here yet.
        self.left = _folder_stamps(run) if at_rest and run.pool.engine.local else None
        run.save()

    def _stop_in_order(self, run: VolumeRun) -> None:
        """Leave the run so that another host can continue it, as after Slurm's SIGTERM."""
        if run.in_store:
            note("saving the run's record in the store; Ctrl-C skips that")
            self.pieces = run.results.count_pieces()
        if not run.run_dir.temporary:
            self._sync(run, *self._note_progress(run), at_rest=True)


def _folder_stamps(run: VolumeRun) -> list[str]:
    return [folder_stamp(path)[0] for path in run.results.hidden if path.is_dir()]

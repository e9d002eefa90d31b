"""The stage in which the workers compute the plan's blocks and join them into the results.

Its record has two parts. The manifest has the joins that are safe on the disk. `progress.json` is written
after every join without waiting for the disk, and is believed only if the host has not restarted since.
"""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpujobs.inference.dispatch import BlockDispatcher
from gpujobs.inference.resource_estimate import ResourceEstimate
from gpujobs.inference.stages.base import Stage, VolumeRun
from gpujobs.inference.stages.statistics import GatherStatistics
from gpujobs.log.files import read_json, sync, write_json
from gpujobs.log.stored import folder_stamp

PROGRESS = "progress.json"
SYNC_INTERVAL = 30.0
"""Seconds of work that a power cut can cost."""
_BOOT = Path("/proc/sys/kernel/random/boot_id")


@dataclass
class ComputeBlocks(Stage):
    synced: int = 0
    """The joins that are on the disk."""
    at_rest: bool = False
    """The run stopped in good order, with its shards on the disk too."""
    left: list[str] | None = None
    """With `at_rest`, the stamps of the partial results that are folders."""

    def is_as_left(self, run: VolumeRun) -> bool:
        """A chunk that was removed, as by a scratch disk's purge, would read as zeros."""
        return not self.at_rest or self.left is None or self.left == _folder_stamps(run)

    def progress(self, run: VolumeRun) -> tuple[int, bool]:
        """The joins that are done, and whether the shards can be believed."""
        with suppress(ValueError, KeyError, TypeError):
            stored = read_json(run.run_dir.path / PROGRESS)
            if (stored["token"], stored["boot"]) == (run.manifest.token, _BOOT.read_text()):
                return max(self.synced, stored["joined"]), True
        return self.synced, self.at_rest

    def prepare(self, run: VolumeRun) -> int:
        ResourceEstimate(run).check()
        joined, shards_are_sound = self.progress(run)
        self._kept_shards = run.shards.names_from(joined) if shards_are_sound else set()
        self._dispatcher = BlockDispatcher(run, joined, self._kept_shards)
        return run.plan.count - self._dispatcher.reused

    def run(self, run: VolumeRun) -> None:
        dispatcher, scalings = self._dispatcher, run.stage(GatherStatistics).scalings or []
        run.shards.keep_only(self._kept_shards)
        self._note_progress(run, dispatcher.joined)
        self.at_rest = False
        run.save()
        with ThreadPoolExecutor(1, "gpujobs-sync") as background:
            try:
                self._record(run, dispatcher.run(scalings), background)
            except BaseException:
                dispatcher.halt()
                background.shutdown()
                with suppress(OSError):  # the disk may be why we stop
                    self._stop_in_order(run, dispatcher.joined)
                raise

    def _record(self, run: VolumeRun, joins: Iterator[int], background: ThreadPoolExecutor) -> None:
        syncing: Future[None] | None = None
        due = time.monotonic() + SYNC_INTERVAL
        for joined in joins:
            self._note_progress(run, joined)
            if time.monotonic() > due and not run.run_dir.temporary and (syncing is None or syncing.done()):
                if syncing:
                    syncing.result()
                syncing, due = background.submit(self._sync, run, joined), time.monotonic() + SYNC_INTERVAL

    def _note_progress(self, run: VolumeRun, joined: int) -> None:
        if not run.run_dir.temporary:
            progress = {"token": run.manifest.token, "boot": _BOOT.read_text(), "joined": joined}
            write_json(run.run_dir.path / PROGRESS, progress)

    def _sync(self, run: VolumeRun, joined: int, *, at_rest: bool = False) -> None:
        for writer in run.results.writers:
            writer.sync()
        self.synced, self.at_rest = joined, at_rest
        # What other hosts wrote last may not show here yet.
        self.left = _folder_stamps(run) if at_rest and run.pool.engine.local else None
        run.save()

    def _stop_in_order(self, run: VolumeRun, joined: int) -> None:
        """Leave the run so that another host can continue it, as after Slurm's SIGTERM."""
        if not run.run_dir.temporary:
            self._note_progress(run, joined)
            run.shards.keep_only(names := run.shards.names_from(joined))
            for name in names:
                sync(run.shards.path / name)
            self._sync(run, joined, at_rest=True)


def _folder_stamps(run: VolumeRun) -> list[str]:
    return [folder_stamp(path)[0] for path in run.results.hidden if path.is_dir()]

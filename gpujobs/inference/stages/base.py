"""What a stage is, and what the stages of one run share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from gpujobs.inference.domains import Domain
from gpujobs.inference.manifest import Manifest
from gpujobs.inference.model_pool import ModelPool
from gpujobs.inference.results import Results
from gpujobs.inference.worker.jobs import JobContext
from gpujobs.inference.worker.shards import ShardFolder, Shards, StoreShards
from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.store_results import Claim
from gpujobs.log.rundir import RunDir
from gpujobs.log.stored import read_record
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.jobs.engine import Done

AnyStage = TypeVar("AnyStage", bound="Stage")


@dataclass
class Stage(ABC):
    """One step of a run. Its dataclass fields are its record of what it has done, which the manifest keeps.

    The manifest has all stages' fields side by side, so each needs a name of its own and a default.
    """

    @classmethod
    def read(cls, records: Mapping[str, Any]) -> Self:
        return read_record(cls, records)

    def is_done(self) -> bool:
        """Never, for a stage that is simply repeated or finds its own place."""
        return False

    def is_intact(self, run: "VolumeRun") -> bool:
        """Whether the files are still as this stage left them, so that the next can go on from there."""
        return all(writer.exists() for writer in run.results.writers)

    def prepare(self, run: "VolumeRun") -> int:
        """Refuse what can't work, before any stage changes a file. Returns the blocks left to compute."""
        return 0

    def blocks(self) -> int:
        """Those that it counts beyond the plan's, once it is prepared."""
        return 0

    @abstractmethod
    def run(self, run: "VolumeRun") -> None:
        """Do the work, and set the fields. They are saved afterwards."""


class Reporter:
    """Passes what jobs did to a volume's tracker, and to that of all volumes if there is one."""

    def __init__(self, tracker: Tracker, overall: Tracker | None) -> None:
        self.tracker, self._overall = tracker, overall
        self._noted: set[str] = set()
        self._last_worker = ""

    def credit(self, done: Done, blocks: int, seconds: dict[str, float]) -> None:
        self._last_worker = done.worker
        self.tracker.work(done.worker, blocks, done.start, done.end, **seconds)
        if self._overall:
            self._overall.work(done.worker, 0, done.start, done.end, **seconds)

    def blocks(self, done: Done, count: int) -> None:
        self.credit(done, count, done.value.seconds)
        self.tracker.advance(count)
        for text in done.value.notes:
            if text not in self._noted:
                self._noted.add(text)
                self.tracker.note(text)

    def volume_done(self) -> None:
        """Among all volumes, it counts for the worker that ended it."""
        if self._overall and self._last_worker:
            self._overall.work(self._last_worker, 1, now := time.time(), now)


@dataclass
class VolumeRun:
    pool: ModelPool
    domain: Domain
    out: Path | Claim | None
    """A claim stands for a result that is written in object storage."""
    run_dir: RunDir
    manifest: Manifest
    kinds: Sequence[type[Stage]]
    superseded: Manifest | None = None
    """That of an earlier attempt in the same run directory, which can't be continued."""
    reporter: Reporter = field(init=False)
    """It is there while the stages run."""

    def __post_init__(self) -> None:
        layout, token = self.manifest.layout, self.manifest.token
        self.results = Results(self.domain, layout, self.out, self.run_dir.path, token)
        self.grid, self.plan = self.domain.grid(layout), self.domain.plan(layout)
        self.stages = [kind.read(self.manifest.records) for kind in self.kinds]
        self.scratch = self.run_dir.path / f"scratch-{token}"
        self.in_store = self.out.folder / token if isinstance(self.out, Claim) else None
        """This attempt's hidden folder there."""
        self.shards: Shards = ShardFolder(len(layout.heads), self.scratch / "shards")
        if self.in_store and not self.pool.engine.local:
            self.shards = StoreShards(len(layout.heads), self.in_store / "shards")

    def stage(self, kind: type[AnyStage]) -> AnyStage:
        return next(stage for stage in self.stages if isinstance(stage, kind))

    def in_order(
        self, phase: str, function: Callable[..., Any], jobs: Iterable[tuple[Any, ...]]
    ) -> Iterator[Any]:
        """The values of jobs that compute no block, and whose whole time counts for one phase."""
        for done in self.pool.in_order(function, jobs):
            self.reporter.credit(done, 0, {phase: done.end - done.start})
            yield done.value

    def save(self) -> None:
        """Write the manifest, if a stage's record has changed."""
        records = {name: value for stage in self.stages for name, value in asdict(stage).items()}
        if records != self.manifest.records:
            self.manifest.records = records
            self.manifest.write(self.run_dir)

    @cached_property
    def staged(self) -> list[Volume]:
        """The first use unpacks any input that can't be read block by block."""
        return [each.staged(self.scratch, local=self.pool.engine.local) for each in self.domain.volumes]

    @cached_property
    def context(self) -> JobContext:
        return self.domain.job_context(
            self.staged,
            token=self.manifest.token,
            volume=self.grid.turn.view(self.staged[0]),
            grid=self.grid,
            layout=self.manifest.layout,
            postprocess=self.domain.postprocess,
            shards=self.shards,
            writers=self.results.writers,
            digest=self.pool.digest(),
        )

"""The last stages: a picture of the whole result, and its way to the user's name."""

from dataclasses import dataclass
from typing import Any

from gpujobs.inference.reporter import Reporter
from gpujobs.inference.stages.base import Stage, VolumeRun
from gpujobs.text import note

PREVIEW = "preview.png"


class DrawPreview(Stage):
    def run(self, run: VolumeRun, reporter: Reporter) -> None:
        if run.run_dir.temporary:
            return
        path, results = run.run_dir.path / PREVIEW, run.results
        try:
            run.domain.write_preview(path, run.context.volume, results.writers[0], results.specs[0])
        except Exception as error:  # the result is whole, and a picture is no reason to say otherwise
            note(f"no preview could be made: {error}")


@dataclass
class SyncResults(Stage):
    """A result's name must not reach the disk before its values do."""

    replaced: list[Any] | None = None
    """The stamps of the older results that are about to be replaced."""

    def is_done(self) -> bool:
        return self.replaced is not None

    def is_intact(self, run: VolumeRun) -> bool:
        # An attempt that was killed while it renamed its results may have renamed some.
        files = zip(run.results.writers, run.results.stamps(), self.replaced or (), strict=True)
        return all(writer.exists() or now not in (None, before) for writer, now, before in files)

    def run(self, run: VolumeRun, reporter: Reporter) -> None:
        for writer in () if run.run_dir.temporary and run.results.in_memory else run.results.writers:
            writer.sync()
        self.replaced = run.results.stamps()


@dataclass
class RenameResults(Stage):
    finished: list[Any] | None = None
    """The stamps of the results under their names."""

    def is_done(self) -> bool:
        return self.finished is not None

    def is_intact(self, run: VolumeRun) -> bool:
        return run.results.stamps() == self.finished

    def run(self, run: VolumeRun, reporter: Reporter) -> None:
        for writer in run.results.writers:
            writer.finish()
        self.finished = run.results.stamps()

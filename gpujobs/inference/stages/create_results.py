"""The first stage: empty results under hidden names, in place of an earlier attempt's files."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from gpujobs.inference.manifest import Manifest
from gpujobs.inference.reporter import Reporter
from gpujobs.inference.stages.base import Stage, VolumeRun
from gpujobs.log.files import PARTIAL_SUFFIX
from gpujobs.log.rundir import RunDir
from gpujobs.text import note


@dataclass
class CreateResults(Stage):
    pending: list[str] = field(default_factory=list)
    """The hidden files. They are recorded before they exist, so that a later attempt can remove them."""

    def is_done(self) -> bool:
        return bool(self.pending)

    def run(self, run: VolumeRun, reporter: Reporter) -> None:
        if run.superseded:
            if not run.domain.options.fresh and run.superseded.fingerprint != run.manifest.fingerprint:
                note(f"{run.domain.volume.name}: the input, model or options changed; starting afresh")
            remove_attempt(run.run_dir, run.superseded)
        self.pending = [str(path) for path in run.results.hidden]
        run.save()
        for writer in run.results.writers:
            writer.create()


def remove_attempt(run_dir: RunDir, manifest: Manifest) -> None:
    """Remove an attempt's files. A finished result under the user's name is not one of them."""
    pending = map(Path, CreateResults.read(manifest.records).pending)
    hidden = [path for path in pending if path.name.endswith(PARTIAL_SUFFIX) and manifest.token in path.name]
    for path in [*hidden, *run_dir.path.glob(f"*-{manifest.token}*")]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

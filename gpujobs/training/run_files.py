"""A training run's directory: whose run it is, its checkpoints, and its metrics."""

import hashlib
import json
from typing import Any

from gpujobs.errors import GpujobsError, InputError
from gpujobs.log import checkpoint as files
from gpujobs.log.checkpoint import Checkpoint
from gpujobs.log.events import METRICS
from gpujobs.log.files import atomic
from gpujobs.log.rundir import RunDir
from gpujobs.log.stored import append_lines
from gpujobs.training.messages import ReplicaSpec
from gpujobs.training.metrics import for_json


def fingerprint(spec: ReplicaSpec) -> dict[str, Any]:
    """What must stay the same for a run to be continued, under the names that an error uses."""
    learner = spec.learner
    shapes = sorted(learner.shapes().items())
    groups = len(learner.settings())
    return {
        "architecture": hashlib.sha256(json.dumps([learner.layers(), shapes]).encode()).hexdigest()[:16],
        "optimizer": type(learner.optimizer).__name__ + (f" with {groups} groups" if groups > 1 else ""),
        "seed": spec.seed,
        "strategy": spec.strategy,
    }


class RunFiles:
    """Without a run directory, nothing is written and nothing is found."""

    def __init__(self, run: RunDir | None) -> None:
        self.run = run

    def last_checkpoint(self, fingerprint: dict[str, Any]) -> Checkpoint | None:
        """The checkpoint to continue from. A different run's checkpoints are an error, and are left alone."""
        if self.run is None:
            return None
        if not (found := files.checkpoint_files(self.run.path)):
            return None
        # With the last one gone, as after damage, the newest of the others is used.
        path = max(found, key=lambda path: (path.name == files.LAST, path.stat().st_mtime_ns))
        checkpoint = files.read_checkpoint(path)
        earlier = checkpoint.state["fingerprint"]
        changed = [name for name in fingerprint if earlier.get(name) != fingerprint[name]]
        if checkpoint.state.get("first_optimizer") == fingerprint["optimizer"]:
            changed = [name for name in changed if name != "optimizer"]  # a callback has added groups
        if changed and checkpoint.state["standing"]["step"] == 0:
            return None  # it holds only initial weights
        if changed:
            name = changed[0]
            values = "" if name == "architecture" else f" ({earlier.get(name)}, not {fingerprint[name]})"
            if name == "architecture" and checkpoint.state.get("lost_changes"):
                values = " (to continue it, first change the model as its on_epoch did)"
            raise InputError(
                f"{self.run.path} holds a run with another {name}{values}; "
                "choose another run directory, or start afresh, which deletes its checkpoints"
            )
        return checkpoint

    def begin(self, records: list[dict[str, Any]], **manifest: Any) -> None:
        """Record this attempt, and drop the metrics of epochs that will be run again."""
        if self.run:
            self.run.write_manifest(**manifest)
            with atomic(self.run.path / METRICS) as partial:
                append_lines(partial, map(_line, records))

    def log(self, record: dict[str, Any]) -> None:
        if self.run:
            append_lines(self.run.path / METRICS, [_line(record)])

    def save(self, checkpoint: Checkpoint, *names: str) -> None:
        for path in [self.run.path / name for name in names] if self.run else ():
            try:
                files.write_checkpoint(path, checkpoint)
            except OSError as error:
                raise GpujobsError(
                    f"can't save {path}: {error.strerror}; earlier checkpoints are kept"
                ) from error

    def clear(self) -> None:
        if self.run:
            for path in [*reversed(files.checkpoint_files(self.run.path)), self.run.path / files.FROZEN]:
                path.unlink(missing_ok=True)


def _line(record: dict[str, Any]) -> str:
    return json.dumps(for_json(record))

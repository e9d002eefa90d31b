"""What a volume's run directory says of its run: whose work it holds, and how far that is.

`manifest.json` is written to outlast a power cut. `progress.json` is written after every join, and is
believed only if the host has not restarted since.
"""

import re
import secrets
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from gpujobs.inference.planning.layout import Layout
from gpujobs.loaders.volumes.normalize import Scaling
from gpujobs.log.files import PARTIAL_SUFFIX, read_json, write_json
from gpujobs.log.rundir import RunDir
from gpujobs.log.stored import check_format, read_record

KIND = "volume"
FORMAT = 1
PROGRESS = "progress.json"
_BOOT = Path("/proc/sys/kernel/random/boot_id")


@dataclass
class Record:
    fingerprint: str
    layout: Layout
    spread: float | None = None
    """The range of the model's outputs, if its halo was probed and so has to be checked at a seam."""
    token: str = field(default_factory=lambda: secrets.token_hex(6))
    """In the name of every file of this attempt, so that those of another can't be taken for its own."""
    pending: list[str] = field(default_factory=list)
    scalings: list[Scaling] | None = None
    """For each time point, once they are known."""
    synced: int = 0
    """The joins that are on the disk."""
    at_rest: bool = False
    """The run stopped in good order, with its shards on the disk too."""
    replaced: list[Any] | None = None
    """The stamps of the older results, from just before the new ones take their names."""
    finished: list[Any] | None = None

    @classmethod
    def read(cls, run: RunDir) -> Self | None:
        manifest = run.manifest()
        if manifest is None:
            return None
        check_format(manifest.get("volume_format", 0), FORMAT, run.path)
        try:
            layout = read_record(Layout, manifest["layout"], on_gpu=manifest["layout"]["on_card"])
            scalings = manifest["scalings"] and [read_record(Scaling, each) for each in manifest["scalings"]]
            record = read_record(cls, manifest, layout=layout, scalings=scalings)
            return record if re.fullmatch("[0-9a-f]{12}", record.token) else None
        except (KeyError, TypeError):
            return None

    def write(self, run: RunDir) -> None:
        if not run.temporary:
            stored = asdict(self)
            stored["layout"]["on_card"] = stored["layout"].pop("on_gpu")
            run.write_manifest(volume_format=FORMAT, **stored)

    def scratch(self, run: RunDir) -> Path:
        return run.path / f"scratch-{self.token}"

    def note_progress(self, run: RunDir, joined: int) -> None:
        if not run.temporary:
            write_json(
                run.path / PROGRESS, {"token": self.token, "boot": _BOOT.read_text(), "joined": joined}
            )

    def progress(self, run: RunDir) -> tuple[int, bool]:
        """The joins that are done, and whether the shards can be believed."""
        with suppress(ValueError, KeyError, TypeError):
            stored = read_json(run.path / PROGRESS)
            if (stored["token"], stored["boot"]) == (self.token, _BOOT.read_text()):
                return max(self.synced, stored["joined"]), True
        return self.synced, self.at_rest

    def abandon(self, run: RunDir) -> None:
        """Remove this attempt's files. A finished result under the user's name is not one of them."""
        hidden = [path for path in map(Path, self.pending) if path.name.endswith(PARTIAL_SUFFIX)]
        for path in [*hidden, *run.path.glob(f"*-{self.token}*")]:
            if self.token not in path.name:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

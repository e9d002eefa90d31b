"""What a volume's run directory says of its run: whose work it holds, and what each stage has done."""

import re
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from gpujobs.inference.planning.layout import GridLayout, Layout, PointLayout
from gpujobs.inference.worker.reference import Reference
from gpujobs.log.files import TOKEN, new_token
from gpujobs.log.rundir import RunDir
from gpujobs.log.stored import check_format, read_record

KIND = "volume"
FORMAT = 1


@dataclass
class Manifest:
    fingerprint: str
    layout: Layout
    reference: Reference | None = None
    """The model's output on a fixed sample. The first release kept none."""
    token: str = field(default_factory=new_token)
    """In the name of every file of this attempt, so that those of another can't be taken for its own."""
    records: dict[str, Any] = field(default_factory=dict)
    """The fields of all stages, which are stored beside those above."""

    @classmethod
    def read(cls, run_dir: RunDir) -> Self | None:
        """None if it is missing or damaged."""
        stored = run_dir.manifest()
        if stored is None:
            return None
        check_format(stored.get("volume_format", 0), FORMAT, run_dir.path)
        records = {name: stored[name] for name in stored.keys() - {each.name for each in fields(cls)}}
        try:
            kind = PointLayout if stored["layout"]["method"] == "points" else GridLayout
            layout: Layout = read_record(kind, stored["layout"], on_gpu=stored["layout"]["on_card"])
            reference = read_record(Reference, stored["reference"]) if stored.get("reference") else None
            manifest = cls(stored["fingerprint"], layout, reference, stored["token"], records)
            return manifest if re.fullmatch(TOKEN, manifest.token) else None
        except (KeyError, TypeError):
            return None

    def write(self, run_dir: RunDir) -> None:
        """It is on the disk when this returns, and so outlasts a power cut."""
        if run_dir.temporary:
            return
        stored = asdict(self)
        stored["layout"]["on_card"] = stored["layout"].pop("on_gpu")
        records = stored.pop("records")
        run_dir.write_manifest(volume_format=FORMAT, **stored, **records)

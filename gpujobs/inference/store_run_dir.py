"""The run directory of a result in object storage. Its manifest is in the store, so any host continues it."""

from dataclasses import dataclass, field
from typing import Any

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.store_results import Claim
from gpujobs.loaders.volumes.urls import storing
from gpujobs.log.rundir import MANIFEST, RunDir, parse_manifest


@dataclass(frozen=True)
class StoreRunDir(RunDir):
    """`path` has what only this host needs: events, the preview, and a copy of the manifest for reports."""

    claim: Claim = field(kw_only=True)
    on_disk: RunDir = field(kw_only=True)

    @property
    def stays(self) -> bool:
        return self.on_disk.stays

    def manifest(self) -> dict[str, Any] | None:
        with storing(self.claim.result):
            text = (self.claim.folder / MANIFEST).read()
        return None if text is None else parse_manifest(text, self.claim.folder)

    def write_manifest(self, **fields: Any) -> None:
        with storing(self.claim.result):
            self.claim.check()
            super().write_manifest(**fields)
            (self.claim.folder / MANIFEST).write((self.path / MANIFEST).read_bytes())

    def remove_attempt(self, token: str) -> None:
        super().remove_attempt(token)
        with storing(self.claim.result):
            self.claim.check()
            # The manifest goes first, or what a failure leaves of the work would pass for all of it.
            self.claim.folder.remove_each([MANIFEST])
            if self.manifest():
                raise InputError(f"{self.claim.folder / MANIFEST} can't be removed")
            self.claim.clear()

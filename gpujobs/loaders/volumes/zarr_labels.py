"""Writing into an OME-Zarr image's own `labels` group. The labels get that image's axes and levels."""

import os
from pathlib import Path
from typing import Any

import zarr

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.formats import open_volume
from gpujobs.loaders.volumes.label_group import folder_beside
from gpujobs.loaders.volumes.lazy import LazyArray
from gpujobs.loaders.volumes.raw import locked
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import ResultSpec
from gpujobs.loaders.volumes.zarr import multiscale_of, read_header
from gpujobs.loaders.volumes.zarr_writer import ZarrWriter


class LabelGroupWriter(ZarrWriter):
    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        super().__init__(out, spec, like, token)
        self.image = folder = Path(os.path.realpath(out.parent.parent))
        group = zarr.open_group(folder, mode="r")
        if not (multiscale := multiscale_of(group.attrs)) or "axes" not in multiscale:
            raise InputError(f"{folder.name} is no OME-Zarr image of version 0.4 or later: write elsewhere")
        image = open_volume(folder)
        if spec.table or spec.channels or self.dtype.kind not in "ui":
            raise InputError(
                f"the labels of {folder.name} are one channel of whole numbers, and this result isn't"
            )
        theirs, ours = ((each.times,) * ((each.times or 1) > 1) + each.shape for each in (image, spec))
        if (image.spatial_axes, theirs) != (self.space, ours):
            raise InputError(f"{folder.name} has the shape {theirs}, and its labels would have {ours}")
        self.version, self.ome, self.is_whole, self.is_labels = group.metadata.zarr_format, True, True, True
        self.stored_axes, self.shards = image.axes, None
        self.chunks = self._chunks()
        self._multiscale = {
            key: multiscale[key] for key in ("axes", "coordinateTransformations") if key in multiscale
        }
        self._levels = [(group[level["path"]].shape, level) for level in multiscale["datasets"]]
        self.path = folder_beside(out) / self.path.name
        self.paths, self.store, self.lock = [self.path], self.path / "store", self.path / "lock"

    def _options(self) -> dict[str, Any]:
        options = super()._options()
        return options | (
            {"dimension_names": [axis["name"] for axis in self._multiscale["axes"]]}
            if self.version == 3
            else {}
        )

    def _level_shapes(self) -> list[tuple[int, ...]]:
        own = zip(self.stored_axes, self.stored_shape, strict=True)
        fixed = [None if letter in self.space else length for letter, length in own]
        return [tuple(a or b for a, b in zip(fixed, shape, strict=True)) for shape, _ in self._levels]

    def _multiscale_attribute(self) -> dict[str, Any]:
        levels = [{**level, "path": str(number)} for number, (_, level) in enumerate(self._levels)]
        return {"name": self.out.name, **self._multiscale, "datasets": levels}

    def _label_attribute(self) -> dict[str, Any]:
        return {"source": {"image": "../../"}}

    def finish(self) -> None:
        """Other runs may be adding labels too, so the list of them is changed under a lock."""
        self.out.parent.mkdir(exist_ok=True)
        super().finish()
        with locked(self.image / ("zarr.json" if self.version == 3 else ".zgroup"), 0, 1, needed=False):
            group = zarr.open_group(self.out.parent, mode="a", zarr_format=self.version)
            own = group.attrs.get("ome", {"version": "0.5"}) if self.version == 3 else {}
            names = [
                *dict.fromkeys(
                    [*(own if self.version == 3 else group.attrs).get("labels", []), self.out.name]
                )
            ]
            group.attrs.update({"ome": {**own, "labels": names}} if self.version == 3 else {"labels": names})

    def peek(self) -> Any:
        return self._as_result(self.store)

    def open_finished(self) -> Any:
        return self._as_result(self.out)

    def _as_result(self, store: Path) -> Any:
        return LazyArray(read_header(store / "0", None)[0], self.stored_axes, self.axes)

"""A row of results for each position, from the patch around it."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpujobs.inference.domains.base import Domain, check_rank, is_table
from gpujobs.inference.model_pool import ModelPool
from gpujobs.inference.options import InferOptions
from gpujobs.inference.planning import choose_layout
from gpujobs.inference.planning.layout import PointLayout
from gpujobs.inference.planning.plan import PointPlan
from gpujobs.inference.preview import write_positions_preview
from gpujobs.inference.tiling import Points
from gpujobs.inference.worker import inspect_model
from gpujobs.inference.worker.patches import PointContext
from gpujobs.kernels.sources.resolve import ResolvedModel
from gpujobs.loaders.positions import read_positions, write_predictions
from gpujobs.loaders.volumes import ResultSpec, Volume, Writer
from gpujobs.loaders.volumes.boxes import whole
from gpujobs.loaders.volumes.urls import Place
from gpujobs.log.stored import key_of


class PointDomain(Domain):
    def __init__(
        self, volume: Volume, options: InferOptions, model: ResolvedModel, points: Points, *, required: bool
    ) -> None:
        super().__init__(volume, options, model, points.positions)
        size = model.description.patch if model.description and points.size is None else points.size
        self._tiling = check_rank(replace(points, positions=None, size=size), volume)
        self._positions = read_positions(points.positions, volume, required=required)

    def key(self) -> str:
        volume, voxels = self.volume, hashlib.sha256(self._positions.voxels.tobytes()).hexdigest()
        parts = volume.fingerprint(), None, whole(volume.shape), self._tiling, voxels, self.postprocess
        return key_of(parts) + self.geometry.key()

    def trial_spec(self, out: Place) -> ResultSpec:
        return ResultSpec((1,), "f4", table=True)

    def choose_layout(self, pool: ModelPool) -> tuple[PointLayout, choose_layout.ModelProfile]:
        profile = pool.inspect(self.turned, inspect_model.try_patches, self._tiling)
        count, batch = len(self._positions), self.options.batch_size
        return choose_layout.for_points(profile, count, batch, pool.threads), profile

    def plan(self, layout: PointLayout) -> PointPlan:
        return PointPlan(layout, self.grid(layout).voxels(self._positions.voxels), self.volume.times or 1)

    def result_spec(self, shape: tuple[int, ...], whole: str | None) -> ResultSpec:
        times = (self.volume.times,) if self.volume.times else ()
        row = shape[1:] if self.postprocess.activation == "argmax" else shape
        dtype = self.postprocess.for_output(whole).dtype(shape[0] if shape else 1)
        return ResultSpec((len(self._positions), *times, *row), dtype, table=True)

    def job_context(self, staged: list[Volume], **common: Any) -> PointContext:
        return PointContext(**common)

    def write_preview(self, path: Path, volume: Volume, result: Writer, spec: ResultSpec) -> None:
        write_positions_preview(path, volume, self._positions.voxels)

    def export(self, path: Any, result: Writer) -> None:
        if is_table(path):
            write_predictions(path, self._positions, result.open_finished())

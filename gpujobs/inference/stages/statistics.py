"""The stage in which the workers gather the whole volume's statistics, for normalising it."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from gpujobs.inference.model_pool import ModelPool
from gpujobs.inference.stages.base import Stage, VolumeRun
from gpujobs.loaders.volumes import Volume, normalize
from gpujobs.loaders.volumes.body import body_of
from gpujobs.loaders.volumes.geometry import Geometry
from gpujobs.loaders.volumes.intensity import Normalization
from gpujobs.loaders.volumes.moments import Moments, box_groups
from gpujobs.loaders.volumes.step_scaling import StepScaling
from gpujobs.loaders.volumes.step_statistics import fitted
from gpujobs.log.files import atomic_file
from gpujobs.log.stored import read_record

_MOST_ROWS_SENT = 64
"""A table for more slices lies in a file, and doesn't travel with every job."""


@dataclass(frozen=True)
class ToMeasure:
    """A volume that a model is to get through `resampler`, and the workers that can measure it."""

    volume: Volume
    method: Any
    resampler: Any
    scratch: Path
    in_order: Callable[[Callable[..., Any], Iterable[tuple[Any, ...]]], Iterator[Any]]

    @classmethod
    def of(cls, run: VolumeRun) -> Self:
        method = run.pool.model.options.normalize
        return cls(run.context.volume, method, run.grid.forward, run.scratch, partial(run.in_order, "read"))

    @classmethod
    def plain(cls, volume: Volume, pool: ModelPool, scratch: Path) -> Self:
        """On its own grid, and with no report."""
        method, resampler = pool.model.options.normalize, Geometry().grid(volume).forward
        return cls(volume, method, resampler, scratch, lambda *call: (d.value for d in pool.in_order(*call)))


@dataclass
class GatherStatistics(Stage):
    scalings: list[normalize.Scaling] | None = None
    """One for each time point."""
    step_statistics: list[dict[str, str]] | None = None
    """In their place for a list of steps: each table's float64 in Base64, under "CHANNEL STEP"."""

    @classmethod
    def read(cls, records: Mapping[str, Any]) -> Self:
        scalings = [read_record(normalize.Scaling, each) for each in records.get("scalings") or ()]
        return cls(scalings or None, records.get("step_statistics"))

    def is_done(self) -> bool:
        return self.scalings is not None or self.step_statistics is not None

    def run(self, run: VolumeRun) -> None:
        self.gather(ToMeasure.of(run))

    def gather(self, scan: ToMeasure) -> None:
        volume, method, scalings = scan.volume, scan.method, []
        if isinstance(method, Normalization):
            self.step_statistics = [_gathered(scan, *each) for each in enumerate(_unfitted(scan, method))]
            return
        for time in range(volume.times or 1):
            totals = [Moments()] * volume.channels
            groups = box_groups(volume.shape) if isinstance(method, str) else ()
            for parts in scan.in_order(normalize.measure, ((volume, time, boxes) for boxes in groups)):
                totals = [total + part for total, part in zip(totals, parts, strict=True)]
            scalings.append(normalize.scaling_for(method, totals))
        self.scalings = scalings

    def scalings_of(self, scan: ToMeasure) -> Sequence[normalize.AnyScaling]:
        """One for each time point. The files that they refer to are made again if they are gone."""
        if not isinstance(steps := scan.method, Normalization):
            return self.scalings or []
        return [
            replace(scaling, tables=dict(_read_table(scan, *entry) for entry in record.items()))
            for scaling, record in zip(_unfitted(scan, steps), self.step_statistics or [], strict=True)
        ]


@dataclass(frozen=True)
class _InFile:
    """An array of which each worker reads the part that it needs."""

    path: Path

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.array(np.load(self.path, mmap_mode="r")[index])

    def write(self, array: np.ndarray) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(self.path, durable=True) as file:
            np.save(file, array)


def _unfitted(scan: ToMeasure, steps: Normalization) -> list[StepScaling]:
    volume = scan.volume
    scaling, times = StepScaling.of(steps, volume, scan.resampler), range(volume.times or 1)
    if not steps.needs_body:
        return [scaling for _ in times]
    files = [_InFile(scan.scratch.absolute() / f"body-{time}.npy") for time in times]
    list(scan.in_order(_write_body, ((volume, t, files[t]) for t in times if not files[t].path.exists())))
    return [replace(scaling, body=file) for file in files]


def _write_body(volume: Volume, time: int, file: _InFile) -> None:
    file.write(body_of(volume, time))


def _gathered(scan: ToMeasure, time: int, scaling: StepScaling) -> dict[str, str]:
    volume = normalize.NormalizedVolume(scan.volume, time, resampler=scan.resampler)
    tables = fitted(volume, scaling, scan.in_order, partial(_sendable, scan)).tables
    return {
        f"{channel} {step}": base64.b64encode(table[:].astype("<f8").tobytes()).decode()
        for (channel, step), table in tables.items()
    }


def _read_table(scan: ToMeasure, key: str, text: str) -> tuple[tuple[int, int], Any]:
    channel, step = map(int, key.split())
    return (channel, step), _sendable(scan, np.frombuffer(base64.b64decode(text), "<f8").reshape(-1, 2))


def _sendable(scan: ToMeasure, table: np.ndarray) -> np.ndarray | _InFile:
    if len(table) <= _MOST_ROWS_SENT:
        return table
    file = _InFile(scan.scratch.absolute() / f"slices-{hashlib.sha256(table.tobytes()).hexdigest()[:32]}.npy")
    if not file.path.exists():
        file.write(table)
    return file

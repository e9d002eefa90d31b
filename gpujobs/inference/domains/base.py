"""What a run asks of a domain. Everything that differs between grids and points is behind it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError
from gpujobs.inference.model_pool import ModelPool
from gpujobs.inference.options import InferOptions
from gpujobs.inference.planning.choose_layout import ModelProfile
from gpujobs.inference.planning.layout import Layout
from gpujobs.inference.planning.plan import Plan
from gpujobs.inference.tiling import Tiling, stated_sizes
from gpujobs.inference.worker.jobs import JobContext
from gpujobs.kernels.sources.resolve import ResolvedModel
from gpujobs.loaders.volumes import ResultSpec, Volume, Writer
from gpujobs.loaders.volumes.boxes import Box
from gpujobs.loaders.volumes.geometry import ModelGrid
from gpujobs.loaders.volumes.urls import Place, Url, real_name


def is_table(out: Place | None) -> bool:
    return out is not None and out.suffix.lower() in (".csv", ".tsv")


def check_rank(tiling: Tiling, volume: Volume) -> Tiling:
    for numbers in stated_sizes(tiling):
        if len(numbers) > len(volume.shape):
            raise InputError(f"{numbers} has three numbers, and {volume.name} is 2-D: {volume.shape}")
    return tiling


class Domain(ABC):
    """One volume, and the places in it that get a result."""

    def __init__(self, volume: Volume, options: InferOptions, model: ResolvedModel, *others: Any) -> None:
        """`others` are its further inputs, of which only paths count."""
        self.volume, self.options = volume, options
        self.postprocess = model.postprocess(options.dtype)
        model.required_geometry.require(volume)
        self.geometry = model.geometry.fitted(volume)
        self.turned = self.geometry.grid(volume).turn.view(volume)
        """The volume on which the model is tried. Making its grid has refused an impossible spacing."""
        self.volumes = [volume]
        """All that the workers read, with a mask."""
        files = (*others, volume.url, *volume.files, *model.files)
        self.inputs = options.inputs | {
            real_name(file) for file in files if isinstance(file, str | os.PathLike | Url)
        }
        """The real paths and URLs of what is read, which no result may replace."""

    @abstractmethod
    def key(self) -> str:
        """The domain's part of a run's fingerprint. Stored runs depend on its exact text."""

    @abstractmethod
    def trial_spec(self, out: Place) -> ResultSpec:
        """Some result of this kind, for checking a destination before the model's output is known."""

    @abstractmethod
    def choose_layout(self, pool: ModelPool) -> tuple[Layout, ModelProfile]:
        """Try the model, and choose."""

    def grid(self, layout: Any) -> ModelGrid:
        return self.geometry.grid(self.volume, sliced=layout.sliced)

    @abstractmethod
    def plan(self, layout: Any) -> Plan: ...

    @abstractmethod
    def result_spec(self, shape: tuple[int, ...], whole: str | None) -> ResultSpec:
        """For an output with this shape for each voxel or position, and perhaps whole numbers."""

    @abstractmethod
    def job_context(self, staged: list[Volume], **common: Any) -> JobContext:
        """`staged` are the `volumes` as workers read them, and `common` the fields of every context."""

    @abstractmethod
    def write_preview(self, path: Path, volume: Volume, result: Writer, spec: ResultSpec) -> None: ...

    def writes_all(self, layout: Any) -> bool:
        """Whether every value of the result is written, and none is left at zero."""
        return True

    def background(self, grid: ModelGrid) -> Iterator[Box]:
        """The boxes of the result that hold the first class's probability 1, and not zeros."""
        return iter(())

    def export(self, path: Place, result: Writer) -> None:  # noqa: B027
        """Make the user's file from a finished array, if it is not that array."""

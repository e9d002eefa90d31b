"""Models that come with gpujobs and need no framework."""

from pathlib import Path
from typing import Self

from gpujobs.kernels.blobs import Blobs
from gpujobs.kernels.frameworks.predictor import Predictor, PredictorOptions
from gpujobs.kernels.sources.base import ModelSource

BUILT_IN = {"blobs": Blobs}


class BuiltInSource(ModelSource):
    HINT = ", ".join(BUILT_IN)

    @classmethod
    def recognise(cls, name: str, path: Path) -> Self | None:
        return cls(name, name) if name in BUILT_IN else None

    def make_predictor(self, options: PredictorOptions) -> tuple[Predictor, str]:
        return BUILT_IN[self.source](options), ""

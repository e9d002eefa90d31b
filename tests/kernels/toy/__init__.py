"""A framework and a kind of model source, written as a contributor would. Workers import this module."""

import json

from gpujobs.kernels.frameworks import Framework
from gpujobs.kernels.sources.base import ModelSource
from gpujobs.log.stored import stamp_of


class Line:
    """The toy framework's model. It isn't callable, so it can't pass for a plain function."""

    def __init__(self, slope, offset):
        self.slope, self.offset = slope, offset

    @classmethod
    def load(cls, path):
        return cls(*json.loads(path.read_text()))


LINES = Framework(
    "Lines",
    __name__,
    library=__name__,
    extras=("lines",),
    predictor="LinePredictor",
    model_classes=(f"{__name__}.Line",),
    suffixes=(".line",),
)


class BundleSource(ModelSource):
    HINT = "a bundle"

    @classmethod
    def recognise(cls, name, path):
        file = path / "bundled.line"
        return cls(name, file, LINES, files={file: stamp_of(file)}) if file.is_file() else None

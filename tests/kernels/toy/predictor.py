from pathlib import Path

from gpujobs.kernels.frameworks.predictor import Predictor
from tests.kernels.toy import Line


class LinePredictor(Predictor):
    def __init__(self, model, options):
        self._line = Line.load(model) if isinstance(model, Path) else model

    def __call__(self, batch):
        return self._line.slope * batch + self._line.offset

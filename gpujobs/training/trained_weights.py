"""`load_weights`: a run's result, put into a model of the user's."""

import os
from pathlib import Path
from typing import TypeVar

from gpujobs.kernels.frameworks.learner import training_framework
from gpujobs.kernels.sources.weights import read_weights, weights_file
from gpujobs.text import note

M = TypeVar("M")


def load_weights(model: M, path: str | os.PathLike[str]) -> M:
    """Give `model` the weights of a checkpoint, or of a run directory's best or else last one, and return it.

    Where frozen weights were left out, the model must have those that it was trained with.
    """
    checkpoints = training_framework(model).module("checkpoints")
    weights_file(Path(path))  # says if it is missing
    for text in checkpoints.load_weights(model, read_weights(Path(path)), None) or ():
        note(text)
    return model

"""Telling a model that numbers objects from one that gives classes, since only those can be tiled."""

import numpy as np

from gpujobs.inference.objects.runs import connected, runs_of

ASK_FOR_INSTANCES = "if the model numbers objects, give --instances (Model(instances=True))"
NUMBERED_ANEW = (
    "the model's numbers look like object ids that start anew in each window, so that objects share an id "
    f"or are cut in the result; {ASK_FOR_INSTANCES}"
)
_LEAST_IDS, _MOST_PIECES_AN_ID = 4, 1.2


def look_like_ids(values: np.ndarray) -> bool:
    """They count from 1 without a gap, and nearly each is in one piece."""
    if values.max() < _LEAST_IDS:
        return False
    runs = runs_of(values, labelled=False)
    ids = np.unique(values.ravel()[runs["start"]])
    if not np.array_equal(ids, np.arange(1, len(ids) + 1)):
        return False
    return connected(runs, values, np.ones((3,) * values.ndim))[0] <= _MOST_PIECES_AN_ID * len(ids)

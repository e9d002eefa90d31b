"""Which voxel of a label map belongs to which voxel of its scan."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from gpujobs.loaders.training_scan import Scratch
from gpujobs.loaders.volumes import Volume, aligned
from gpujobs.loaders.volumes.axis_names import AxisMatch
from gpujobs.loaders.volumes.orientation import orientation_of
from gpujobs.text import listed, note

_LEAST_SHARED = 0.5
_MOST_NAMED = 5


def placement(labels: Volume, image: Volume) -> np.ndarray | None:
    """As for a mask, but with more doubt: nobody looks at labels in training, as one does at a result."""
    matrix = aligned.placement(labels, image)
    if matrix is None or aligned.same_box(labels, image, matrix):
        return matrix
    if labels.shape == image.shape:
        # An equal shape is no coincidence where the header has lost its origin or its voxel size.
        doubtful = not np.asarray(labels.affine)[:3, 3].any() or abs(abs(np.linalg.det(matrix)) - 1) > 0.01
    else:  # as another scan's labels have, in a data set that gives all one affine
        doubtful = aligned.is_unplaced(labels) or not aligned.other_affine(labels, image)
    return None if doubtful or aligned.shared(labels, image, matrix) < _LEAST_SHARED else matrix


def shapes_differ(labels: Volume, image: Volume) -> bool:
    return AxisMatch.of(labels, image).turn.shape != image.shape and placement(labels, image) is None


def directions_differ(labels: Volume, image: Volume) -> bool:
    """Whether the headers say that the axes point different ways, and don't say how to make up for it."""
    stated = {orientation_of(each) for each in (labels, image) if not aligned.is_unplaced(each)} - {None}
    return len(stated) > 1 and placement(labels, image) is None


def on_the_scan(labels: Volume, image: Volume, scratch: Scratch) -> Volume:
    """Mapped, and with a voxel for each of the image's."""
    matrix, labels = placement(labels, image), scratch.mapped(labels).unmarked()
    if matrix is None:
        return AxisMatch.of(labels, image).turn.view(labels)
    placed = aligned.aligned(labels, image, matrix)
    return scratch.computed(placed, placed.shape, placed.dtype, placed.read)


def note_placements(pairs: Sequence[tuple[Volume, Volume]]) -> None:
    """Of images and their labels, in one line for all."""
    found = defaultdict(list)
    for image, labels in pairs:
        if placement(labels, image) is not None:
            found["on another grid than their scans are applied by world coordinates"].append(labels.name)
        elif remark := AxisMatch.of(labels, image).remark:
            found[f"are applied {remark}"].append(labels.name)
        elif aligned.other_affine(labels, image):
            found["with another affine than their scans are applied voxel by voxel all the same"].append(
                labels.name
            )
    for text, names in found.items():
        note(f"labels {text}: {listed(names, _MOST_NAMED)}")

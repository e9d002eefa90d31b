"""Patches around labelled positions, for training a classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpujobs.errors import InputError, whole_number
from gpujobs.loaders.balanced import Balance, class_numbers, epoch_length, members
from gpujobs.loaders.base import Augment, Loader, draws_only_from_rng
from gpujobs.loaders.training_scan import TrainingScan
from gpujobs.loaders.training_volumes import SEVERAL, TrainingVolumes, extent_in
from gpujobs.loaders.volumes.geometry import Geometry
from gpujobs.loaders.volumes.normalize import Normalize

Lengths = int | Sequence[int]
SHIFTS_TRIED = 32


class PatchLoader(Loader):
    """Float32 patches `(N, C, *size)` with their int64 classes, each class in equal numbers.

    `positions` has a row of voxel indices for each of `labels`, where 0 is a negative. For several volumes,
    give three lists. Patches are cut as `Points` cuts them.

    A share `hard_negatives` of the negatives is made by moving a positive `shift[0]` to `shift[1]` voxels,
    either way, along each axis of the patch. Such a place lies inside the volume, and at least `shift[0]`
    along some axis from every positive and from the positions in `avoid`, such as held-out positives.
    Positives move by up to `jitter` voxels. Each of these lengths is one number, or one per axis.

    With `orientation` and `spacing`, as in `Model`, the volumes are turned and resampled first. Positions
    still count the stored voxels, and all lengths the new ones.
    """

    def __init__(
        self,
        volume: Any,
        positions: Any,
        labels: Any,
        size: Lengths,
        minibatch: int = 128,
        *,
        hard_negatives: float = 0.0,
        shift: tuple[Lengths, Lengths] = (5, 14),
        avoid: Any = None,
        jitter: Lengths = 0,
        normalize: Normalize = None,
        axes: str | None = None,
        orientation: str | None = None,
        spacing: Any = None,
        batches: int | None = None,
        seed: int = 0,
        augment: Augment | Sequence[Augment] | None = None,
    ) -> None:
        super().__init__(seed=seed, augment=augment)
        self._minibatch = whole_number("minibatch", minibatch)
        self._images = TrainingVolumes(volume, size, normalize, axes, Geometry.stated(orientation, spacing))
        scans = self._images.scans
        if not isinstance(volume, SEVERAL):
            positions, labels, avoid = [positions], [labels], None if avoid is None else [avoid]
        avoid = [()] * len(scans) if avoid is None else list(avoid)
        self._samples = _Samples(scans, list(positions), list(labels), avoid)
        self._moves = _Moves(self._samples, self._images, hard_negatives, shift, jitter)
        groups = members(self._samples.classes)
        if hard_negatives and not np.any(self._samples.classes == 0):
            groups.insert(0, np.array([-1]))  # stands for a negative that is yet to be made
        if len(groups) < 2:
            only = self._samples.classes[0]
            raise InputError(f"all positions have the label {only}; a classifier needs two classes or more")
        self._balance = Balance(groups, self.seed)
        self._batches = epoch_length(batches, len(self._samples.classes), self._minibatch)

    def __len__(self) -> int:
        return self._batches

    @draws_only_from_rng
    def make(self, epoch: int, index: int, rng: np.random.Generator) -> Any:
        rows = self._balance.draw(epoch * len(self) + index, self._minibatch, rng)
        x = self._images.patches(*self._moves.centres(rows, rng))
        return x, np.where(rows < 0, 0, self._samples.classes[rows])


class _Samples:
    """The labelled positions of all volumes, checked: a voxel, a volume's number and a class in each row."""

    def __init__(
        self, scans: list[TrainingScan], positions: list[Any], labels: list[Any], avoid: list[Any]
    ) -> None:
        if not len(scans) == len(positions) == len(labels) == len(avoid):
            raise InputError(f"{len(scans)} volumes need as many lists of positions and of labels")
        voxels = [_voxels(scan, given) for scan, given in zip(scans, positions, strict=True)]
        for scan, rows, given in zip(scans, voxels, labels, strict=True):
            if len(given) != len(rows):
                raise InputError(f"{scan.stored.name} has {len(rows)} positions but {len(given)} labels")
        self.voxels = np.concatenate(voxels)
        self.avoided = [_voxels(scan, given) for scan, given in zip(scans, avoid, strict=True)]
        if not len(self.voxels):
            raise InputError("there are no positions; give some of each class")
        self.volumes = np.repeat(np.arange(len(scans)), [len(rows) for rows in voxels])
        self.classes = class_numbers(np.concatenate([given for given in labels if len(given)]), "labels")
        if self.classes.min() < 0:
            raise InputError(f"labels count from 0, the negatives, but there is a {self.classes.min()}")


def _voxels(scan: TrainingScan, positions: Any) -> np.ndarray:
    volume, rank = scan.stored, len(scan.shape)
    rows = np.asarray(positions, np.float64) if len(positions) else np.empty((0, rank))
    if rows.shape[1:] != (rank,):
        raise InputError(f"positions in {volume.name} are rows of {rank} numbers, not shape {rows.shape}")
    rows = np.rint(rows)
    if len(outside := np.flatnonzero(~np.all((rows >= 0) & (rows < volume.shape), axis=1))):
        row = outside[0]
        raise InputError(f"position {row}, {rows[row].tolist()}, is outside {volume.name} {volume.shape}")
    return scan.voxels(rows.astype(np.int64))


class _Moves:
    """Jitters positives, and shifts them to make negatives."""

    def __init__(
        self, samples: _Samples, images: TrainingVolumes, hard: float, shift: Any, jitter: Any
    ) -> None:
        if not 0 <= hard <= 1:
            raise InputError(f"hard_negatives is a share of the negatives, between 0 and 1, not {hard!r}")
        if not isinstance(shift, Sequence) or len(shift) != 2:
            raise InputError(f"shift is the least and the most distance, as in (5, 14), not {shift!r}")
        self._samples, self._hard = samples, hard
        self._shapes = np.array([volume.shape for volume in images.volumes])
        self._low, self._high = (_per_axis("shift", end, images) for end in shift)
        self._jitter = _per_axis("jitter", jitter, images)
        self._positives = np.flatnonzero(samples.classes > 0)
        if hard:
            self._check_shift(shift, jitter)
            from scipy.spatial import KDTree

            taken = [self._scaled(np.full(len(rows), n), rows) for n, rows in enumerate(samples.avoided)]
            taken.append(self._scaled(samples.volumes[self._positives], samples.voxels[self._positives]))
            self._tree = KDTree(np.concatenate(taken))

    def _check_shift(self, shift: Any, jitter: Any) -> None:
        if np.any(self._low > self._high):
            raise InputError(f"shift is the least and then the most distance, not {shift!r}")
        if np.all(self._jitter >= self._low):
            raise InputError(
                f"a jitter of {jitter} reaches the negatives shifted by {shift}; make it smaller"
            )
        if not len(self._positives):
            raise InputError("hard negatives are made from positives, but all labels are 0")

    def centres(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The volume and the voxel for each of these rows. Row -1 is a negative that has to be made."""
        numbers, centres = self._samples.volumes[rows], self._samples.voxels[rows]
        positive = (rows >= 0) & (self._samples.classes[rows] > 0)
        reach = self._jitter[numbers] * positive[:, None]
        centres = np.clip(centres + rng.integers(-reach, reach + 1), 0, self._shapes[numbers] - 1)
        wanted = np.flatnonzero((rows < 0) | (~positive & (rng.random(len(rows)) < self._hard)))
        for attempt in range(SHIFTS_TRIED**2):
            if attempt == SHIFTS_TRIED:  # positives lie close here: keep the given negatives
                wanted = wanted[rows[wanted] < 0]
            if not len(wanted):
                return numbers, centres
            volumes, places, good = self._shifted(len(wanted), rng)
            numbers[wanted[good]], centres[wanted[good]] = volumes[good], places[good]
            wanted = wanted[~good]
        raise InputError("shifted positives fall outside the volume or near other positives; change shift")

    def _shifted(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = rng.choice(self._positives, count)
        numbers = self._samples.volumes[rows]
        steps = rng.integers(self._low[numbers], self._high[numbers] + 1)
        places = self._samples.voxels[rows] + steps * rng.choice([-1, 1], steps.shape)
        distances, _ = self._tree.query(self._scaled(numbers, places), p=np.inf, distance_upper_bound=1)
        inside = np.all((places >= 0) & (places < self._shapes[numbers]), axis=1)
        return numbers, places, inside & (distances > 1 - 1e-6)

    def _scaled(self, numbers: np.ndarray, voxels: np.ndarray) -> np.ndarray:
        """Coordinates in which the least shift, the next slice and the next volume are all 1 away."""
        return np.column_stack([numbers, voxels / np.maximum(self._low[numbers], 1)])


def _per_axis(name: str, value: Any, images: TrainingVolumes) -> np.ndarray:
    """A length along each axis of each volume. It is 0 across the slices, for 2-D patches."""
    rank = len(images.size)
    lengths = [whole_number(name, length, least=0) for length in np.atleast_1d(value).tolist()]
    if len(lengths) not in (1, rank):
        raise InputError(f"{name} takes one number, or one for each of the patch's {rank} axes")
    per_axis = tuple(lengths * (rank // len(lengths)))
    return np.array([extent_in(volume, per_axis, across=0) for volume in images.volumes])

"""Training on images and labelled positions in them."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpujobs.autotrain import configure, dataset
from gpujobs.autotrain.configure import Budget, Size
from gpujobs.autotrain.dataset import BatchChoices, Dataset, HeldOutScores, Segmenter
from gpujobs.autotrain.labelled_positions import CLASS_HEADINGS, Labelled, read_labelled
from gpujobs.autotrain.options import TrainOptions
from gpujobs.errors import InputError
from gpujobs.grouping import ceil_div
from gpujobs.kernels.sources.trained_folder import Description
from gpujobs.loaders.augment import RandomAffine, RandomIntensity
from gpujobs.loaders.balanced import members
from gpujobs.loaders.base import Loader, draws_only_from_rng
from gpujobs.loaders.patches import PatchLoader
from gpujobs.loaders.randomness import RandomStream, generator
from gpujobs.loaders.training_volumes import TrainingVolumes
from gpujobs.loaders.volumes.geometry import Geometry
from gpujobs.text import listed, note

MOST_SCORED = 2000
"""At most this many held-out positions of each class are scored after every epoch."""
NEGATIVES_EACH, NEAREST_NEGATIVE = 4, 5
BACKGROUND = "0"


class Classification(Dataset):
    network, metric = "classifier", "accuracy"
    # These are mild, since classes may differ in just their size or brightness.
    affine, intensity = RandomAffine(p=0.3), RandomIntensity()

    def __init__(self, options: TrainOptions, geometry: Geometry | None = None) -> None:
        tables = read_labelled(options)
        super().__init__(options, [table.volume for table in tables], geometry)
        rng = generator(options.seed, RandomStream.SAMPLING)
        tables = [
            replace(t, voxels=scan.voxels(t.voxels)) for t, scan in zip(tables, self.scans, strict=True)
        ]
        self._only_positives = _only_positives(tables)
        if self._only_positives:
            tables = [_with_negatives(t, scan.shape, rng) for t, scan in zip(tables, self.scans, strict=True)]
        self._voxels = np.concatenate([table.voxels for table in tables])
        self._scans = np.repeat(np.arange(len(tables)), [len(table.voxels) for table in tables])
        self._number_classes([name for table in tables for name in table.names or ()])
        if options.hard_negatives and self._names[0] != BACKGROUND:
            raise InputError("--hard-negatives adds to the class 0; give the negatives that class")
        self.class_voxels = [self._class_voxels(scan) for scan in range(len(tables))]
        rows = np.column_stack([self._scans, self._voxels, self._classes])
        checksums = [*map(dataset.checksum, self.volumes), zlib.crc32(rows.tobytes()), self._names]
        self.digest = self.digest_of(checksums)
        self._held = self._split(rng)
        self._scored = _at_most(MOST_SCORED, np.flatnonzero(self._held), self._classes, rng)
        counts = [f"{n:,} of {self._names[number]!r}" for number, n in enumerate(np.bincount(self._classes))]
        self.summary = f"{len(rows):,} positions ({listed(counts)}; {self._held.sum():,} held out)"

    def _number_classes(self, names: list[str]) -> None:
        numbers = sorted({name for name in names if name.isdecimal()}, key=int)
        words = sorted(set(names) - set(numbers))
        if words and set(numbers) - {BACKGROUND}:
            raise InputError(
                f"the classes mix numbers, such as {numbers[-1]}, and {words[0]!r}; use one kind"
            )
        self._names = numbers + words
        dataset.check_classes(self._names)
        self.values = list(range(len(self._names))) if words else [int(name) for name in numbers]
        order = {name: number for number, name in enumerate(self._names)}
        self._classes = np.array([order[name] for name in names])

    def _rows_of(self, scan: int) -> np.ndarray:
        return np.arange(*np.searchsorted(self._scans, [scan, scan + 1]))

    def _class_voxels(self, scan: int) -> configure.ClassVoxels:
        rows = self._rows_of(scan)
        classes = self._classes[rows]
        return {int(number): self._voxels[rows[classes == number]] for number in np.unique(classes)}

    def _split(self, rng: np.random.Generator) -> np.ndarray:
        """Hold out whole scans if each side then has every class; else each class's deepest positions."""
        share = self.options.validation
        held = configure.held_out(len(self.volumes), share, rng)[self._scans]
        classes_on_each_side = [len(np.unique(self._classes[side])) for side in (held, ~held)]
        if not share or min(classes_on_each_side) == len(self.values):
            return held
        # Not at random: neighbouring patches overlap, and would flatter the score.
        order = np.lexsort((self._voxels[:, self.depth_axis], self._scans))
        for group in members(self._classes[order]):
            held[order[group]] = np.sort(configure.held_out(len(group), share, rng))
        return held

    def default_size(self, budget: Budget) -> Size:
        return configure.patch_for(*self.typical([scan.shape for scan in self.scans]))

    def inference_fields(self, size: Size) -> dict[str, Any]:
        names = None if all(map(str.isdecimal, self._names)) else tuple(self._names)
        return {"activation": "softmax", "patch": size, "names": names}

    def loaders(self, description: Description, batching: BatchChoices) -> tuple[Loader, Loader | None]:
        options, size = self.options, description.patch
        assert size
        images = [scan.image(description.normalize, self.scratch) for scan in self.scans]
        by_scan = list(map(self._rows_of, range(len(images))))
        rows = [some[~self._held[some]] for some in by_scan]
        hard = 0.5 * self._only_positives if options.hard_negatives is None else options.hard_negatives
        training = PatchLoader(
            images,
            [self._voxels[some] for some in rows],
            [self._classes[some] for some in rows],
            size,
            batching.batch_size,
            hard_negatives=hard,
            avoid=[self._voxels[some[self._held[some] & (self._classes[some] > 0)]] for some in by_scan],
            jitter=int(self._only_positives) if options.jitter is None else options.jitter,
            batches=dataset.epoch_batches(sum(map(len, rows)), batching.batch_size),
            seed=options.seed,
            augment=self.augmentation(size, description.normalize, batching),
        )
        scored = (self._scans[self._scored], self._voxels[self._scored], self._classes[self._scored])
        validation = _EachOnce(TrainingVolumes(images, size), *scored, batching.batch_size)
        return training, validation if len(self._scored) else None

    def score(self, best: dict[str, Any], segment: Segmenter) -> HeldOutScores:
        by_class = dict(zip(self._names, best[f"val_{self.metric}"], strict=True))
        counts = np.bincount(self._scans[self._scored])
        held = [f"{n} positions in {self.volumes[scan].name}" for scan, n in enumerate(counts) if n]
        return HeldOutScores(self.metric, by_class, held)


@dataclass
class _EachOnce(Loader):
    """The patches of held-out positions in order, each once, however unequal the classes."""

    images: TrainingVolumes
    numbers: np.ndarray
    voxels: np.ndarray
    classes: np.ndarray
    minibatch: int

    def __len__(self) -> int:
        return ceil_div(len(self.classes), self.minibatch)

    @draws_only_from_rng
    def make(self, epoch: int, index: int, rng: np.random.Generator) -> Any:
        rows = slice(index * self.minibatch, (index + 1) * self.minibatch)
        return self.images.patches(self.numbers[rows], self.voxels[rows]), self.classes[rows]


def _only_positives(tables: list[Labelled]) -> bool:
    """Whether the tables just mark where one kind of thing is."""
    filled = [table for table in tables if len(table.voxels)]
    if not filled:
        raise InputError("the tables hold no positions; give some of each class")
    bare = [table.volume.name for table in filled if table.names is None]
    if 0 < len(bare) < len(filled):
        raise InputError(f"the table of {bare[0]} has no column {CLASS_HEADINGS[0]!r} as others do; add it")
    names = {name for table in filled for name in table.names or ["1"]}
    if only := len(names) == 1 and BACKGROUND not in names:
        reason = f"no column is called {' or '.join(CLASS_HEADINGS)}" if bare else "there is one class"
        note(f"{reason}, so all positions count as positives, and other places as the class 0")
    return only


def _with_negatives(table: Labelled, shape: Size, rng: np.random.Generator) -> Labelled:
    """Add random voxels that lie apart from the marked ones."""
    from scipy.spatial import KDTree

    count = len(table.voxels)
    places = rng.integers(shape, size=(NEGATIVES_EACH * max(count, 16), len(shape)))
    places = places[KDTree(table.voxels).query(places, p=np.inf)[0] >= NEAREST_NEGATIVE]
    names = (table.names or ["1"] * count) + [BACKGROUND] * len(places)
    return Labelled(table.volume, np.concatenate([table.voxels, places]), names)


def _at_most(limit: int, rows: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    kept = [rng.permutation(rows[group])[:limit] for group in members(classes[rows])]
    return np.sort(np.concatenate(kept))

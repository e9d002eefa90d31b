import numpy as np
import pytest

from gpujobs import InputError
from gpujobs.loaders import PatchLoader

SHAPE = (40, 50, 60)
NUMBERED = np.arange(np.prod(SHAPE)).reshape(SHAPE)


def centres(loader):
    """Where the patches of an epoch were cut, by class. Each voxel's value tells its place."""
    x, y = map(np.concatenate, zip(*loader.get(0), strict=True))
    values = x[(slice(None), 0, *(length // 2 for length in x.shape[2:]))].astype(int)
    places = np.transpose(np.unravel_index(values, SHAPE))
    return [places[y == label] for label in range(y.max() + 1)]


def test_positives_and_negatives_come_in_equal_numbers_from_their_own_positions():
    positions = np.random.default_rng(0).integers(SHAPE, size=(50, 3))
    negatives, positives = centres(PatchLoader(NUMBERED, positions, [1, 1] + [0] * 48, (3, 4, 5), 96))
    assert sorted(negatives.tolist()) == sorted(positions[2:].tolist())
    assert sorted(positives.tolist()) == sorted(positions[:2].tolist() * 24)


def test_a_patch_starts_half_its_size_before_the_position_with_zeros_outside():
    image = np.arange(1, 21).reshape(4, 5)
    x, y = PatchLoader(image, [(0, 4), (2.4, 0.6)], [1, 0], (4, 3), 2).batch(0, 0)
    assert np.array_equal(x[y == 1][0, 0], np.pad(image, 2)[0:4, 5:8])
    assert np.array_equal(x[y == 0][0, 0], image[0:4, 0:3])


def test_hard_negatives_lie_5_to_14_voxels_off_along_each_axis_and_jittered_positives_near():
    loader = PatchLoader(NUMBERED, [(20, 25, 30), (0, 0, 0)], [1, 0], 1, 2000, hard_negatives=0.5, jitter=2)
    negatives, positives = centres(loader)
    hard = negatives[negatives.any(axis=1)] - (20, 25, 30)
    assert 430 < len(hard) < 570
    for axis in range(3):
        assert set(hard[:, axis]) == {*range(-14, -4), *range(5, 15)}
        assert set((positives - (20, 25, 30))[:, axis]) == set(range(-2, 3))


@pytest.mark.parametrize("seed", range(5))
def test_a_hard_negative_is_never_near_another_positive(seed):
    positions = np.random.default_rng(seed).integers(SHAPE, size=(300, 3))
    loader = PatchLoader(NUMBERED, positions, [1] * 300, 1, 300, hard_negatives=1, shift=((2, 3, 4), 6))
    negatives, _ = centres(loader)
    assert len(negatives) == 150
    assert np.all(np.any(np.abs(negatives[:, None] - positions) >= (2, 3, 4), axis=2))


def test_two_dimensional_patches_move_within_their_slice():
    loader = PatchLoader(NUMBERED, [(7, 25, 30)], [1], (3, 3), 40, hard_negatives=1, jitter=1)
    assert {place[0] for places in centres(loader) for place in places} == {7}


def test_several_volumes_and_classes_keep_their_own_positions():
    volumes = [np.full((9, 9), value) for value in (10, 11, 12)]
    positions, labels = [[(1, 1)], [], [(2, 2), (3, 3)]], [[0], [], [2, 5]]
    x, y = PatchLoader(volumes, positions, labels, 1, 6).batch(0, 0)
    assert sorted(zip(y, x.ravel(), strict=True)) == [(0, 10)] * 2 + [(2, 12)] * 2 + [(5, 12)] * 2


def test_where_no_shift_fits_the_given_negatives_serve_or_the_cause_is_named():
    image = np.arange(16).reshape(4, 4)
    x, y = PatchLoader(image, [(1, 1), (3, 3)], [1, 0], 1, 4, hard_negatives=1).batch(0, 0)
    assert x[y == 0].ravel().tolist() == [15, 15]
    with pytest.raises(InputError, match="change shift"):
        PatchLoader(image, [(1, 1)], [1], 1, 4, hard_negatives=1).batch(0, 0)


@pytest.mark.parametrize(
    ("positions", "labels", "options", "message"),
    [
        ([(0, 0), (-1, 2)], [0, 1], {}, "position 1.* is outside"),
        ([(0, 0, 0)], [0], {}, "rows of 2 numbers"),
        ([(0, 0), (1, 1)], [0], {}, "2 positions but 1 labels"),
        ([(0, 0), (1, 1)], [1, 1], {}, "two classes"),
        ([(0, 0), (1, 1)], [-1, 1], {}, "count from 0"),
        ([(0, 0)], [1], {"hard_negatives": 1, "jitter": 5}, "make it smaller"),
        ([(0, 0)], [1], {"hard_negatives": 1, "shift": (9, 3)}, "least and then the most"),
        ([], [], {}, "no positions"),
    ],
)
def test_bad_input_is_refused_at_once(positions, labels, options, message):
    with pytest.raises(InputError, match=message):
        PatchLoader(np.ones((9, 9)), positions, labels, 3, **options)

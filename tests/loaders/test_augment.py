import random

import numpy as np
import pytest

from gpujobs import InputError
from gpujobs.loaders import ArrayLoader, RandomAffine, RandomIntensity, RandomMirror


def augmented(x, y, *steps):
    """Forty draws for one sample."""
    return ArrayLoader([x] * 40, [y] * 40, 40, augment=steps).batch(0, 0)


def test_a_mirror_moves_a_label_map_with_its_image_along_the_chosen_axes():
    image = np.arange(24).reshape(1, 2, 3, 4)
    x, y = augmented(image, image[0], RandomMirror(axes=(0, -1)))
    assert np.array_equal(x[:, 0], y)
    assert set(y[:, 0, 0, 0]) == {0, 3, 12, 15}


def test_turning_and_zooming_keep_labels_whole_and_on_their_object():
    labels = np.zeros((17, 21, 19), np.int64)
    labels[3:9, 4:16, 8:16] = 7
    x, y = augmented(labels[None] / 7, labels, RandomAffine(degrees=30, p=0.5))
    assert set(np.unique(y)) == {0, 7}
    assert np.mean((x[:, 0] > 0.5) != (y == 7)) < 0.005
    assert 10 < sum(np.array_equal(each, labels) for each in y) < 30


def test_intensities_change_within_their_bounds_and_classes_stay():
    x, y = augmented(np.reshape([0, 1], (1, 2)), 5, RandomIntensity(scale=0.5, shift=0.1), RandomMirror(()))
    assert 0.05 < np.abs(x[..., 0]).max() <= 0.1
    assert 0.4 < np.abs(np.diff(x) - 1).max() <= 0.5
    assert (x.dtype, set(y)) == (np.float32, {5})


def test_the_callers_own_random_streams_are_left_alone():
    def draws(between):
        random.seed(1)
        np.random.seed(1)
        between()
        return random.random(), np.random.rand()

    loader = ArrayLoader(np.zeros(4), augment=lambda x: x + random.random() + np.random.rand())
    assert draws(lambda: loader.batch(0, 0)) == draws(lambda: None)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, y: x, r"must return \(x, y\)"),
        (lambda x, y: (x[: y + 1], y), "one shape"),
        (RandomMirror(axes=1), "don't fit"),
    ],
)
def test_a_step_that_does_not_fit_is_named(step, message):
    with pytest.raises(InputError, match=message):
        ArrayLoader(np.zeros((2, 3, 4)), [0, 1], augment=step).batch(0, 0)


def test_a_gamma_curve_keeps_order_mean_and_spread_and_a_blur_keeps_channels_apart():
    rng = np.random.default_rng(0)
    x = np.stack([rng.normal(size=(8, 8)), np.full((8, 8), 5)]).astype(np.float32)
    curved = [RandomIntensity(0, 0, gamma=1)(x, rng=rng) for _ in range(20)]
    blurred = [RandomIntensity(0, 0, blur=2)(x, rng=rng) for _ in range(20)]
    for changed in (curved, blurred):
        assert 0 < sum(not np.allclose(each, x) for each in changed) < 20
        assert all(each.dtype == np.float32 and np.allclose(each[1], 5) for each in changed)
    for each, _ in curved:
        assert np.array_equal(each.argsort(axis=None), x[0].argsort(axis=None))
        np.testing.assert_allclose([each.mean(), each.std()], [x[0].mean(), x[0].std()], atol=1e-5)


@pytest.mark.parametrize("step", [RandomMirror(), RandomAffine(p=1)])
def test_each_map_among_several_targets_moves_with_the_image(step):
    image = np.arange(20.0).reshape(1, 4, 5)
    x, (weights, label) = step(image, (image[0], 7), rng=np.random.default_rng(2))
    assert not np.array_equal(x, image)
    assert np.array_equal(weights, x[0]) and label == 7

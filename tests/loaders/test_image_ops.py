"""The arithmetic of augmentation equals SciPy's, on arrays and on tensors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage, stats

from gpujobs.loaders import RandomAffine, image_ops

SIZES = [(41,), (33, 18), (1, 9), (7, 21, 16), (2, 40, 3), (5, 1, 12), (3, 4, 5, 6)]


@pytest.fixture(params=["numpy", "torch"])
def own(request, monkeypatch):
    """A function that copies an array into the library under test."""
    monkeypatch.setattr(image_ops, "BLOCK", 700)
    library = pytest.importorskip(request.param)
    return lambda array: library.asarray(array.copy())


def by_scipy(array, matrix, order):
    centre = (np.array(array.shape[1:]) - 1) / 2
    offset = centre - matrix @ centre
    return np.stack([ndimage.affine_transform(a, matrix, offset, order=order, mode="mirror") for a in array])


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-11)])
def test_resampling_interpolates_images_and_never_labels(own, size, dtype, tolerance):
    rng = np.random.default_rng(0)
    image, labels = rng.normal(size=(3, *size)).astype(dtype), rng.choice([-1, 7, 2**40 + 1], (2, *size))
    for axes in (range(len(size)), range(len(size))[-2:], [0]):
        matrix = RandomAffine(degrees=180, zoom=1)._matrix(len(size), list(axes), rng)
        arrays = image, labels, labels[0] == 7
        x, y, mask = map(np.asarray, image_ops.resampled([own(array) for array in arrays], matrix))
        assert [x.dtype, y.dtype, mask.dtype] == [array.dtype for array in arrays]
        assert_allclose(x, by_scipy(image, matrix, 1), atol=tolerance)
        assert np.array_equal(y, by_scipy(labels, matrix, 0))
        assert np.array_equal(mask, y[0] == 7)


def test_places_on_the_very_rim_and_axes_that_stay(own):
    image = np.random.default_rng(0).normal(size=(1, 3, 9, 9)).astype("f4")
    image[0, 1] = np.nan
    (x,) = image_ops.resampled([own(image)], np.array([[1, 0, 0], [0, 0, -1.0], [0, 1, 0]]))
    assert_allclose(x, np.rot90(image, -1, (2, 3)), atol=1e-5)


def test_more_voxels_than_float32_can_count():
    labels = np.arange(4099 * 4101, dtype=np.int32).reshape(4099, 4101)
    assert np.array_equal(image_ops.resampled([labels], -np.eye(2))[0], labels[::-1, ::-1])


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("sigma", [0.1, 0.32, 0.8, 3])
def test_blurring(own, size, sigma):
    image = np.random.default_rng(0).normal(size=(2, *size)).astype("f4")
    expected = ndimage.gaussian_filter(image, sigma, axes=range(1, image.ndim))
    assert_allclose(image_ops.blurred(own(image), sigma), expected, atol=1e-6)


@pytest.mark.parametrize("exponent", [0.5, 1.3, 2.0])
def test_a_gamma_curve(own, exponent):
    image = np.random.default_rng(0).normal(40, 9, (13, 31))
    curve = ((image - image.min()) / np.ptp(image)) ** exponent
    image_ops.apply_gamma(x := own(image.astype("f4")), exponent)
    assert_allclose(x, stats.zscore(curve, None) * image.std() + image.mean(), atol=1e-4)
    for value in (0, 0.1, -1024):
        image_ops.apply_gamma(flat := own(np.full((13, 31), value, "f4")), exponent)
        assert_allclose(flat, value, rtol=1e-5)


def test_noise_is_gaussian_independent_and_the_same_in_each_library(own):
    def noise(key, copy=own):
        image_ops.add_noise(x := copy(np.ones((3, 181, 183), "f4")), 0.5, key)
        return np.asarray(x).ravel() - 1

    values = noise(2**63 - 1)
    assert_allclose(values, noise(2**63 - 1, np.copy), atol=1e-5)
    assert stats.kstest(values, stats.norm(0, 0.5).cdf).pvalue > 0.01
    for other in (noise(2**63 - 2), *(np.roll(values, -n) for n in (1, 183, (len(values) + 1) // 2))):
        assert abs(np.corrcoef(values, other)[0, 1]) < 0.015
        assert abs(np.corrcoef(values**2, other**2)[0, 1]) < 0.015


def test_the_hash_gives_splitmix64_s_published_numbers(own):
    numbers = np.asarray(image_ops._splitmix(own(np.arange(1, 3)), 1234567)).view(np.uint64)
    assert numbers.tolist() == [6457827717110365317, 3203168211198807973]

"""A normalisation's steps and their statistics, against NumPy, SciPy and MONAI on whole arrays."""

import numpy as np
import pytest
from scipy import ndimage

from gpujobs import InputError, loaders
from gpujobs.loaders.volumes import body, moments, open_volume, step_statistics
from gpujobs.loaders.volumes.boxes import whole
from gpujobs.loaders.volumes.normalize import normalized
from gpujobs.loaders.volumes.percentiles import Search, percentiles_of
from gpujobs.loaders.volumes.resampling import Interpolation, Resampler
from tests.loaders.volumes.by_hand import CASES, by_hand, head
from tests.loaders.volumes.test_resampling import random_box


def seen(array, text, axes="CZYX", resampler=None):
    volume = normalized(open_volume(array, axes=axes), text, resampler)
    return volume.values(whole(volume.shape))


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=2e-5, atol=2e-5)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(moments, "_SIDE", {2: 8, 3: 8})
    monkeypatch.setattr(step_statistics, "AT_ONCE", 100)
    monkeypatch.setattr(body, "_SLAB_VOXELS", 100)


@pytest.mark.parametrize("text", CASES)
@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4", "f8"])
def test_steps_are_those_by_hand(text, dtype):
    array = head(dtype=dtype)
    assert_close(seen(array, text), by_hand(array, text))


@pytest.mark.parametrize("text", CASES)
def test_steps_in_small_parts_in_another_axis_order_and_in_2d(text, small_parts):
    array = head((5, 9, 11))
    assert_close(seen(array.transpose(3, 2, 1, 0), text, "XYZC"), by_hand(array, text).swapaxes(1, 3))
    assert_close(seen(array[:, 2], text, "CYX"), by_hand(array[:, 2], text))


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", ">i2", "i4", "u4", "i8", "f2", "f4", ">f4", "f8"])
def test_percentiles_are_exact_in_a_pass_for_every_16_bits(dtype):
    rng = np.random.default_rng(0)
    for count in (1, 2, 1001):
        values = rng.normal(0, 30, count) * rng.integers(0, 3, count)
        values = (abs(values) if dtype[0] == "u" else values).astype(dtype)
        wanted = tuple(rng.choice([0, 0.5, 25, 50, 99.8, 100], 2))
        search, passes = Search(wanted), 0
        while not search.found:
            search = search.narrowed(search.count(values[:400]) + search.count(values[400:]))
            passes += 1
        expected = tuple(np.percentile(values.astype(float), wanted))
        assert search.found == percentiles_of(values, wanted) == expected
        assert passes == max(1, values.itemsize // 2)


@pytest.mark.parametrize("seed", range(20))
def test_the_body_is_scipys_with_its_holes_filled(seed, small_parts):
    rng = np.random.default_rng(seed)
    array = rng.random((2, *rng.integers(1, 14, 3))) < rng.uniform(0.3, 0.6)
    bits, box = body.body_of(open_volume(array, axes="CZYX"), 0), random_box(rng, array.shape[1:])
    expected = ndimage.binary_fill_holes(array.any(axis=0))
    assert np.array_equal(body.unpacked(bits, whole(expected.shape)), expected)
    assert np.array_equal(body.unpacked(bits, box), expected[box])


def test_monais_transforms():
    transforms = pytest.importorskip("monai.transforms")
    array, by_percentiles = head(dtype="f4"), transforms.ScaleIntensityRangePercentiles
    for text, transform in {
        "zscore nonzero": transforms.NormalizeIntensity(nonzero=True, channel_wise=True),
        "zscore nonzero joint": transforms.NormalizeIntensity(nonzero=True),
        "minmax joint": transforms.ScaleIntensity(),
        "percentiles 1 99.8": by_percentiles(1, 99.8, 0, 1, channel_wise=True),
        "percentiles 5 95 clipped joint, linear 2 -1": by_percentiles(5, 95, -1, 1, clip=True),
        "clip percentiles 5 95 joint": transforms.ClipIntensityPercentiles(5, 95),
    }.items():
        assert_close(seen(array, text), np.asarray(transform(array.copy())))


@pytest.mark.parametrize("orders", [(3, 3, 3), (0, 3, 3), (3, 0, 3)])
def test_a_spline_is_held_to_the_range_of_the_volume_or_of_each_slice(orders):
    array, shape = head(dtype="f4").clip(0, 45), (13, 20, 12)
    resampler = Resampler(tuple(map(Interpolation.resizing, array.shape[1:], shape, orders)))
    values = by_hand(array, "zscore body")
    across = tuple(1 + axis for axis in range(3) if orders[axis])
    limits = [np.broadcast_to(f(values, across, keepdims=True), values.shape) for f in (np.min, np.max)]
    low, high = (resampler.nearest()(np, each, whole(array.shape[1:]), whole(shape)) for each in limits)
    free = seen(array, "zscore body", resampler=resampler)
    assert (free > high + 1e-3).any() or (free < low - 1e-3).any()
    assert_close(
        seen(array, "zscore body, resample clipped per slice", resampler=resampler), free.clip(low, high)
    )


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
def test_padding_is_numpys(mode):
    array, rng = head((3, 5, 8)) + np.arange(8), np.random.default_rng(0)
    volume = normalized(open_volume(array, axes="CZYX"), f"zscore per slice, pad {mode}")
    padded = np.pad(volume.values(whole(volume.shape)), [(0, 0), *[(9, 9)] * 3], mode)
    for _ in range(30):
        box = random_box(rng, padded.shape[1:])
        moved = tuple(slice(part.start - 9, part.stop - 9) for part in box)
        assert np.array_equal(volume.values(moved), padded[:, *box])


def test_wide_values_keep_what_a_large_shift_uncovers():
    array = head(dtype="i8") + 10**12
    assert_close(seen(array, "clip 0 none, percentiles 1 99"), by_hand(array, "percentiles 1 99"))


def test_training_refuses_missing_values_and_another_count_of_channels():
    array = head(dtype="f4")
    with pytest.raises(InputError, match=r"is for 3 channels, and .* has 2"):
        loaders.CropLoader([array], [array[0] > 0], 4, normalize="zscore; minmax; none", axes="CZYX")
    array[1, 2, 3, 4] = np.nan
    with pytest.raises(InputError, match="NaN"):
        loaders.CropLoader([array], [array[0] > 0], 4, normalize="zscore nonzero", axes="CZYX")

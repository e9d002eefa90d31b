"""Tiny blocks against the whole volume, without processes."""

import importlib
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from gpujobs.inference.objects import fragments
from gpujobs.inference.objects.block_grid import BlockGrid, default_block
from gpujobs.inference.objects.instances import Instances, sample_digest
from gpujobs.inference.objects.merge import merge
from gpujobs.inference.objects.options import ObjectOptions
from gpujobs.inference.objects.seams import match_seams
from gpujobs.inference.objects.search_setup import bit_histogram, finder_for, spot_threshold
from gpujobs.inference.objects.table import Frame, object_table, peak_table
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.loaders.volumes import open_volume
from gpujobs.loaders.volumes.boxes import whole
from gpujobs.loaders.volumes.normalize import Scaling
from tests.inference.models import blobs_by_scipy
from tests.inference.objects.oracles import balls, by_scipy, renumbered, smooth


def searched(finder, block, min_size=0, intensity=None, state=None):
    grid = BlockGrid(finder.volume.shape, tuple(map(int, block)))
    search = fragments.Search(finder, grid, min_size, intensity, Path("-".join(map(str, block))))
    for index in range(grid.count):
        fragments.label_block(search, index, state)
    merged, labels = merge(search, match_seams(search, range(grid.count))), np.zeros(grid.shape, np.int32)
    writer = SimpleNamespace(dtype=labels.dtype, write=lambda box, values: labels.__setitem__(box, values[0]))
    for index in range(grid.count):
        fragments.paint_block(search.folder, index, grid.box(index), merged.of_block(index), writer)
    return labels, (search, merged, Frame(finder.volume, (0,) * labels.ndim))


def tiny(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, 9 if seed % 2 else 16, 2 + seed % 2))
    return rng, shape, [rng.integers(max(1, length // 4), length + 2) for length in shape]


@pytest.mark.parametrize("seed", range(80))
def test_ids_and_measures_are_the_whole_volumes(seed):
    rng, shape, block = tiny(seed)
    if seed % 4 < 2:
        volume, threshold = rng.random(shape), rng.choice([0.3, 0.6, 0.85, 2])
    else:
        volume, threshold = (
            rng.choice([0, 0, -1, 2, 300], shape).astype(rng.choice(["i2", ">i8", "f4"])),
            None,
        )
    options = {
        "threshold": threshold,
        "connectivity": rng.integers(1, len(shape) + 1),
        "min_size": rng.choice([0, 2, 5]),
    }
    values = 1e6 + rng.random(shape)
    finder = finder_for(
        open_volume(np.asfortranarray(volume) if seed % 3 else volume), ObjectOptions(**options)
    )
    labels, parts = searched(finder, block, options["min_size"], open_volume(values))
    assert_array_equal(labels, by_scipy(volume, **options))
    table = object_table(*parts)
    assert table["id"].tolist() == list(range(1, labels.max() + 1))
    for row in table:
        places, inside = np.argwhere(labels == row["id"]), values[labels == row["id"]]
        assert (row["voxels"], row["class"]) == (len(places), 1 if threshold else volume[tuple(places[0])])
        for letter, along in zip("zyx"[-len(shape) :], places.T, strict=True):
            expected = (along.mean(), along.min(), along.max() + 1)
            assert (row[letter], row[f"{letter}_min"], row[f"{letter}_max"]) == expected
        assert (row["intensity_min"], row["intensity_max"]) == (inside.min(), inside.max())
        assert_allclose(
            [row["intensity_mean"], row["intensity_std"]], [inside.mean(), inside.std()], 1e-14, 1e-5
        )


def peaks_by_definition(volume, threshold, distance):
    highest = volume == ndimage.maximum_filter(volume, [2 * d + 1 for d in distance], mode="nearest")
    flats, peaks = by_scipy(volume * (volume > threshold), connectivity=volume.ndim), []
    for places in (np.argwhere(flats == n) for n in range(1, flats.max() + 1) if highest[flats == n].all()):
        middle = places[((places - places.mean(0)) ** 2).sum(1).argmin()]
        if all((abs(middle - other) >= distance).any() for other in peaks):
            peaks.append(middle)
    return [each.tolist() for each in peaks]


@pytest.mark.parametrize("seed", range(60))
def test_peaks_are_the_whole_volumes(seed):
    rng, shape, block = tiny(seed)
    volume = (smooth(shape, seed, rng.choice([0.1, 1])) * rng.choice([0.7, 2, 1000])).round() + 1
    distance = tuple(map(int, rng.integers(1, 4, len(shape))))
    finder = finder_for(open_volume(volume), ObjectOptions(0.5, min_distance=distance))
    table = peak_table(*searched(finder, block)[1], distance)
    places = np.stack([table[letter] for letter in "zyx"[-len(shape) :]], 1)
    assert places.tolist() == peaks_by_definition(volume, 0.5, distance)
    assert_array_equal(table["value"], volume[tuple(places.T)])


def test_crowded_peaks_of_one_height_take_little_memory():
    volume = np.zeros((100, 100), np.uint8)
    volume[::2, ::2] = 1
    parts = searched(finder_for(open_volume(volume), ObjectOptions(0, min_distance=50)), (100, 100))[1]
    importlib.import_module("scipy.spatial")
    tracemalloc.start()
    table, most = peak_table(*parts, (50, 50)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table[["y", "x"]].tolist() == [(0, 0), (0, 50), (50, 0), (50, 50)] and most < 5e6


def test_one_object_may_wind_through_every_block():
    snake = np.zeros((31, 30), bool)
    snake[::2] = snake[1::4, -1] = snake[3::4, 0] = True
    assert_array_equal(searched(finder_for(open_volume(snake), ObjectOptions()), (3, 4))[0], snake)


def numbering(function):
    def ensemble(batch):
        return {None: function(batch[0, 0])[None]}

    ensemble.arrays, ensemble.doubts = HostArrays(), []
    return SimpleNamespace(runner=lambda _: SimpleNamespace(ensemble=ensemble))


@pytest.mark.parametrize("seed", range(20))
def test_touching_instances_come_out_once_and_whole(seed):
    rng = np.random.default_rng(seed)
    truth, _ = balls(shape := [(60, 70), (24, 26, 25)][seed % 2], 25, 3, seed)

    def model(tile):
        """Each tile has ids of its own."""
        return np.r_[0, rng.permutation(1000)[:25] + 1][tile.astype(int)]

    finder = Instances(open_volume(truth), Scaling(), (7,) * len(shape), 1)
    labels, (_, merged, _) = searched(finder, rng.integers(7, 20, len(shape)), state=numbering(model))
    assert_array_equal(labels, renumbered(truth))
    assert not merged.any_marked and not len(merged.disputed)


def test_instances_that_tiles_see_a_little_differently_are_still_one():
    truth, _ = balls((90, 90), 30, 5)
    rng = np.random.default_rng(0)

    def model(tile):
        return tile.astype(int) * ((ndimage.minimum_filter(tile, 3) > 0) | (rng.random(tile.shape) < 0.7))

    labels, _ = searched(
        Instances(open_volume(truth), Scaling(), (12, 12), 1), (15, 17), state=numbering(model)
    )
    assert len({*zip(labels[labels > 0], truth[labels > 0], strict=True)}) == labels.max() == 30


@pytest.mark.parametrize("shape", [(70, 80), (24, 26, 25)])
def test_instances_that_a_neighbouring_tile_misses_are_named(shape):
    truth, _ = balls(shape, 30, 3)
    rng = np.random.default_rng(0)

    def model(tile):
        return tile.astype(int) * (rng.random(31) < 0.7)[tile.astype(int)]

    finder = Instances(open_volume(truth), Scaling(), (7,) * len(shape), 1)
    labels, (_, merged, _) = searched(finder, (13,) * len(shape), state=numbering(model))
    cut = [
        n for n in range(1, labels.max() + 1) if (labels == n).sum() < (truth == truth[labels == n][0]).sum()
    ]
    assert cut and set(cut) <= set(merged.disputed) and len(merged.disputed) < labels.max()


def test_a_change_of_model_shows_though_the_middle_is_empty():
    volume = np.zeros((200, 200))
    volume[:30, -30:] = smooth((30, 30))
    finder = Instances(open_volume(volume), Scaling(), (5, 5), 1)
    models = [numbering(lambda tile, level=level: ndimage.label(tile > level)[0]) for level in (1, 1, 0.5)]
    first, same, other = (sample_digest(finder, (40, 40), model) for model in models)
    assert first == same != other


def test_thousands_of_scattered_classes_take_one_pass(monkeypatch):
    volume = np.random.default_rng(0).integers(0, 3000, (10, 20, 30)).repeat(2, 0)
    expected = by_scipy(volume, connectivity=2)
    monkeypatch.delattr(ndimage, "label")
    finder = finder_for(open_volume(volume), ObjectOptions(connectivity=2))
    assert_array_equal(searched(finder, (9, 20, 30))[0], expected)


def test_an_instance_beyond_the_halo_is_whole_and_marked():
    comb = np.zeros((40, 40), int)
    comb[2, 2:38] = comb[2:38, 2:38:7] = 1
    finder = Instances(open_volume(comb), Scaling(), (3, 3), 1)
    labels, (_, merged, _) = searched(finder, (10, 20), state=numbering(lambda tile: ndimage.label(tile)[0]))
    assert_array_equal(labels, comb)
    assert merged.any_marked


@pytest.mark.parametrize(("count", "noise"), [(0, 1), (1, 0.1), (3, 0), (40, 0.1), (40, 0.02)])
def test_the_threshold_for_spots_lies_between_them_and_the_noise(count, noise):
    rng, image = np.random.default_rng(0), np.zeros((64, 64, 64), np.float32)
    for n in rng.permutation(64)[:count]:
        image[tuple(8 + 16 * np.array(np.unravel_index(n, (4, 4, 4))))] = 126 * rng.uniform(0.7, 1)
    response = blobs_by_scipy(
        ndimage.gaussian_filter(image, 2) + noise * rng.standard_normal(image.shape, np.float32)
    )
    threshold = spot_threshold(bit_histogram(open_volume(response), 0, whole(image.shape)))
    assert ndimage.label(response > threshold)[1] == count


@pytest.mark.parametrize(
    "shape", [(512,) * 3, (3, 5000, 5000), (10**5, 9, 9), (10**5,) * 2, (10**6, 3), (5, 7)]
)
def test_default_blocks_are_neither_huge_nor_needlessly_small(shape):
    for fortran in (False, True):
        voxels = np.minimum(default_block(shape, fortran), shape).prod()
        assert min(np.prod(shape), 1 << 20) <= voxels <= 1 << 22

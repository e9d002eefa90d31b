import math

import numpy as np
import pytest

from gpujobs.autotrain import configure


def test_any_crop_fits_its_scan_and_budget_and_halves_at_every_level():
    rng = np.random.default_rng(0)
    for _ in range(100):
        rank, budget = rng.choice([2, 3]), rng.choice([configure.CPU, configure.GPU])
        shape, spacing = np.exp(rng.uniform(0, 7, rank)).round(), rng.choice([0.5, 0.7, 1, 5], rank)
        size = configure.crop_for(shape, spacing, budget.crop_voxels[rank], None)
        strides = configure.architecture_for("unet", 1, 2, size, spacing, 16, 128).strides
        assert min(size) >= 1
        assert np.all(size <= shape)
        assert min(math.prod(shape), budget.crop_voxels[rank]) / 3 <= math.prod(size)
        assert math.prod(size) <= budget.crop_voxels[rank]
        assert not np.any(size % np.prod(strides, axis=0)), (shape, spacing, size)


def test_thick_slices_are_left_alone_until_the_plane_is_as_coarse():
    spacing = (5, 1, 1)
    size = configure.crop_for((40, 512, 512), spacing, 128**3, None)
    network = configure.architecture_for("unet", 1, 2, size, spacing, 32, 320)
    assert size[0] < size[1] / 4
    assert network.kernels[:3] == ((1, 3, 3), (1, 3, 3), (3, 3, 3))
    assert network.strides[:4] == ((1, 1, 1), (1, 2, 2), (1, 2, 2), (2, 2, 2))
    assert network.widths == (32, 64, 128, 256, 320, 320)
    assert configure.rotation_axes(size, spacing) == [1, 2]
    assert configure.patch_for((40, 512, 512), spacing) == (5, 25, 25)


def test_left_and_right_organs_are_never_mirrored_into_each_other():
    rng = np.random.default_rng(0)

    def marks():
        y = rng.integers(100, size=2)
        return {1: np.array([[y[0], 20]]), 2: np.array([[y[1], 80]])}

    assert configure.mirror_axes([marks() for _ in range(30)], [(100, 100)] * 30) == [0]


@pytest.mark.parametrize(
    ("count", "share", "held"), [(190, 0.1, 19), (2, 0.1, 1), (3, 0.9, 2), (1, 0.1, 0), (9, 0, 0)]
)
def test_holding_out_leaves_neither_side_empty(count, share, held):
    assert configure.held_out(count, share, np.random.default_rng(0)).sum() == held

"""Geometry and sizes, without processes."""

import itertools
import math
import random
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from gpujobs.inference.planning import choose_layout
from gpujobs.inference.planning.axis_grid import EvenWindowAxis, TileAxis, WindowAxis
from gpujobs.inference.planning.choose_layout import ModelProfile
from gpujobs.inference.planning.layout import GridLayout
from gpujobs.inference.planning.plan import FINISHED, GridPlan
from gpujobs.inference.tiling import Tiles, Windows
from gpujobs.loaders.volumes.boxes import extent, whole


def random_plan(seed, even=False, margins=False):
    draw = random.Random(seed)
    rank = draw.choice([2, 3])
    shape = tuple(draw.randint(1, 40 if rank == 2 else 16) for _ in range(rank))
    size = tuple(draw.randint(1, 9) for _ in shape)
    step = tuple(draw.randint(max(1, n // 4), n) for n in size)
    layout = GridLayout(
        method="windows", heads=((None, (1,)),), size=size, crop=(0,) * rank, step=step, blend="constant"
    )
    if even:
        layout = replace(
            layout,
            even_step=tuple(n + draw.choice([0, 0.5]) * (n < w) for n, w in zip(step, size, strict=True)),
        )
    if margins:
        layout = replace(layout, margin=tuple(draw.choice([0, 1, 1]) for _ in shape))
    if margins and not even and draw.random() < 0.4:
        halo, fixed = tuple(draw.randint(0, 3) for _ in shape), (draw.random() < 0.3,) * rank
        layout = replace(layout, method="tiles", halo=halo, align=(1,) * rank, fixed=fixed)
    blocks = tuple(draw.randint(1, min(axis.count, 5)) for axis in layout.axes(shape))
    panel = tuple(draw.randint(1, 6) for _ in shape)
    layout = GridLayout(**vars(layout) | {"blocks": blocks, "panel": panel})
    starts = [draw.choice([0, draw.randrange(n)]) for n in shape]
    region = tuple(
        slice(a, draw.choice([n, draw.randint(a + 1, n)])) for a, n in zip(starts, shape, strict=True)
    )
    return GridPlan(layout, shape, region), layout, shape, region


def coverage(cuts, shape):
    counts = np.zeros(shape, int)
    for window in itertools.product(*cuts):
        counts[tuple(slice(cut.low, cut.high) for cut in window)] += 1
    return counts


@pytest.mark.parametrize("seeds", np.arange(200).reshape(4, -1).tolist())
def test_every_voxel_is_joined_once_from_all_its_windows(seeds):
    for seed in seeds:
        plan, layout, shape, region = random_plan(seed)
        made, owned, summed = {}, np.zeros(shape, int), np.zeros(shape, int)
        for unit in map(plan.unit, range(plan.count)):
            counts = coverage(unit.cuts, shape)
            for shard in unit.shards:
                assert unit.index <= shard.target <= unit.index + plan.lag, seed
                made[shard[:3]] = shard.box, counts[shard.box]
        for join in map(plan.join, range(plan.count)):
            owned[join.place] += 1
            for shard in join.shards:
                box, counts = made.pop(shard[:3])
                assert box == shard.box and (shard.part == FINISHED or shard.part in join.seams), seed
                summed[box] += counts
        expected = coverage([list(map(axis.cut, range(axis.count))) for axis in layout.axes(shape)], shape)
        assert not made, seed
        assert (owned[region] == 1).all() and owned.sum() == owned[region].size, seed
        assert (summed[region] == expected[region]).all(), seed


@pytest.mark.parametrize("even", [False, True])
def test_a_join_gets_all_windows_for_its_own_voxels_and_the_margin_below_them(even):
    for seed in range(120):
        plan, layout, shape, region = random_plan(seed, even, margins=True)
        expected = coverage([list(map(axis.cut, range(axis.count))) for axis in layout.axes(shape)], shape)
        made, owned = {}, np.zeros(shape, int)
        for unit in map(plan.unit, range(plan.count)):
            counts = coverage(unit.cuts, shape)
            assert all(np.less_equal(extent(unit.reach), layout.block_shape(shape))), seed
            for shard in unit.shards:
                assert unit.index <= shard.target <= unit.index + plan.lag, seed
                made[shard[:3]] = shard.box, counts[shard.box]
        for join in map(plan.join, range(plan.count)):
            owned[join.place] += 1
            summed, needed = np.zeros(shape, int), np.zeros(shape, int)
            for shard in join.shards:
                box, counts = made.pop(shard[:3])
                assert box == shard.box, seed
                summed[box] += counts
            if all(extent(join.place)):
                pairs = zip(join.place, layout.margin, strict=True)
                box = tuple(slice(max(0, part.start - margin), part.stop) for part, margin in pairs)
                needed[box] = expected[box]
            assert (summed == needed).all(), seed
        assert not made and (owned[region] == 1).all() and owned.sum() == owned[region].size, seed


def test_even_windows_reach_from_end_to_end():
    axis = EvenWindowAxis(110, 64, 32, 32.0)
    assert [axis.cut(i).start for i in range(axis.count)] == [0, 23, 46]
    assert EvenWindowAxis(5, 32, 16, 16.0).cut(0) == (-13, 19, 0, 5)


def test_windows_start_where_the_design_says():
    assert [WindowAxis(320, 102, 97).cut(i).start for i in range(4)] == [0, 97, 194, 218]
    assert WindowAxis(320, 102, 97).count == 4
    assert WindowAxis(5, 32, 16).cut(0) == (-13, 19, 0, 5)


def test_tiles_are_aligned_have_their_halo_and_pad_only_the_far_end():
    draw = random.Random(0)
    for _ in range(500):
        align, length, fixed = draw.choice([1, 2, 8]), draw.randint(1, 200), draw.random() < 0.3
        axis = TileAxis(length, align * draw.randint(1, 9), align * draw.randint(0, 4), align, 0, fixed)
        cuts = [axis.cut(i) for i in range(axis.count)]
        assert [cut.low for cut in cuts] + [length] == [0] + [cut.high for cut in cuts]
        for cut in cuts:
            assert cut.start % align == cut.stop % align == 0
            assert 0 <= cut.start <= max(0, cut.low - axis.halo)
            assert cut.stop >= min(length, cut.high + axis.halo)
            assert cut.stop - cut.start == axis.size + 2 * axis.halo if fixed else cut.stop < length + align


def layout_for(tiling, shape, classes=4, **more):
    profile = ModelProfile(tiling, 1, None, ((None, (classes,)),), (0, 0, 0), 64, 1 << 30, False)
    return choose_layout.for_grid(replace(profile, **more), shape, batch=None, threads=1)


@pytest.mark.parametrize("tiling", [Windows((64,) * 3), Tiles((24,) * 3, None, (4,) * 3)])
def test_a_plan_for_1e14_voxels_is_lazy_and_its_seams_are_bounded(tiling):
    shape = (100_000, 100_000, 10_000)
    tracemalloc.start()
    layout = layout_for(tiling, shape)
    plan = GridPlan(layout, shape, whole(shape))
    last = plan.join(plan.count - 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 and plan.count > 1e7 and plan.lag < 10_000
    assert [part.stop for part in last.place] == list(shape)
    assert plan.seam_bytes <= choose_layout.SMALL_SEAMS


@pytest.mark.parametrize("classes", [1, 32])
def test_a_units_memory_does_not_follow_the_volume(classes):
    layouts = [layout_for(Windows((64,) * 3, 0.25), (n, 2048, 2048), classes) for n in (128, 1280, 12800)]
    assert max(layout.unit_bytes for layout in layouts) < 400e6


@pytest.mark.parametrize("budget", [1e9, 4e9, 40e9])
def test_seams_take_the_memory_that_there_is_and_no_more(budget):
    shape = (512, 512, 512)
    layout = layout_for(Windows((128,) * 3), shape, 105, seam_budget=int(budget))
    assert layout.seam_bytes(shape) <= max(budget, 2 * 128**3 * 4 * 106)
    assert (GridPlan(layout, shape, whole(shape)).items == 7**3) == (budget > 10e9)


def test_a_last_window_that_moves_back_makes_no_thicker_seam():
    shapes = [(depth, 256, 256) for depth in (496, 500)]
    even, uneven = (layout_for(Windows((64,) * 3, 0.25), shape, 32).seam_bytes(shape) for shape in shapes)
    assert uneven < 1.5 * even


def test_the_estimate_covers_the_sums_that_wait_in_one_worker():
    for seed in range(60):
        plan, layout, *_ = random_plan(seed)
        waiting, most = {}, 0
        for index in range(plan.count):
            for shard in plan.unit(index).shards:
                if shard.part != FINISHED:
                    waiting[shard[:2]] = math.prod(extent(plan.join(shard.target).seams[shard.part]))
            waiting = {key: voxels for key, voxels in waiting.items() if key[0] > index}
            most = max(most, 4 * (layout.channels + 1) * sum(waiting.values()))
        assert most <= plan.seam_bytes + plan.shard_bytes, seed


@pytest.mark.parametrize("tiling", [Tiles((8,) * 3, None, (8,) * 3), Windows((256,) * 3)])
def test_no_tensor_on_a_large_gpu_has_more_elements_than_kernels_can_count(tiling):
    shape, half_precision = (4096,) * 3, {"voxel_bytes": 4 * 2 * 96, "voxel_elements": 96}
    layout = layout_for(tiling, shape, on_gpu=True, budget=140 << 30, **half_precision)
    voxels = math.prod(cut.stop - cut.start for cut in (axis.cut(1) for axis in layout.axes(shape)))
    assert 2**28 < layout.batch * voxels * 96 < 2**31

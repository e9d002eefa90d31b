import itertools
import json
import math
from pathlib import Path

import dask.array
import numpy as np
import pytest
from scipy import ndimage

from gpujobs import InputError, JobError, Model, Tiles, Windows, infer
from gpujobs.inference.planning.axis_grid import AxisBlocks, TileAxis, round_up
from gpujobs.inference.planning.layout import GridLayout
from gpujobs.inference.worker.seams import pieces_to_check
from tests.inference.models import CPUS, blobs_by_scipy, box_filter, logged, noise, take_calls


def layout(run_dir="run"):
    return json.loads(Path(run_dir, "manifest.json").read_text())["layout"]


def test_a_ramp_with_normalisation_shows_no_grid():
    ramp = noise(30, 33, 41) + np.arange(41, dtype=np.float32) * 9
    result = infer(ramp, Model(box_filter, normalize="zscore"), CPUS, tiling=Tiles(halo=2, size=9))
    expected = box_filter(((ramp - ramp.mean()) / ramp.std())[None, None])[0, 0]
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(70, 90), (3, 40, 50), (50, 60, 45), (2, 20, 21, 22)])
def test_blobs_is_scipys_laplacian_of_gaussian(shape):
    volume = noise(*shape) * 100
    expected = [blobs_by_scipy(each) for each in volume] if len(shape) == 4 else blobs_by_scipy(volume)
    result = infer(volume, device_list=CPUS, tiling=Tiles(size=24))
    np.testing.assert_allclose(result, expected, atol=1e-5 * np.ptp(expected))


def lopsided(x):
    return ndimage.maximum_filter(x, (1, 1, 3, 1)) + ndimage.shift(x, (0, 0, 0, 70), order=0)


def pooled(x):
    n, c, h, w = x.shape
    coarse = box_filter(x.reshape(n, c, h // 4, 4, w // 2, 2).mean(axis=(3, 5)), 3)
    return x + coarse.repeat(4, 2).repeat(2, 3)


def faintly_deep(x):
    """As an untrained U-Net, whose lowest level adds less than rounding does."""
    n, c, h, w = x.shape
    coarse = x.reshape(n, c, h // 2, 2, w // 2, 2).mean(axis=(3, 5)).repeat(2, 2).repeat(2, 3)
    deep = np.add.reduceat(x, np.arange(0, w, 16), axis=3)
    deep = ndimage.correlate1d(deep, np.ones(11), axis=3, mode="constant").repeat(16, 3)[..., :w]
    return coarse + np.float32(1e-14) * deep


@pytest.mark.parametrize(
    ("model", "halo", "align"),
    [
        (faintly_deep, [0, 80], [2, 16]),
        (box_filter, [2, 2], [1, 1]),
        (lopsided, [1, 70], [1, 1]),
        (pooled, [4, 2], [4, 2]),
        (lambda x: ndimage.minimum_filter(x, (1, 1, 7, 9)) > 0, [3, 4], [1, 1]),
        (lambda x: ndimage.gaussian_filter(x, (0, 0, 3, 3)), [12, 12], [1, 1]),
    ],
)
def test_probing_finds_halo_and_alignment_and_tiles_equal_one_pass(model, halo, align):
    volume = noise(92, 170)
    result = infer(volume, model, CPUS, tiling=Tiles(size=24), run_dir="run")
    assert (layout()["halo"], layout()["align"]) == (halo, align)
    np.testing.assert_allclose(result, model(volume[None, None])[0, 0], atol=1e-5)


def test_the_volume_is_padded_at_its_far_end_up_to_the_alignment():
    volume = noise(45, 51)
    expected = pooled(np.pad(volume, [(0, 3), (0, 1)])[None, None])[0, 0, :45, :51]
    np.testing.assert_allclose(infer(volume, pooled, CPUS, tiling=Tiles(3, 10, (4, 2))), expected, atol=1e-5)
    np.testing.assert_allclose(infer(volume, pooled, CPUS, tiling=Tiles(4, 10)), expected, atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x - x.mean(axis=(2, 3), keepdims=True),
        lambda x: x / abs(x).max(),
        lambda x: x + np.arange(x.shape[-1]),
        lambda x: np.cumsum(x, axis=2),
    ],
)
def test_a_model_that_is_not_local_is_asked_for_windows(model):
    with pytest.raises(InputError, match=r"tiles can't be exact.*--window"):
        infer(noise(64, 64), model, ["cpu"], tiling=Tiles(size=32))
    # One tile is one pass, whatever the model looks at.
    for volume in noise(63, 64), noise(800, 800):
        np.testing.assert_allclose(infer(volume, model, ["cpu"]), model(volume[None, None])[0, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "tiling"), [((8, 8, 8), None), ((45, 51), Tiles(size=64)), ((3, 45, 51), Tiles(size=(45, 51)))]
)
def test_a_volume_that_is_one_tile_is_not_probed(shape, tiling, capfd):
    def counted(x):
        logged(x)
        return box_filter(x)

    volume = noise(*shape)
    result = infer(volume, counted, ["cpu"], tiling=tiling, progress=True)
    batch = volume[:, None] if shape == (3, 45, 51) else volume[None, None]
    np.testing.assert_allclose(result, box_filter(batch).reshape(shape), atol=1e-6)
    is_thin = shape == (8, 8, 8)  # which costs a call, to see that the model takes so little
    assert (
        take_calls() == 5 + (batch.ndim - 2) + is_thin + len(batch)
        and "one tile of" in capfd.readouterr().err
    )


def test_one_tile_is_padded_only_to_a_size_that_the_model_takes():
    volume = noise(45, 51)
    expected = pooled(np.pad(volume, [(0, 3), (0, 1)])[None, None])[0, 0, :45, :51]
    np.testing.assert_allclose(infer(volume, pooled, ["cpu"], run_dir="run"), expected, atol=1e-5)
    assert layout()["size"] == [48, 52]


def test_one_tile_below_the_least_size_of_a_model_is_padded_to_its_stride():
    def any_size_from_four(x):
        if min(x.shape[2:]) < 4:
            raise ValueError("too small to pool")
        padded = np.pad(x, [(0, 0), (0, 0), *((0, -n % 4) for n in x.shape[2:])])
        return pooled(padded)[..., : x.shape[2], : x.shape[3]]

    volume = noise(3, 40)
    expected = any_size_from_four(np.pad(volume, [(0, 1), (0, 0)])[None, None])[0, 0, :3]
    np.testing.assert_allclose(infer(volume, any_size_from_four, ["cpu"]), expected, atol=1e-5)


def test_one_tile_whose_halo_is_unknown_is_never_split():
    def greedy(x):
        if x.size > 5000:
            raise MemoryError
        return box_filter(x)

    with pytest.raises(JobError, match="ran out of memory"):
        infer(noise(150, 170), greedy, ["cpu"])


def test_a_reach_that_only_real_data_shows_is_caught_at_a_seam(tmp_path):
    def sly(x):
        return box_filter(x, 21 if (x == 7).any() else 3)

    volume = noise(96, 96)
    volume[::4, ::4] = 7
    with pytest.raises(InputError, match="disagree at a seam"):
        infer(volume, sly, ["cpu"], tiling=Tiles(size=32), out="result.npy", run_dir="run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_small_region_of_an_array_in_memory_keeps_its_whole_tiles():
    def filled(x):
        return ndimage.binary_fill_holes(x[0, 0] > 50)[None, None]

    ring = np.zeros((1101, 1003), np.float32)
    ring[100:160, 100:160], ring[105:155, 105:155] = 100, 0
    assert infer(ring, filled, ["cpu"], roi=np.s_[124:136, 124:136]).all()


def test_such_a_reach_is_caught_in_a_small_region_too():
    def sly_later(x):
        return box_filter(x, 21 if (x == 7).any() else 3)

    volume = noise(900, 900)
    volume[:100:4, :100:4] = 7
    with pytest.raises(InputError, match="disagree at a seam"):
        infer(dask.array.from_array(volume, 300), sly_later, ["cpu"], roi=np.s_[40:45, 50:70])


@pytest.mark.parametrize("seed", range(4))
def test_tiles_that_are_cut_to_a_small_region_give_a_whole_runs_values(seed, capfd):
    random, volume = np.random.default_rng(seed), noise(900, 902)
    model = [box_filter, pooled, unpadded, "blobs"][seed]
    full, volume = infer(volume, model, CPUS), dask.array.from_array(volume, 300)
    for start in (np.array([0, 870]), random.integers(430, 450, 2)):
        roi = tuple(map(slice, start, start + random.integers(1, 60, 2)))
        np.testing.assert_allclose(infer(volume, model, CPUS, roi=roi, run_dir="run"), full[roi], atol=1e-4)
        assert layout()["clipped"] and ("If the model looks further" in capfd.readouterr().err) == (
            model != "blobs"
        )


def test_a_clipped_tile_has_its_halos_and_its_alignment_and_is_no_larger_than_a_whole_one():
    random = np.random.default_rng(0)
    for _ in range(3000):
        align, length, halos = random.choice([1, 2, 8, 16]), random.integers(1, 300), random.integers(1, 3)
        axis = TileAxis(length, align * random.integers(1, 40), align * random.integers(0, 5), align)
        low = random.integers(length)
        high, end = random.integers(low, length) + 1, round_up(length, align)
        for index in AxisBlocks(axis, 1, low, high).cuts:
            whole, cut = axis.cut(index), axis.clipped(axis.cut(index), low, high, halos)
            assert whole.low <= cut.low <= max(low, whole.low) and cut.high == min(high, whole.high)
            assert (
                0 <= cut.start <= max(0, cut.low - axis.halo)
                and min(end, cut.high + axis.halo) <= cut.stop <= end
            )
            assert min(axis.least, end) <= cut.stop - cut.start <= axis.size + 2 * axis.halo
            assert cut.start % align == cut.low % align == cut.stop % align == 0


def unpadded(x):
    return ndimage.correlate(x, np.arange(25.0).reshape(1, 1, 5, 5))[..., 2:-2, 2:-2]


@pytest.mark.parametrize("tiling", [Windows(32), Tiles(size=28), Tiles(halo=2, size=28), None])
def test_unpadded_convolutions_equal_one_pass_over_the_padded_image(tiling):
    image = noise(75, 90)
    expected = unpadded(np.pad(image, 2)[None, None])[0, 0]
    np.testing.assert_allclose(infer(image, unpadded, CPUS, tiling=tiling), expected, atol=1e-3)


def test_an_output_that_may_be_a_crop_or_a_rescale_must_be_declared():
    image, tiling = noise(40, 56), Windows(16)
    middle, strided = (lambda x: x[..., 4:-4, 4:-4]), (lambda x: x[..., ::2, ::2])
    with pytest.raises(InputError, match="--crop 4 or --downscale 2"):
        infer(image, middle, ["cpu"], tiling=tiling)
    np.testing.assert_allclose(infer(image, Model(middle, crop=4), CPUS, tiling=tiling), image, atol=1e-6)
    for tiling in (Windows(16), Tiles(size=10)):
        coarse = infer(image, Model(strided, downscale=2), CPUS, tiling=tiling)
        np.testing.assert_allclose(coarse, image[::2, ::2].repeat(2, 0).repeat(2, 1), atol=1e-6)


def test_a_tile_that_runs_out_of_memory_is_split_and_that_is_said(capfd):
    def greedy(x):
        if x.size > 5000:
            raise MemoryError
        return box_filter(x)

    volume = noise(150, 170)
    result = infer(volume, greedy, ["cpu"], tiling=Tiles(halo=2, size=128, align=1))
    np.testing.assert_allclose(result, box_filter(volume[None, None])[0, 0], atol=1e-5)
    assert capfd.readouterr().err.count("tiles are being split") == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.mean(axis=(2, 3)), "no map of it"),
        (lambda x: x[..., ::2, ::2], "--downscale 2"),
        (lambda x: x.repeat(2, 2).repeat(2, 3), "can't be finer"),
    ],
)
def test_an_output_that_no_size_would_mend_is_refused_after_one_trial(change, cause):
    def counted(x):
        logged(x)
        return change(x)

    with pytest.raises(InputError, match=cause):
        infer(noise(20, 20), counted, ["cpu"])
    assert take_calls() == 1


@pytest.mark.parametrize(
    ("raised", "bad_input"),
    [(AssertionError(), True), (ValueError("64 only"), True), (KeyError("size"), False)],
)
def test_a_function_that_insists_on_one_size_is_asked_for_windows(raised, bad_input):
    def insisting(x):
        if x.shape[2:] != (64, 64):
            raise raised
        return x

    if bad_input:
        np.testing.assert_array_equal(infer(noise(64, 64), insisting, ["cpu"]), noise(64, 64))
    with pytest.raises(JobError, match="--window") as caught:
        infer(noise(70, 70), insisting, ["cpu"])
    assert isinstance(caught.value, InputError) == bad_input
    assert type(caught.value.__cause__) is type(raised) and "in insisting" in caught.value.traceback


def test_tiles_that_are_mostly_halo_get_a_note(capfd):
    infer(noise(40, 40), lambda x: box_filter(x, 21), ["cpu"], tiling=Tiles(size=8))
    assert "halos make 9 times the work" in capfd.readouterr().err


def test_filling_holes_is_caught_at_a_seam():
    def filled(x):
        return np.stack([ndimage.binary_fill_holes(each[0] > 0) for each in x])[:, None].astype(np.float32)

    image = ndimage.gaussian_filter(noise(600, 600), 12)
    with pytest.raises(InputError, match=r"--window"):
        infer(image, filled, ["cpu"], tiling=Tiles(size=200))


@pytest.mark.parametrize(("halo", "told"), [(1, True), (2, False)])
def test_a_given_halo_that_is_too_small_gets_one_note(halo, told, capfd):
    infer(noise(90, 90), box_filter, CPUS, tiling=Tiles(halo, 30))
    assert capfd.readouterr().err.count("differs from one pass") == told


def test_the_checks_of_a_large_volume_are_few_and_lie_within_their_tiles():
    shape, triple = (2000, 1000, 1000), {"size": 200, "halo": 24, "align": 8, "crop": 0, "fixed": False}
    layout = GridLayout(method="tiles", heads=(), checked=True, **{k: (n,) * 3 for k, n in triple.items()})
    tiles = list(itertools.product(*(map(axis.cut, range(axis.count)) for axis in layout.axes(shape))))
    pieces = [(tile, piece) for tile in tiles for piece in pieces_to_check(layout, shape, tile)]
    voxels = sum(math.prod(cut.stop - cut.start for cut in piece) for _, piece in pieces)
    assert len(pieces) > 40 and voxels < 0.02 * math.prod(shape)
    for outer, inner in (pair for each in pieces for pair in zip(*each, strict=True)):
        assert outer.start <= inner.start and inner.stop <= outer.stop
        assert outer.low <= inner.low < inner.high <= outer.high


def test_a_long_halo_gets_one_thin_check():
    shape, triple = (197, 233, 189), {"halo": 46, "align": 1, "crop": 0, "fixed": False}
    numbers = {key: (n,) * 3 for key, n in triple.items()}
    layout = GridLayout(method="tiles", heads=(), checked=True, size=(197, 117, 189), **numbers)
    tiles = itertools.product(*(map(axis.cut, range(axis.count)) for axis in layout.axes(shape)))
    (piece,) = [piece for tile in tiles for piece in pieces_to_check(layout, shape, tile)]
    assert [cut.stop - cut.start for cut in piece] == [50, 96, 96] and piece[1].low == 117


def test_a_random_model_is_named_as_such(capfd):
    def dropout(x):
        return x * (np.random.random(x.shape) > 0.3)

    infer(noise(40, 40), dropout, CPUS, tiling=Windows(16))
    assert capfd.readouterr().err.count("different outputs for the same input") == 1
    with pytest.raises(InputError, match="without eval"):
        infer(noise(40, 40), dropout, ["cpu"], tiling=Tiles(size=16))

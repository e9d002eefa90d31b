"""Labels and ids are never averaged, nor rounded through float32."""

import numpy as np
import pytest

from gpujobs import InputError, Model, Points, Tiles, Windows, infer
from gpujobs.inference.planning.axis_grid import WindowAxis
from gpujobs.loaders.volumes import open_volume
from tests.inference.models import CPUS, noise, unique

LARGE = 2**40 + 1


def ids(x):
    return x.astype(np.int64) + LARGE


@pytest.mark.parametrize("tiling", [None, Tiles(size=9), Windows(8), Windows((7, 40), 0.8, "constant")])
def test_large_ids_stay_exact_in_their_own_dtype(tiling):
    volume = unique(21, 30)
    np.testing.assert_array_equal(infer(volume, ids, CPUS, tiling=tiling), ids(volume), strict=True)


def test_rows_and_a_dtype_of_the_callers_stay_exact():
    volume = unique(9, 9)
    rows = infer(volume, lambda x: ids(x[:, 0, 1, 1]), ["cpu"], tiling=Points([[2, 3]], 3))
    assert rows.tolist() == [LARGE + 21]
    found = infer(volume, lambda x: ids(x) - LARGE + 2**24, ["cpu"], dtype="int32")
    np.testing.assert_array_equal(found, volume.astype(np.int32) + 2**24, strict=True)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.tif", "a.h5", "a.zarr"])
def test_every_format_holds_them(name):
    volume = unique(4, 5, 6)
    infer(volume, ids, ["cpu"], out=name)
    assert np.array_equal(open_volume(name).read(np.s_[:, :, :])[0], ids(volume))


def test_a_format_without_int64_gets_int32_if_that_is_exact():
    volume = unique(4, 5, 6)
    found = infer(volume, lambda x: x.astype(np.int64), ["cpu"], out="a.ome.tif")
    np.testing.assert_array_equal(found[...], volume.astype(np.int32), strict=True)
    with pytest.raises(InputError, match="can't hold the model's large numbers"):
        infer(volume, ids, ["cpu"], out="b.ome.tif")


def test_where_windows_disagree_a_voxel_takes_the_label_of_the_nearest_and_floats_are_still_blended():
    def by_window(x):
        first = np.broadcast_to(x[..., :1, :1], x.shape)
        return {"label": first.astype(np.uint8), "score": first, "mask": first > 5}

    found = infer(unique(1, 16), by_window, CPUS, tiling=Windows((1, 8), blend="constant"))
    assert found["label"].tolist() == [[0] * 6 + [4] * 4 + [8] * 6]
    assert found["score"].tolist() == [[0] * 4 + [2] * 4 + [6] * 4 + [8] * 4]
    assert found["mask"].tolist() == [[0] * 10 + [1] * 6]
    assert [each.dtype.name for each in found.values()] == ["uint8", "float32", "uint8"]


def test_labels_that_were_cast_to_floats_are_not_blended():
    def labelled(x):
        return 2 * (x > x.mean(axis=(2, 3), keepdims=True)).astype(np.float32)

    found = infer(noise(30, 30), labelled, ["cpu"], tiling=Windows(8))
    assert found.dtype == np.float32 and np.unique(found).tolist() == [0, 2]


def test_every_voxel_has_one_nearest_window_which_covers_it():
    for length, width, step in np.random.default_rng(0).integers(1, (60, 20, 20), (300, 3)).tolist():
        axis = WindowAxis(length, width, min(step, width))
        cuts = [axis.cut(index) for index in range(axis.count)]
        parts = [axis.nearest(cut) for cut in cuts]
        assert [0, *(part.stop for part in parts)] == [*(part.start for part in parts), length]
        assert all(
            cut.low <= part.start < part.stop <= cut.high for cut, part in zip(cuts, parts, strict=True)
        )


def test_an_ensemble_of_labels_is_refused_unless_it_agrees():
    volume = unique(8, 8)
    assert np.array_equal(infer(volume, Model(ids, tta=True), ["cpu"]), ids(volume))
    with pytest.raises(InputError, match="their mean is no label"):
        infer(volume, Model([ids, lambda x: ids(x) + 2]), ["cpu"])


def test_numbers_that_no_float_holds_are_refused():
    with pytest.raises(InputError, match="beyond 2"):
        infer(noise(8, 8), lambda x: np.full(x.shape, 2**53 + 1), ["cpu"])


@pytest.mark.parametrize(
    ("offset", "normalize", "noted"),
    [
        (2**30, None, True),
        (1e9, None, True),
        (1e9, "zscore", False),
        (2**20, None, False),
        (0.1, None, False),
    ],
)
def test_input_that_float32_rounds_is_told_of(offset, normalize, noted, capfd):
    infer(np.arange(64).reshape(8, 8) + offset, Model(lambda x: x, normalize=normalize), ["cpu"])
    assert ("float32, which rounds" in capfd.readouterr().err) == noted

"""Normalisation, activations, dtypes, ensembles, mirroring, and models with several outputs."""

import itertools

import numpy as np
import pytest
from scipy import special

from gpujobs import InputError, Model, Tiles, Windows, infer
from tests.inference.models import CPUS, by_place, identity, noise

EXACT = Tiles(halo=0, size=16, align=1)


def test_statistics_are_each_channels_over_the_whole_volume_and_ignore_nan():
    volume = noise(2, 1100, 40).astype(np.float64) * [[[1]], [[50]]] + [[[1e9]], [[3]]]
    volume[0, 5, 5] = np.nan
    options = {"device_list": CPUS, "tiling": Tiles(0, 600, 1), "axes": "CYX"}
    mean, spread, low, high = (
        f(volume, (1, 2), keepdims=True) for f in (np.nanmean, np.nanstd, np.nanmin, np.nanmax)
    )
    scored = infer(volume, Model(identity, normalize="zscore"), **options)
    np.testing.assert_allclose(scored, (volume - mean) / spread, atol=1e-4)
    ranged = infer(volume, Model(identity, normalize="minmax"), roi=np.s_[:9, :], **options)
    np.testing.assert_allclose(ranged, ((volume - low) / (high - low))[:, :9], atol=1e-6)


def test_a_constant_volume_normalises_to_zero():
    assert not infer(np.full((9, 9), 0.1), Model(identity, normalize="zscore"), ["cpu"], tiling=EXACT).any()


def test_activations_follow_blending():
    volume, options = noise(30, 34), {"device_list": CPUS, "tiling": Windows(8)}
    raw, soft, each, labels = (
        infer(volume, Model(by_place, activation=name), **options)
        for name in (None, "softmax", "sigmoid", "argmax")
    )
    np.testing.assert_allclose(soft, special.softmax(raw, axis=0), atol=1e-6)
    np.testing.assert_allclose(each, special.expit(raw), atol=1e-6)
    assert labels.dtype == np.uint8 and np.array_equal(labels, raw.argmax(axis=0))


def test_argmax_takes_the_first_of_a_tie_in_the_smallest_dtype_that_fits():
    classes = np.random.default_rng(0).integers(0, 300, (80, 80))
    model = Model(lambda x: np.arange(300)[:, None, None] >= x, activation="argmax")
    result = infer(classes, model, CPUS, tiling=Tiles(0, 80, 1))
    assert result.dtype == np.uint16 and np.array_equal(result, classes)
    with pytest.raises(InputError, match="uint8 can't hold the label 299"):
        infer(classes, model, ["cpu"], tiling=EXACT, dtype="uint8")
    with pytest.raises(InputError, match="argmax needs two or more"):
        infer(classes, Model(identity, activation="argmax"), ["cpu"], tiling=EXACT)


def test_whole_dtypes_are_rounded_and_clipped():
    result = infer(np.float32([[-5, 0.6, 254.4, 1e9]]), identity, ["cpu"], tiling=EXACT, dtype=np.uint8)
    assert result.dtype == np.uint8 and result.tolist() == [[0, 1, 254, 255]]


def test_mirror_images_and_members_are_averaged_before_the_activation():
    def spoiling(x):
        x *= 3
        return by_place(x)

    volume = noise(6, 7, 8)
    mirrors = [axes for count in range(4) for axes in itertools.combinations((2, 3, 4), count)]
    outputs = [
        np.flip(f(np.flip(volume[None, None], m).copy()), m) for f in (spoiling, by_place) for m in mirrors
    ]
    model = Model([spoiling, by_place], tta=True, activation="sigmoid")
    result = infer(volume, model, ["cpu"], tiling=Windows((6, 7, 8)))
    np.testing.assert_allclose(result, special.expit(np.mean(outputs, axis=0)[0]), atol=1e-5)


def test_each_of_several_maps_gets_a_result_unless_one_is_chosen():
    volume, options = noise(20, 30), {"device_list": CPUS, "tiling": Windows(8)}
    named = lambda x: {"same": x, "two/x": np.concatenate([-x, 2 * x], axis=1)}  # noqa: E731
    results = infer(volume, named, out="result.npy", **options)
    np.testing.assert_allclose(results["same"], volume, atol=1e-5)
    np.testing.assert_allclose(np.load("result_two_x.npy"), [-volume, 2 * volume], atol=1e-5)
    first, second = infer(volume, lambda x: (x, -x), **options)
    assert np.array_equal(first, -second)
    assert np.array_equal(infer(volume, Model(named, output="two/x"), **options), results["two/x"])


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Model(lambda x: {"a": x}, output="b"), "no output 'b'; it has a"),
        (lambda x: (x, x[..., ::2, ::2]), "differ in size.*--output-key"),
        (lambda x: x.mean(axis=(2, 3)), "no map of it.*--positions"),
        (lambda x: None, "NoneType, not an array"),
        (lambda x: x[:, 1:2] + x[:, 2], "doesn't take an input of 8×8 with 1 channel"),
        (lambda x: x[..., 1:], "no centred crop"),
        (Model([identity, by_place]), "ensemble's outputs differ"),
    ],
)
def test_an_output_that_cannot_be_used_is_refused(model, cause):
    with pytest.raises(InputError, match=cause):
        infer(noise(20, 20), model, ["cpu"], tiling=Windows(8))


@pytest.mark.parametrize("crop", [0, 1])
def test_a_map_without_an_axis_of_channels_is_mirrored_back(crop):
    volume, inner = noise(14, 18), slice(crop, -crop or None)
    model = Model(lambda x: x[:, 0, inner, inner] * 1, tta=True)
    np.testing.assert_allclose(infer(volume, model, ["cpu"], tiling=Windows(8)), volume, atol=1e-6)

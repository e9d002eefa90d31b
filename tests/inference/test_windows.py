import numpy as np
import pytest

from gpujobs import InputError, Model, Windows, infer
from gpujobs.inference import model_pool
from tests.inference.models import CPUS, by_place, identity, logged, noise, take_calls, unique


@pytest.mark.parametrize(
    ("shape", "tiling"),
    [
        ((320, 7), Windows((102, 4), 0.04)),
        ((20, 21, 3), Windows((8, 8, 1), 0.25)),
        ((5, 48, 1), Windows(32)),
        ((3, 9, 30, 31), Windows((12, 7), 0.9, "constant")),
    ],
)
def test_the_identity_gives_the_input_back_rim_included(shape, tiling):
    volume = unique(*shape)
    result = infer(volume, identity, CPUS, tiling=tiling)
    assert result.dtype == np.float32 and result.flags.writeable
    np.testing.assert_allclose(result, volume, rtol=2e-6)


def test_a_constant_stays_constant_into_the_corners():
    result = infer(noise(40, 37, 50), lambda x: np.full_like(x, -20), CPUS, tiling=Windows(16))
    np.testing.assert_allclose(result, -20, atol=1e-4)


def test_half_precision_outputs_are_summed_without_overflow():
    model = lambda x: np.full(x.shape, 30000, np.float16)  # noqa: E731
    np.testing.assert_allclose(
        infer(noise(20, 20, 20), model, CPUS, tiling=Windows(8, 0.75)), 30000, rtol=1e-5
    )


@pytest.mark.parametrize("options", [{"overlap": 1}, {"overlap": -0.1}, {"blend": "cosine"}, {"size": 0}])
def test_impossible_windows_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Windows(**{"size": 8} | options)


@pytest.mark.parametrize("seed", range(10))
def test_the_numbers_are_monais(seed):
    import torch
    from monai.inferers import sliding_window_inference

    random = np.random.default_rng(seed)
    rank, blend = 2 + seed % 2, ["gaussian", "gaussian", "constant"][seed % 3]
    volume = noise(random.integers(1, 4), *random.integers(3, 34, rank), seed=seed)
    size, overlap = random.integers(2, 16, rank).tolist(), random.uniform(0, 0.75)
    expected = sliding_window_inference(
        torch.from_numpy(volume[None]),
        size,
        4,
        lambda x: torch.from_numpy(by_place(x.numpy())),
        overlap,
        blend,
    )[0].numpy()
    result = infer(volume, by_place, CPUS, tiling=Windows(size, overlap, blend), axes="C" + "ZYX"[-rank:])
    np.testing.assert_allclose(result, expected, atol=1e-5 * abs(expected).max())


def test_the_device_list_does_not_change_a_bit():
    volume, model = noise(45, 50, 38), Model(by_place, normalize="zscore", activation="softmax")
    one, three = (infer(volume, model, ["cpu"] * n, tiling=Windows(12), threads=1) for n in (1, 3))
    assert one.tobytes() == three.tobytes()


def test_panels_give_the_same_bytes_as_one_sweep(monkeypatch, capfd):
    volume, tiling = noise(60, 64), Windows(8)
    expected = infer(volume, by_place, CPUS, tiling=tiling)
    monkeypatch.setattr(model_pool, "usable_memory", lambda: 3000)
    assert np.array_equal(infer(volume, by_place, CPUS, tiling=tiling), expected)
    assert "more windows are computed twice" in capfd.readouterr().err


def test_a_roi_or_mask_skips_work_and_keeps_the_values_inside():
    volume, options = noise(40, 44, 36), {"tiling": Windows(8), "model": logged, "device_list": CPUS}
    full, everything = infer(volume, **options), take_calls()

    roi = np.s_[3:17, -15:, :9]
    assert np.array_equal(infer(volume, roi=roi, **options), full[:, *roi])
    assert take_calls() < everything / 8

    mask = np.zeros(volume.shape, bool)
    mask[5:9, 20:31, 30:] = mask[39, 0, 0] = True
    assert np.array_equal(infer(volume, mask=mask, **options), np.where(mask, full, 0))
    assert take_calls() < everything / 8
    assert np.array_equal(infer(volume, mask=mask, roi=roi, **options), np.where(mask, full, 0)[:, *roi])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mask": np.ones((8, 9))}, r"mask has the shape \(8, 9\)"),
        ({"roi": np.s_[4:4, :]}, "empty along axis 0"),
        ({"roi": np.s_[::2, :]}, "step"),
        ({"roi": np.s_[:, :, :]}, "at most one for each axis"),
        ({"tiling": Windows((4, 4, 4))}, "2-D"),
        ({"tiling": Windows(10**6)}, "smaller size"),
        ({"tiling": 64}, "tiling must be"),
        ({"dtype": "text"}, "dtype"),
        ({"batch_size": 0}, "batch_size"),
        ({"out": "result.csv"}, "needs --positions"),
    ],
)
def test_options_that_cannot_work_are_refused(options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        infer(noise(8, 8), identity, ["cpu"], **options)
    assert not list(tmp_path.iterdir())


def test_two_numbers_go_slice_by_slice():
    def flat(x):
        assert x.ndim == 4
        return by_place(x)

    volume, tiling = noise(3, 20, 26), Windows((8, 12))
    expected = np.stack([infer(each, flat, ["cpu"], tiling=tiling) for each in volume], axis=1)
    np.testing.assert_allclose(infer(volume, flat, CPUS, tiling=tiling), expected, atol=1e-5)


def test_time_points_run_one_by_one_each_with_its_own_statistics():
    series = noise(3, 20, 24) * np.float32([1, 10, 100])[:, None, None]
    result = infer(series, Model(identity, normalize="zscore"), CPUS, tiling=Windows(8), axes="TYX")
    expected = [(each - each.mean()) / each.std() for each in series]
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_every_way_to_store_the_same_numbers_gives_one_result():
    values = np.random.default_rng(0).choice([0, 32768, 65535], (9, 12, 14))
    forms = [values.astype(kind) for kind in ("<u2", ">u2", ">f4")] + [np.asfortranarray(values, "u2")]
    results = set()
    for form in forms:
        np.save("volume.npy", form)
        results.add(
            infer("volume.npy", Model(by_place, normalize="zscore"), ["cpu"], tiling=Windows(8)).tobytes()
        )
    assert len(results) == 1


def test_a_roi_may_have_an_ellipsis():
    volume = noise(4, 5, 6)
    assert np.array_equal(infer(volume, identity, ["cpu"], roi=np.s_[..., 2:4]), volume[..., 2:4])


@pytest.mark.parametrize(
    ("axes", "shape", "mask_shape"),
    [("TYX", (3, 8, 9), (3, 8, 9)), ("TZYX", (2, 3, 8, 9), (2, 3, 8, 9)), ("TCYX", (3, 1, 8, 9), (3, 8, 9))],
)
def test_a_mask_that_is_stored_like_a_series_has_its_time_points(axes, shape, mask_shape):
    volume, inside = noise(*shape), noise(*mask_shape, seed=1) > 0
    result = infer(volume, identity, ["cpu"], axes=axes, mask=np.where(inside, 1, np.nan))
    assert np.array_equal(result, np.where(inside, volume.reshape(mask_shape), 0))

import gc
import tempfile
from pathlib import Path

import numpy as np
import pytest

from gpujobs import InputError, Model, Tiles, infer
from gpujobs.loaders import CropLoader, prefetch
from gpujobs.loaders.volumes import boxes


def numbered(*shape):
    return np.arange(1, np.prod(shape) + 1).reshape(shape)


@pytest.mark.parametrize("seed", range(20))
def test_a_crop_is_a_box_of_the_evenly_padded_volume_with_its_own_labels(seed):
    rng = np.random.default_rng(seed)
    shape, size = rng.integers(1, 9, (2, rng.integers(2, 4)))
    image = numbered(*shape)
    missing = np.maximum(size - shape, 0)
    padded = np.pad(image, np.transpose([missing // 2, missing - missing // 2]))
    windows = np.lib.stride_tricks.sliding_window_view(padded, size).reshape(-1, size.prod()).tolist()
    x, y = CropLoader(image, image % 3, size, 6, foreground=0.5).batch(0, 0)
    assert (x.dtype, y.dtype, x.shape) == (np.float32, np.int64, (6, 1, *size))
    assert np.array_equal(y, x[:, 0] % 3)
    assert all(crop.ravel().tolist() in windows for crop in x)


def test_crops_reach_every_voxel_of_every_volume():
    images = [numbered(4, 5), numbered(3, 3) + 20]
    x = CropLoader(images, None, 3, 200).batch(0, 0)
    assert np.unique(x).tolist() == list(range(1, 30))


def test_the_asked_share_holds_foreground_and_rare_classes_count_as_much(monkeypatch):
    monkeypatch.setattr(boxes, "BLOCK_BYTES", 5000)
    labels = np.zeros((40, 60, 60), np.uint8)
    labels[2:4, 2:8, 2:8], labels[39, 59, 30] = 1, 2
    loader = CropLoader([labels, labels], [labels, labels * 0], 3, 200, foreground=0.5)
    shares = np.bincount(loader.batch(0, 0)[1].reshape(200, -1).max(axis=1))
    assert 95 <= shares[0] <= 100
    assert min(shares[1:]) > 35


@pytest.mark.parametrize("normalize", ["zscore", "minmax", (10, 90)])
def test_each_channel_is_normalised_as_a_whole_and_padded_afterwards(normalize, monkeypatch):
    monkeypatch.setattr(boxes, "BLOCK_BYTES", 400)
    image = numbered(2, 3, 4, 5) ** np.reshape([1, 1.1], (2, 1, 1, 1))
    over = {"axis": (1, 2, 3), "keepdims": True}
    expected = {
        "zscore": (image - image.mean(**over)) / image.std(**over),
        "minmax": (image - image.min(**over)) / np.ptp(image, **over),
        (10, 90): np.clip((image - 10) / 80, 0, 1),
    }[normalize]
    (x,) = CropLoader(image, None, (3, 4, 8), 1, normalize=normalize).batch(0, 0)
    np.testing.assert_allclose(x, np.pad(expected, [(0, 0)] * 3 + [(1, 2)]), atol=1e-6)


@pytest.mark.parametrize("normalize", ["zscore", "minmax", (10, 900)])
def test_a_model_gets_the_same_bits_in_training_as_in_inference(normalize):
    image = np.random.default_rng(0).integers(0, 1000, (1100, 9), np.int16)  # its moments are summed in parts
    seen = infer(image, Model(lambda x: x, normalize=normalize), ["cpu"], tiling=Tiles(halo=0))
    (x,) = CropLoader(image, None, image.shape, 1, normalize=normalize).batch(0, 0)
    np.testing.assert_array_equal(x[0], seen, strict=True)


def test_two_numbers_cut_slices_along_the_images_depth():
    nibabel = pytest.importorskip("nibabel")
    image = numbered(4, 5, 6).astype("f4")
    nibabel.save(nibabel.Nifti1Image(image, np.eye(4)), "image.nii")
    x, y = CropLoader("image.nii", image, (4, 5), 5).batch(0, 0)
    assert all(np.array_equal(crop, image[..., int(crop[0, 0]) - 1]) for crop in x[:, 0])
    assert np.array_equal(x[:, 0], y)


def test_compressed_files_give_the_same_crops_in_workers_and_leave_nothing(tmp_path, monkeypatch):
    image = numbered(6, 7, 8)
    np.savez_compressed("image.npz", image)
    np.save("labels.npy", (image % 2).astype(">f4"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    loader = CropLoader([Path("image.npz")], ["labels.npy"], 4, normalize="zscore")
    monkeypatch.setattr(tempfile, "tempdir", None)
    with prefetch(loader) as ahead:
        expected = CropLoader(image, image % 2, 4, normalize="zscore")
        np.testing.assert_equal(list(ahead.get(1)), list(expected.get(1)))
    assert list(tmp_path.glob("gpujobs-*/*.npy"))
    del loader, ahead
    gc.collect()
    assert not list(tmp_path.glob("gpujobs-*"))


@pytest.mark.parametrize(
    ("images", "labels", "options", "message"),
    [
        (np.ones((4, 4)), np.ones((4, 5)), {}, r"shape \(4, 5\).*\(4, 4\)"),
        ([np.ones((4, 4))] * 2, [np.ones((4, 4))], {}, "1 label maps for 2 images"),
        ([np.ones((4, 4)), np.ones((4, 4, 4))], None, {}, "same axes and channels"),
        (np.ones((4, 4)), np.full((4, 4), 0.5), {}, "whole numbers"),
        (np.where(np.eye(4), np.nan, 1), None, {"normalize": "zscore"}, "NaN"),
        (np.where(np.eye(4), np.inf, 1), None, {"normalize": "minmax"}, "infinite"),
        (np.ones((4, 4)), None, {"normalize": (5, 5)}, "low below high"),
        (np.ones((4, 4)), None, {"normalize": "unit"}, "normalize must be"),
        (np.ones((4, 4)), None, {"foreground": 33}, "between 0 and 1"),
        ([], None, {}, "empty"),
    ],
)
def test_bad_input_is_refused_at_once(images, labels, options, message):
    with pytest.raises(InputError, match=message):
        CropLoader(images, labels, 2, **options)

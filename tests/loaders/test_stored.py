from pathlib import Path

import numpy as np
import pytest

from gpujobs import InputError
from gpujobs.loaders import FileLoader

IMAGES = np.random.default_rng(0).integers(256, size=(33, 2, 6, 7), dtype=np.uint8)
LABELS = np.arange(33)


@pytest.fixture
def folder():
    """Eleven batches of three, so that the order of names is not the order of numbers."""
    for name in ("x", "y"):
        Path(name).mkdir()
    for number in range(11):
        np.save(f"x/batch{number}.npy", IMAGES[3 * number : 3 * number + 3])
        np.save(f"y/batch{number}.npy", LABELS[3 * number : 3 * number + 3])
    np.save("all.npy", LABELS)
    return "x"


def view_of(crop, image):
    """The one crop and mirroring of the image that gives `crop`."""
    views = [(top, left, step) for top in range(3) for left in range(4) for step in (1, -1)]
    (view,) = [v for v in views if np.allclose(crop, image[:, v[0] :, v[1] :][:, :4, :4][..., :: v[2]])]
    return view


@pytest.mark.parametrize("labels", ["y", "all.npy", LABELS, LABELS.tolist(), np.split(LABELS, 11)])
def test_every_file_comes_once_in_an_epoch_with_its_own_labels(folder, labels):
    loader = FileLoader(folder, labels)
    x, y = map(np.concatenate, zip(*loader.get(0), strict=True))
    assert x.dtype == np.float32
    assert np.array_equal(x, IMAGES[y])
    assert sorted(y) == LABELS.tolist() != y.tolist()
    assert y.tolist() != np.concatenate([y for _, y in loader.get(1)]).tolist()


@pytest.mark.parametrize("per_sample", [True, False])
def test_the_mean_image_is_subtracted_before_the_crop_and_the_mirror(folder, per_sample):
    np.save("mean.npy", mean := IMAGES.mean(axis=0).astype("f4"))
    loader = FileLoader(folder, "y", mean="mean.npy", crop=4, mirror=True, per_sample=per_sample)
    batches = [batch for epoch in range(4) for batch in loader.get(epoch)]
    views = [{view_of(*pair) for pair in zip(x, IMAGES[y] - mean, strict=True)} for x, y in batches]
    assert (max(map(len, views)) > 1) == per_sample
    assert [set(drawn) for drawn in zip(*set().union(*views), strict=True)] == [
        {0, 1, 2},
        {0, 1, 2, 3},
        {1, -1},
    ]


def test_validation_takes_the_middle_in_order_less_each_channels_mean(folder):
    x = np.concatenate(
        list(FileLoader(folder, mean=[100, 200], crop=(4, 3), centred=True, shuffle=False).get())
    )
    assert np.array_equal(x, IMAGES[..., 1:5, 2:5] - np.reshape([100, 200], (2, 1, 1)))


def test_hdf5_files_can_hold_images_and_labels_together():
    h5py = pytest.importorskip("h5py")
    for name, rows in (("a.h5", slice(20)), ("b.h5", slice(20, None))):
        with h5py.File(name, "w") as file:
            file.create_dataset("data", data=IMAGES[rows], compression="gzip")
            file["label"] = LABELS[rows]
    batches = list(FileLoader(["a.h5", "b.h5"], dataset="data", label_dataset="label", shuffle=False).get())
    np.testing.assert_equal(batches, [(IMAGES[:20], LABELS[:20]), (IMAGES[20:], LABELS[20:])])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": 7}, "doesn't fit the images of x/batch0.npy"),
        ({"mean": [1, 2, 3]}, "one for each channel"),
        ({"labels": LABELS[:-1]}, "33 samples"),
        ({"labels": np.split(LABELS, 3)}, "3 sets of labels for 11 batches"),
        ({"labels": np.split(LABELS[:22], 11)}, "x/batch0.npy has 3 samples"),
        ({"labels": "absent.npy"}, "doesn't exist"),
    ],
)
def test_bad_input_is_refused_at_once(folder, options, message):
    with pytest.raises(InputError, match=message):
        FileLoader(folder, **options)


def test_a_file_that_is_cut_short_is_named_before_the_first_batch(folder):
    Path("x/batch7.npy").write_bytes(Path("x/batch7.npy").read_bytes()[:200])
    with pytest.raises(InputError, match=r"batch7\.npy is cut short"):
        FileLoader(folder)

"""What `gpujobs train` makes of the user's files, before anything is trained."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from gpujobs import InputError
from gpujobs.autotrain import configure, file_pairs
from gpujobs.autotrain.classification import Classification
from gpujobs.autotrain.dataset import BatchChoices, epoch_batches
from gpujobs.autotrain.segmentation import Segmentation
from gpujobs.loaders.prefetching import leaving_augmentation
from gpujobs.loaders.unfinished import finish
from tests.autotrain.scans import save_scans, scan, train_options


def planned(kind=Segmentation, **options):
    dataset = kind(train_options(**options))
    description = dataset.describe(configure.CPU)
    return dataset, description, dataset.loaders(description, BatchChoices(8, 2, []))


def paired(images, labels):
    problems = file_pairs.Problems()
    found = file_pairs.pair_given(
        [Path()], *([Path(name) for name in side] for side in (images, labels)), problems
    )
    problems.raise_any()
    return [label.name for _, label in found]


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (["a.nii.gz", "a_seg.nii"], ["a.tif", "a_seg.npy"]),
        (["volume-1.nii", "volume-10.nii"], ["segmentation-1.nii.gz", "segmentation-10.nii.gz"]),
        (["liver_001_0000.nii.gz", "liver_002_0000.nii.gz"], ["liver_001.nii.gz", "liver_002.nii.gz"]),
        (["Mouse A.TIF", "img0000.tif"], ["mouse_a_mask.tif", "label0000.tif"]),
    ],
)
def test_files_pair_as_people_name_them(images, labels):
    assert paired(images, labels[::-1]) == labels


def test_a_name_that_pairs_two_ways_is_not_guessed():
    with pytest.raises(InputError, match=r"several ways: a.npy a_mask.npy a_seg.npy"):
        paired(["a.npy"], ["a_mask.npy", "a_seg.npy"])


def test_every_missing_and_mismatched_pair_is_listed_at_once():
    save_scans(8)
    Path("labels/case0.npy").unlink()
    Path("images/case1.npy").unlink()
    np.save("labels/case2.npy", np.zeros((16, 15)))
    Path("images/case3.npy").write_bytes(b"")
    for folder in ("images", "labels"):
        np.save(f"{folder}/case4.npy", np.zeros((4, 16, 16)))
    Path("images/notes.txt").touch()
    Path("images/._case5.npy").touch()
    with pytest.raises(InputError) as caught:
        planned()
    lines = str(caught.value).splitlines()[1:]
    words = [
        "without labels: case0",
        "without an image: case1",
        "(16, 15)",
        "case3.npy is empty",
        "case4.npy (3-D",
    ]
    assert all(word in line for word, line in zip(words, lines, strict=True))


def test_images_given_as_files_are_a_selection():
    save_scans()
    dataset, *_ = planned(images=[Path("images/case4.npy"), Path("images/case2.npy")])
    assert [volume.name for volume in dataset.volumes] == ["case2.npy", "case4.npy"]


def test_labels_that_point_another_way_are_refused():
    nibabel = pytest.importorskip("nibabel")
    image, labels = scan(0, (16, 16, 16))
    nibabel.save(nibabel.Nifti1Image(image, np.diag([2.0, 1, 1, 1])), "a.nii")
    nibabel.save(nibabel.Nifti1Image(labels.astype(np.uint8), np.diag([-2.0, 1, 1, 1])), "b.nii")
    with pytest.raises(InputError, match=r"point different ways: a.nii and b.nii"):
        planned(images=[Path("a.nii")], labels=[Path("b.nii")])


@pytest.mark.parametrize(
    ("folder", "array", "message"),
    [
        ("labels", np.zeros((20, 20)), "only the value 0"),
        ("labels", np.full((20, 20), 0.5), "holds fractions"),
        ("labels", np.arange(400).reshape(20, 20), "a number for each object"),
        ("labels", np.eye(20) - 1, "--ignore-label"),
        ("labels", np.pad([[1]], (19, 0)), "occurs only in .* would be held out"),
        ("images", np.full((20, 20), np.nan), "NaN"),
    ],
)
def test_unusable_values_are_refused(folder, array, message):
    save_scans(1, shape=(20, 20))
    np.save(f"{folder}/case0.npy", array)
    with pytest.raises(InputError, match=message):
        planned(normalize="none")


def test_label_values_become_classes_and_the_ignored_none():
    save_scans(values=(0, 255, 7))
    _, description, (training, _) = planned(ignore_label=7)
    x, y = training.batch(0, 0)
    assert (description.labels, description.architecture.classes) == ((0, 255), 2)
    assert np.median(x[:, 0][y == -1]) < np.median(x[:, 0][y == 0]) - 1 < np.median(x[:, 0][y == 1]) - 2


@pytest.mark.parametrize("count", [1, 5])
def test_nothing_held_out_is_trained_on(count):
    save_scans(count, shape=(10, 16, 16))
    for number in range(count):
        np.save(
            f"images/case{number}.npy",
            np.broadcast_to(10.0 * number + np.arange(10)[:, None, None], (10, 16, 16)),
        )
        np.save(f"labels/case{number}.npy", np.broadcast_to(np.eye(16), (10, 16, 16)))
    _, _, loaders = planned(patch=[16, 16], normalize="none", validation=0.2)
    # Without their augmentation, and as a prefetch worker gets them.
    copies = [pickle.loads(pickle.dumps(loader)) for loader in loaders]
    trained, held = (
        {v for i in range(60) for v in np.unique(loader.make(0, i, np.random.default_rng(i))[0])}
        for loader in copies
    )
    assert trained.isdisjoint(held)
    assert (len(trained), len(held)) == (8 * count, 2 * count)


def test_an_epoch_covers_the_data_once_within_50_to_250_batches():
    assert [epoch_batches(samples, 4) for samples in (1, 401, 10**6)] == [50, 101, 250]


def test_a_class_of_one_scan_is_trained_on_whatever_the_seed():
    save_scans(3, values=(0, 1, 1))
    np.save("labels/case1.npy", scan(1)[1])
    assert all(2 in next(iter(planned(seed=seed)[2][0].get(0)))[1] for seed in range(6))


def test_ct_keeps_its_units_and_other_scans_are_z_scored():
    save_scans(shape=(32, 32))
    assert planned()[1].normalize == "zscore"
    for number in range(6):
        image = np.array([40, 120, -100])[np.load(f"labels/case{number}.npy")]
        np.save(f"images/case{number}.npy", np.pad(image, 8, constant_values=-1024)[8:, 8:])
        np.save(f"labels/case{number}.npy", np.pad(np.load(f"labels/case{number}.npy"), (0, 8)))
    low, high = planned()[1].normalize
    assert (low <= -100, high) == (True, 120)


def test_thin_stacks_are_taken_slice_by_slice_and_channels_follow_the_axes():
    save_scans(shape=(3, 16, 24))
    assert planned()[1].window == (16, 24)
    for number in range(6):
        np.save(f"labels/case{number}.npy", np.load(f"labels/case{number}.npy")[0])
    assert planned(axes="CYX")[1].architecture.channels == 3


def table(name, rows, header="image,y,x,class"):
    Path(name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return [Path(name)]


def test_one_table_and_a_table_for_each_scan_give_the_same_data():
    save_scans(3)
    rows = [(2, 3, "Tumour"), (9, 9, "normal "), (4, 12, "tumour")]
    one = table("all.csv", [(f"case{n}.npy", *row) for n in range(3) for row in rows])
    Path("tables").mkdir()
    for n in range(3):
        table(f"tables/case{n}_points.csv", rows, "Y,X,Label")
    (dataset, description, (_, held)), (other, *_) = (
        planned(Classification, positions=p) for p in (one, [Path("tables")])
    )
    assert (dataset.digest, description.names) == (other.digest, ("normal", "tumour"))
    assert [y.tolist() for _, y in held.get(0)] == [[1, 0, 1]]


def test_positives_alone_get_negatives_that_keep_their_distance():
    Path("images").mkdir()
    image = np.zeros((64, 64))
    image[(spots := (np.arange(8, 64, 8),) * 2)] = 1
    np.save("images/a.npy", image)
    positions = table("a.csv", zip(*spots, strict=True), "y,x")
    _, _, (training, held) = planned(Classification, positions=positions, patch=[7], normalize="none")
    for x, y in [*held.get(0), *(training.make(0, i, np.random.default_rng(i)) for i in range(10))]:
        assert np.array_equal(x.sum(axis=(1, 2, 3)), y)


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("y,x,class", [(1, 1, 0)], "which of the 2 images"),
        ("image,y,x,class", [("case0", 1, 1, 0), ("case7", 1, 1, 1)], r"(?s)without a row.*case1.*case7"),
        ("image,y,x,class", [("case0", 1, 1, 0), ("case1", 1, 1, 0.5)], "row 3: the class is '0.5'"),
        ("image,y,x,class", [("case0", 1, 1, 0), ("case1", 1, 1, "")], "row 3: the class is empty"),
        ("image,y,x,class", [("case0", 1, 1, 0), ("case1", 1, 16, 1)], "row 3.* is outside"),
        ("image,y,x,class", [("case0", 1, 1, 0), ("case1", 1, 1, 0)], "only the value 0"),
        (
            "image,y,x,class",
            [("case0", 1, 1, 1), ("case1", 1, 1, "#N/A")],
            "mix numbers, such as 1, and '#n/a'",
        ),
    ],
)
def test_unusable_tables_are_refused(header, rows, message):
    save_scans(2)
    with pytest.raises(InputError, match=message):
        planned(Classification, positions=table("all.csv", rows, header))


@pytest.mark.parametrize("kind", ["labels", "tables", "table"])
def test_numbered_files_with_one_partner_are_channels_and_strays_are_named(kind, capfd):
    save_scans(2)
    Path("tables").mkdir()
    for number in range(2):
        image = np.load(path := Path(f"images/case{number}.npy"))
        path.unlink()
        for channel in range(2):
            np.save(f"images/case{number}_000{channel}.npy", image + channel)
        Path(f"tables/case{number}.csv").write_text("y,x,class\n1,1,0\n5,5,1\n")
    Path("all.csv").write_text("image,y,x,class\ncase0,1,1,0\ncase1,5,5,1\n")
    Path("images/case9.czi").touch()
    if kind == "labels":
        dataset = Segmentation(train_options())
    else:
        dataset = Classification(train_options(positions=[Path("tables" if kind == "tables" else "all.csv")]))
    assert [(volume.name, volume.channels) for volume in dataset.volumes] == [
        ("case0.npy", 2),
        ("case1.npy", 2),
    ]
    assert capfd.readouterr().err.count("case9.czi") == 1


def test_numbered_files_with_labels_of_their_own_stay_apart():
    images = [Path("frame_0000.tif"), Path("frame_0001.tif")]
    assert (
        list(file_pairs.scans_among(images, [Path("frame_0000_mask.tif"), Path("frame_0001_mask.tif")]))
        == images
    )


def test_labels_that_are_marked_as_missing_must_be_ignored():
    tifffile = pytest.importorskip("tifffile")
    image, labels = scan(0, values=(0, 1, 255))
    np.save("a.npy", image)
    tifffile.imwrite("b.tif", labels.astype("u1"), extratags=[(42113, "s", 0, "255")])
    given = {"images": [Path("a.npy")], "labels": [Path("b.tif")], "validation": 0}
    with pytest.raises(InputError, match="--ignore-label 255"):
        Segmentation(train_options(**given))
    assert Segmentation(train_options(**given, ignore_label=255)).values == [0, 1]


def test_a_segmentation_s_large_crops_can_be_augmented_on_a_gpu():
    save_scans(2, shape=(10, 16, 16))
    _, _, (training, _) = planned(patch=[512, 512])
    left = next(iter(leaving_augmentation(training).get()))
    assert all(map(np.array_equal, finish(*left.batch, left.changes), training.batch(0, 0)))

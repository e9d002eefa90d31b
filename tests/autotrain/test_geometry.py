"""`gpujobs train` on scans of mixed orientation and voxel size."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest

import gpujobs
from gpujobs import InputError
from gpujobs.autotrain import common_grid, dataset
from gpujobs.autotrain.classification import Classification
from gpujobs.cli import main
from gpujobs.loaders.volumes.geometry import Geometry
from tests.autotrain.scans import DATA, scan, train
from tests.autotrain.test_dataset import planned, table
from tests.loaders.volumes.test_resampling import ORIENTATIONS, stored_as

MIXED = ["RAS", "LPS", "RAS", "SPL", "PIR", "RAS"]


def placed(array, spacing=(1, 1, 1)):
    """The outer corner is the same for every voxel size."""
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = np.array([-9, 4, 30]) + np.divide(spacing, 2)
    return nibabel.Nifti1Image(array if array.dtype.kind == "f" else array.astype(np.uint8), affine)


def save(name, image, letters="RAS"):
    Path(name).parent.mkdir(exist_ok=True)
    stored_as(image, letters).to_filename(name)


def save_pairs(letters=MIXED, label_letters=None, spacings=None, shape=(12, 14, 10)):
    for number, own in enumerate(letters):
        image, labels = (placed(a, spacings[number] if spacings else (1, 1, 1)) for a in scan(number, shape))
        save(f"images/case{number}.nii", image, own)
        save(f"labels/case{number}.nii.gz", labels, (label_letters or letters)[number])


def batches(**options):
    _, description, loaders = planned(**options)
    return description, [loader.batch(epoch, 0) for loader in loaders for epoch in range(2)]


@pytest.mark.parametrize("patch", [None, [8, 8]])
def test_how_scans_and_labels_are_stored_changes_no_batch(patch, capsys):
    spacings = [(1, 1, 2), (1, 1, 2), (0.8, 1, 2), (1, 1, 3), (1, 1.2, 2), (1, 1, 2)]
    save_pairs(["RAS"] * 6, spacings=spacings)
    description, expected = batches(patch=patch)
    assert description.geometry == Geometry("RAS", (1, 1) if patch else (1, 1, 2))
    save_pairs(MIXED, ["RAS", "RAS", "ILA", "SPL", "LPS", "RAS"], spacings)
    other, found = batches(patch=patch)
    assert other == description
    np.testing.assert_equal(found, expected)
    assert "world coordinates: case1.nii.gz, case2.nii.gz, case4.nii.gz\n" in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(12, 14, 10), (12, 3, 10)])
def test_scans_that_agree_train_on_what_they_did_without_geometry(shape):
    save_pairs(["LIP"] * 4, spacings=[(0.7, 2.1, 0.7)] * 4, shape=shape)
    (description, found), (plain, expected) = batches(), batches(orientation="None", spacing="none")
    np.testing.assert_equal(found, expected)
    assert (plain.geometry, plain.architecture) == (Geometry(), description.architecture)
    assert description.geometry == Geometry("LIP", (0.7, 0.7, 2.1)[: len(plain.window)], depth_axis=2)


def test_thin_stacks_are_sliced_along_their_short_axis_however_they_are_stored():
    save_pairs(shape=(3, 16, 12), spacings=[(5, 1, 1)] * 5 + [(7, 1, 1)])
    data, description, _ = planned()
    assert (description.window, description.geometry) == ((16, 12), Geometry("RAS", (1, 1), depth_axis=0))
    assert not any(each.is_resampled for each in data.scans)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(1, 1, 1), (1, 1, 2)], (1, 1, 1)),
        ([(0.7, 0.7, 1), (0.8, 0.8, 2), (0.9, 0.9, 2)], (0.8, 0.8, 2)),
        ([(1, 5, 1), (1, 5, 1), (1, 2.5, 1)], (1, 2.5, 1)),
        ([(1, 1, 5), (1, 1, 5), (1, 1, 0.5)], (1, 1, 1)),
    ],
)
def test_the_typical_spacing_spares_thin_slices(sizes, expected):
    assert common_grid.typical_spacing(np.float32(sizes).astype(float)) == expected


def test_scans_without_geometry_among_others_are_named(capsys):
    save_pairs()
    for folder, array in zip(("images", "labels"), scan(9, (12, 14, 10)), strict=True):
        np.save(f"{folder}/bare.npy", array)
    assert planned()[1].geometry == Geometry("RAS", (1, 1, 1))
    notes = capsys.readouterr().err
    assert "the orientation of 1 of 7 scans is unknown, so they are taken as they are" in notes
    assert notes.count("bare.npy") == 2
    with pytest.raises(InputError, match=r"don't state their spacing, as --spacing needs: bare.npy"):
        planned(spacing="2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"orientation": "RAR"}, "one letter each"),
        ({"spacing": "0"}, "spacing must be"),
        ({"spacing": "1 um"}, "(?s)can't be resampled.*case0.nii.*case5.nii"),
    ],
)
def test_an_impossible_geometry_is_refused(options, message):
    save_pairs()
    with pytest.raises(InputError, match=message):
        planned(**options)


def test_labels_are_placed_by_their_header_only_where_it_can_be_believed(capsys):
    image, labels = scan(0, (12, 14, 10))
    labels = np.pad(labels[2:-2], [(2, 2), (0, 0), (0, 0)])
    given = {"images": [Path("a.nii")], "labels": [Path("b.nii")], "validation": 0}

    def truth(stored, letters="RAS"):
        save("b.nii", stored, letters)
        data = planned(**given)[0]
        return data._training[0].truth.read((slice(None),) * 3)[0]

    save("a.nii", placed(image, (2, 2, 2)))
    right = placed(labels, (2, 2, 2))
    assert np.array_equal(truth(right.slicer[2:-2], "SLP"), labels)
    assert np.array_equal(truth(placed(labels.repeat(2, 2), (2, 2, 1)), "LPS"), labels)
    assert capsys.readouterr().err.count("by world coordinates: b.nii") == 2
    for affine in (np.eye(4), np.diag([-1, -1, 1, 1]), np.diag([2, 2, 2, 1]), placed(labels).affine):
        assert np.array_equal(
            truth(nibabel.Nifti1Image(right.dataobj, affine), nibabel.aff2axcodes(affine)), labels
        )
        assert "voxel by voxel all the same: b.nii" in capsys.readouterr().err
    with pytest.raises(InputError, match="shapes differ"):
        truth(right.slicer[:-1])

    # The identity is believed if the labels are the same box, turned.
    save("a.nii", nibabel.Nifti1Image(image, np.eye(4)))
    assert np.array_equal(truth(nibabel.Nifti1Image(right.dataobj, np.eye(4)), "LPS"), labels)


def test_a_label_that_resampling_loses_is_named(capsys):
    image, labels = scan(0, (12, 14, 10))
    labels[0, 0, 0] = 9
    save("a.nii", placed(image))
    save("b.nii", placed(labels))
    planned(images=[Path("a.nii")], labels=[Path("b.nii")], validation=0, spacing="2")
    assert "the label 9 in b.nii is lost in resampling" in capsys.readouterr().err


def test_of_a_lone_scan_that_is_turned_and_resampled_nothing_held_out_is_trained_on():
    save("a.nii", placed(np.indices((10, 10, 10), np.float32)[2]))
    save("b.nii", placed(np.indices((10, 10, 10))[0] % 2))
    given = {"images": [Path("a.nii")], "labels": [Path("b.nii")], "normalize": "none", "validation": 0.2}
    data, _, loaders = planned(**given, orientation="IRA", spacing="1 0.5 0.5", patch=[20, 20])
    trained, held = (
        {v for i in range(20) for v in np.unique(loader.make(0, i, np.random.default_rng(i))[0])}
        for loader in loaders
    )
    assert (trained, held) == (set(range(8)), {8, 9})
    assert data.score({}, lambda image, box: np.indices(image.shape)[0][box] % 2).mean == 1


def test_positions_stay_on_their_spots():
    rows = []
    for number, letters in enumerate(MIXED):
        image = np.zeros((14, 16, 12 if number % 3 else 6), np.float32)
        image[3, 5, 1], image[10, 9, 4] = 1, -1
        save(f"images/case{number}.nii", placed(image, (1, 1, 12 // image.shape[2])), letters)
        stored = nibabel.load(f"images/case{number}.nii").get_fdata()
        rows += [(f"case{number}", *np.argwhere(stored == value)[0], int(value > 0)) for value in (1, -1)]
    positions = table("all.csv", rows, "image,axis-0,axis-1,axis-2,class")
    _, description, loaders = planned(Classification, positions=positions, patch=[3], normalize="none")
    assert description.geometry == Geometry("RAS", (1, 1, 1))
    for loader in loaders:
        x, y = loader.make(0, 0, np.random.default_rng(0))
        assert np.all(x[:, 0, 1, 1, 1] * (2 * y - 1) >= 0.75)


def test_images_with_a_pixel_size_are_resampled():
    tifffile = pytest.importorskip("tifffile")
    for number, micrometres in enumerate([0.5, 0.5, 1]):
        tags = {"imagej": True, "resolution": (1 / micrometres,) * 2, "metadata": {"unit": "um"}}
        for folder, array in zip(("images", "labels"), scan(number), strict=True):
            Path(folder).mkdir(exist_ok=True)
            tifffile.imwrite(f"{folder}/case{number}.tif", array.astype(np.float32), **tags)
    data, description, _ = planned()
    assert description.geometry == Geometry(None, (0.0005, 0.0005))
    assert [each.shape for each in data.scans] == [(16, 16), (16, 16), (32, 32)]


def test_a_lone_numbered_channel_pairs_with_its_labels():
    for name, array in zip(("images/left_0000.nii", "labels/left.nii"), scan(0, (12, 14, 10)), strict=True):
        save(name, placed(array))
    assert planned(validation=0)[0].volumes[0].name == "left_0000.nii"


def two_sided(seed, thickness=1):
    """A bar whose two halves look alike, so that a model must know left from right."""
    rng, labels = np.random.default_rng(seed), np.zeros((12, 12, 12), int)
    x, y, z = rng.integers(1, 3, 3) * 2
    labels[x : x + 3, y : y + 6, z : z + 6], labels[x + 3 : x + 6, y : y + 6, z : z + 6] = 1, 2
    image = np.float32((labels > 0) + rng.normal(0, 0.05, labels.shape))
    return [placed(array[..., ::thickness], (1, 1, thickness)) for array in (image, labels)]


def test_the_model_scores_alike_under_all_48_orders_and_flips_and_on_thick_slices(monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setattr(dataset, "EPOCH_BATCHES", (20, 20))
    for number, letters in enumerate(MIXED):
        for folder, image in zip(("images", "labels"), two_sided(number, 1 + number % 3 // 2), strict=True):
            save(f"{folder}/case{number}.nii", image, letters)
    assert train(*DATA, "--epochs", 2, "--lr", 0.02) == 0
    assert "orientation RAS (3 turned), spacing 1×1×1 mm (2 resampled)" in capsys.readouterr().err
    assert json.loads(Path("model/model.json").read_text())["format"] == 2
    assert json.loads(Path("model/scores.json").read_text())["mean"] > 0.8

    cases = {"".join(letters): (two_sided(99), letters) for letters in ORIENTATIONS}
    cases["thick"] = two_sided(99, 2), "LPS"
    for name, ((image, _), letters) in cases.items():
        save(f"new/{name}.nii", image, letters)
    assert main(["infer", "new", "--model", "model", "-o", "out", "--devices", "cpu", "-q"]) == 0
    dice = {}
    for name, ((_, labels), letters) in cases.items():
        found, true = nibabel.load(f"out/{name}.nii").get_fdata(), stored_as(labels, letters).get_fdata()
        dice[name] = 2 * np.sum((found == true) & (true > 0)) / (np.sum(found > 0) + np.sum(true > 0))
    assert min(dice.values()) > 0.8
    assert len({value for name, value in dice.items() if name != "thick"}) == 1


def test_a_users_2d_model_goes_along_the_axis_that_it_was_trained_on(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(dataset, "EPOCH_BATCHES", (20, 20))
    save_pairs(shape=(3, 16, 12))
    Path("net.py").write_text("import torch\nbuild = lambda: torch.nn.Conv2d(1, 3, 3, padding=1)")
    assert train(*DATA, "--model", "net.py:build", "--epochs", 1, "--lr", 0.3) == 0
    image = scan(99, (3, 16, 12))[0]
    save("new.nii", placed(image), "SLA")
    model = gpujobs.Model("net.py:build", weights="model", activation="softmax")
    found, expected = (gpujobs.infer(each, model, ["cpu"]) for each in ("new.nii", image))
    np.testing.assert_allclose(found.transpose(0, 2, 3, 1)[:, ::-1], expected, atol=1e-5)


def test_a_run_continues_with_the_geometry_that_it_began_with(monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setattr(dataset, "EPOCH_BATCHES", (2, 2))
    save_pairs()
    same = [*DATA, "--validation", 0]
    with monkeypatch.context() as patch:  # as the first release began it
        patch.setattr(common_grid, "choose", lambda *_: Geometry())
        assert train(*same, "--epochs", 1) == 0
    assert train(*same, "--epochs", 2) == 0
    notes = capsys.readouterr().err
    assert "continuing the run" in notes and "this run doesn't turn them" in notes
    assert json.loads(Path("model/model.json").read_text())["format"] == 1

    assert train(*same, "--epochs", 1, "--spacing", "2mm", "--fresh") == 0
    assert train(*same, "--epochs", 2, "--spacing", 2) == 0
    assert "continuing the run" in capsys.readouterr().err
    assert train(*same, "--epochs", 2) == 2
    assert "started with --spacing 2.0" in capsys.readouterr().err

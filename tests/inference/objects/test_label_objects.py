import csv
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from gpujobs import InputError, Model, Points, Tiles, Windows, find_peaks, infer, label_objects
from gpujobs.cli import main
from gpujobs.inference.objects import run as object_run
from gpujobs.loaders.positions import read_positions
from gpujobs.loaders.volumes import open_volume
from gpujobs.loaders.volumes.boxes import whole
from tests.inference.objects.oracles import balls, by_scipy, renumbered, smooth

VOLUME = smooth((20, 33, 41))
LABELS = by_scipy(VOLUME, 1)
TWO = ["cpu", "cpu"]


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def gpujobs(*words):
    return main([*map(str, words), "--devices", "cpu", "cpu"])


def test_the_result_depends_on_neither_the_blocks_nor_the_devices():
    counts = (100 * VOLUME).astype(np.int16)
    one, other = (
        label_objects(VOLUME, devices, threshold=1, intensity=counts, block=block)
        for devices, block in ((None, None), ([0, 1, 2], (7, 20, 9)))
    )
    assert_array_equal(one[0], ndimage.label(VOLUME > 1)[0], strict=True)
    assert (one[0].tobytes(), one[1].tobytes()) == (other[0].tobytes(), other[1].tobytes())
    assert type(one[0]) is type(one[1]) is np.ndarray and not os.listdir()


def test_the_caller_reads_only_the_sums_of_each_block(monkeypatch):
    read, open_member = set(), zipfile.ZipFile.open
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda file, name: read.add(name) or open_member(file, name))
    labels, _ = label_objects(VOLUME, TWO, threshold=1, block=9)
    assert_array_equal(labels, ndimage.label(VOLUME > 1)[0])
    assert read == {"records.npy"}


@pytest.mark.parametrize("name", ["a.npy", "a.nii.gz", "a.ome.tif", "a.zarr", "a.h5", "a.nrrd", "a.mrc"])
def test_labels_in_each_format(name):
    assert_array_equal(label_objects(VOLUME, TWO, threshold=1, out=name, block=16)[0][...], LABELS)
    assert os.listdir() == [name]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_sizes_and_world_coordinates_and_the_way_back_into_positions(name):
    affine = np.array([[0, -2, 0, 9], [0.5, 0, 0.1, -4], [0, 0, 3, 1], [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(VOLUME, affine), "scan.nii")
    _, table = label_objects("scan.nii", TWO, threshold=1, table=name)
    centroids = np.array(ndimage.center_of_mass(VOLUME > 1, LABELS, table["id"]))
    assert_allclose(np.c_[table["x"], table["y"], table["z"]], centroids)
    world = np.c_[table["world_x"], table["world_y"], table["world_z"]]
    assert_allclose(world, nibabel.affines.apply_affine(affine, centroids), atol=1e-5)
    assert_allclose(table["size"], 3 * table["voxels"], rtol=1e-6)
    stored = rows(name) if name == "t.csv" else pq.read_table(name).to_pylist()
    assert [tuple(float(row[key]) for key in table.dtype.names) for row in stored] == table.tolist()
    assert_array_equal(read_positions(name, open_volume("scan.nii")).voxels, np.rint(centroids))


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_table_finds_its_objects_in_the_same_scan_stored_otherwise(name, capsys):
    scan = nibabel.Nifti1Image(VOLUME, np.array([[-2, 0, 0, 9], [0, 1, 0, -4], [0, 0, 3, 1], [0, 0, 0, 1]]))
    nibabel.save(scan, "scan.nii")
    nibabel.save(scan.as_reoriented([[2, -1], [0, 1], [1, -1]]), "turned.nii")
    nibabel.save(nibabel.Nifti1Image(VOLUME, np.eye(4)), "bare.nii")
    tifffile.imwrite("stack.tif", VOLUME.T, imagej=True, metadata={"axes": "ZYX"})
    table = find_peaks("scan.nii", ["cpu"], threshold=1, table=name)
    notes = {"scan.nii": "", "turned.nii": "another grid", "bare.nii": "don't fit", "stack.tif": "by name"}
    for other, words in notes.items():
        volume = open_volume(other)
        values = volume.read(whole(volume.shape))[0]
        assert_array_equal(values[*read_positions(name, volume).voxels.T], table["value"])
        assert words in (err := capsys.readouterr().err) and bool(err) == bool(words)


@pytest.mark.parametrize(("first", "expected"), [("index", [[4, 5]]), ("class", [[2, 3]])])
def test_an_edited_table_counts_as_it_was_edited(first, expected, capsys):
    Path("t.csv").write_text(f"{first},axis-0,axis-1,id,voxels,y,x,world_y,world_x\n0,4,5,1,9,2,3,2,3\n")
    assert read_positions("t.csv", open_volume(VOLUME[0])).voxels.tolist() == expected
    assert "was edited" in capsys.readouterr().err


def test_intensities_from_a_file_of_several_arrays_or_a_folder_of_slices(capsys):
    np.savez("both.npz", labels=LABELS, image=VOLUME)
    words = ["objects", "both.npz", "--dataset", "labels", "--intensity", "both.npz", "--table", "a.csv"]
    assert gpujobs(*words) == 2 and "--intensity-dataset" in capsys.readouterr().err
    assert gpujobs(*words, "--intensity-dataset", "image") == 0
    os.mkdir("d")
    for number, plane in enumerate(VOLUME):
        tifffile.imwrite(f"d/{number}.tif", plane)
    assert (
        gpujobs(*["objects", "d", "--stack", "--threshold", "1", "--intensity", "d", "--table", "b.csv"]) == 0
    )
    for name in ("a.csv", "b.csv"):
        highest = [float(row["intensity_max"]) for row in rows(name)]
        assert_array_equal(highest, ndimage.maximum(VOLUME, LABELS, range(1, LABELS.max() + 1)))


def test_a_stacks_own_unit_and_channels():
    both = np.stack([VOLUME, 2 * VOLUME], 1)
    metadata = {"spacing": 2.0, "unit": "um", "axes": "ZCYX"}
    tifffile.imwrite("a.tif", both, imagej=True, resolution=(4, 4), metadata=metadata)
    labels, table = label_objects("a.tif", TWO, threshold=2, channel=1, intensity="a.tif")
    assert_array_equal(labels, LABELS)
    assert_allclose([table["size"], table["world_x"]], [table["voxels"] / 8, table["x"] / 4])
    assert_allclose(table["intensity_max_1"], ndimage.maximum(2 * VOLUME, LABELS, table["id"]))


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_no_objects_is_an_empty_table(name):
    labels, table = label_objects(VOLUME, TWO, threshold=99, table=name, intensity=VOLUME)
    assert not labels.any() and len(table) == 0 and "voxels" in table.dtype.names
    assert len(read_positions(name, open_volume(VOLUME))) == len(find_peaks(VOLUME, TWO, threshold=99)) == 0


def test_peaks_beside_missing_values():
    volume = np.where(VOLUME < 0.5, np.nan, VOLUME)
    table = find_peaks(volume, TWO, threshold=1, min_distance=2, block=11)
    expected = np.argwhere((VOLUME > 1) & (ndimage.maximum_filter(VOLUME, 5) == VOLUME))
    assert_array_equal(np.c_[table["z"], table["y"], table["x"]], expected)


def test_on_a_cluster(dask_cluster):
    found = label_objects(
        VOLUME, threshold=1, block=20, cluster=dask_cluster.scheduler_file, out="a.ome.zarr"
    )
    assert_array_equal(found[0][...], LABELS)


@pytest.mark.parametrize(
    ("volume", "options", "words"),
    [
        (VOLUME, {}, "no class; give a threshold"),
        (np.full((4, 4), np.nan), {}, "holds nan"),
        (VOLUME, {"threshold": np.nan}, "must be a number"),
        (LABELS, {"connectivity": 4}, "from 1 to the number of axes"),
        (LABELS, {"block": (4, 4)}, "one for each of the 3 axes"),
        (LABELS, {"block": 0}, "at least 1"),
        (LABELS, {"intensity": VOLUME[1:]}, "intensities have the shape"),
        (LABELS, {"table": "t.xlsx"}, "end its name with"),
        (LABELS, {"table": "no/t.csv"}, "can't write the table"),
        (LABELS, {"out": "no/a.npy"}, "doesn't exist"),
        (np.stack([LABELS] * 2), {}, "choose with --channel"),
        (np.stack([LABELS] * 2), {"axes": "TZYX"}, "2 time points"),
    ],
)
def test_bad_input_leaves_nothing(volume, options, words):
    with pytest.raises(InputError, match=words):
        label_objects(volume, ["cpu"], **options)
    assert not os.listdir()


KILLED = """
import os, sys, gpujobs
from gpujobs.inference.objects import run
from gpujobs.inference.stages.base import Reporter
from gpujobs.loaders.volumes.zarr_writer import ZarrWriter
owner, name, calls = eval(sys.argv[1])
function = getattr(owner, name)
def dying(*args, **options):
    global calls
    calls -= 1
    if not calls:
        os.kill(os.getpid(), 9)
    return function(*args, **options)
setattr(owner, name, dying)
gpujobs.label_objects("v.npy", ["cpu"], threshold=1, block=20, out="a.ome.zarr", table="t.csv", run_dir="run")
"""


@pytest.mark.parametrize(
    ("moment", "least"),
    [
        ("Reporter, 'blocks', 4", 4),
        ("run, 'merge', 1", 6),
        ("Reporter, 'blocks', 11", 9),
        ("ZarrWriter, 'finish', 1", 12),
    ],
)
def test_a_kill_at_any_stage_loses_nothing(moment, least):
    np.save("v.npy", VOLUME)
    assert subprocess.run([sys.executable, "-c", KILLED, moment]).returncode == -9
    assert not os.path.exists("a.ome.zarr") and not os.path.exists("t.csv")
    labels, table = label_objects("v.npy", TWO, threshold=1, out="a.ome.zarr", table="t.csv", run_dir="run")
    assert_array_equal(labels[...], LABELS)
    assert len(rows("t.csv")) == len(table) == LABELS.max()
    start = [
        e for e in map(json.loads, Path("run/events.jsonl").read_text().splitlines()) if e["event"] == "start"
    ]
    assert start[-1]["done"] >= least and sorted(os.listdir()) == ["a.ome.zarr", "run", "t.csv", "v.npy"]
    assert not [*Path("run").glob("objects-*")]


def test_work_is_reused_only_if_it_would_come_out_the_same(capsys, monkeypatch):
    def run(**options):
        labels, _ = label_objects(
            "v.npy", ["cpu"], **{"threshold": 1, "out": "a.npy", "run_dir": "run", **options}
        )
        return np.array(labels), "finished already" in capsys.readouterr().err

    np.save("v.npy", VOLUME)
    assert not run()[1] and run(table="t.csv", block=9)[1] and len(rows("t.csv")) == LABELS.max()
    np.save("a.npy", LABELS * 0)
    assert_array_equal(run()[0], LABELS)
    assert_array_equal(run(min_size=9)[0], by_scipy(VOLUME, 1, min_size=9))
    label_objects("v.npy", ["cpu"], threshold=2, out="a.npy", run_dir="run")
    assert "changed; starting afresh" in capsys.readouterr().err
    np.save("v.npy", -VOLUME)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(object_run, "merge", lambda *_: 1 / 0)
        run(block=20)
    next(Path("run").glob("objects-*/0/3.npz")).write_bytes(bytes(500))  # as after a power cut
    assert_array_equal(run()[0], by_scipy(-VOLUME, 1))


def test_the_command_and_its_report(capsys):
    np.save("v.npy", VOLUME)
    assert gpujobs("objects", "v.npy", "--threshold", 1, "--intensity", "v.npy") == 0
    (table, labels), err = (text := capsys.readouterr()).out.split(), text.err
    assert_array_equal(np.load(labels), LABELS)
    assert f"has {LABELS.max()} objects" in err and "axis-2" in rows(table)[0]
    assert main(["report"]) == 0
    page = Path(capsys.readouterr().out.splitlines()[-1]).read_text()
    assert f"<b>{LABELS.max()}</b>objects" in page and "image/png" in page
    assert gpujobs("objects", "v.npy", "--peaks", "--threshold", 1, "--table", "p.csv", "-q") == 0
    assert capsys.readouterr() == ("p.csv\n", "") and len(rows("p.csv")) > LABELS.max()
    for words in ("--peaks", "--min-distance 2", "--peaks --threshold 1 -o a.npy", "--threshold 1 -o v.npy"):
        assert gpujobs("objects", "v.npy", *words.split()) == 2


def spots(name, count, seed=0):
    _, centres = balls((40, 50, 60), count, 6, seed)
    image = np.random.default_rng(seed).normal(0, 0.02, (40, 50, 60))
    image[tuple(centres.T)] = 100
    np.save(name, ndimage.gaussian_filter(image, 1.5))
    return sorted(centres.tolist())


def positions(path):
    return sorted([round(float(row[letter])) for letter in "zyx"] for row in rows(path))


def test_infer_lists_spots_in_one_run_and_another_threshold_reuses_the_models_result(capsys):
    centres = spots("v.npy", 9)
    assert gpujobs("infer", "v.npy", "--table", "t.csv", "--labels", "l.npy", "-o", "r.nii.gz") == 0
    assert positions("t.csv") == centres and capsys.readouterr().out.split() == ["r.nii.gz", "l.npy", "t.csv"]
    assert np.load("l.npy").max() == 9 and len(os.listdir("log")) == 1
    assert Path(next(Path("log").glob("*/events.jsonl"))).read_text().count('"start","time"') == 1
    stamp = os.stat("r.nii.gz")
    assert gpujobs("infer", "v.npy", "--table", "t.csv", "--peaks", "--threshold", 0.3, "-o", "r.nii.gz") == 0
    assert positions("t.csv") == centres and os.stat("r.nii.gz").st_mtime_ns == stamp.st_mtime_ns
    assert "v.npy: the model's result is reused" in capsys.readouterr().err
    patches = infer("v.npy", lambda x: x[:, 0, 1, 1, 1], TWO, tiling=Points("t.csv", 3))
    assert patches.min() > 0.9 * np.load("v.npy").max()


def test_a_regions_objects_have_the_volumes_coordinates():
    roi = np.s_[3:, 5:30, 10:]
    infer(VOLUME, lambda x: x, TWO, roi=roi, table="t.csv", threshold=1, min_size=3)
    expected = np.zeros(VOLUME.shape, int)
    expected[roi] = by_scipy(VOLUME[roi], 1, min_size=3)
    ids = range(1, expected.max() + 1)
    found = [[float(row[name]) for name in ("z", "y", "x", "intensity_mean")] for row in rows("t.csv")]
    assert_allclose(
        found, np.c_[ndimage.center_of_mass(expected > 0, expected, ids), ndimage.mean(VOLUME, expected, ids)]
    )


@pytest.mark.parametrize("activation", ["argmax", "softmax", None])
def test_a_models_classes_or_probabilities_need_no_threshold(activation):
    model = Model(lambda x: np.concatenate([np.ones_like(x), x], 1), activation=activation)
    if activation:
        infer(VOLUME, model, TWO, table="t.csv")
        assert len(rows("t.csv")) == LABELS.max()
    else:
        with pytest.raises(InputError, match="--threshold"):
            infer(VOLUME, model, TWO, table="t.csv", out="r.npy")
        assert not os.listdir()


def test_several_volumes_share_one_table():
    os.mkdir("d")
    centres = [spots(f"d/{name}.npy", count, count) for name, count in (("=a", 2), ("b", 3))]
    assert gpujobs("infer", "d", "--table", "t.csv", "--threshold", 0.3) == 0
    assert [row["image"] for row in rows("t.csv")] == ["d/=a.npy"] * 2 + ["d/b.npy"] * 3
    assert sorted(read_positions("t.csv", open_volume("d/b.npy")).voxels.tolist()) == centres[1]


def numbered(batch):
    return np.stack([renumbered(np.rint(tile[0] * 30).astype(int)) for tile in batch])


def test_a_model_that_numbers_objects(capsys):
    truth, _ = balls((70, 90), 30, 4)
    model, options = Model(numbered, normalize="minmax", instances=True), {"run_dir": "run", "table": "t.csv"}
    for _ in range(2):
        assert_array_equal(infer(truth, model, TWO, tiling=Tiles(9, 20), **options), renumbered(truth))
    assert len(rows("t.csv")) == 30 and capsys.readouterr().err.startswith(
        "gpujobs: the array is finished already"
    )
    assert_array_equal(infer(truth, model, TWO, tiling=Tiles(2, 20), out="a.tif"), renumbered(truth))
    assert "reach beyond the halo" in capsys.readouterr().err
    for unfit in ({"tiling": Tiles(0, 20)}, {"roi": np.s_[:9]}, {"threshold": 1}):
        with pytest.raises(InputError, match=r"halo|can't be used with"):
            infer(truth, model, TWO, **unfit)
    with pytest.raises(InputError, match="whole ids"):
        infer(truth, Model(lambda x: x / 7, instances=True), TWO)


def test_object_ids_without_instances_are_not_silently_ruined(capsys):
    def ids(batch):
        return np.stack([ndimage.label(tile[0] > 1)[0] for tile in batch]).astype(np.float32)

    image = smooth((90, 90))
    for tiling in (Windows(48), Tiles(9, 30)):
        infer(image, ids, ["cpu"], tiling=tiling)
        assert "--instances" in capsys.readouterr().err
    with pytest.raises(InputError, match="--instances"):
        infer(image, ids, ["cpu"], tiling=Tiles(size=30))
    infer(image, lambda x: np.digitize(x, [-1, 0, 0.5, 1, 1.5]), ["cpu"], tiling=Windows(48))
    assert not capsys.readouterr().err


def test_instances_on_gpus_from_the_command_line(simulated_gpus):
    np.save("v.npy", VOLUME)
    Path("m.py").write_text(
        "from scipy.ndimage import label\nf = lambda: lambda x: label(x[0, 0] > 1)[0][None]"
    )
    words = "infer v.npy --model m.py:f --instances --tile 16 --halo 6 -o l.npy --min-size 4 --devices 0 1"
    assert main(words.split()) == 0
    assert_array_equal(np.load("l.npy"), by_scipy(VOLUME, 1, min_size=4))


def levels(path):
    group = zarr.open_group(path, mode="r")
    attributes = group.attrs.get("ome", group.attrs)
    return attributes, [group[level["path"]][...] for level in attributes["multiscales"][0]["datasets"]]


def test_an_ome_zarr_result_has_a_pyramid_of_means_or_of_labels():
    volume = smooth((9, 70, 270))
    infer(volume, lambda x: x, TWO, out="a.ome.zarr")
    attributes, (full, half, *_, last) = levels("a.ome.zarr")
    assert last.shape == (2, 9, 34) and "image-label" not in attributes
    assert_allclose(half[:4], full[:8].reshape(4, 2, 35, 2, 135, 2).mean((1, 3, 5)), atol=1e-6)
    assert_allclose(half[4], full[8].reshape(35, 2, 135, 2).mean((1, 3)), atol=1e-6)
    steps = attributes["multiscales"][0]["datasets"][2]["coordinateTransformations"]
    assert (steps[0]["scale"], steps[1]["translation"]) == ([4] * 3, [1.5] * 3)
    label_objects(volume, TWO, threshold=1, out="l.ome.zarr")
    attributes, (full, _, quarter, _) = levels("l.ome.zarr")
    assert_array_equal(quarter, full[::4, ::4, ::4])
    assert "image-label" in attributes


def ome_image(path, version, first="channel"):
    """With one more axis, and levels that keep the slices and round down."""
    axes = [
        {"name": first[0], "type": first},
        *({"name": a, "type": "space", "unit": "micrometer"} for a in "zyx"),
    ]
    datasets = [
        {
            "path": f"s{n}",
            "coordinateTransformations": [{"type": "scale", "scale": [1.0, 2.0, 2.0**n, 2.0**n]}],
        }
        for n in range(2)
    ]
    image = {
        "multiscales": [{"axes": axes, "datasets": datasets, **({"version": "0.4"} if version == 2 else {})}]
    }
    group = zarr.create_group(
        path, zarr_format=version, attributes=image if version == 2 else {"ome": {"version": "0.5", **image}}
    )
    both, names = np.stack([VOLUME, -VOLUME]), {"dimension_names": [first[0], *"zyx"]} if version == 3 else {}
    group.create_array("s0", data=both, **names)
    group.create_array("s1", data=both[..., :32:2, :40:2], **names)


def test_a_time_series_gets_labels_in_its_own_group():
    ome_image("i.zarr", 3, "time")
    infer("i.zarr", lambda x: (x > 1).astype("u1"), TWO, out="i.zarr/labels/bright")
    _, (full, half) = levels("i.zarr/labels/bright")
    assert_array_equal(full, np.stack([VOLUME, -VOLUME]) > 1)
    assert_array_equal(half, full[..., :32:2, :40:2])
    with pytest.raises(
        InputError, match=r"shape \(2, 20, 33, 41\), and its labels would have \(20, 33, 41\)"
    ):
        label_objects(LABELS, TWO, out="i.zarr/labels/one")


@pytest.mark.parametrize("version", [2, 3])
def test_labels_go_into_the_inputs_own_group_and_touch_nothing_else(version):
    def files():
        return {
            p: p.stat().st_mtime_ns
            for p in Path("i.zarr").rglob("*")
            if p.is_file() and "labels" not in p.parts
        }

    ome_image("i.zarr", version)
    before = files()
    labels, _ = label_objects("i.zarr", TWO, threshold=1, channel=0, out="i.zarr/labels/cells")
    assert_array_equal(labels[...], LABELS, strict=False)
    for threshold in (2, 1):
        assert (
            gpujobs(
                "objects", "i.zarr", "--channel", 1, "--threshold", threshold, "-o", "i.zarr/labels/holes"
            )
            == 0
        )
    infer("i.zarr", Model(lambda x: x, activation="argmax"), TWO, out="i.zarr/labels/classes")
    attributes, (full, half) = levels("i.zarr/labels/holes")
    assert_array_equal(full, by_scipy(-VOLUME, 1)[None])
    assert_array_equal(half, full[..., :32:2, :40:2])
    assert attributes["image-label"]["source"] == {"image": "../../"}
    listed = zarr.open_group("i.zarr/labels", mode="r").attrs
    assert listed.get("ome", listed)["labels"] == ["cells", "holes", "classes"]
    assert files() == before and sorted(os.listdir()) == ["i.zarr", "log"]
    for source, out in (("i.zarr/labels/cells",) * 2, (LABELS[1:], "i.zarr/labels/other")):
        with pytest.raises(InputError, match=r"overwrite an input|would have"):
            label_objects(source, TWO, out=out)

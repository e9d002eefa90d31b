"""Axes, geometry and position tables, from a file through `infer` to a file."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from gpujobs import InputError, Model, Points, Tiles, Windows, infer
from gpujobs.kernels.sources.resolve import resolve
from gpujobs.kernels.sources.trained_folder import Description, write_description
from tests.inference.models import by_place, identity, noise

ONE = ["cpu"]
WHOLE = Tiles(halo=0, align=1)
OBLIQUE = nibabel.affines.from_matvec(
    Rotation.from_euler("xyz", (10, 20, 30), degrees=True).as_matrix() * (0.7, 0.8, 2.5), (40, 50, -300)
)


def channels_seen(x):
    return np.full_like(x[:, :1], x.shape[1])


@pytest.mark.parametrize("shape", [(3, 40, 50), (4, 40, 50), (40, 50, 3)])
def test_axes_follow_the_rank_whatever_the_sizes_unless_they_are_stated(shape):
    bare = infer(noise(*shape), channels_seen, ONE, tiling=WHOLE)
    assert np.array_equal(bare, np.ones(shape))
    axes = "YXC" if shape[0] == 40 else "CYX"
    stated = infer(noise(*shape), channels_seen, ONE, tiling=WHOLE, axes=axes)
    assert np.array_equal(stated, np.full((40, 50), min(shape)))


def test_an_oblique_scaled_nifti_gives_exact_labels_in_its_own_frames():
    stored = np.random.default_rng(0).integers(0, 1024, (9, 10, 11), dtype=np.int16)
    scan = nibabel.Nifti1Image(stored, OBLIQUE)
    scan.set_qform(np.diag([0.7, 0.8, 2.5, 1]), code=1)
    scan.set_sform(OBLIQUE, code=2)
    scan.header.set_slope_inter(2, -1024)
    nibabel.save(scan, "scan.nii.gz")
    model = Model(lambda x: np.concatenate([-x, x], axis=1), activation="argmax")
    infer("scan.nii.gz", model, ONE, tiling=Windows(8), out="labels.nii.gz")
    scan, labels = nibabel.load("scan.nii.gz"), nibabel.load("labels.nii.gz")
    values = np.asanyarray(labels.dataobj)
    assert values.dtype == np.uint8 and np.array_equal(values, 2 * stored - 1024 > 0)
    for form in ("get_qform", "get_sform"):
        for kept, own in zip(getattr(labels, form)(True), getattr(scan, form)(True), strict=True):
            np.testing.assert_allclose(kept, own, atol=1e-5)


@pytest.mark.parametrize("store", [{"zarr_format": 2}, {"shards": (32, 32, 32)}])
def test_four_workers_write_zarr_in_blocks_that_cross_its_chunks(store):
    import zarr

    volume = noise(70, 30, 75)
    zarr.create_array("volume.zarr", data=volume, chunks=(16, 16, 16), **store)
    infer("volume.zarr", by_place, ONE * 4, tiling=Windows(14), out="result.zarr")
    result = zarr.open_array("result.zarr")
    assert (result.metadata.zarr_format == 2, bool(result.shards)) == (
        "zarr_format" in store,
        "shards" in store,
    )
    assert np.array_equal(result[:], infer(volume, by_place, ONE, tiling=Windows(14)))


def world_table(voxel):
    x, y, z = nibabel.affines.apply_affine(OBLIQUE, voxel) * (-1, -1, 1)
    return f"seriesuid,coordX,coordY,coordZ,class\nscan,{x},{y},{z},1\n"


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("scan.npy", "index,axis-0,axis-1,axis-2,size\n0,3.2,10.9,17.0,5\n"),
        ("scan.npy", " ,Area,Mean,Min,Max,X,Y,Slice\n1,1,9,9,9,17.5,11.5,4\n"),
        ("scan.npy", "Spots\n\nX;Y;Z\n17,0;11;3\n"),
        ("scan.npy", "3,11,17\n"),
        ("scan.nii", world_table((3, 11, 17))),
    ],
    ids=["napari", "Fiji", "by hand", "no header", "LUNA16"],
)
def test_every_form_of_table_centres_the_patch_on_the_bright_voxel(name, table):
    volume = np.zeros((8, 15, 22), np.float32)
    volume[3, 11, 17] = 1
    np.save("scan.npy", volume)
    nibabel.save(nibabel.Nifti1Image(volume, OBLIQUE), "scan.nii")
    Path("spots.csv").write_text(table)
    patches = infer(name, identity, ONE, tiling=Points("spots.csv", (3, 4, 5)))
    assert np.argwhere(patches).tolist() == [[0, 0, 1, 2, 2]]


def test_world_coordinates_against_a_bare_array_are_refused_with_their_row():
    Path("spots.csv").write_text(world_table((3, 11, 17)))
    with pytest.raises(InputError, match=r"row 2.*world millimetres"):
        infer(noise(8, 15, 22), identity, ONE, tiling=Points("spots.csv", 3))


@pytest.mark.parametrize(
    "options",
    [
        {"tiling": Points("own_a.npy", 3), "out": "own_a.npy"},
        {"mask": "own_a.npy", "out": "own_a.npy"},
        {"mask": "own_a.npy", "out": "own.npy", "model": lambda x: {"a": x, "b": x}},
        {"model": Model(identity, weights="own_a.npy"), "out": "own_a.npy"},
    ],
    ids=["positions", "mask", "one of several outputs", "weights"],
)
def test_no_result_replaces_a_file_that_is_read(options):
    np.save("own_a.npy", own := np.ones((4, 2), int))
    with pytest.raises(InputError, match=r"own_a\.npy would overwrite an input"):
        infer(noise(4, 2), device_list=ONE, **{"model": identity} | options)
    assert np.array_equal(np.load("own_a.npy"), own)


def test_a_mask_in_another_frame_is_pointed_out(capfd):
    for name, affine in (("scan.nii", OBLIQUE), ("same.nii", OBLIQUE), ("other.nii", np.eye(4))):
        nibabel.save(nibabel.Nifti1Image(noise(4, 5, 6), affine), name)
    for mask, noted in (("same.nii", False), ("other.nii", True)):
        infer("scan.nii", identity, ONE, tiling=WHOLE, mask=mask)
        assert ("another affine" in capfd.readouterr().err) == noted


def test_an_ensemble_of_folders_needs_the_same_labels_and_says_whose_range_it_takes(capfd, monkeypatch):
    monkeypatch.setattr("gpujobs.kernels.sources.resolve.weights_file", lambda folder: folder / "model.json")
    for name, high, labels in (("a", 100, (0, 5)), ("b", 200, (0, 5)), ("c", 100, (0, 7))):
        Path(name).mkdir()
        write_description(Path(name), Description(None, (0, high), "argmax", labels=labels))
    assert resolve(Model(identity, weights=["a", "b"])).options.normalize == (0, 100)
    assert "normalised differently" in capfd.readouterr().err
    with pytest.raises(InputError, match="different labels"):
        resolve(Model(identity, weights=["a", "c"]))


def test_a_mask_of_one_time_point_serves_for_all():
    import h5py

    volume, inside = noise(3, 8, 9), noise(8, 9, seed=1) > 0
    with h5py.File("mask.h5", "w") as file:
        file.create_dataset("mask", data=inside[None].astype(np.uint8)).attrs["axes"] = "tyx"
    result = infer(volume, identity, ONE, tiling=WHOLE, axes="TYX", mask="mask.h5")
    assert np.array_equal(result, volume * inside)

"""Frames that look like channels, and channels that lie in separate files."""

import os
from pathlib import Path

import nibabel
import numpy as np
import pytest

from gpujobs import InputError, Tiles, infer
from gpujobs.inference.output_paths import OutputPaths
from gpujobs.loaders.volumes import ResultSpec, open_volume, plan_result
from tests.inference.models import identity, noise
from tests.loaders.volumes.samples import everything


def series(step):
    image = nibabel.Nifti1Image(noise(6, 5, 4, 3), np.eye(4))
    image.header.set_zooms((1, 1, 1, step))
    image.header.set_xyzt_units("mm", "sec")
    image.to_filename("bold.nii")
    return image.get_fdata()


def one_channel(x):
    if x.shape[1] != 1:
        raise ValueError("expected one channel")
    return 2 * x


def test_a_refused_series_points_to_the_axes_that_run_it_frame_by_frame():
    frames = series(2.5)
    with pytest.raises(InputError, match="--axes XYZT"):
        infer("bold.nii", one_channel, ["cpu"], tiling=Tiles(0))
    infer("bold.nii", one_channel, ["cpu"], tiling=Tiles(0), axes="XYZT", out="out.nii")
    np.testing.assert_array_equal(nibabel.load("out.nii").get_fdata(), 2 * frames)
    assert nibabel.load("out.nii").header.get_zooms()[3] == 2.5


@pytest.mark.parametrize(
    ("step", "axes", "noted"), [(2.5, None, True), (2.5, "XYZC", False), (1, None, True)]
)
def test_frames_that_pass_for_channels_are_pointed_out(step, axes, noted, capfd):
    series(step)
    infer("bold.nii", identity, ["cpu"], tiling=Tiles(0), axes=axes)
    assert ("--axes XYZT" in capfd.readouterr().err) == noted


def test_a_step_of_one_second_says_nothing_against_a_network_for_those_channels(capfd):
    series(1)
    infer("bold.nii", pytest.importorskip("torch").nn.Conv3d(3, 3, 1), ["cpu"], tiling=Tiles(0))
    assert not capfd.readouterr().err


@pytest.mark.parametrize(("suffix", "more"), [(".nii.gz", ()), (".nii", ()), (".nii", (1,))])
def test_numbered_files_are_one_volume_with_each_files_own_scaling(suffix, more, tmp_path):
    stored, files = np.arange(120, dtype="i2").reshape(6, 5, 4), [f"a_000{n}{suffix}" for n in range(2)]
    for slope, file in enumerate(files, 1):
        image = nibabel.Nifti1Image(stored.reshape(6, 5, 4, *more), np.diag([2.0, 3, 4, 1]))
        image.header.set_slope_inter(slope, 0)
        image.to_filename(file)
    volume = open_volume(files[::-1])
    assert (volume.name, volume.spacing, volume.affine[0, 0]) == (f"a{suffix}", (2, 3, 4), 2)
    for form in (volume, volume.staged(tmp_path / "staged")):
        np.testing.assert_array_equal(everything(form), [stored, 2 * stored])
    with pytest.raises(InputError, match="overwrite an input"):
        plan_result(Path(files[1]), ResultSpec(volume.shape, "f4"), volume, "token")


def test_other_lists_of_files_and_unequal_channels_are_refused():
    for name, rows in {"a_0000": 4, "a_0001": 5, "b_0000": 4}.items():
        np.save(name, noise(rows, 4))
    with pytest.raises(InputError, match="one at a time"):
        open_volume(["a_0000.npy", "b_0000.npy"])
    with pytest.raises(InputError, match="of one shape"):
        open_volume(["a_0000.npy", "a_0001.npy"])


def test_what_is_skipped_in_a_folder_is_named_unless_it_is_hidden_or_in_use(capfd):
    for folder in ("log", "out", "dicom"):
        os.mkdir(folder)
    for name in ("a.npy", "b.czi", "._a.npy", "Thumbs.db", "spots.csv"):
        Path(name).touch()
    assert OutputPaths(["."], "out/new", Path("log"), "", "spots.csv").sources == [Path("a.npy")]
    assert capfd.readouterr().err.endswith("reads: b.czi, dicom/\n")


def test_channel_files_of_different_voxel_sizes_are_refused():
    tifffile, files = pytest.importorskip("tifffile"), ["a_0000.tif", "a_0001.tif"]
    for per_um, file in enumerate(files, 1):
        values, metadata = np.ones((4, 5), np.uint8), {"unit": "um"}
        tifffile.imwrite(file, values, imagej=True, resolution=(per_um, per_um), metadata=metadata)
    with pytest.raises(InputError, match=r"a_0001\.tif has voxels of 0\.0005×0\.0005 mm"):
        infer(files, "blobs", ["cpu"])

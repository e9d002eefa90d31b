"""Masks and labels in a format that stores the axes in another order than the scan's."""

import mrcfile
import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image

from gpujobs import Tiles, infer
from gpujobs.loaders.training_volumes import TrainingVolumes
from gpujobs.loaders.volumes.boxes import whole
from tests.inference.models import CPUS, identity, noise


def saved_scan(shape, affine=(-1, -1.5, 2, 1)):
    nibabel.Nifti1Image(values := noise(*shape), np.diag(affine)).to_filename("scan.nii.gz")
    return (values > np.median(values)).astype(np.uint8)


def assert_applied(scan, mask, expected):
    assert np.array_equal(infer(scan, identity, CPUS, tiling=Tiles(0, 4, 1), mask=mask) != 0, expected)
    images = TrainingVolumes(scan, 4)
    (labels,) = images.label_maps([mask], None, 0)
    assert np.array_equal(labels.crop(whole(expected.shape)), expected)


@pytest.mark.parametrize("shape", [(6, 6, 6), (7, 6, 5)])
@pytest.mark.parametrize("name", ["mask.tif", "mask.mrc"])
def test_x_stays_x_between_zyx_and_xyz(shape, name, capsys):
    inside = saved_scan(shape)
    tifffile.imwrite("mask.tif", inside.T, imagej=True, metadata={"axes": "ZYX"}, compression="zlib")
    mrcfile.write("mask.mrc", inside.T.astype(np.int8))
    assert_applied("scan.nii.gz", name, inside)
    assert capsys.readouterr().err.count("ZYX reordered to the scan's XYZ") == 2


def test_a_png_lies_upright_on_a_square_image_from_itk():
    rows = noise(6, 6)
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(rows), "scan.mha")
    Image.fromarray(inside := (rows > np.median(rows)).astype(np.uint8)).save("mask.png")
    assert_applied("scan.mha", "mask.png", inside.T)


def test_a_bare_array_that_fits_both_ways_is_taken_as_stored(capsys):
    tifffile.imwrite("mask.tif", inside := saved_scan((6, 6, 6)))
    assert_applied("scan.nii.gz", "mask.tif", inside)
    assert capsys.readouterr().err.count("as stored, though") == 2


@pytest.mark.parametrize("sizes", [{}, {"spacing": 2, "unit": "mm"}])
@pytest.mark.parametrize("suffix", ["nii", "mgz", "nrrd", "mha", "mrc", "h5"])
def test_a_result_in_any_format_is_a_mask_for_its_input(suffix, sizes):
    values = noise(6, 6, 6)
    inside = (values > np.median(values)).astype(np.uint8)
    for name, array in (("scan.tif", values), ("inside.tif", inside)):
        tifffile.imwrite(name, array, imagej=True, metadata={"axes": "ZYX", **sizes})
    infer("inside.tif", identity, CPUS, tiling=Tiles(0, 8, 1), out=f"mask.{suffix}")
    assert_applied("scan.tif", f"mask.{suffix}", inside)

"""TIFF results of a NIfTI. The first release wrote `stopped` and `untransposed`, with x in the place of Z."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest

from gpujobs.loaders.volumes import ResultSpec, open_volume
from tests.loaders.volumes.test_writers import finished, plan

VALUES = np.arange(24, dtype="u1").reshape(2, 3, 4)


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(Path(__file__).with_name("tiff-1"), tmp_path, dirs_exist_ok=True)


def writer_of(name):
    return plan(name, ResultSpec(VALUES.shape, "u1"), open_volume("scan.nii"))


def test_a_stopped_result_continues_and_ends_as_a_new_one_would():
    writer = writer_of("stopped.ome.tif")
    assert writer.exists()
    writer.write((slice(1, 2), slice(None), slice(None)), VALUES[None, 1:])
    np.testing.assert_array_equal(writer.peek(), VALUES)
    np.testing.assert_array_equal(finished(writer), VALUES)
    result, new = open_volume("stopped.ome.tif"), open_volume("result.ome.tif")
    assert (result.shape, result.header) == (new.shape, new.header)


@pytest.mark.parametrize("name", ["untransposed.ome.tif", "result.ome.tif"])
def test_a_finished_result_is_returned_in_the_scans_order(name):
    np.testing.assert_array_equal(writer_of(name).open_finished(), VALUES)


def test_a_result_has_the_scans_affine():
    expected = nibabel.load("scan.nii").affine[:, [2, 1, 0, 3]]
    np.testing.assert_array_equal(open_volume("result.ome.tif").affine, expected)

"""However a file marks a missing value, it reads as NaN."""

import base64
import pickle
import struct

import dask.array
import h5py
import numpy as np
import pytest
import tifffile
import zarr

from gpujobs.errors import InputError
from gpujobs.loaders.training_volumes import LabelMap
from gpujobs.loaders.volumes import open_volume
from gpujobs.loaders.volumes.normalize import box_groups, measure, normalized
from tests.loaders.volumes.samples import everything, noise

HOLE = np.arange(20 * 18).reshape(20, 18) % 7 == 0


def hdf5(array, fillvalue=None, **attributes):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("a", data=array, fillvalue=fillvalue).attrs.update(attributes)
    return "a.h5"


def store(array, version=3, fill=0, **attributes):
    zarr.create_array("a.zarr", data=array, zarr_format=version, fill_value=fill, attributes=attributes)
    return "a.zarr"


def tiff(array, mark, **options):
    tifffile.imwrite("a.tif", array, extratags=[(42113, "s", 0, mark, True)], **options)
    return "a.tif"


XARRAY, LOWEST = {"_ARRAY_DIMENSIONS": ["y", "x"]}, np.finfo("f4").min
MARKED = {
    "fill": ("i2", -9999, lambda a: hdf5(a, _FillValue=np.int16([-9999]))),
    "a double for floats": ("f4", 1e20, lambda a: hdf5(a, missing_value=1e20)),
    "several": ("i4", -2, lambda a: hdf5(a, missing_value=[-1, -2])),
    "range": ("u2", 65535, lambda a: hdf5(a, valid_range=np.uint16([0, 40_000]))),
    "least": ("f8", -5, lambda a: store(a, valid_min=0)),
    "unwritten": ("f4", 9.969209968386869e36, lambda a: hdf5(a, a[0, 0])),
    "xarray 2": ("i2", -1, lambda a: store(a, 2, -1, **XARRAY)),
    "xarray 3": ("f4", -1, lambda a: store(a, _FillValue=base64.b64encode(struct.pack("<d", -1)).decode())),
    "in memory": ("i2", -1, lambda a: zarr.create_array({}, data=a, attributes={"_FillValue": -1})),
    "gdal": ("i2", -32768, lambda a: tiff(a, "-32768", compression="zlib", tile=(16, 16))),
    "few digits": ("f4", LOWEST, lambda a: tiff(a, "-3.40282e+38")),
    "masked": ("u2", 0, lambda a: np.ma.masked_equal(a, 0)),
    "masked rows": ("f4", 0, lambda a: list(np.ma.masked_equal(a, 0))),
    "dask": ("i4", 0, lambda a: dask.array.ma.masked_equal(dask.array.from_array(a, 9), 0)),
}


@pytest.mark.parametrize("name", MARKED)
def test_a_marked_value_is_nan_and_stays_out_of_statistics_and_training(name, tmp_path):
    dtype, mark, save = MARKED[name]
    array = noise(HOLE.shape, dtype)
    array[HOLE] = mark
    volume = open_volume(save(array))
    for form in (volume, pickle.loads(pickle.dumps(staged := volume.staged(tmp_path)))):
        np.testing.assert_array_equal(everything(form)[0], np.where(HOLE, np.nan, array))
        assert everything(form).dtype == volume.dtype
    (moments,) = measure(staged, 0, *box_groups(volume.shape))
    assert moments.mean == pytest.approx(array[~HOLE].mean())
    with pytest.raises(InputError, match="NaN"):
        normalized(volume, None if volume.header.marks_missing else "zscore")


@pytest.mark.parametrize("save", [hdf5, store])
def test_packed_values_are_unpacked_after_their_marks_are_found(save):
    array = np.where(HOLE, -1, noise(HOLE.shape, "i2"))
    name = save(array, _FillValue=-1, scale_factor=0.5, add_offset=270.0, valid_range=[100.0, 400.0])
    np.testing.assert_array_equal(everything(open_volume(name))[0], np.where(HOLE, np.nan, array / 2 + 270))


@pytest.mark.parametrize(
    "save",
    [
        lambda a: hdf5(a, 0),
        lambda a: hdf5(a, _FillValue=-9999, missing_value="none"),
        lambda a: store(a, 2, 0, **XARRAY),
        lambda a: store(a, scale_factor=2),
        lambda a: hdf5(a, scale_factor=[0.5, 0.5]),
        lambda a: tiff(a, "nan"),
        np.ma.asarray,
    ],
)
def test_an_ordinary_fill_value_or_a_mark_that_cannot_occur_changes_nothing(save):
    array = HOLE.astype("u1")
    np.testing.assert_array_equal(everything(open_volume(save(array)))[0], array, strict=True)


def test_labels_keep_the_number_that_marks_them():
    labels = LabelMap.sample(open_volume(tiff(HOLE.astype("u1"), "0")), np.random.default_rng(0))
    np.testing.assert_array_equal(labels.crop(np.s_[0:20, 0:18]), HOLE)

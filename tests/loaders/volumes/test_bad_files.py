import gzip
import os
import re
import zipfile
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import zarr

from gpujobs.errors import InputError
from gpujobs.loaders.volumes import open_volume
from tests.loaders.volumes.samples import SAVERS, noise, save

FILES = [name for name in SAVERS if not name.endswith(".zarr")]


@pytest.mark.parametrize("name", FILES)
def test_a_cut_or_empty_file_is_refused_when_it_is_opened(name, capfd):
    data = Path(save(name, noise())).read_bytes()
    for part in (0.85, 0.7, 0.5, 0.3, 0.1, 0.01, 0.001, 0):
        Path(name).write_bytes(data[: int(len(data) * part)])
        with pytest.raises(InputError, match=re.escape(name) + " is (cut short|damaged|empty)") as caught:
            open_volume(name)
        assert "\n" not in str(caught.value)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_another_kind_is_refused(name):
    Path(name).write_text("<html>Not found</html>" * 100)
    with pytest.raises(InputError, match="not what its suffix says"):
        open_volume(name)


@pytest.mark.parametrize("name", ["packed.nii.gz", "packed.npz", "tiles.tif", "chunks.h5", "three.zarr"])
def test_damage_among_the_values_names_the_file_and_leaves_no_conversion(name, tmp_path):
    save(name, noise((6, 60, 70)))
    path = Path(name, "c/1/1/1") if name.endswith(".zarr") else Path(name)
    data = bytearray(path.read_bytes())
    start = 0 if name.endswith(".zarr") else len(data) // 2
    data[start : start + 300] = bytes(300)
    path.write_bytes(data)
    with pytest.raises(InputError, match=re.escape(name) + " is damaged"):
        open_volume(name).staged(tmp_path / "s").read((slice(None),) * 3)
    assert not list(tmp_path.glob("s/*"))


class Tripwire:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("name", ["plain.npy", "packed.npz"])
def test_objects_are_refused_and_never_unpickled(name):
    with pytest.raises(InputError, match="holds Python objects"):
        open_volume(save(name, np.full((2, 2), Tripwire())))
    assert not os.path.exists("unpickled")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("absent.npy", {}, r"absent\.npy doesn't exist"),
        (".", {}, "is a folder and not a Zarr store"),
        (__file__, {}, "in no format"),
        (None, {}, "not a NoneType"),
        ([[1, 2], [3]], {}, "unequal parts"),
        (np.zeros((2, 2), complex), {}, "complex numbers"),
        (np.full((2, 2), "a"), {}, "not numbers"),
        (np.zeros((0, 4, 4)), {}, "is empty"),
        (np.zeros(5), {}, "2 to 5 axes"),
        (np.zeros((2,) * 5), {}, "--axes TCZYX"),
        (np.zeros((2, 2)), {"axes": "ZYX"}, "names 3 axes"),
        (np.zeros((2, 2)), {"axes": "XX"}, "at most once"),
        (np.zeros((2, 2)), {"axes": "CX"}, "two or three of"),
        (np.zeros((2, 2)), {"dataset": "a"}, "the volume is an array"),
    ],
)
def test_what_is_no_volume_is_refused(source, options, message):
    with pytest.raises(InputError, match=message):
        open_volume(source, **options)


def test_small_files_that_claim_to_be_huge_are_refused():
    header = nibabel.Nifti1Header()
    header.set_data_shape((4000, 4000, 4000))
    Path("v.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(1000)))
    with zipfile.ZipFile("v.npz", "w", zipfile.ZIP_DEFLATED) as archive, archive.open("a.npy", "w") as member:
        claim = {"descr": "<f4", "fortran_order": False, "shape": (4000, 4000, 4000)}
        np.lib.format.write_array_header_1_0(member, claim)
    tifffile.imwrite("v.tif", noise((16, 16)), compression="zlib", metadata=None)
    with tifffile.TiffFile("v.tif", mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages.first.tags[tag].overwrite(60_000)
    zarr.create_array("v.zarr", shape=(10**6,) * 3, chunks=(64,) * 3, dtype="u1")
    zarr.create_array("chunk.zarr", shape=(2000,) * 3, chunks=(2000,) * 3, dtype="u1")
    with h5py.File("v.h5", "w") as file:
        file.create_dataset("a", (10**6,) * 3, "u1", chunks=(64,) * 3)
    for name, message in {
        "v.nii.gz": "can't hold the 256,000,000,352",
        "v.npz": "cut short",
        "v.tif": "can't hold the 7,200,000,000|damaged",
        "v.zarr": r"limit of 2\*\*44",
        "v.h5": r"limit of 2\*\*44",
        "chunk.zarr": "limit of 2 GiB",
    }.items():
        with pytest.raises(InputError, match=message):
            open_volume(name)


def test_axes_that_a_file_names_and_we_do_not_know_have_to_be_stated():
    tifffile.imwrite("v.tif", noise((2, 5, 8, 9)), metadata={"axes": "EZYX"})
    with pytest.raises(InputError, match=r"EZYX.*--axes"):
        open_volume("v.tif")
    assert open_volume("v.tif", axes="CZYX").channels == 2

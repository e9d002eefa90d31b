import gzip
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import dask.array
import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import zarr

from gpujobs.errors import InputError
from gpujobs.loaders.volumes import boxes, is_volume_file, open_volume, split_name
from gpujobs.loaders.volumes.axes import arrange
from gpujobs.loaders.volumes.volume import store_stamps
from tests.loaders.volumes.samples import SAVERS, everything, noise, save
from tests.support import DATA, needs_data


@pytest.mark.parametrize("name", SAVERS)
def test_any_box_of_any_format_is_read_before_and_after_staging(name, tmp_path, monkeypatch):
    monkeypatch.setattr(boxes, "BLOCK_BYTES", 600)
    array = noise()
    volume = open_volume(save(name, array))
    sent = pickle.dumps(volume.staged(tmp_path / "staged"))
    staged = pickle.loads(sent)
    assert len(sent) < 1500
    assert staged.fingerprint() == volume.fingerprint()
    assert volume.staging_bytes() == (array.nbytes if (tmp_path / "staged").exists() else 0)
    assert (volume.shape, volume.channels, volume.times) == (array.shape, 1, None)
    assert volume.depth_axis == (2 if ".nii" in name else 0)
    random = np.random.default_rng(1)
    for step in (1, 1, 1, 2, 5):
        box = tuple(slice(*sorted(random.choice(n + 1, 2, replace=False)), step) for n in array.shape)
        np.testing.assert_array_equal(volume.read(box), array[box][None])
        np.testing.assert_array_equal(staged.read(box), array[box][None])


@pytest.mark.parametrize("name", SAVERS)
def test_a_replaced_file_has_another_fingerprint_and_is_never_read_stale(name, tmp_path):
    array = noise()
    old = open_volume(save(name, array))
    before = old.fingerprint()
    everything(old.staged(tmp_path))
    assert open_volume(name).fingerprint() == before
    assert open_volume(name, axes="CYX").fingerprint() != before
    array[3, 10, 20] += 1
    new = open_volume(save(name, array))
    assert new.fingerprint() != before
    np.testing.assert_array_equal(everything(new.staged(tmp_path))[0], array)


def test_a_file_that_changes_during_a_run_is_an_error():
    volume = open_volume(save("plain.npy", noise()))
    everything(volume)
    np.save("plain.npy", noise((2, 3, 4)))
    with pytest.raises(InputError, match=r"plain\.npy changed while"):
        everything(volume)


def test_a_change_is_noticed_in_one_zarr_chunk_and_in_a_large_file_with_its_time_set_back():
    save("three.zarr", noise())
    large = np.lib.format.open_memmap("large.npy", "w+", np.uint8, (9, 1024, 1024))
    large.flush()
    before = [open_volume(name).fingerprint() for name in ("three.zarr", "large.npy")]
    status = os.stat("large.npy")
    zarr.open_array("three.zarr")[5, 20, 34] = 0
    large[4, 77, 5] = 1
    large.flush()
    while os.stat("large.npy").st_ctime_ns == status.st_ctime_ns:
        os.utime("large.npy")
    os.utime("large.npy", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert open_volume("three.zarr").fingerprint() != before[0]
    assert open_volume("large.npy").fingerprint() != before[1]


def test_open_files_are_few_and_go_with_their_volumes(tmp_path):
    def mapped():
        return Path("/proc/self/maps").read_text().count(f"{tmp_path}/")

    for i in range(100):
        np.save(f"{i}.npy", np.full((2, 2), i))
    volumes = [open_volume(f"{i}.npy") for i in range(100)]
    assert [int(everything(volume).max()) for volume in volumes] == list(range(100))
    assert 0 < mapped() <= 32
    del volumes
    assert mapped() == 0


def test_a_conversion_is_made_once(tmp_path):
    save("packed.npz", noise())
    first = open_volume("packed.npz").staged(tmp_path / "s").source
    assert open_volume("packed.npz").staged(tmp_path / "s").source == first
    assert os.listdir("s") == [first.path.name]


@pytest.mark.parametrize("dtype", ["<u2", ">u2", ">f4"])
@pytest.mark.parametrize("order", "CF")
def test_byte_order_and_memory_order_do_not_change_values(dtype, order, tmp_path):
    values = np.resize([0, 32768, 65535], (2, 4, 5))
    array = values.astype(dtype, order=order)
    np.save("v.npy", array)
    for source in ("v.npy", array):
        np.testing.assert_array_equal(everything(open_volume(source).staged(tmp_path))[0], values)


@pytest.mark.parametrize("local", [True, False])
def test_arrays_of_every_kind_are_staged(local, tmp_path):
    import torch

    array = noise(dtype=np.float32)
    with h5py.File(save("chunks.h5", array)) as reading, h5py.File("open.h5", "w") as writing:
        for source in (
            array,
            array[::-1].copy()[::-1],
            array.tolist(),
            torch.tensor(array, requires_grad=True),
            dask.array.from_array(array, chunks=(2, 9, 9)),
            zarr.create_array({}, data=array),
            zarr.open_array(save("two.zarr", array)),
            reading["raw/scan"],
            writing.create_dataset("a", data=array),
        ):
            staged = open_volume(source).staged(tmp_path / "s", local=local)
            sent = pickle.dumps(staged)
            assert len(sent) < 1500
            np.testing.assert_array_equal(everything(pickle.loads(sent))[0], array)


def test_a_memory_map_is_read_from_its_file_only_while_that_shows_the_same(tmp_path):
    array = noise()
    mapped = np.load(save("plain.npy", array), mmap_mode="r")
    private = np.load("plain.npy", mmap_mode="c")
    private[0] = 0
    assert open_volume(mapped[2:]).staging_bytes() == 0
    views = [mapped, mapped[2:], mapped.T, mapped[:, ::2], private, mapped + 1]
    for _ in range(2):
        for view in views:
            np.testing.assert_array_equal(everything(open_volume(view).staged(tmp_path))[0], view)
        np.save("other.npy", noise(seed=1))
        os.replace("other.npy", "plain.npy")


@pytest.mark.parametrize("shape", [(3, 40, 50), (4, 40, 50), (40, 50, 3)])
def test_axes_follow_the_rank_or_the_user_and_never_the_sizes(shape):
    array = noise(shape)
    assert (open_volume(array).shape, open_volume(array).channels) == (shape, 1)
    np.testing.assert_array_equal(everything(open_volume(array, axes="cyx")), array)
    np.testing.assert_array_equal(everything(open_volume(array, axes="YXC")), np.moveaxis(array, 2, 0))
    np.testing.assert_array_equal(everything(open_volume(array, axes="YTX"), 2)[0], array[:, 2])
    assert open_volume(array, axes="YXZ").depth_axis == 2


def test_nifti_values_are_scaled_and_later_axes_have_their_meaning():
    array = noise((4, 5, 6, 2, 3), np.int16)
    image = nibabel.Nifti1Image(array, np.eye(4))
    image.header.set_slope_inter(2, -1024)
    image.to_filename("five.nii.gz")
    expected = np.moveaxis(array[:, :, :, 1] * 2.0 - 1024, -1, 0)
    np.testing.assert_array_equal(everything(open_volume("five.nii.gz"), 1), expected)
    save("plain.nii", array[..., 0])
    assert (open_volume("plain.nii").channels, open_volume("plain.nii", axes="XYZT").times) == (2, 2)
    colours = noise((4, 5, 6, 3), np.uint8)
    save("plain.nii", colours.view([(name, "u1") for name in "RGB"])[..., 0])
    np.testing.assert_array_equal(everything(open_volume("plain.nii")), np.moveaxis(colours, -1, 0))


def test_nifti_that_was_unpacked_or_packed_in_parts_is_read():
    data = Path(save("plain.nii", noise())).read_bytes()
    for content in (data, gzip.compress(data[:999]) + gzip.compress(data[999:])):
        Path("v.nii.gz").write_bytes(content)
        np.testing.assert_array_equal(everything(open_volume("v.nii.gz"))[0], noise())


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_tiff_samples_are_channels_and_appended_pages_are_depth(compression):
    colours = noise((5, 20, 30, 3), np.uint8)
    planes = np.moveaxis(colours, -1, 1)
    tifffile.imwrite("mixed.tif", colours, photometric="rgb", compression=compression)
    tifffile.imwrite("apart.tif", planes, photometric="rgb", planarconfig="separate", compression=compression)
    for page in colours:
        tifffile.imwrite("appended.tif", page, append=True, compression=compression)
    for name in ("mixed.tif", "apart.tif", "appended.tif"):
        np.testing.assert_array_equal(everything(open_volume(name)), np.moveaxis(colours, -1, 0))


@pytest.mark.parametrize(
    ("name", "key"), [("v.npz", "b"), ("v.h5", "/b"), ("v.zarr", "b"), ("v.ome.tif", "1")]
)
def test_one_of_several_arrays_has_to_be_chosen(name, key):
    arrays = {"a": noise(), "b": noise(seed=1)}
    np.savez("v.npz", **arrays)
    with h5py.File("v.h5", "w") as file, tifffile.TiffWriter("v.ome.tif") as tiff:
        for label, array in arrays.items():
            file[label] = array
            zarr.open_group("v.zarr").create_array(label, data=array)
            tiff.write(array, metadata={"axes": "ZYX"})
    for wrong in (None, "c"):
        with pytest.raises(InputError, match=r"--dataset from . \(6, 21, 35\), . "):
            open_volume(name, dataset=wrong)
    np.testing.assert_array_equal(everything(open_volume(name, dataset=key))[0], arrays["b"])


def test_an_ome_tiff_in_several_files_needs_them_all():
    planes = noise((2, 8, 9))
    data = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(2)
    )
    for z, plane in enumerate(planes):
        xml = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}"><Image><Pixels DimensionOrder="XYZCT" SizeX="9" '
            f'SizeY="8" SizeZ="2" SizeC="1" SizeT="1" Type="uint16"><Channel/>{data}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"{z}.ome.tif", plane, description=xml, metadata=None)
    np.testing.assert_array_equal(everything(open_volume("0.ome.tif"))[0], planes)
    os.remove("1.ome.tif")
    with pytest.raises(InputError, match=r"1\.ome\.tif"):
        open_volume("0.ome.tif")


def test_a_virtual_dataset_follows_its_files():
    layout = h5py.VirtualLayout(noise().shape, np.uint16)
    layout[...] = h5py.VirtualSource(save("plain.h5", noise()), "raw/scan", noise().shape)
    with h5py.File("virtual.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    np.testing.assert_array_equal(everything(open_volume("virtual.h5"))[0], noise())
    before = open_volume("virtual.h5").fingerprint()
    save("plain.h5", noise(seed=1))
    assert open_volume("virtual.h5").fingerprint() != before
    os.remove("plain.h5")
    with pytest.raises(InputError, match=r"plain\.h5, which doesn't exist"):
        open_volume("virtual.h5")


def test_names_keep_double_suffixes_and_hidden_files_are_no_volumes():
    assert split_name("scans/a.b.NII.GZ") == ("a.b", ".NII.GZ")
    assert split_name("a.ome.tif") == ("a", ".ome.tif")
    assert split_name("a.csv") == ("a", ".csv")
    assert [is_volume_file(name) for name in ("a.nii.gz", "._a.nii.gz", "a.json")] == [True, False, False]


def test_numpy_files_need_no_optional_library_and_others_name_their_extra():
    script = """
import sys
sys.modules.update(dict.fromkeys(["zarr", "h5py", "nibabel", "tifffile", "torch"]))
from gpujobs.loaders import positions, volumes
print(volumes.open_volume("packed.npz").shape)
volumes.open_volume("plain.nii")
"""
    save("packed.npz", noise())
    save("plain.nii", noise())
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "(6, 21, 35)\n"
    assert "plain.nii needs nibabel: pip install 'gpujobs[nifti]'" in done.stderr


@needs_data
def test_real_files_read_as_their_own_libraries_read_them(tmp_path):
    for name, entry in json.loads((DATA / "formats/expected.json").read_text())["files"].items():
        (expected,) = entry.get("arrays", {"": entry}).values()
        if len(expected["shape"]) < 2:
            with pytest.raises(InputError, match="has 2 to 5 axes"):
                open_volume(DATA / "formats" / name)
            continue
        volume = open_volume(DATA / "formats" / name)
        if "axes" in expected:
            assert volume.axes == expected["axes"].translate(str.maketrans("SIQ", "CZZ")), name
        for form in (volume, volume.staged(tmp_path)):
            times = np.stack([everything(form, time) for time in range(form.times or 1)])
            values = arrange(times, "TC" + form.spatial_axes, form.axes)
            assert (list(values.shape), values.dtype.name) == (expected["shape"], expected["dtype"]), name
            sums = np.nansum(values.reshape(len(values), -1), axis=1, dtype=np.float64)
            assert sums.sum() == pytest.approx(expected["sum"], rel=1e-9), name
            weighted = sums @ np.arange(1, len(sums) + 1)
            assert weighted == pytest.approx(expected["first_axis_weighted_sum"], rel=1e-9), name


@pytest.mark.parametrize(
    ("attributes", "axes"),
    [
        ({"axes": "yxc"}, "YXC"),
        ({"axes": np.bytes_("yxc")}, "YXC"),
        ({"axes": ["y", "x", "channel"]}, "YXC"),
        ({"axistags": json.dumps({"axes": [{"key": key} for key in "yxc"]})}, "YXC"),
        ({"axes": 3, "axistags": "{"}, "ZYX"),
    ],
)
def test_hdf5_axes_are_believed_however_they_are_written(attributes, axes):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=np.ones((4, 5, 3))).attrs.update(attributes)
    assert open_volume("a.h5").axes == axes


def test_a_clusters_marker_is_no_change_of_a_zarr_store():
    zarr.create_array("marked.zarr", data=np.ones((4, 4)))
    volume = open_volume("marked.zarr")
    fingerprint, stamps = volume.fingerprint(), store_stamps([volume])
    Path("marked.zarr/.0123456789ab.partial").touch()
    assert (volume.fingerprint(), store_stamps([volume])) == (fingerprint, stamps)

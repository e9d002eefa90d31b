"""A result lies where its input did, in space and time, as each format's own library reads it."""

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import zarr

from gpujobs.loaders.volumes import ResultSpec, open_volume
from gpujobs.loaders.volumes.units import METRES, SECONDS
from tests.loaders.volumes.samples import everything, noise
from tests.loaders.volumes.test_writers import OUTS, plan, store

# Three frames, 250 ms apart. Voxels are 3, 0.5 and 0.25 micrometres along Z, Y and X, from 6, 10 and 20.
SERIES, ROI = noise((3, 4, 6, 8)), (1, 2, 4)


def imagej():
    metadata = {"axes": "TZYX", "spacing": 3000, "zunit": "nm", "unit": "um", "finterval": 0.25}
    metadata |= {"zorigin": -2, "yorigin": -20, "xorigin": -80}
    tifffile.imwrite("v.tif", SERIES, imagej=True, resolution=(4, 2), metadata=metadata)
    return open_volume("v.tif")


def ome_tiff():
    metadata = {"axes": "TZYX", "PhysicalSizeZ": 3, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}
    place = {"PositionX": 0.02, "PositionXUnit": "mm", "PositionY": 10, "DeltaTUnit": "ms"}
    metadata["Plane"] = [place | {"PositionZ": 6 + 3 * z, "DeltaT": 250 * t} for t, z in np.ndindex(3, 4)]
    tifffile.imwrite("v.ome.tif", SERIES, photometric="minisblack", metadata=metadata)
    return open_volume("v.ome.tif")


def ome_zarr():
    units = {"z": "nanometer", "y": "micrometer", "x": "micrometer"}
    axes = [{"name": "t", "type": "time", "unit": "millisecond"}]
    axes += [{"name": name, "type": "space", "unit": unit} for name, unit in units.items()]
    steps = [{"type": "scale", "scale": [250, 3000, 0.5, 0.25]}]
    steps += [{"type": "translation", "translation": [0, 6000, 10, 20]}]
    image = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": steps}]}
    zarr.create_group("v.zarr", attributes={"ome": {"multiscales": [image]}}).create_array("0", data=SERIES)
    return open_volume("v.zarr")


def nifti(start=0):
    image = nibabel.Nifti1Image(SERIES.T, nibabel.affines.from_matvec(np.diag([0.25, 0.5, 3]), [20, 10, 6]))
    image.header.set_xyzt_units("micron", "msec")
    image.header["pixdim"][4], image.header["toffset"] = 250, start
    image.to_filename("v.nii")
    return open_volume("v.nii", axes="XYZT")


@pytest.mark.parametrize("out", ["o.nii", "o.tif", "o.ome.tif", "o.h5", "o.zarr", "o.ome.zarr"])
@pytest.mark.parametrize("write", [imagej, ome_tiff, ome_zarr, nifti])
def test_spacing_origin_and_time_step_cross_formats_and_move_with_a_roi(write, out):
    volume = write()
    order = -1 if write is nifti else 1
    store(out, noise((3, 2, 2, 2, 2)), volume, times=3, channels=2, origin=ROI[::order])
    result, order = open_volume(out), 1 if out.endswith(".tif") else order
    scale, timing = METRES[result.header.unit] * 1e6, result.header.timing
    np.testing.assert_allclose(np.multiply(result.spacing, scale)[::order], [3, 0.5, 0.25], rtol=1e-6)
    corner = nibabel.load(out).affine[2::-1, 3] if out == "o.nii" else result.offset[::order]
    np.testing.assert_allclose(np.multiply(corner, scale), [9, 11, 21], rtol=1e-6)
    assert timing.step * SECONDS[timing.unit] == pytest.approx(0.25)


@pytest.mark.parametrize("out", OUTS[2:])
@pytest.mark.parametrize("dtype", ["u2", "i8"])
def test_the_first_frames_time_is_kept_too(out, dtype):
    if not (out == "o.ome.tif" and dtype == "i8"):
        store(out, noise((3, 2, 2, 2, 2), dtype), nifti(start=40), times=3, channels=2)
        assert open_volume(out).header.timing == nifti(start=40).header.timing


@pytest.mark.parametrize("out", ["o.ome.tif", "o.ome.zarr"])
def test_a_flipped_and_turned_scans_origin_is_measured_along_its_own_axes(out):
    affine = nibabel.affines.from_matvec(np.array([[-2, 0, 0], [0, 0, 4], [0, -3, 0]]), [90, -120, 60])
    nibabel.Nifti1Image(SERIES[0], affine).to_filename("v.nii")
    store(out, noise((1, 1, 2, 2, 2)), open_volume("v.nii"), origin=ROI)
    x, y, z = nibabel.affines.apply_affine(affine, ROI)
    result = open_volume(out)
    assert dict(zip(result.axes, result.offset, strict=True)) == pytest.approx({"X": -x, "Y": -z, "Z": y})
    lost = plan(out, ResultSpec((4, 6, 8), "f4"), open_volume("v.nii")).lost_geometry()
    assert ("orientation" in str(lost)) == out.endswith("tif")


def test_each_library_finds_the_geometry_in_its_standard_place():
    for out in ("o.nii", "o.tif", "o.ome.tif", "o.ome.zarr", "o.h5"):
        store(out, noise((3, 1, 2, 2, 2)), imagej(), times=3, origin=ROI)
    header = nibabel.load("o.nii").header
    assert (header.get_zooms()[3], header.get_xyzt_units()) == (0.25, ("mm", "sec"))
    with (
        tifffile.TiffFile("o.tif") as stack,
        tifffile.TiffFile("o.ome.tif") as ome,
        h5py.File("o.h5") as file,
    ):
        assert [stack.imagej_metadata[key] for key in ("finterval", "zorigin", "xorigin")] == [0.25, -3, -84]
        pixels = tifffile.xml2dict(ome.ome_metadata)["OME"]["Image"]["Pixels"]
        assert (pixels["TimeIncrement"], pixels["TimeIncrementUnit"]) == (0.25, "s")
        assert {(p["TheZ"], p["PositionZ"], p["PositionX"]) for p in pixels["Plane"]} == {
            (0, 9, 21),
            (1, 12, 21),
        }
        assert file["data"].attrs["element_size_um"] == pytest.approx([3, 0.5, 0.25])
    (image,) = zarr.open_group("o.ome.zarr").attrs["ome"]["multiscales"]
    assert image["axes"][0] == {"name": "t", "type": "time", "unit": "second"}
    assert image["datasets"][0]["coordinateTransformations"][0]["scale"][0] == 0.25


@pytest.mark.parametrize("dtype", ["u1", "f2"])
@pytest.mark.parametrize(
    ("resolution", "unit", "spacing"),
    [((20_000, 10_000), 3, (1, 0.5)), ((254, 254), 2, (100, 100)), ((72, 72), 2, None), ((2, 4), 1, None)],
)
def test_plain_resolution_tags_are_repeated(resolution, unit, spacing, dtype):
    tifffile.imwrite("v.tif", noise((6, 8)), resolution=resolution, resolutionunit=unit)
    assert open_volume("v.tif").spacing == pytest.approx(spacing)
    store("o.tif", noise((1, 1, 6, 8), dtype), open_volume("v.tif"))
    with tifffile.TiffFile("o.tif") as file:
        assert (file.pages.first.resolution, file.pages.first.resolutionunit) == (resolution, unit)


MATRIX = [10, 1, 0, 500_000, 2, -20, 0, 4_000_000, 0, 0, 0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("tags", "key", "expected"),
    [
        (
            {33550: [10, 20, 0], 33922: [0, 0, 0, 5e5, 4e6, 0]},
            "ModelTiepoint",
            [0, 0, 0, 500_030, 3_999_960, 0],
        ),
        (
            {33922: [0, 0, 0, 1, 2, 0, 8, 6, 0, 3, 4, 0]},
            "ModelTiepoint",
            [-3, -2, 0, 1, 2, 0, 5, 4, 0, 3, 4, 0],
        ),
        ({34264: MATRIX}, "ModelTransformation", [10, 1, 0, 500_032, 2, -20, 0, 3_999_966, *MATRIX[8:]]),
    ],
)
def test_a_geotiff_stays_on_the_map_with_its_channels_as_bands(tags, key, expected):
    keys = [1, 1, 0, 3, 1024, 0, 1, 1, 1026, 34737, 4, 0, 3072, 0, 1, 32633]
    extra = [(code, "d", len(values), values) for code, values in tags.items()]
    extra += [(34735, "H", len(keys), keys), (34737, "s", 0, "UTM|"), (42113, "s", 0, "0")]
    tifffile.imwrite("v.tif", noise((6, 8, 3)), photometric="rgb", extratags=extra, metadata=None)
    values = noise((1, 5, 4, 4), "f4")
    store("o.tif", values, open_volume("v.tif"), channels=5, origin=(2, 3))
    with tifffile.TiffFile("o.tif") as file:
        (page,), found = file.pages, file.geotiff_metadata
        assert (found["ProjectedCSTypeGeoKey"], found["GTCitationGeoKey"]) == (32633, "UTM")
        assert np.ravel(found[key]).tolist() == expected and 42113 not in page.tags
        np.testing.assert_array_equal(page.asarray(), values[0])


def test_dimension_scales_are_cut_to_the_roi_and_other_formats_say_that_they_lose_them():
    scales = {"time": ([0, 6, 12], "hours since 2000-01-01"), "y": ([9, 7, 4, 0], "m"), "x": (range(6), "m")}
    with h5py.File("v.h5", "w") as file:
        array = file.create_dataset("a", data=SERIES[..., 0])
        for dim, (name, (values, units)) in zip(array.dims, scales.items(), strict=True):
            file.create_dataset(name, data=list(values)).attrs["units"] = units
            dim.attach_scale(file[name])
    volume = open_volume("v.h5", axes="TYX")
    store("o.h5", noise((3, 2, 2, 2)), volume, times=3, channels=2, origin=(1, 3))
    with h5py.File("o.h5") as file:
        found = [[scale[...].tolist() for scale in dim.values()] for dim in file["a"].dims]
        assert found == [[[0, 6, 12]], [], [[7, 4]], [[3, 4]]] and "since" in file["time"].attrs["units"]
    lost = [plan(out, ResultSpec((4, 6), "f4"), volume).lost_geometry() for out in ("o.h5", "o.npy", "o.tif")]
    assert lost == [None, None, "coordinates; an .h5 does"]


def test_even_coordinates_beside_a_zarr_array_are_its_spacing_and_origin():
    group = zarr.create_group("v.zarr")
    group.create_array("a", data=noise((3, 2)), dimension_names=["y", "x"])
    group.create_array("y", data=np.array([1.0, 1.5, 2]), attributes={"units": "mm"})
    group.create_array("x", data=np.array([10, 30]), attributes={"units": "um"})
    volume = open_volume("v.zarr")
    assert (*volume.spacing, *volume.offset) == pytest.approx((500, 20, 1000, 10))


def test_a_voxel_size_and_offset_are_repeated_under_their_own_names():
    with h5py.File("v.h5", "w") as file:
        file.create_dataset("raw", data=SERIES).attrs.update(resolution=[40, 4, 4], offset=[80, 8, 0])
    store("o.h5", noise((1, 1, 2, 2, 2)), open_volume("v.h5"), origin=ROI)
    with h5py.File("o.h5") as file:
        assert [file["raw"].attrs[key].tolist() for key in ("resolution", "offset")] == [
            [40, 4, 4],
            [120, 16, 16],
        ]
    attributes = {"voxel_size": [40, 4, 4], "offset": [0, 0, 0], "units": ["nm"] * 3}
    zarr.create_array("v.zarr", data=SERIES[0], attributes=attributes)
    for out in ("o.zarr", "o.nii"):
        store(out, noise((1, 1, 2, 2, 2)), open_volume("v.zarr"))
    assert attributes.items() <= zarr.open_array("o.zarr").attrs.asdict().items()
    assert nibabel.load("o.nii").header.get_zooms() == pytest.approx((4e-5, 4e-6, 4e-6))


@pytest.mark.parametrize("value", ["high", 300, [1, 2], [0, 1, 1], {"x": 1, "y": 1, "z": 1}, None])
def test_a_resolution_that_means_something_else_is_passed_over(value):
    zarr.create_array("v.zarr", data=SERIES[0], attributes={"resolution": value})
    assert open_volume("v.zarr").spacing is None


@pytest.mark.parametrize("dtype", ["u1", "f2"])
def test_plain_position_tags_move_with_a_roi(dtype):
    tags = [(286, "2I", 1, (5, 1)), (287, "2I", 1, (7, 1))]
    tifffile.imwrite("v.tif", noise((6, 8)), resolution=(100, 100), resolutionunit=3, extratags=tags)
    store("o.tif", noise((1, 1, 2, 2), dtype), open_volume("v.tif"), origin=(2, 3))
    with tifffile.TiffFile("o.tif") as file:
        assert [file.pages.first.tags.valueof(code) for code in (286, 287)] == [(503, 100), (351, 50)]
    assert open_volume("o.tif").offset == pytest.approx((70_200, 50_300))


def test_the_sform_tells_the_voxel_size_and_a_proxy_is_scaled(tmp_path):
    image = nibabel.Nifti1Image(np.ones((3, 3, 3), "i2"), np.diag([2, 3, 4, 1]))
    image.header["pixdim"][1:4] = 1
    image.header.set_slope_inter(0.25, 0)
    image.to_filename("v.nii")
    assert open_volume("v.nii").spacing == (2, 3, 4)
    assert (everything(open_volume(nibabel.load("v.nii").dataobj).staged(tmp_path)) == 0.25).all()


def test_a_monai_tensor_keeps_its_affine():
    tensor = pytest.importorskip("monai.data").MetaTensor(np.ones((1, 2, 2, 2)), np.diag([-2, 3, 4, 1]))
    store("o.nii", noise((1, 1, 2, 2, 2)), open_volume(tensor))
    np.testing.assert_array_equal(nibabel.load("o.nii").affine, tensor.affine)

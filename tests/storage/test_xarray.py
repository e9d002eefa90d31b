"""xarray is installed only for `make test-storage`."""

import subprocess
import sys

import numpy as np
import pytest
import xarray
import zarr

from gpujobs import InputError, Tiles, infer, label_objects
from gpujobs.loaders.volumes import open_volume
from tests.inference.lazy_arrays import LoggedStore, take_reads
from tests.inference.models import CPUS, box_filter, identity, noise
from tests.storage.server import SECRET, is_chunk

TILES = {"tiling": Tiles(halo=2, size=12, align=1), "threads": 1}
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def scan(shape=(20, 24, 40), dims=("z", "y", "x")):
    steps = {"z": 2.0, "y": 0.5, "x": 0.25}
    lengths = dict(zip(dims, shape, strict=True))
    coords = {
        a: (a, 10 + step * np.arange(lengths[a]), {"units": "um"}) for a, step in steps.items() if a in dims
    }
    return xarray.DataArray(noise(*shape), coords, dims, name="v")


def from_netcdf(**options):
    packing = {"dtype": "i2", "scale_factor": 0.001, "_FillValue": -9999, "chunksizes": (8, 8, 8)}
    scan().where(scan() < 3).to_netcdf("v.nc", engine="h5netcdf", encoding={"v": packing})
    return xarray.open_dataarray("v.nc", **options)


def from_classic_netcdf():
    scan().to_netcdf("v.nc", engine="scipy")
    return xarray.open_dataarray("v.nc")


def from_zarr(**options):
    scan().chunk(16).to_zarr("v.zarr")
    return xarray.open_zarr("v.zarr", **options).v


KINDS = {
    "numpy": scan,
    "dask": lambda: scan().chunk(9),
    "netcdf": from_netcdf,
    "netcdf with dask": lambda: from_netcdf(chunks=16),
    "classic netcdf": from_classic_netcdf,
    "zarr": lambda: from_zarr(chunks=None),
    "zarr with dask": from_zarr,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_sliced_and_transposed_array_gives_its_values_and_geometry(kind, capfd):
    array = KINDS[kind]()[3:, ::2].transpose("x", "z", "y")
    result = infer(array, identity, CPUS, out="out.zarr", **TILES)
    assert "copied" not in (said := capfd.readouterr().err) and "axes are XZY and not ZYX" in said
    np.testing.assert_array_equal(result, np.asarray(array, "f4"))
    out = open_volume("out.zarr")
    assert (out.axes, out.spacing, out.offset) == ("XZY", (0.25, 2, 1), (10, 16, 10))
    assert out.header.unit == "micrometer"


@pytest.mark.parametrize("on_cluster", [False, True])
@pytest.mark.parametrize("chunks", [None, {}])
def test_a_region_reads_only_nearby_chunks(chunks, on_cluster, request):
    (array := scan((16, 16, 400))).chunk(16).to_zarr("v.zarr")
    lazy = xarray.open_zarr(LoggedStore(zarr.storage.LocalStore("v.zarr", read_only=True)), chunks=chunks).v
    cluster = request.getfixturevalue("dask_cluster") if on_cluster else None
    if cluster:
        cluster.reset(0)
        cluster.add_worker(PYTHONPATH=":".join(sys.path))
    take_reads()
    where = {"cluster": cluster.address} if cluster else {"device_list": CPUS}
    result = infer(lazy, box_filter, roi=np.s_[:, :, :8], **where, **TILES)
    assert list(map(len, take_reads())) == [1, 2]
    np.testing.assert_allclose(result, box_filter(array.values[None, None])[0, 0, :, :, :8], atol=1e-6)


def test_the_geometry_and_dates_are_those_of_its_file():
    dates = np.datetime64("2020-01-01T06") + np.arange(3) * np.timedelta64(6, "h")
    array = scan((3, 8, 9), ("time", "y", "x")).assign_coords(time=dates)
    array.to_zarr("v.zarr")
    stored = open_volume("v.zarr", dataset="v")
    assert (stored.header.timing.step, stored.header.timing.unit) == (6, "hour")
    for volume in map(open_volume, (array, xarray.open_zarr("v.zarr"))):
        assert (volume.axes, volume.spacing, volume.offset) == ("TYX", stored.spacing, stored.offset)
        assert (volume.header.unit, volume.header.timing) == (stored.header.unit, stored.header.timing)


@pytest.mark.parametrize("dims", [("band", "y", "x"), ("time", "lat", "lon"), ("z", "y", "x")])
def test_names_that_say_no_more_than_the_rank_change_nothing(dims, capfd):
    assert open_volume(scan(dims=dims)).axes == "ZYX"
    assert open_volume(scan(dims=("y", "x", "channel")), axes="ZYX").axes == "ZYX"
    assert not capfd.readouterr().err


def test_a_dataset_needs_a_name_if_it_has_several_images():
    both = xarray.Dataset({"a": scan(), "b": scan() + 1})
    with pytest.raises(
        InputError, match=r"several arrays: index it, or give dataset=, with one of a \(20, 24"
    ):
        infer(both, identity, ["cpu"])
    np.testing.assert_array_equal(infer(both, identity, ["cpu"], dataset="b"), both.b)


def test_a_mask_goes_by_its_names_too():
    array = scan((16, 16, 16)).chunk(8)
    result = infer(array, identity, ["cpu"], mask=(array > 0).transpose("x", "y", "z"))
    np.testing.assert_array_equal(result, array.where(array > 0, 0))


def test_a_kept_run_sees_a_change_behind_the_same_graph():
    array = from_zarr()
    before = label_objects(array, ["cpu"], threshold=3, run_dir="run")[0]
    zarr.open_array("v.zarr/v")[0, 0, 0] = 9
    assert (before[0, 0, 0], label_objects(array, ["cpu"], threshold=3, run_dir="run")[0][0, 0, 0]) == (0, 1)


def test_a_dask_array_on_object_storage_is_read_by_the_workers(store, capfd):
    scan().chunk(16).to_zarr("v.zarr")
    options = {"endpoint_url": store.endpoint, "key": "dummy", "secret": SECRET}
    array = xarray.open_zarr(store.upload("v.zarr"), storage_options=options).v
    np.testing.assert_array_equal(infer(array, identity, CPUS, **TILES), scan())
    assert "copied" not in capfd.readouterr().err
    assert (
        sum(verb == "GET" and is_chunk(path) for verb, path in store.requests) == array.data.npartitions + 1
    )


def test_neither_library_is_imported_for_other_arrays():
    script = (
        "import sys, numpy, gpujobs; gpujobs.infer(numpy.ones((4, 4)), abs, ['cpu']); print(*sys.modules)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert "gpujobs" in modules.split() and not {"dask", "xarray"} & set(modules.split())

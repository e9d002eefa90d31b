import os
import pickle
import sys
import threading
from pathlib import Path
from types import ModuleType

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import zarr

from gpujobs import (
    InputError,
    JobError,
    Model,
    Tiles,
    Windows,
    find_peaks,
    infer,
    label_objects,
    multi_inference,
)
from gpujobs.inference.stages.base import VolumeRun
from gpujobs.loaders.volumes import open_volume
from gpujobs.loaders.volumes.on_demand import run
from gpujobs.loaders.volumes.on_demand.recipe import ChunkGrid
from gpujobs.loaders.volumes.on_demand.record import ChunkRecord
from tests.inference import models
from tests.inference.lazy_arrays import CHUNK, COUNT, SHAPE, LoggedStore, load_slice, logged, take_reads
from tests.inference.models import CPUS, box_filter, identity, noise, take_calls
from tests.loaders.volumes.samples import everything

VALUES = noise(*SHAPE)
TILES = {"tiling": Tiles(halo=2, size=12, align=1), "threads": 1}
KEPT = {"tiling": Windows(16), "run_dir": "run", "threads": 1}
COPIED = "all of it is copied"


def stored(store="v.zarr", values=VALUES, **options):
    return zarr.create_array(store, data=values, chunks=(CHUNK,) * 3, overwrite=True, **options)


def written(values=VALUES, **options):
    return h5py.File("v.h5", "w", **options).create_dataset("v", data=values, chunks=(CHUNK,) * 3)


def reopened():
    written().file.close()
    return h5py.File("v.h5")["v"]


def zipped():
    stored(store := zarr.storage.ZipStore("v.zip", mode="w"))
    store.close()
    return zarr.open_array(zarr.storage.ZipStore("v.zip"), mode="r")


def slices():
    np.save("v.npy", VALUES)
    load = dask.delayed(load_slice)
    return da.stack([da.from_delayed(load("v.npy", z), SHAPE[1:], VALUES.dtype) for z in range(SHAPE[0])])


def from_zarr():
    stored()
    return da.from_zarr("v.zarr")


def over_numpy():
    return da.from_array(VALUES, CHUNK)


SENT = {
    "from_zarr": from_zarr,
    "irregular": lambda: da.from_array(VALUES, ((3, 0, 29), (31, 1), 20)).map_blocks(lambda b: b * 2).T[::-1],
    "over h5py": lambda: da.from_array(reopened(), CHUNK, lock=True),
    "random": lambda: da.random.default_rng().random(SHAPE, chunks=20),
    "masked": lambda: da.ma.masked_greater(over_numpy(), 3).map_overlap(identity, 1, boundary="none"),
    "h5py for writing": lambda: written(libver="latest"),
    "zip": zipped,
}
HELD = {
    "a lock": lambda: da.from_array(reopened(), CHUNK, lock=threading.Lock()),
    "h5py in memory": lambda: written(driver="core", backing_store=False),
    "zip for writing": lambda: stored(zarr.storage.ZipStore("v.zip", mode="w")),
    "fsspec's memory": lambda: stored(f"memory://{Path.cwd().name}", VALUES * (np.arange(48) < 8)),
}


def whole(array):
    return array.compute() if isinstance(array, da.Array) else array[...]


@pytest.mark.parametrize("kind", SENT | HELD)
def test_the_result_is_that_of_the_array_in_memory(kind, capfd):
    array = (SENT | HELD)[kind]()
    result = infer(array, identity, CPUS, **TILES)
    assert (COPIED in capfd.readouterr().err) == (kind in HELD)
    np.testing.assert_array_equal(result, np.ma.filled(whole(array), np.nan).astype("f4"))


@pytest.mark.parametrize("on_cluster", [False, True])
@pytest.mark.parametrize("kind", ["dask", "zarr in memory"])
def test_a_region_reads_only_nearby_chunks_and_the_caller_one(kind, on_cluster, request):
    values = noise(16, 16, 400)
    array = (
        logged(da.from_array(values, 16))
        if kind == "dask"
        else stored(LoggedStore(zarr.storage.MemoryStore()), values)
    )
    where = (
        {"cluster": request.getfixturevalue("dask_cluster").address} if on_cluster else {"device_list": CPUS}
    )
    take_reads()
    result = infer(array, box_filter, roi=np.s_[:, :, :8], run_dir="run", **where, **TILES)
    own, others = take_reads()
    # The region's chunk, and the middle one, on which the workers are tried.
    assert (len(own), len(others), len(set(others))) == (1, 2, 2)
    np.testing.assert_allclose(result, box_filter(values[None, None])[0, 0, :, :, :8], atol=1e-6)
    assert not list(Path("run").glob(".gpujobs-*"))


def test_a_task_that_many_chunks_need_runs_once():
    stack = slices()
    array = (stack - stack.mean()).rechunk(CHUNK).map_overlap(lambda b: np.roll(b, 1, 0), 1, boundary=0)
    result = infer(array, Model(box_filter, normalize="zscore"), CPUS, **TILES)
    own, others = take_reads()
    assert len(own) == 1 and sorted(map(int, others)) == list(range(SHAPE[0]))
    expected = infer(np.asarray(array), Model(box_filter, normalize="zscore"), CPUS, **TILES)
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_chain_of_tasks_may_be_longer_than_the_stack():
    array = da.ones((400, 2), chunks=(1, 2)).cumsum(axis=0)
    np.testing.assert_array_equal(infer(array, identity, ["cpu"]), np.ones((400, 2)).cumsum(axis=0))


def test_a_shared_open_file_is_opened_by_each_worker(capfd):
    reopened().file.close()
    file = dask.delayed(h5py.File)("v.h5")
    array = da.stack([da.from_delayed(file["v"][z], SHAPE[1:], "f4") for z in range(SHAPE[0])])
    np.testing.assert_array_equal(infer(array, identity, CPUS, **TILES), VALUES)
    assert COPIED not in capfd.readouterr().err


def unseeded(block, block_id=None, *, only=None):
    return block + (np.random.default_rng().random(dtype="f4") if only in (None, block_id) else 0)


@pytest.mark.parametrize("only", [None, (0, 0, 0)])
def test_blocks_agree_about_a_graph_that_gives_other_values_each_time(only):
    array = da.zeros(SHAPE, chunks=CHUNK, dtype="f4").map_blocks(unseeded, only=only, dtype="f4")
    result = infer(array, identity, CPUS, **TILES)
    assert result[0, 0, 0] > 0
    assert not np.ptp(result.reshape(2, CHUNK, 2, CHUNK, 3, CHUNK), axis=(1, 3, 5)).any()


def test_what_only_the_caller_has_is_computed_there(monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "settings", ModuleType("settings"))
    array = over_numpy().map_blocks(lambda block: block + ("settings" in sys.modules))
    np.testing.assert_array_equal(infer(array, identity, ["cpu"], **TILES), VALUES + 1)
    assert "other values than this process" in capfd.readouterr().err


def test_a_file_that_was_replaced_is_read_as_it_was_opened():
    arrays = zipped(), reopened()
    for name in ("v.zip", "v.h5"):
        Path("new").write_bytes(b"")
        os.replace("new", name)
    for array in arrays:
        np.testing.assert_array_equal(infer(array, identity, ["cpu"], **TILES), VALUES)


def test_the_default_client_gets_no_task_but_holds_what_is_persisted(dask_cluster):
    from distributed import Client, wait

    with Client(dask_cluster.address) as client:
        result = infer(logged(over_numpy()), identity, ["cpu"], **TILES)
        assert sum(map(len, take_reads())) == COUNT + 1  # the cluster's workers are in another folder
        wait(persisted := over_numpy().persist())
        np.testing.assert_array_equal(infer(persisted + 1, identity, cluster=client, **TILES), result + 1)


def test_jobs_carry_no_data_and_credentials_lie_only_in_a_private_folder(monkeypatch):
    seen, save = [], VolumeRun.save

    def holding_the_key():
        return [
            path for path in Path("run").rglob("*") if path.is_file() and b"open sesame" in path.read_bytes()
        ]

    def look(self):
        seen.append(
            (
                len(pickle.dumps(self.staged)),
                [path.parents[1].stat().st_mode & 0o777 for path in holding_the_key()],
            )
        )
        save(self)

    monkeypatch.setattr(VolumeRun, "save", look)
    infer(over_numpy().map_blocks(lambda block, key: block, key="open sesame"), identity, ["cpu"], **KEPT)
    assert seen and all(sent < 1500 and modes == [0o700] for sent, modes in seen) and not holding_the_key()


def test_masks_positions_and_objects_take_lazy_arrays():
    lazy, points = from_zarr(), np.array([[0, 0, 0], [20, 17, 40]])
    for call in (
        lambda v: infer(v, box_filter, CPUS, mask=v > 1, run_dir="run", **TILES),
        lambda v: multi_inference(v, points, identity, CPUS, patch=5)[0],
        lambda v: label_objects(v > 1, CPUS, intensity=v, block=20, run_dir="objects")[1],
        lambda v: find_peaks(v, CPUS, threshold=2, block=20),
        lambda v: infer(v, Model(lambda x: (x > 3).astype(int), instances=True), CPUS),
    ):
        np.testing.assert_array_equal(call(lazy), call(VALUES))


def test_a_kept_run_is_reused_only_while_its_chunks_have_their_values(capfd):
    def again(values=None):
        stored(values=VALUES if values is None else values)
        result = infer(da.from_zarr("v.zarr"), models.logged, ["cpu"], roi=np.s_[:4], **KEPT)
        return result, take_calls(), capfd.readouterr().err

    first, calls, said = again()
    assert "only its values can tell" in said
    same, few, said = again()
    assert few < 3 < calls and "finished already" in said
    np.testing.assert_array_equal(same, first)
    changed = VALUES.copy()
    changed[1, 30, 47] += 1
    result, _, said = again(changed)
    assert "other values than in the earlier run" in said
    np.testing.assert_array_equal(
        result, infer(changed, models.by_place, ["cpu"], roi=np.s_[:4], tiling=Windows(16))
    )


@pytest.mark.parametrize("kind", ["delayed", "a lock"])
def test_an_interrupted_run_continues_with_a_new_graph_of_the_same_values(kind, capfd):
    make = slices if kind == "delayed" else lambda: da.from_array(VALUES, CHUNK, lock=threading.Lock())
    Path("trap").write_text("40 raise")
    with pytest.raises(JobError, match="tripped"):
        infer(make(), models.logged, ["cpu"], **KEPT | {"tiling": Windows(8)})
    Path("trap").unlink()
    take_reads()
    result = infer(make(), models.logged, CPUS, **KEPT | {"tiling": Windows(8)})
    assert "other values" not in capfd.readouterr().err
    assert len(take_reads()[1]) == (SHAPE[0] if kind == "delayed" else 0)
    np.testing.assert_array_equal(result, infer(VALUES, models.by_place, CPUS, tiling=Windows(8), threads=1))


def test_a_damaged_record_is_not_believed_and_a_newer_one_is_refused():
    path, layout = Path("chunks-0.bin"), (ChunkGrid.regular(SHAPE, (CHUNK,) * 3), VALUES.dtype)
    record = ChunkRecord.new(path, *layout)
    assert record.accepts(3, VALUES) and record.accepts(3, VALUES) and not record.accepts(3, -VALUES)
    assert ChunkRecord.found(path, *layout) == record and record.numbers() == [3]
    assert ChunkRecord.found(path, layout[0], np.dtype("i4")) is None
    path.write_bytes(path.read_bytes()[:-16])
    assert ChunkRecord.found(path, *layout) is None
    path.write_bytes(b"%016d" % 2)
    with pytest.raises(InputError, match="newer gpujobs"):
        ChunkRecord.found(path, *layout)


def test_a_search_starts_afresh_after_an_open_dataset_was_written_to(capfd):
    array = written()
    counts = [len(find_peaks(array, ["cpu"], threshold=3, run_dir="run")) for _ in range(2)]
    assert "finished already" in capfd.readouterr().err
    array[0, 0, 0] = 9
    assert [len(find_peaks(array, ["cpu"], threshold=3, run_dir="run")) - 1] * 2 == counts


def test_chunks_are_dropped_where_the_disk_is_short_and_must_then_repeat(monkeypatch):
    free = 4 * 5 * CHUNK**3 * 4
    monkeypatch.setattr(run, "DISK_SHARE", run.DISK_SHARE * free / run.shutil.disk_usage(".").free)
    model = Model(box_filter, normalize="zscore")
    result = infer(logged(over_numpy()), model, ["cpu"], out="a.npy", **TILES)
    assert len(take_reads()[1]) > COUNT
    np.testing.assert_array_equal(result, infer(VALUES, model, ["cpu"], **TILES))
    with pytest.raises(InputError, match=r"chunk at \(0, 0, 0\) gave other values"):
        infer(
            over_numpy().map_blocks(unseeded, only=(0, 0, 0), dtype="f4"),
            model,
            ["cpu"],
            out="b.npy",
            **TILES,
        )


def broken(block, block_id=None):
    return block[1:] if block_id == (0, 0, 0) else block


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda v: v[v[:, 0, 0] > 0], InputError, "compute_chunk_sizes"),
        (lambda v: v.map_blocks(broken, dtype="f4"), InputError, r"\(0, 0, 0\) has the shape \(15, 16, 16\)"),
        (
            lambda v: v.map_blocks(np.negative, dtype="i2"),
            InputError,
            "holds float32, and the array says int16",
        ),
        (lambda v: v.map_blocks(lambda block: 1 / 0, dtype="f4"), ZeroDivisionError, "division"),
    ],
)
def test_a_faulty_graph_is_an_error(make, error, text):
    with pytest.raises(error, match=text):
        infer(make(over_numpy()), identity, ["cpu"], **TILES)


def test_axes_and_scale_are_those_of_the_same_array_in_a_file():
    axes = [
        {"name": "c", "type": "channel"},
        *({"name": a, "type": "space", "unit": "micrometer"} for a in "yx"),
    ]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 0.5, 0.25]}]}
    opened = []
    for store in ("v.zarr", zarr.storage.MemoryStore()):
        image = zarr.open_group(
            store, attributes={"ome": {"multiscales": [{"axes": axes, "datasets": [level]}]}}
        )
        opened.append(open_volume(image.create_array("0", data=VALUES)))
    (dataset := written()).attrs.update(axes="CYX", element_size_um=[0.5, 0.25])
    for volume in (*opened, open_volume(dataset)):
        assert (volume.axes, volume.spacing, volume.header.unit) == ("CYX", (0.5, 0.25), "micrometer")
        np.testing.assert_array_equal(everything(volume), VALUES)


@pytest.mark.parametrize(
    ("names", "shape", "axes"),
    [
        ("y x channel", (4, 5, 3), "YXC"),
        ("y x channel", (4, 5, 1), "YXC"),
        ("time z y x", (2, 3, 4, 5), "TZYX"),
        ("time z y x", (1, 3, 4, 5), "CZYX"),
        ("channel y x", (1, 4, 5), "ZYX"),
        ("band y x", (3, 4, 5), "ZYX"),
        ("time band y x", (2, 3, 4, 5), "CZYX"),
        ("t c z y x", (1, 1, 3, 4, 5), "TCZYX"),
    ],
)
def test_names_of_axes_count_only_where_the_rank_would_be_wrong(names, shape, axes):
    assert open_volume(zarr.create_array({}, data=noise(*shape), dimension_names=names.split())).axes == axes

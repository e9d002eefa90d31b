"""A result in object storage is the one that a disk gets, and is there only when it is whole."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import dask.array
import nibabel
import numpy as np
import pytest
import zarr
from scipy import ndimage

from gpujobs import InputError, Model, Points, Tiles, Windows, find_peaks, infer, label_objects, map_batches
from gpujobs.inference.stages import result_files
from gpujobs.loaders.volumes import zarr_url_writer
from tests.dask_cluster import DaskCluster
from tests.storage.server import SECRET
from tests.storage.volumes import CPUS, TILES, command, noise, saved, smooth
from tests.support import ROOT, wait_until

RECORD = {".o.zarr.gpujobs/manifest.json", ".o.zarr.gpujobs/owner"}
WINDOWS = {"tiling": Windows(24), "threads": 1}


def files_of(folder):
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def smoothed(values):
    return smooth(values[None, None])[0, 0]


def pieces_written(store):
    return [path for method, path in store.requests if method == "PUT" and "_" in path.rpartition("/")[2]]


def deny(store, method, part):
    def failure(path):
        return part in path and (method, path) in store.requests[-200:] and "403 Forbidden"

    store.failure = failure


@pytest.fixture(autouse=True)
def several_cells(monkeypatch):
    monkeypatch.setattr(zarr_url_writer, "_CELL_BYTES", 1 << 20)


@pytest.mark.parametrize(
    "name, stored, options",
    [
        ("o.zarr", {}, {"tiling": Tiles(size=40, halo=1)}),
        ("o.ome.zarr", {"zarr_format": 2}, {"tiling": Windows(48, 0.25), "roi": np.s_[3:, :, 20:]}),
        (
            "o.ome.zarr",
            {"shards": (32,) * 3},
            {"mask": np.tri(100, dtype=bool) & np.tri(100, 100, -70, bool)[..., None]},
        ),
    ],
)
def test_every_object_is_the_file_that_a_disk_gets(store, name, stored, options):
    def model(x):
        return np.concatenate([smooth(x), -x], axis=1)

    saved(noise(100), **stored)
    expected = infer("v.zarr", model, CPUS, out=name, threads=1, **options)
    result = infer("v.zarr", model, ["cpu"] * 3, out=store.url(name), threads=1, **options)
    assert store.objects(f"{name}/") == files_of(name)
    assert store.keys(".") == {f".{name}.gpujobs/{each}" for each in ("manifest.json", "owner")}
    assert result.metadata == expected.metadata and result.read_only
    np.testing.assert_array_equal(result[...], expected[...])
    assert sorted(os.listdir()) == [name, "v.zarr"]


@pytest.mark.parametrize(
    ("name", "stored", "axes"),
    [
        ("o.zarr", {}, "TYX"),
        ("o.ome.zarr", {"zarr_format": 2}, "ZYX"),
        ("o.zarr", {"shards": (32,) * 3}, "CYX"),
    ],
)
def test_the_preview_is_the_one_that_a_disk_gets(store, name, stored, axes):
    saved(noise(70), **stored)
    for out, run_dir in ((name, "disk"), (store.url(name), "store")):
        infer("v.zarr", lambda x: np.concatenate([x, 1 - x], 1), CPUS, axes=axes, out=out, run_dir=run_dir)
    assert Path("store/preview.png").read_bytes() == Path("disk/preview.png").read_bytes()


def test_each_output_of_a_time_series_gets_a_store(store):
    values = noise(12).reshape(3, 24, 24)
    results = infer(values, lambda x: {"a": x, "b": x > 0.5}, CPUS, axes="TYX", out=store.url("d/o.zarr"))
    np.testing.assert_array_equal(results["a"][...], values)
    np.testing.assert_array_equal(zarr.open_array(store.url("d/o_b.zarr"), mode="r")[...], values > 0.5)


def test_a_finished_result_is_reused_from_any_folder_until_it_is_changed(store, capfd, monkeypatch):
    def run():
        np.testing.assert_allclose(
            infer(url, smooth, CPUS, out=store.url("o.zarr"))[...], expected, atol=1e-6
        )
        return capfd.readouterr().err

    url, expected = store.upload(saved(noise())), smoothed(noise())
    run()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "finished already" in run()
    for removed in ("o.zarr/c/0/0/0", "o.zarr/"):
        store.remove(removed)
        assert "finished already" not in run()


@pytest.mark.parametrize(
    "method, part, is_older_whole",
    [("PUT", "/1.1.1/", True), ("PUT", "o.zarr/c/1/1/1", False), ("PUT", "/o.zarr/zarr.json", False)],
)
def test_a_failed_run_leaves_the_older_result_or_none_and_is_continued(store, method, part, is_older_whole):
    out, values = store.url("o.zarr"), noise(96)
    infer(older := noise(130), lambda x: x, CPUS, out=out)
    deny(store, method, part)
    store.requests.clear()
    with pytest.raises(InputError, match=r"o\.zarr can't be written"):
        infer(values, smooth, CPUS, tiling=TILES, out=out)
    store.failure, written = lambda path: None, len(pieces_written(store))
    if is_older_whole:
        np.testing.assert_array_equal(zarr.open_array(out, mode="r")[...], older)
    else:
        assert store.keys("o.zarr/UNFINISHED")
        with pytest.raises(FileNotFoundError):
            zarr.open(out, mode="r")
    store.requests.clear()
    infer(values, smooth, CPUS, tiling=TILES, out=out)
    assert len(pieces_written(store)) <= (27 - written + 6 if is_older_whole else 0)
    infer(values, smooth, CPUS, tiling=TILES, out="o.zarr")
    assert store.objects("o.zarr/") == files_of("o.zarr") and store.keys(".") == RECORD


@pytest.mark.parametrize("part", ["o.zarr/c/1/1/1", "/o.zarr/zarr.json"])
@pytest.mark.parametrize("removed", ["o.zarr/", "pieces"])
def test_unfinished_work_that_was_removed_is_never_taken_for_zeros(store, monkeypatch, part, removed):
    monkeypatch.setattr(result_files, "SYNC_INTERVAL", 0)
    out, values = store.url("o.zarr"), noise(96)
    deny(store, "PUT", part)
    with pytest.raises(InputError):
        infer(values, smooth, CPUS, tiling=TILES, out=out)
    store.failure = lambda path: None
    manifest = json.loads(store.objects(".o.zarr.gpujobs/manifest.json")[""])
    assert manifest["assembled"][0] > 0
    store.remove(f".o.zarr.gpujobs/{manifest['token']}/" if removed == "pieces" else removed)
    np.testing.assert_allclose(
        infer(values, smooth, CPUS, tiling=TILES, out=out)[...], smoothed(values), atol=1e-6
    )


def test_replies_that_fail_once_change_nothing(store):
    out, seen = store.url("o.zarr"), set()
    store.failure = lambda path: path not in seen and (seen.add(path) or "503 Slow Down")
    np.testing.assert_array_equal(infer(noise(), lambda x: x, CPUS, out=out)[...], noise())


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_command_that_was_stopped_ends_with_another_log_folder(store, stop):
    url, out = store.upload(saved(noise(96))), store.url("o.zarr")
    words = ["infer", url, "--window", "32", "--threads", "1"]
    store.delay = 0.05
    first = subprocess.Popen([sys.executable, "-m", "gpujobs", *words, "-o", out, "--devices", "cpu"])
    wait_until(lambda: len(pieces_written(store)) > 5)
    first.send_signal(stop)
    assert first.wait() and not store.keys("o.zarr/")
    store.delay = 0
    record = json.loads(store.objects(".o.zarr.gpujobs/manifest.json")[""])
    assert stop == signal.SIGKILL or record["synced"] > 0
    shutil.rmtree("log")
    second = command(*words, "-o", out)
    assert second.stdout == f"{out}\n"
    assert record["token"].encode() in store.objects(".o.zarr.gpujobs/manifest.json")[""]
    command(*words, "-o", "o.zarr")
    assert store.objects("o.zarr/") == files_of("o.zarr") and store.keys(".") == RECORD
    assert not [
        data for data in (*store.objects().values(), *files_of(".").values()) if SECRET.encode() in data
    ]
    assert subprocess.run([sys.executable, "-m", "gpujobs", "report", "log"]).returncode == 0


def test_a_later_run_takes_over_and_the_earlier_one_spoils_nothing(store):
    def start_another(path):
        if "/1.1.1/" in path:
            store.failure = lambda path: None
            later.append(command("infer", "v.zarr", "-o", out))

    out, later, _ = store.url("o.zarr"), [], saved(noise())
    store.failure = start_another
    with pytest.raises(InputError, match="another gpujobs run has taken over"):
        infer(noise(96), smooth, ["cpu"], tiling=TILES, out=out)
    assert later[0].returncode == 0
    command("infer", "v.zarr", "-o", "o.zarr")
    assert store.objects("o.zarr/") == files_of("o.zarr")


def test_a_clusters_workers_exchange_their_seams_through_the_store(store, tmp_path_factory):
    url, model = store.upload(saved(noise(64))), Model("blobs", normalize="zscore")
    variables = {
        name: value for name, value in os.environ.items() if name.startswith(("AWS", "FSSPEC", "NO_PROXY"))
    }
    folders = os.pathsep.join([str(ROOT), *map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep))])
    with DaskCluster(tmp_path_factory.mktemp("dask"), PYTHONPATH=folders, **variables) as cluster:
        cluster.reset(2)
        infer(url, model, cluster=cluster.address, out=store.url("o.zarr"), run_dir="run", **WINDOWS)
    infer("v.zarr", model, CPUS, out="o.zarr", **WINDOWS)
    assert [path for method, path in store.requests if method == "GET" and "-seam" in path]
    assert store.objects("o.zarr/") == files_of("o.zarr") and store.keys(".") == RECORD


def test_tables_labels_and_single_files_are_uploaded(store):
    values = ndimage.gaussian_filter(noise(), 1)
    saved(values)
    for place in (store.url, str):
        labels, _ = label_objects(values, CPUS, threshold=0.55, out=place("l.ome.zarr"), table=place("l.csv"))
        np.testing.assert_array_equal(labels[...], ndimage.label(values > 0.55)[0])
        find_peaks(values, CPUS, threshold=0.55, table=place("p.parquet"))
        scan = infer(values, smooth, CPUS, out=place("o.nii.gz"), table=place("o.csv"), threshold=0.53)
        np.testing.assert_allclose(scan[...], smoothed(values), atol=1e-6)
        infer(values, smooth, CPUS, out=place("s.zarr"), table=place("s.csv"), threshold=0.53)
        infer(values, smooth, CPUS, out=place("d.mhd"))
        infer(values, lambda x: x[:, :, 0, 0, 0], CPUS, tiling=Points([[1, 2, 3]], 1), out=place("at.csv"))
    on_disk = {name: data for name, data in files_of(".").items() if not name.startswith("v.zarr")}
    assert {name: data for name, data in store.objects().items() if not name.startswith(".s.zarr")} == on_disk
    np.testing.assert_array_equal(nibabel.load("o.nii.gz").dataobj, scan)


def test_an_upload_that_failed_costs_no_work(store):
    saved(noise())
    deny(store, "PUT", "/o.npy")
    words = ["infer", "v.zarr", "-o", out := store.url("o.npy")]
    assert "o.npy can't be written" in command(*words).stderr
    store.failure = lambda path: None
    again = command(*words)
    assert "finished already" in again.stderr and again.stdout == f"{out}\n"
    np.testing.assert_array_equal(
        np.load(io.BytesIO(store.objects("o.npy")[""])), infer("v.zarr", "blobs", CPUS)
    )


def test_several_volumes_go_into_a_folder_of_the_store(store):
    urls = [store.upload(saved(noise() + n, f"v{n}.zarr")) for n in range(2)]
    words = ["infer", *urls, "-o", store.url("results/"), "--table", store.url("t.csv"), "--threshold", "0.2"]
    keys = store.keys()
    assert command(*words, "--dry-run").returncode == 0 and store.keys() == keys
    done = command(*words)
    assert done.returncode == 0 and done.stdout.splitlines()[-1] == store.url("t.csv")
    for n in range(2):
        result = zarr.open_array(store.url(f"results/v{n}.zarr"), mode="r")
        np.testing.assert_array_equal(result[...], infer(f"v{n}.zarr", "blobs", CPUS))
    assert {line.split(",")[0] for line in store.objects("t.csv")[""].decode().split()} == {"image", *urls}


def test_what_cannot_be_a_result_is_refused_before_any_work(store):
    url = store.upload(saved(noise()))
    store.client.put_object(Bucket=store.bucket, Key="notes.zarr/thesis.txt", Body=b"mine")
    before = store.objects()
    for out, cause in [
        (url, "would overwrite an input"),
        (f"{url}/inner.zarr", "would overwrite an input"),
        (store.url("notes.zarr"), "not an earlier result"),
        (store.url("o[1].zarr"), "a result's URL can't"),
        (store.url("o.unknown"), "can't tell a format"),
        (store.on_the_web(store.url("o.zarr")), "a result's URL is s3"),
        ("s3://no-such-bucket/o.zarr", "can't be written.*bucket"),
        ("s3://no-such-bucket/o.npy", "can't be written.*bucket"),
    ]:
        with pytest.raises(InputError, match=cause):
            infer(url, lambda x: 1 / 0, CPUS, out=out)
    assert store.objects() == before


@pytest.mark.parametrize("mask", [None, np.ones((96,) * 3)], ids=["dense", "masked"])
def test_one_missing_piece_is_noticed(store, mask):
    out, values = store.url("o.zarr"), noise(96)
    deny(store, "PUT", "UNFINISHED")
    with pytest.raises(InputError):
        infer(values, smooth, CPUS, tiling=TILES, out=out, mask=mask)
    store.failure = lambda path: None
    store.remove(next(key for key in store.keys(".") if "/1.1.1/" in key))
    result = infer(values, smooth, CPUS, tiling=TILES, out=out, mask=mask)
    np.testing.assert_allclose(result[...], smoothed(values), atol=1e-6)


def test_a_piece_that_goes_during_the_run_is_an_error(store):
    def remove_one(path):
        if path.endswith("UNFINISHED") and ("PUT", path) in store.requests:
            store.failure = lambda path: None
            store.remove(next(key for key in store.keys(".") if "/1.1.1/" in key))

    store.failure = remove_one
    with pytest.raises(InputError, match="was removed; start over"):
        infer(noise(96), smooth, CPUS, tiling=TILES, out=store.url("o.zarr"))


def test_no_result_replaces_an_input_or_another_result(store):
    def two(x):
        return x[:, :, 0, 0, 0], x[:, :, 1, 1, 1]

    url = store.upload(saved(noise(), "scan_0.zarr"))
    before = store.objects("scan_0.zarr")
    with pytest.raises(InputError, match="would overwrite an input"):
        infer(url, two, CPUS, tiling=Points([[5, 5, 5]], 3), out=store.url("scan.zarr"))
    for call in (infer, partial(label_objects, threshold=1)):
        with pytest.raises(InputError, match="would overwrite an input"):
            call(dask.array.from_zarr(url) + 1, device_list=CPUS, out=url)
    out = store.url("o.zarr")
    assert command("infer", url, "-o", out, "--labels", out, "--threshold", "1").returncode == 2
    assert store.objects("scan_0.zarr") == before
    lazy = dask.array.from_zarr(url)
    store.remove("scan_0.zarr")
    with pytest.raises(InputError, match="was removed after it was opened"):
        infer(lazy, smooth, CPUS)


def test_without_a_run_directory_a_result_that_cannot_be_uploaded_is_kept(store):
    deny(store, "PUT", "/l.zarr/c/")
    with pytest.raises(InputError, match="the result is kept in") as caught:
        label_objects(noise(), CPUS, threshold=0.9, out=store.url("l.zarr"))
    kept = zarr.open_array(f"{str(caught.value).split()[-1]}/l.zarr")
    np.testing.assert_array_equal(kept[...], ndimage.label(noise() > 0.9)[0])


def test_rows_go_to_a_url_with_the_list_of_those_that_failed(store):
    def inverse(batch):
        return [1 / n for n in batch]

    out = store.url("rows/o.jsonl")
    assert map_batches(inverse, [0, 2], CPUS, out=out, on_error="collect") == out
    assert store.keys() == {"rows/o.jsonl", "rows/o.jsonl.errors.jsonl"}
    map_batches(inverse, [4, 2], CPUS, out=out)
    map_batches(inverse, [4, 2], CPUS, out="o.jsonl")
    assert store.objects() == {"rows/o.jsonl": Path("o.jsonl").read_bytes()}
    assert map_batches(inverse, [4, 2], CPUS, out=store.url("o.npy")).tolist() == [0.25, 0.5]
    np.save("x.npy", noise(4))
    Path("m.py").write_text("def make():\n    return lambda x: -x\n")
    done = command("map", "x.npy", "--model", "m.py:make", "-o", out := store.url("x.npy"))
    assert done.stdout == f"{out}\n", done.stderr
    np.testing.assert_array_equal(np.load(io.BytesIO(store.objects("x.npy")[""])), -noise(4))

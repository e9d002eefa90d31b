"""A Zarr store behind a URL gives what it gives from a disk."""

from pathlib import Path

import numpy as np
import pytest
import zarr
from scipy import ndimage

from gpujobs import InputError, Model, infer, label_objects, multi_inference
from gpujobs.loaders.volumes import open_volume
from gpujobs.loaders.volumes.zarr_remote import RemoteZarrArray
from tests.storage.server import SECRET, is_chunk
from tests.storage.volumes import CPUS, TILES, command, noise, saved, smooth


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {}, {"shards": (32,) * 3}], ids=str)
def test_s3_the_web_and_an_open_array_equal_the_disk(store, options):
    values = noise()
    values[:32, :32, :32] = 0  # which is stored as no object
    url = store.upload(saved(values, **options))
    expected = infer("v.zarr", smooth, CPUS, tiling=TILES)
    np.testing.assert_allclose(expected, smooth(values[None, None])[0, 0], atol=1e-6)
    for source in (url + "/", store.on_the_web(url), zarr.open_array(url, mode="r")):
        assert isinstance(open_volume(source).source, RemoteZarrArray)
        np.testing.assert_array_equal(infer(source, smooth, CPUS, tiling=TILES), expected)


@pytest.mark.parametrize("version", [2, 3])
def test_an_ome_image_keeps_its_axes_and_scale_through_the_commands(store, version):
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [2.0, 0.5, 0.5]}]}
    image = {"multiscales": [{"axes": axes, "datasets": [level]}]}
    zarr.create_group(
        "cells.ome.zarr", zarr_format=version, attributes=image if version == 2 else {"ome": image}
    )
    saved(noise(), "cells.ome.zarr/0", zarr_format=version)
    url = store.upload("cells.ome.zarr")
    for source in (url, f"{url}/0", store.on_the_web(url), zarr.open_group(url, mode="r")["0"]):
        assert open_volume(source).spacing == (2.0, 0.5, 0.5)
    results = [command("infer", source).stdout.strip() for source in (url, "cells.ome.zarr")]
    remote, local = map(open_volume, results)
    assert remote.header == local.header and remote.spacing == (2.0, 0.5, 0.5)
    np.testing.assert_array_equal(*(each.read((slice(0, 48),) * 3) for each in (remote, local)))
    for source, table in ((url, "remote.csv"), ("cells.ome.zarr", "local.csv")):
        assert command("objects", source, "--threshold", "0.99", "--table", table).returncode == 0
    assert Path("remote.csv").read_text() == Path("local.csv").read_text()
    assert not [path for path in Path().rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("start, chunks", [(40, 1), (32, 8)])
def test_a_region_fetches_only_its_own_chunks_and_those_of_its_halo(store, start, chunks):
    url, roi = store.upload(saved(values := noise(192), chunks=32)), (slice(start, start + 16),) * 3
    result = infer(zarr.open_array(url, mode="r"), smooth, CPUS, roi=roi, run_dir="run")
    np.testing.assert_allclose(result, smooth(values[None, None])[0, 0][roi], atol=1e-6)
    assert len(set(store.chunk_requests())) == chunks and len(store.chunk_requests()) <= 10
    assert {method for method, path in store.requests if is_chunk(path)} == {"GET"}


@pytest.mark.parametrize("options", [{}, {"shards": (48,) * 3}], ids=str)
def test_a_worker_asks_for_nothing_twice(store, options):
    url = store.upload(saved(noise(96), **options))
    source = open_volume(url).source
    for box in (np.s_[0:50, 3:96, 0:96], np.s_[40:96, 0:96:7, 0:96], np.s_[0:96, 0:96, 0:96]):
        np.testing.assert_array_equal(source.read(box), noise(96)[box])
    assert len(store.chunk_requests()) == 216 + 8 * bool(options)  # and each shard's index


def test_positions_and_a_mask_may_be_urls_too(store):
    Path("tables").mkdir()
    Path("tables/p.csv").write_text("z,y,x\n" + "".join(f"{n},{90 - n},{n % 7}\n" for n in range(0, 90, 3)))
    url, table = store.upload(saved(values := noise(96))), store.upload("tables") + "/p.csv"
    rows, voxels = multi_inference(url, table, lambda x: x[:, :, 1, 1, 1], CPUS, patch=3)
    np.testing.assert_array_equal(rows[:, 0], values[*voxels.T])
    mask = store.upload(saved(values > 0.5, "m.zarr"))
    np.testing.assert_array_equal(infer(url, lambda x: x, CPUS, mask=mask), values * (values > 0.5))


def test_work_is_reused_until_a_chunk_changes(store, capfd):
    def run():
        return infer(url, smooth, CPUS, tiling=TILES, out="out.npy", run_dir="run")[...].copy()

    url = store.upload(saved(values := noise()))
    first, _ = run(), capfd.readouterr()
    assert np.array_equal(run(), first) and "finished already" in capfd.readouterr().err
    values[40, 40, 40] = 27
    store.upload(saved(values))
    np.testing.assert_allclose(run(), smooth(values[None, None])[0, 0], atol=1e-6)
    assert "starting afresh" in capfd.readouterr().err
    url = store.on_the_web(url)
    run()
    assert capfd.readouterr().err.count("can't be listed") == 1


def test_a_store_that_changes_during_the_run_is_an_error(store):
    url = store.upload(saved(noise(96), chunks=32))

    def rewrite(path):
        if path.endswith("/2/2/2") and (asked.append(path) or len(asked)) == 2:  # the first is for the trial
            store.failure = lambda path: None
            store.upload(saved(-noise(96), chunks=32))

    asked, store.failure = [], rewrite
    with pytest.raises(InputError, match="changed while it was being read"):
        infer(url, smooth, ["cpu"], tiling=TILES, out="out.npy")
    assert not Path("out.npy").exists()


def test_a_reply_that_fails_once_is_asked_for_again(store):
    url, seen = store.upload(saved(values := noise())), set()
    store.failure = lambda path: is_chunk(path) and path not in seen and (seen.add(path) or "503 Slow Down")
    labels, _ = label_objects(url, CPUS, threshold=0.99)
    np.testing.assert_array_equal(labels, ndimage.label(values > 0.99)[0])


@pytest.mark.parametrize("web", [False, True])
def test_a_chunk_that_is_denied_is_never_taken_for_empty_and_the_run_continues(store, web, capfd):
    url = store.upload(saved(values := noise(96), chunks=32))
    url = store.on_the_web(url) if web else url
    options = {"tiling": TILES, "out": "out.npy", "run_dir": "run"}
    store.failure = lambda path: path.endswith("/2/2/2") and "403 Forbidden"
    with pytest.raises(InputError, match=r"v\.zarr can't be read"):
        infer(url, smooth, CPUS, **options)
    assert not Path("out.npy").exists()
    store.failure = lambda path: None
    np.testing.assert_allclose(
        infer(url, smooth, CPUS, **options), smooth(values[None, None])[0, 0], atol=1e-6
    )


@pytest.mark.parametrize("web", [False, True])
def test_nothing_above_the_array_need_be_readable(store, web):
    url = store.upload(saved(values := noise(), dimension_names=list("zyx")))
    store.failure = lambda path: "v.zarr" not in path and "403 Forbidden"
    result = infer(store.on_the_web(url) if web else url, lambda x: x, CPUS, run_dir="run")
    np.testing.assert_array_equal(result, values)


def test_storage_options_reach_the_workers_and_no_file(store):
    url, key = store.upload(saved(noise())), "dummy-key-0815"
    options = {"key": key, "secret": key[::-1], "endpoint_url": store.endpoint}
    store.failure = lambda path: path.endswith("/2/2/2") and "403 Forbidden"
    with pytest.raises(InputError):
        infer(url, Model(smooth), CPUS, out="out.zarr", run_dir="run", storage_options=options)
    files = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert not [text for text in files if key.encode() in text or key[::-1].encode() in text]


def test_what_cannot_work_is_refused(store):
    url = store.upload(saved(noise()))
    for source, cause in [
        (url + "x", "there is no Zarr store at"),
        (store.on_the_web(url) + "x", "there is no Zarr store at|can't be read"),
        (store.on_the_web(url) + "?token=hidden", "login or a query"),
        (store.on_the_web(url).replace("//", "//me:hidden@"), "login or a query"),
        (url + "?signature=hidden", "login or a query"),
        (url.replace("//", "//key:half/hidden@"), "login or a query"),
        ("ftp://127.0.0.1/v.zarr", "s3://BUCKET"),
    ]:
        with pytest.raises(InputError, match=cause) as caught:
            infer(source, smooth, CPUS)
        assert "hidden" not in str(caught.value)
    with pytest.raises(InputError, match="run_dir must be on a disk"):
        infer("v.zarr", smooth, CPUS, run_dir=url)

import errno
import itertools
import os
import pickle
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from scipy.spatial.transform import Rotation

from gpujobs.errors import InputError
from gpujobs.loaders.volumes import ResultSpec, compressed, open_volume, plan_result, raw, zarr_writer
from tests.loaders.volumes.samples import everything, load, noise, save
from tests.support import wait_until

OUTS = ["o.npy", "o.npz", "o.nii", "o.nii.gz", "o.tif", "o.ome.tif", "o.h5", "o.zarr", "o.ome.zarr"]


def plan(out, spec, like=None):
    like = like or open_volume(np.zeros((2, 2) if spec.table else (2,) * len(spec.shape)))
    return plan_result(Path(out), spec, like, "token")


def cut(shape, seed=0, cuts=1):
    random = np.random.default_rng(seed)
    edges = [sorted({0, *random.integers(0, n, cuts).tolist(), n}) for n in shape]
    return list(itertools.product(*([slice(*pair) for pair in itertools.pairwise(e)] for e in edges)))


def finished(writer):
    writer.finish()
    return writer.open_finished()


def store(out, values, like=None, **spec):
    """Write (T, K, *spatial) values through a copy of the plan, as a worker does."""
    writer = plan(out, ResultSpec(values.shape[2:], values.dtype, **spec), like)
    copy = pickle.loads(pickle.dumps(writer))
    writer.create()
    for time, box in itertools.product(range(len(values)), cut(values.shape[2:])):
        copy.write(box, values[(time, slice(None), *box)], time)
    writer.sync()
    so_far = np.array(writer.peek())
    np.testing.assert_array_equal(result := finished(writer), so_far, strict=True)
    return result


@pytest.mark.parametrize("out", OUTS)
@pytest.mark.parametrize(
    ("times", "channels", "shape", "dtype"),
    [
        (None, None, (5, 9, 3), "u1"),
        (None, 3, (4, 9, 7), "f4"),
        (2, 3, (4, 9, 7), "u2"),
        (2, None, (9, 7), "i2"),
        (None, 4, (9, 7), "f4"),
        (None, None, (5, 48, 1), "f4"),
        (1, 2, (1, 8, 7), "f8"),
    ],
)
def test_every_format_returns_and_stores_what_was_written(out, times, channels, shape, dtype):
    values = noise((times or 1, channels or 1, *shape), dtype)
    expected = values[slice(None) if times else 0, slice(None) if channels else 0]
    result = store(out, values, times=times, channels=channels)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(result[-1, ..., ::2], expected[-1, ..., ::2])
    assert os.listdir() == [out]
    stored = np.moveaxis(values, (0, 1), (-2, -1)) if ".nii" in out else values
    np.testing.assert_array_equal(load(out).squeeze(), stored.squeeze())
    if "np" not in out and len(shape) == 3 and 1 not in shape:
        np.testing.assert_array_equal(everything(open_volume(out), len(values) - 1), values[-1])


@pytest.mark.parametrize("out", OUTS)
def test_an_older_result_stays_until_the_new_one_is_whole_and_a_plan_continues(out):
    old, new = noise((1, 1, 5, 9, 7)), noise((1, 1, 5, 9, 7), seed=1)
    store(out, old)
    spec = ResultSpec((5, 9, 7), "u2")
    first = plan(out, spec)
    assert not first.exists() and first.disk_needs()[0][1] >= new.nbytes
    assert os.listdir() == [out]
    first.create()
    first.write((slice(0, 2), slice(None), slice(None)), new[0, :, :2])
    np.testing.assert_array_equal(load(out), old[0, 0])
    second = plan(out, spec)
    assert second.exists()
    second.write((slice(2, 4), slice(None), slice(None)), new[0, :, 2:4])
    new[0, 0, 4] = 0
    for writer in (second, first):
        np.testing.assert_array_equal(finished(writer), new[0, 0])
    first.create()
    first.discard()
    assert os.listdir() == [out]
    np.testing.assert_array_equal(plan(out, spec).open_finished(), new[0, 0])


@pytest.mark.parametrize("out", [out for out in OUTS if "zarr" not in out])
def test_equal_results_are_equal_files_with_their_space_reserved(out):
    store(out, noise((1, 1, 5, 9, 7)))
    first = Path(out).read_bytes()
    store(out, noise((1, 1, 5, 9, 7)))
    assert Path(out).read_bytes() == first
    writer = plan(out, ResultSpec((64, 64, 64), "f4"))
    writer.create()
    assert writer.path.stat().st_blocks * 512 >= 4 * 64**3
    os.truncate(writer.path, 500_000)
    assert not writer.exists()


def test_gzip_in_many_pieces_is_one_stream(monkeypatch):
    monkeypatch.setattr(compressed, "_GZIP_PIECE_BYTES", 100)
    for out in ("o.nii", "o.nii.gz"):
        store(out, noise((1, 1, 15, 19, 17)))
    assert zlib.decompress(Path("o.nii.gz").read_bytes(), wbits=31) == Path("o.nii").read_bytes()


def test_a_full_disk_is_an_error_at_the_start_and_leaves_nothing(monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match="No space"):
        plan("o.nii", ResultSpec((4, 4), "f4")).create()
    assert os.listdir() == []


WRITERS = """
import multiprocessing, pickle, sys
work, count = pickle.load(sys.stdin.buffer)  # which imports the libraries once for all the processes
context = multiprocessing.get_context("fork")
together = context.Barrier(count)

def write(rank):
    for writer, parts in work:
        together.wait()
        for box, values in parts[rank::count]:
            writer.write(box, values)

others = [context.Process(target=write, args=[rank], daemon=True) for rank in range(1, count)]
for process in others:
    process.start()
write(0)
for process in others:
    process.join()
sys.exit(any(process.exitcode for process in others))
"""


def test_four_processes_write_boxes_that_share_chunks_and_pages():
    values = noise((1, 70, 66, 80))
    likes = {
        f"o-{name}": open_volume(save(name, noise())) for name in ("two.zarr", "three.zarr", "shards.zarr")
    }
    likes |= dict.fromkeys(["o.npy", "o.nii", "o.tif", "o.h5"])
    plans = {out: plan(out, ResultSpec(values.shape[1:], "u2"), like) for out, like in likes.items()}
    parts = [(box, values[(slice(None), *box)]) for box in cut(values.shape[1:], cuts=2)]
    for writer in plans.values():
        writer.create()
    work = [(writer, parts) for writer in plans.values()]
    subprocess.run([sys.executable, "-c", WRITERS], input=pickle.dumps((work, 4)), check=True)
    for out, writer in plans.items():
        writer.finish()
        np.testing.assert_array_equal(load(out), values[0])
    assert zarr.open_array("o-two.zarr").metadata.zarr_format == 2
    assert zarr.open_array("o-shards.zarr").shards


def test_a_killed_writer_neither_blocks_a_chunk_nor_damages_its_neighbours_part():
    values = noise((1, 64, 64, 64))
    writer = plan("o.zarr", ResultSpec(values.shape[1:], "u2"))
    writer.create()
    mine, theirs = np.s_[:30, :, :], np.s_[30:, :, :]
    writer.write(mine, values[:, :30])
    with subprocess.Popen([sys.executable, "-c", WRITERS], stdin=subprocess.PIPE) as process:
        process.stdin.write(pickle.dumps(([(writer, [(theirs, values[:, 30:])] * 100_000)], 1)))
        process.stdin.flush()
        wait_until(lambda: zarr.open_array(writer.store, mode="r")[-1, 0, 0])
        process.kill()
    writer.write(theirs, values[:, 30:])
    np.testing.assert_array_equal(finished(writer), values[0])
    assert os.listdir("o.zarr/c/0/0") == ["0"]


@pytest.mark.parametrize("one_host", [True, False])
@pytest.mark.parametrize("out", ["o.npy", "o.nii"])
def test_random_boxes_are_written_exactly_with_and_without_memory_maps(out, one_host, monkeypatch):
    monkeypatch.setattr(raw, "on_one_host", lambda folder: one_host)
    for seed in range(12):
        shape = tuple(np.random.default_rng(seed).integers(1, 40, 3).tolist())
        values = noise((1, 2, *shape), "f8", seed)
        np.testing.assert_array_equal(store(out, values, channels=2), values[0])


@pytest.mark.parametrize("one_host", [True, False])
@pytest.mark.parametrize("out", ["o.npy", "o.npz", "o.h5", "o.zarr"])
def test_threads_fill_a_table_row_by_row(out, one_host, monkeypatch):
    monkeypatch.setattr(raw, "on_one_host", lambda folder: one_host)
    for shape in ((50,), (50, 2, 3), (0, 2)):
        values = noise(shape, "f4")
        writer = plan(out, ResultSpec(shape, "f4", table=True))
        writer.create()
        groups = np.array_split(np.random.default_rng(0).permutation(shape[0]), 6)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(writer.write, groups, [values[rows] for rows in groups]))
        np.testing.assert_array_equal(finished(writer), values)


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_store_that_was_stopped_just_after_its_swap_is_not_swapped_back(can_swap, monkeypatch):
    if not can_swap:
        monkeypatch.setattr(zarr_writer, "_exchange", lambda one, other: False)
    store("o.zarr", noise((1, 1, 4, 4)))
    writer = plan("o.zarr", ResultSpec((4, 4), "u2"))
    writer.create()
    (writer.store / "0.abc.partial").touch()
    with monkeypatch.context() as patch:
        patch.setattr(writer, "discard", lambda: None)
        writer.finish()
    assert not finished(writer)[...].any()
    assert os.listdir() == ["o.zarr"] and os.listdir("o.zarr") == ["zarr.json"]


@pytest.mark.parametrize("origin", [(0, 0, 0), (1, 2, 3)])
def test_labels_of_an_oblique_scaled_scan_are_exact_and_keep_both_transforms(origin):
    turn = Rotation.from_euler("xyz", [0.3, 0.2, 0.9]).as_matrix()
    qform = nibabel.affines.from_matvec(turn * [-0.7, 0.8, 2.5], [-90, 40, 7])
    image = nibabel.Nifti1Image(noise(dtype="i2"), None)
    image.set_qform(qform, "scanner")
    image.set_sform(qform + np.diag([0.1, 0, 0, 0]), "mni")
    image.header.set_slope_inter(2, -1024)
    image.to_filename("ct.nii.gz")
    labels = noise((1, 1, 4, 5, 6), "u1")
    store("o.nii.gz", labels, open_volume("ct.nii.gz"), origin=origin)
    source, result = nibabel.load("ct.nii.gz"), nibabel.load("o.nii.gz")
    np.testing.assert_array_equal(result.dataobj, labels[0, 0], strict=True)
    shift = nibabel.affines.from_matvec(np.eye(3), origin)
    np.testing.assert_allclose(result.get_qform(), source.get_qform() @ shift, rtol=1e-6 * any(origin))
    np.testing.assert_allclose(result.get_sform(), source.get_sform() @ shift, rtol=1e-6 * any(origin))
    assert (result.header["qform_code"], result.header["sform_code"]) == (1, 4)
    store("o.zarr", labels, open_volume("ct.nii.gz"), origin=origin)
    store("back.nii", labels, open_volume("o.zarr"))
    np.testing.assert_allclose(nibabel.load("back.nii").affine, result.affine, rtol=1e-6)


@pytest.mark.parametrize("out", OUTS[2:])
def test_the_spacing_of_an_imagej_stack_reaches_every_format_that_has_one(out):
    metadata = {"axes": "ZYX", "spacing": 3, "unit": "um"}
    tifffile.imwrite("v.tif", noise(), imagej=True, resolution=(4, 2), metadata=metadata)
    values = noise((1, 2, 6, 21, 35))
    store(out, values, open_volume("v.tif"), channels=2)
    result = open_volume(out)
    scale, unit = (1e-3, "millimeter") if ".nii" in out else (1, "micrometer")
    assert result.spacing == pytest.approx(np.array([3, 0.5, 0.25]) * scale)
    assert result.header.unit == unit
    np.testing.assert_array_equal(everything(result), values[0])
    if out == "o.tif":
        with tifffile.TiffFile(out) as file:
            assert (file.series[0].kind, file.series[0].axes) == ("imagej", "ZCYX")


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_keeps_its_version_axes_and_scale_and_moves_with_the_roi(version):
    axes = [
        {"name": "c", "type": "channel"},
        *({"name": a, "type": "space", "unit": "nanometer"} for a in "yx"),
    ]

    def attributes(translation):
        steps = [{"type": "scale", "scale": [1, 2, 4]}, {"type": "translation", "translation": translation}]
        image = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": steps}]}
        if version == 2:
            return {"multiscales": [{"version": "0.4", **image}]}
        return {"ome": {"version": "0.5", "multiscales": [image]}}

    group = zarr.create_group("v.zarr", zarr_format=version, attributes=attributes([0, 10, 20]))
    group.create_array("0", data=noise())
    group.create_array("1", data=noise()[:, ::2, ::2])
    volume = open_volume("v.zarr")
    assert (volume.channels, volume.shape, open_volume("v.zarr/0").axes) == (6, (21, 35), "CYX")
    store("o.zarr", noise((1, 2, 5, 5)), volume, channels=2, origin=(1, 3))
    assert zarr.open_group("o.zarr").attrs.asdict() == attributes([0, 12, 32])


def test_an_hdf5_result_has_the_name_of_its_input():
    store("o.h5", noise((1, 1, 6, 21, 35)), open_volume(save("chunks.h5", noise())))
    with h5py.File("o.h5") as file:
        assert file["raw/scan"].attrs["axes"] == "ZYX"


def test_a_lazy_result_behaves_as_an_array():
    values = noise((1, 2, 4, 5, 6))
    result, expected = store("o.nii.gz", values, channels=2), values[0]
    for key in (
        1,
        (0, -1, 2, 3),
        np.s_[..., 1],
        np.s_[:, ::-1],
        np.s_[:, 3:1],
        np.s_[[1, 0]],
        expected > 9000,
    ):
        np.testing.assert_array_equal(result[key], expected[key], strict=True)
    assert (result == expected).all() and result.max() == expected.max() and len(result) == 2
    with pytest.raises(IndexError):
        result[2]


@pytest.mark.parametrize(
    ("out", "spec", "message"),
    [
        ("o.gif", {}, "can't tell a format"),
        ("absent/o.npy", {}, "folder absent doesn't exist"),
        ("three.zarr", {}, "would overwrite an input"),
        ("link.zarr", {}, "would overwrite an input"),
        ("three.zarr/o.npy", {}, "would overwrite an input"),
        ("photos.zarr", {}, "is a folder and not an earlier result"),
        ("o" * 300 + ".npy", {}, "too long"),
        ("o.nii", {"dtype": "f2"}, "can't hold float16"),
        ("o.ome.tif", {"dtype": "i8"}, "can't hold int64"),
        ("o.tif", {"table": True}, "positions give a table"),
    ],
)
def test_a_result_that_cannot_be_written_is_refused_by_the_plan(out, spec, message):
    like = open_volume(save("three.zarr", noise()))
    os.symlink("three.zarr", "link.zarr")
    os.makedirs("photos.zarr/holiday")
    with pytest.raises(InputError, match=message):
        plan(out, ResultSpec(**{"shape": like.shape, "dtype": "f4", **spec}), like)


def test_a_btf_name_gives_bigtiff():
    values = np.arange(60, dtype=np.uint8).reshape(1, 3, 4, 5)
    writer = plan_result(Path("o.ome.btf"), ResultSpec((3, 4, 5), "u1"), open_volume(values[0]), "t")
    writer.create()
    writer.write((slice(None),) * 3, values)
    writer.finish()
    with tifffile.TiffFile("o.ome.btf") as file:
        assert file.is_bigtiff
    assert np.array_equal(open_volume("o.ome.btf").read((slice(None),) * 3), values)

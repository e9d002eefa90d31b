"""From any format to any other, each voxel stays where it was, or a note says what is lost."""

import itertools
import zlib

import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from scipy.spatial.transform import Rotation

from gpujobs.errors import InputError
from gpujobs.loaders.volumes import ResultSpec, open_volume
from tests.loaders.volumes import placed_files as files
from tests.loaders.volumes.placed_files import FLIP, Placed
from tests.loaders.volumes.test_writers import plan, store

# Each name's saver, its loader, and the world that its frame is in: None if it has no directions.
FORMATS = {
    "a.nii.gz": (files.save_nibabel, files.load_nibabel, "RAS"),
    "a.mgz": (files.save_nibabel, files.load_nibabel, "RAS"),
    "a.mgh": (files.save_nibabel, files.load_nibabel, "RAS"),
    "a.nrrd": (files.save_itk, files.load_nrrd, "LPS"),
    "packed.nhdr": (files.save_itk, files.load_nrrd, "LPS"),
    "packed.mha": (files.save_itk, files.load_itk, "LPS"),
    "a.mhd": (files.save_itk, files.load_itk, "LPS"),
    "a.mrc": (files.save_mrc, files.load_mrc, None),
    "a.ome.tif": (files.save_tiff, files.load_tiff, None),
    "a.tif": (files.save_tiff, files.load_tiff, None),
    "a.ome.zarr": (files.save_ome_zarr, files.load_ome_zarr, None),
    "a.h5": (files.save_hdf5, files.load_hdf5, None),
}
ONE_EXTRA_AXIS = (".mgz", ".mgh", ".mrc")
SHAPE, STEP = (5, 6, 7), 0.25


def directions(kind, random):
    order = np.eye(3)[:, random.permutation(3)]
    if kind == "oblique":
        return Rotation.random(random_state=random).as_matrix() * random.choice([-1, 1], 3)
    return {"straight": np.eye(3), "permuted": order, "flipped": order * random.choice([-1, 1], 3)}[kind]


def scan_of(kind, rest, random):
    """Each value is its own index, so that a voxel can be found again in any order of axes."""
    shape = (3 if "T" in rest else 1, 2 if "C" in rest else 1, *SHAPE)
    frame = from_matvec(directions(kind, random) * random.uniform(0.3, 4, 3), random.uniform(-90, 90, 3))
    return Placed(np.arange(np.prod(shape), dtype="f4").reshape(shape), frame, STEP)


def places(found, scan, frame):
    """Where each voxel lies by the file that was found, and where `frame` puts it by its value."""
    np.testing.assert_array_equal(found.values - found.values[0, 0] - scan.values[:, :, :1, :1, :1], 0)
    indices = np.transpose(np.unravel_index(found.values[0, 0].ravel().astype(int), SHAPE))
    return apply_affine(found.frame, list(np.ndindex(found.values.shape[2:]))), apply_affine(frame, indices)


def convert(volume, out, random):
    corner = random.integers(0, 3, len(volume.shape)) * random.integers(2)
    box = tuple(slice(start, n - 1) for start, n in zip(corner.tolist(), volume.shape, strict=True))
    values = np.stack([volume.read(box, time) for time in range(volume.times or 1)]).astype("f4")
    channels = volume.channels if volume.channels > 1 else None
    result = store(out, values, volume, times=volume.times, channels=channels, origin=tuple(corner.tolist()))
    np.testing.assert_array_equal(result, values.reshape(result.shape))
    assert result.shape[-len(box) :] == values.shape[2:]
    return plan(out, ResultSpec(volume.shape, "f4"), volume).lost_geometry() or ""


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FORMATS, repeat=2)))
def test_every_voxel_keeps_its_place(source, target):
    (save, _, world), (_, load, new_world) = FORMATS[source], FORMATS[target]
    random, out = np.random.default_rng(zlib.crc32(f"{source} {target}".encode())), f"out-{target}"
    kinds = ["straight", "permuted", "flipped", "oblique"] if world else ["straight"] * 4
    for kind, rest in zip(kinds, random.permutation(["", "C", "T", "TC"]), strict=True):
        rest = "T" if rest == "TC" and source.endswith(ONE_EXTRA_AXIS) else str(rest)
        scan = scan_of(kind, rest, random)
        volume = open_volume(source, axes=save(source, scan))
        if rest == "TC" and out.endswith(ONE_EXTRA_AXIS):
            with pytest.raises(InputError, match="can't hold both time points and channels"):
                convert(volume, out, random)
            continue
        lost, found = convert(volume, out, random), load(out, rest)
        ras = FLIP @ scan.frame if world == "LPS" else scan.frame
        if world and not new_world:
            check_without_directions(found, scan, ras, out, lost)
        else:
            expected = FLIP @ ras if world and new_world == "LPS" else ras
            np.testing.assert_allclose(*places(found, scan, expected), atol=1e-3)
            assert "orientation" not in lost
        if world and new_world:
            assert found.values.shape[2:] == open_volume(out).shape
            np.testing.assert_allclose(voxel_sizes(found.frame), voxel_sizes(ras), rtol=1e-5)
        if volume.header.timing:
            assert "time step" in lost if out.endswith(".mrc") else in_seconds(found, volume, out) == STEP
        else:
            assert "T" not in rest or source.endswith((".mrc", ".h5"))
        check_with_itk(found, out, rest)


def in_seconds(found, volume, out):
    milliseconds = volume.header.timing.unit == "millisecond" and out.endswith((".nii.gz", ".tif", ".zarr"))
    return pytest.approx(found.step / (1000 if milliseconds else 1))


def check_without_directions(found, scan, ras, out, lost):
    """x is X, and distances are true. Where no note is given, so is each place, if only to gpujobs."""
    here, there = places(found, scan, ras)
    np.testing.assert_allclose(*(np.linalg.norm(p - p[0], axis=1) for p in (here, there)), atol=1e-3)
    straight = (np.sort(ras[:3, :3] / voxel_sizes(ras), axis=0) == [[0], [0], [1]]).all()
    if out.endswith((".tif", ".mrc")):
        assert ("orientation" in lost) != straight
    if straight and out.endswith((".tif", ".mrc")):
        np.testing.assert_allclose(here, there, atol=1e-3)
    else:
        np.testing.assert_allclose(np.diag(found.frame)[:3], voxel_sizes(ras), rtol=1e-5)
    if not out.endswith(".mrc"):
        again = open_volume(out)
        values = again.read((slice(None),) * 3)[:1][None]
        store("back.nrrd", values, again)
        first = Placed(scan.values[:1, :1], ras)
        np.testing.assert_allclose(*places(files.load_itk("back.nrrd"), first, FLIP @ ras), atol=1e-3)


def check_with_itk(found, out, rest):
    if out.endswith((".nrrd", ".nhdr")) or (out.endswith((".nii.gz", ".mrc")) and not rest):
        second = files.load_itk(out)
        units = {"gz": FLIP, "mrc": np.diag([1e-7] * 3 + [1])}.get(out.rpartition(".")[2], np.eye(4))
        np.testing.assert_array_equal(second.values, found.values)
        np.testing.assert_allclose(units @ second.frame, found.frame, atol=1e-3)

"""Turning and interpolating, against nibabel and SciPy."""

import itertools

import nibabel
import numpy as np
import pytest
from nibabel import orientations
from scipy import ndimage
from scipy.spatial.transform import Rotation

from gpujobs import InputError
from gpujobs.loaders.volumes import open_volume
from gpujobs.loaders.volumes.boxes import whole, within
from gpujobs.loaders.volumes.geometry import Geometry, checked_spacing
from gpujobs.loaders.volumes.orientation import checked_orientation, orientation_of
from gpujobs.loaders.volumes.resampling import Interpolation, Resampler

ORIENTATIONS = [
    "".join(letters)
    for order in itertools.permutations(["RL", "AP", "SI"])
    for letters in itertools.product(*order)
]


def stored_as(image, letters):
    have, want = orientations.io_orientation(image.affine), orientations.axcodes2ornt(letters)
    return image.as_reoriented(orientations.ornt_transform(have, want))


def random_box(random, shape):
    return tuple(slice(*sorted(random.choice(n + 1, 2, replace=False).tolist())) for n in shape)


def test_a_turned_volume_is_nibabels(tmp_path):
    random = np.random.default_rng(0)
    for number, want in enumerate(ORIENTATIONS):
        affine = np.eye(4)
        affine[:3, :3] = Rotation.from_euler("xyz", random.uniform(-25, 25, 3), True).as_matrix() * [1, 2, 3]
        image = nibabel.Nifti1Image(random.integers(0, 99, (4, 5, 6, 2), np.int16), affine)
        image = stored_as(image, have := random.choice(ORIENTATIONS))
        image.to_filename(tmp_path / f"{number}.nii")
        volume, expected = open_volume(tmp_path / f"{number}.nii"), stored_as(image, want)
        turn = Geometry(want).turn(volume)
        turned = turn.view(volume)
        assert (orientation_of(volume), orientation_of(turned)) == (have, want)
        np.testing.assert_allclose(turned.affine, expected.affine, atol=1e-5)
        np.testing.assert_allclose(turned.spacing, expected.header.get_zooms()[:3], rtol=1e-5)
        box, values = random_box(random, turned.shape), np.moveaxis(np.asarray(expected.dataobj), 3, 0)
        assert np.array_equal(turned.read(box), values[:, *box])
        assert np.array_equal(turn.undo(turned.read(box)), volume.read(turn.own_box(box)))
        assert turn.turned_box(turn.own_box(box)) == box
        stepped = tuple(slice(part.start, part.stop, 2) for part in box)
        assert np.array_equal(turned.read(stepped), values[:, *stepped])


@pytest.mark.parametrize(("order", "tolerance"), [(0, 0), (1, 1e-6), (3, 3e-4)])
def test_resizing_is_scipys_and_the_same_in_any_box(order, tolerance):
    random = np.random.default_rng(order)
    for _ in range(40):
        shape, new = random.integers(1, 30, (2, random.integers(2, 4))).tolist()
        values = random.random((1, *shape), np.float32)
        resampler = Resampler(tuple(Interpolation.resizing(*n, order) for n in zip(shape, new, strict=True)))
        places = np.meshgrid(
            *(n / m * (np.arange(m) + 0.5) - 0.5 for n, m in zip(shape, new, strict=True)), indexing="ij"
        )
        expected = ndimage.map_coordinates(values[0], places, order=order, mode="nearest")
        result = resampler(np, values, whole(shape), whole(new))
        np.testing.assert_allclose(result[0], expected, atol=tolerance, rtol=0)
        have = resampler.needs(box := random_box(random, new))
        assert np.array_equal(
            resampler(np, values[:, *within(have, whole(shape))], have, box), result[:, *box]
        )


@pytest.mark.parametrize(
    ("given", "millimetres"),
    [
        (1, (1,)),
        (np.float32(2), (2,)),
        (np.array([3, 0.5, 0.5]), (3, 0.5, 0.5)),
        ("0.5um", (5e-4,)),
        ("0.5 µm", (5e-4,)),
        ("2 0.5 0.5 UM", (2e-3, 5e-4, 5e-4)),
        (["40nm", "4e0nm", 1], (4e-5, 4e-6, 1)),
        ("1.5, 1.5, 3", (1.5, 1.5, 3)),
        ("1x1x3mm", (1, 1, 3)),
    ],
)
def test_spacing_as_people_write_it(given, millimetres):
    assert checked_spacing(given) == pytest.approx(millimetres)


@pytest.mark.parametrize(
    "given", [0, -1, "1,5", "fine", "1 furlong", [1] * 4, [], float("nan"), True, "1..2"]
)
def test_what_is_no_spacing_is_refused(given):
    with pytest.raises(InputError, match="spacing"):
        checked_spacing(given)


def test_an_orientation_has_one_letter_for_each_of_the_worlds_axes():
    assert checked_orientation("lia") == checked_orientation(("L", "I", "A")) == "LIA"
    for given in ("RLS", "RA", "XYZ", 3):
        with pytest.raises(InputError, match="orientation"):
            checked_orientation(given)

"""A model that wants another orientation and voxel size, against doing that by hand on the whole scan."""

from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from gpujobs import InputError, JobError, Model, Points, Tiles, Windows, infer
from gpujobs.cli import main
from gpujobs.inference.planning import choose_layout
from gpujobs.loaders.volumes.geometry import Geometry
from gpujobs.loaders.volumes.resampling import Resampler
from tests.inference.models import (
    CPUS,
    box_filter,
    by_place,
    identity,
    logged,
    noise,
    patches_by_loop,
    take_calls,
)
from tests.loaders.volumes.test_resampling import ORIENTATIONS, random_box, stored_as


def scan(shape=(20, 24, 11), spacing=(1.3, 0.7, 2.5), seed=0):
    affine = np.diag([*spacing, 1])
    affine[:3, 3] = -9, 4, 30
    return nibabel.Nifti1Image(noise(*shape, seed=seed), affine)


def saved(image, name="scan.nii"):
    image.to_filename(name)
    return name


def use_order(monkeypatch, order):
    """Resample scans as a published model's tool might."""
    resamplers = Geometry.resamplers

    def changed(*args):
        forward, back = resamplers(*args)
        return Resampler(tuple(replace(axis, order=order) for axis in forward.axes)), back

    monkeypatch.setattr(Geometry, "resamplers", changed)


def resized(values, shape, order=1):
    factors = [*[1] * (values.ndim - len(shape)), *np.divide(shape, values.shape[-len(shape) :])]
    return ndimage.zoom(values, factors, order=order, mode="nearest", grid_mode=True)


def for_the_model(image, orientation, spacing):
    turned = stored_as(image, orientation)
    shape = np.round(np.multiply(turned.shape, turned.header.get_zooms()) / spacing).astype(int)
    return turned, resized(np.asarray(turned.dataobj), np.maximum(shape, 1))


def by_hand(image, orientation, spacing, run):
    """Scores `(K, *shape)` on the image's own grid."""
    turned, values = for_the_model(image, orientation, spacing)
    scores = np.moveaxis(resized(run(values), turned.shape), 0, -1)
    back = stored_as(nibabel.Nifti1Image(scores, turned.affine), nibabel.aff2axcodes(image.affine))
    return np.moveaxis(np.asarray(back.dataobj), -1, 0)


def lopsided(x):
    """It tells every direction from every other."""
    kernel = np.arange(27, dtype=np.float32).reshape(1, 1, 3, 3, 3) % 7 - 3
    return np.concatenate([ndimage.correlate(x, kernel, mode="constant"), x, -x], axis=1)


@pytest.mark.parametrize("seed", range(8))
def test_the_result_is_that_of_resampling_the_whole_scan_and_its_scores(seed):
    random = np.random.default_rng(seed)
    image = stored_as(scan(random.integers(9, 26, 3), seed=seed), random.choice(ORIENTATIONS))
    orientation, spacing = random.choice(ORIENTATIONS), random.uniform(0.7, 3, 3)
    function, tiling = [(by_place, Windows((8, 6, 7), even=seed > 3)), (lopsided, Tiles(1, (5, 7, 6), 1))][
        seed % 2
    ]
    expected = by_hand(image, orientation, spacing, lambda x: infer(x, function, ["cpu"], tiling=tiling))
    model = Model(function, orientation=orientation, spacing=spacing)
    result = infer(saved(image), model, CPUS, tiling=tiling)
    np.testing.assert_allclose(result, expected, atol=2e-4)
    # A region and a mask change no value, on however many workers.
    roi, mask = random_box(random, image.shape), np.zeros(image.shape, bool)
    mask[random_box(random, image.shape)] = True
    part = infer("scan.nii", model, ["cpu"] * (1 + seed % 3), tiling=tiling, roi=roi, mask=mask)
    assert np.array_equal(part, np.where(mask, result, 0)[:, *roi])


def test_labels_are_chosen_after_the_scores_come_back_and_keep_the_scans_geometry(capsys):
    image = stored_as(scan(), "PIL")
    options = ["--orientation", "lia", "--spacing", "2", "--activation", "argmax", "--devices", *CPUS]
    assert (
        main(["infer", saved(image), "--model", f"{__name__}:make_lopsided", *options, "-o", "seg.nii.gz"])
        == 0
    )
    assert "turned from PIL to LIA, resampled to 13×14×8" in capsys.readouterr().err
    result, scores = (
        nibabel.load("seg.nii.gz"),
        by_hand(image, "LIA", 2, lambda x: lopsided(x[None, None])[0]),
    )
    assert np.array_equal(result.affine, nibabel.load("scan.nii").affine)
    assert result.get_data_dtype() == np.uint8 and np.array_equal(result.dataobj, scores.argmax(axis=0))


def make_lopsided():
    return lopsided


def test_all_48_ways_to_store_a_scan_give_the_same_bytes(tmp_path):
    (tmp_path / "scans").mkdir()
    for letters in ORIENTATIONS:
        saved(stored_as(scan((9, 12, 5)), letters), f"scans/{letters}.nii")
    options = ["--orientation", "LIA", "--spacing", "1.1", "--normalize", "zscore", "--window", "8"]
    assert (
        main(
            [
                "infer",
                "scans",
                "--model",
                f"{__name__}:make_lopsided",
                *options,
                "-o",
                "out",
                "--devices",
                *CPUS,
            ]
        )
        == 0
    )
    results = [stored_as(nibabel.load(f"out/{letters}.nii"), "RAS").get_fdata() for letters in ORIENTATIONS]
    assert results[0].std() > 1 and all(np.array_equal(each, results[0]) for each in results)


def test_panels_change_no_value(monkeypatch):
    model, name = Model(by_place, spacing=1), saved(scan())
    expected = infer(name, model, CPUS, tiling=Windows(6))
    panels = choose_layout.with_panels
    monkeypatch.setattr(choose_layout, "with_panels", lambda layout, shape, _: panels(layout, shape, 1))
    np.testing.assert_allclose(infer(name, model, CPUS, tiling=Windows(6)), expected, atol=1e-4)


def test_a_stopped_run_continues_on_other_devices_to_the_same_bytes(capsys):
    name, geometry = saved(scan()), {"orientation": "SPL", "spacing": 0.9, "normalize": "zscore"}
    expected = infer(name, Model(logged, **geometry), CPUS, tiling=Windows(8))
    windows, options = take_calls(), {"tiling": Windows(8), "run_dir": "run", "out": "result.nii.gz"}
    Path("trap").write_text(f"{windows * 3 // 4} raise")
    with pytest.raises(JobError, match="tripped"):
        infer(name, Model(logged, **geometry), ["cpu"], **options)
    Path("trap").unlink()
    take_calls()
    assert np.array_equal(infer(name, Model(logged, **geometry), ["cpu"] * 3, **options), expected)
    assert 0 < take_calls() < windows * 0.8
    infer(name, Model(logged, **geometry | {"spacing": 2}), CPUS, **options)
    assert "starting afresh" in capsys.readouterr().err


def test_a_models_own_labels_are_never_averaged():
    model = Model(lambda x: np.where(x > 0, 7, 1000), spacing=(2, 1, 0.9))
    result = infer(saved(image := scan()), model, CPUS, tiling=Windows(8))
    expected = resized(np.where(for_the_model(image, "RAS", (2, 1, 0.9))[1] > 0, 7, 1000), image.shape, 0)
    assert result.dtype == np.int64 and np.array_equal(result, expected)


@pytest.mark.parametrize("spacing", [2, (2, 2)])
def test_a_2d_model_gets_axial_slices_which_are_not_resampled_across(spacing):
    image = stored_as(scan(), "SLP")
    expected = by_hand(
        image, "RAS", (2, 2, 2.5), lambda x: ndimage.uniform_filter(x, (5, 5, 1), mode="constant")[None]
    )
    result = infer(
        saved(image), Model(box_filter, orientation="RAS", spacing=spacing), CPUS, tiling=Tiles((2, 2))
    )
    np.testing.assert_allclose(result, expected[0], atol=1e-5)


def test_each_time_point_and_channel_of_a_microscope_image_is_resampled():
    import tifffile

    values = noise(2, 3, 20, 30)
    tifffile.imwrite(
        "cells.tif", values, imagej=True, resolution=(4, 4), metadata={"axes": "TCYX", "unit": "um"}
    )
    result = infer("cells.tif", Model(identity, spacing="0.5um"), CPUS, tiling=Windows(6))
    np.testing.assert_allclose(result, resized(resized(values, (10, 15)), (20, 30)), atol=1e-5)


def test_patches_lie_at_the_same_place_in_the_world():
    image, voxels = stored_as(scan(), "PIL"), np.array([[0, 0, 0], [23, 10, 19], [7, 3, 12]])
    turned, values = for_the_model(image, "RAS", 1)
    in_turned = nibabel.affines.apply_affine(np.linalg.solve(turned.affine, image.affine), voxels).round()
    centres = np.floor((in_turned + 0.5) * values.shape / turned.shape).astype(int)
    model = Model(identity, orientation="RAS", spacing=1)
    for rows in (slice(None), slice(2, 3)):  # far apart they are read singly
        result = infer(saved(image), model, CPUS, tiling=Points(voxels[rows], 5))
        np.testing.assert_allclose(result, patches_by_loop(values[None], centres[rows], (5, 5, 5)), atol=1e-5)


@pytest.mark.parametrize(("letters", "factor"), [("LPS", 1), ("SAR", 1), ("IRP", 3)])
def test_a_mask_that_is_stored_another_way_follows_by_world_coordinates(letters, factor, capsys):
    image, inside = scan(), noise(20, 24, 11, seed=1) > 0.5
    inside[:3] = False
    finer = np.kron(inside[3:], np.ones((factor,) * 3, np.uint8))  # and with a smaller field of view
    affine = image.affine @ nibabel.affines.from_matvec(
        np.eye(3) / factor, np.add([3, 0, 0], (1 / factor - 1) / 2)
    )
    mask = saved(stored_as(nibabel.Nifti1Image(finer, affine), letters), "mask.nii.gz")
    result = infer(saved(image), Model(identity, orientation="PIL"), CPUS, tiling=Tiles(0, 8, 1), mask=mask)
    assert np.array_equal(result, np.where(inside, image.dataobj, 0))
    assert "world coordinates" in capsys.readouterr().err


def test_a_mask_that_a_script_saved_without_geometry_goes_voxel_by_voxel(capsys):
    image, inside = scan(), noise(20, 24, 11, seed=1) > 0.5
    mask = saved(nibabel.Nifti1Image(inside.astype(np.uint8), np.eye(4)), "mask.nii")
    result = infer(saved(image), identity, CPUS, tiling=Tiles(0, 8, 1), mask=mask)
    assert np.array_equal(result, np.where(inside, image.dataobj, 0))
    assert "voxel by voxel" in capsys.readouterr().err


def test_a_mask_of_another_scan_is_refused():
    far = nibabel.Nifti1Image(
        np.ones((5, 5, 5), np.uint8), nibabel.affines.from_matvec(np.eye(3), [500, 0, 0])
    )
    with pytest.raises(InputError, match=r"lies outside scan\.nii"):
        infer(saved(scan()), identity, CPUS, mask=saved(far, "mask.nii"))


@pytest.mark.parametrize(
    ("options", "words"), [({"orientation": "RAS"}, "its orientation"), ({"spacing": 1}, "its voxel size")]
)
def test_asking_it_of_a_volume_without_geometry_is_an_error(options, words):
    with pytest.raises(InputError, match=f"doesn't state {words}"):
        infer(noise(8, 8, 8), Model(identity, **options), CPUS)


def test_a_mistake_of_units_is_refused():
    with pytest.raises(InputError, match="check the units"):
        infer(saved(scan()), Model(identity, spacing="1um"), CPUS)

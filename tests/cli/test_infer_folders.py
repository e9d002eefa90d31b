"""Folders that are one volume, and the names of their results."""

import os
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from gpujobs import Tiles, infer
from gpujobs.cli import main
from gpujobs.inference import command
from gpujobs.kernels.sources.recipe import Recipe
from gpujobs.kernels.sources.resolve import resolve
from tests.inference.models import identity
from tests.loaders.volumes.dicom_samples import AFFINE, scan, series

MODELS = """
import numpy as np

def same():
    return lambda x: x

def bright():
    return lambda x: np.concatenate([0 * x[:, :1] + 99, x[:, :1]], 1)
"""
ROWS = np.random.default_rng(0).integers(0, 255, (11, 5, 7), "u1")


def run(*words, model="same"):
    Path("models.py").write_text(MODELS)
    return main(["infer", *words, "--model", f"models.py:{model}", "--halo", "0", "-q", "--devices", "cpu"])


def pictures(folder, name="s{}.png", rows=ROWS):
    os.makedirs(folder, exist_ok=True)
    for number, plane in enumerate(rows):
        Image.fromarray(plane).save(Path(folder, name.format(number)))


def check_nifti(path, values):
    np.testing.assert_array_equal(nibabel.load(path).get_fdata(), values)
    np.testing.assert_allclose(nibabel.load(path).affine, AFFINE)


def test_a_series_gives_nifti_even_from_within_its_folder_and_beside_its_result(capfd, monkeypatch):
    series("ct", scan(), RescaleSlope=2, RescaleIntercept=-5)
    monkeypatch.chdir("ct")
    assert run(".") == 0
    result = capfd.readouterr().out.strip()
    assert result.endswith(".nii.gz")
    check_nifti(result, 2 * scan() - 5)
    assert run(".", "-o", "seg.nii") == run(".", "-o", "seg.nii") == 0
    assert "finished already" in capfd.readouterr().err
    check_nifti("seg.nii", 2 * scan() - 5)


def test_series_in_an_archive_are_named_by_their_folders_and_a_bad_one_fails_alone(capfd):
    for seed, folder in enumerate(("1.2.30", "1.2.31", "ann/DICOM", "bob/DICOM")):
        files = series(f"all/{folder}", scan(seed=seed))
    assert run("all/ann", "-o", "one.nii") == 0
    check_nifti("one.nii", scan(seed=2))
    assert run("all", "-o", "one.nii") == 2 and "holds 4 DICOM volumes" in capfd.readouterr().err
    files[2].unlink()
    assert run("all", "-o", "out") == 1 and "bob/DICOM: DICOM has a gap" in capfd.readouterr().err
    assert len(os.listdir("out")) == 3
    for seed, name in enumerate(("1.2.30", "1.2.31", "ann_DICOM")):
        check_nifti(f"out/{name}.nii.gz", scan(seed=seed))


def test_a_folder_of_nifti_files_stays_one_beside_dicom_and_previews():
    series("scans", scan())
    series("scans/originals", scan())
    pictures("scans", rows=ROWS[:1])
    nibabel.Nifti1Image(scan(seed=1), AFFINE).to_filename("scans/a.nii")
    assert run("scans", "-o", "out") == 0 and os.listdir("out") == ["a.nii"]


def test_pictures_give_labels_as_png_and_other_results_as_tiff(capfd):
    pictures("in", rows=ROWS[:2])
    assert (
        run("in", "-o", "floats") == run("in", "-o", "labels", "--activation", "argmax", model="bright") == 0
    )
    np.testing.assert_array_equal(tifffile.imread("floats/s1.tif"), ROWS[1])
    np.testing.assert_array_equal(Image.open("labels/s1.png"), ROWS[1] > 99)
    assert run("in/s0.png", "-o", "a.jpg", "--activation", "argmax", model="bright") == 2
    assert run("in/s0.png", "-o", "a.png") == 2
    assert not list(Path().glob("*a.*"))
    capfd.readouterr()
    assert run("in/s0.png", "-o", "a.jpg", "--dtype", "uint8") == 0 and "lossy" in capfd.readouterr().err
    np.testing.assert_allclose(np.asarray(Image.open("a.jpg"), int), ROWS[0], atol=12)


def test_stack_takes_a_folder_its_files_or_a_folder_of_folders():
    pictures("all/a")
    pictures("all/b", rows=ROWS[::-1])
    assert run("all", "--stack", "-o", "out") == 0
    np.testing.assert_array_equal(tifffile.imread("out/b.tif"), ROWS[::-1])
    assert run(*sorted(map(str, Path("all/a").iterdir())), "--stack", "-o", "a.npy") == 0
    np.testing.assert_array_equal(np.load("a.npy"), ROWS)
    assert run("all/a", "--stack", "-o", "all/a/s3.png", "--roi", "3:4", "--dtype", "uint8") == 2
    pictures("mask", rows=ROWS > 99)
    masked = infer("all/a", identity, ["cpu"], tiling=Tiles(0), stack=True, mask="mask")
    np.testing.assert_array_equal(masked, ROWS * (ROWS > 99))


@pytest.mark.parametrize(
    ("channels", "files", "results"),
    [
        (None, ["a_0000"], ["a_0000"]),
        (1, ["a_0000", "b_0000"], ["a", "b"]),
        (1, ["t_0000", "t_0001"], ["t_0000", "t_0001"]),
        (2, ["a_0000", "a_0001"], ["a"]),
    ],
)
def test_a_published_models_results_are_named_as_by_nnunet(channels, files, results, monkeypatch):
    def published(model, **options):
        recipe = channels and Recipe(None, None, "none", input_channels=channels)
        return replace(resolve(model, **options), description=recipe)

    monkeypatch.setattr(command, "resolve", published)
    os.mkdir("in")
    for seed, name in enumerate(files):
        np.save(f"in/{name}.npy", scan(seed=seed))
    assert run("in", "-o", "out") == 0
    assert sorted(os.listdir("out")) == [f"{name}.npy" for name in results]
    assert np.load(f"out/{results[0]}.npy").size == scan().size * (channels or 1)

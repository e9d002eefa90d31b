"""Scans that only their folders or their UIDs tell apart."""

from pathlib import Path

import numpy as np
import pytest

from gpujobs import InputError
from gpujobs.autotrain import file_pairs
from gpujobs.autotrain.labelled_positions import read_labelled
from gpujobs.loaders.positions import read_positions
from gpujobs.loaders.volumes import open_volume
from tests.autotrain.scans import train_options
from tests.loaders.volumes.dicom_samples import scan, series


def paired(images, labels):
    problems = file_pairs.Problems()
    sides = (list(map(Path, side.split())) for side in (images, labels))
    found = file_pairs.pair_given([Path()], *sides, problems)
    problems.raise_any()
    return [str(label) for _, label in found]


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("ct/1.2.7 ct/1.2.8", "seg/1.2.7.nii.gz seg/1.2.8.nii.gz"),
        ("ct/ann/1/2 ct/ann/3/2 ct/bob/1/4", "seg/ann_1_2.nii seg/ann_3_2.nii seg/bob_1_4.nii"),
        ("ct/ann/1/2 ct/bob/1/4", "seg/ann.nii seg/Bob_mask.nii"),
        ("s1/imaging.nii s2/imaging.nii", "s1/segmentation.nii s2/segmentation.nii"),
    ],
)
def test_series_and_patients_folders_pair(images, labels):
    assert paired(images, " ".join(labels.split()[::-1])) == labels.split()


@pytest.mark.parametrize(
    ("images", "labels", "left"),
    [
        ("a/image.nii b/image.nii", "a/label.nii c/label.nii", "b/image.nii"),
        ("a/x/1.nii a/x/2.nii b/x/3.nii", "a/y/1.nii a/y/4.nii b/y/3.nii", "a/x/2.nii"),
    ],
)
def test_the_last_ones_left_are_not_taken_for_a_pair(images, labels, left):
    with pytest.raises(InputError, match=f"without labels: {left}\n"):
        paired(images, labels)


@pytest.mark.parametrize("cell", ["{name}/CT", "D:\\data\\{name}\\CT", "{name}_CT", "1.2.3.{number}"])
def test_each_series_of_an_archive_gets_its_own_rows(cell):
    rows = ["seriesuid,x,y,z"]
    for number, name in enumerate(["ann", "bob"], 1):
        series(f"archive/{name}/CT", scan(), number=number)
        rows.append(f"{cell.format(name=name, number=number)},{number},0,0")
    Path("all.csv").write_text("\n".join(rows))
    assert read_positions("all.csv", open_volume("archive/bob/CT")).voxels.tolist() == [[2, 0, 0]]
    found = read_labelled(train_options(images=[Path("archive")], labels=None, positions=[Path("all.csv")]))
    assert [each.voxels.tolist() for each in found] == [[[1, 0, 0]], [[2, 0, 0]]]


def test_rows_of_namesakes_in_other_folders_are_refused():
    np.save("ct.npy", np.zeros((4, 4)))
    Path("all.csv").write_text("image,y,x\nann/ct.npy,1,1\nbob/ct.npy,2,2\n")
    with pytest.raises(InputError, match="several scans 'ct'"):
        read_positions("all.csv", open_volume("ct.npy"))

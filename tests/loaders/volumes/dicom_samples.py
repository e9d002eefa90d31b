"""DICOM series, written by pydicom from an array and its affine."""

from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

AFFINE = np.array([[-0.5, 0, 0, 10], [0, -0.75, 0, 20], [0, 0, 2.5, -30], [0, 0, 0, 1]])
_LPS = np.array([-1, -1, 1])


def scan(slices=5, seed=0):
    """As XYZ."""
    return np.random.default_rng(seed).integers(-900, 900, (8, 6, slices), dtype=np.int16)


def dataset(kind=uid.CTImageStorage, **attributes):
    data = Dataset()
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    data.SOPClassUID, data.SOPInstanceUID = kind, uid.generate_uid()
    data.update(attributes)
    return data


def image(rows, number=2, photometric="MONOCHROME2", **attributes):
    data = dataset(Modality="CT", SeriesNumber=number, SeriesInstanceUID=f"1.2.3.{number}")
    data.set_pixel_data(np.ascontiguousarray(rows), photometric, 8 * rows.itemsize)
    data.update(attributes)
    return data


def placement(affine, index):
    sizes = np.linalg.norm(affine[:3, :2], axis=0)
    return {
        "ImagePositionPatient": ((affine @ [0, 0, index, 1])[:3] * _LPS).round(5).tolist(),
        "ImageOrientationPatient": ((affine[:3, :2] / sizes).T * _LPS).round(7).ravel().tolist(),
        "PixelSpacing": sizes[::-1].round(6).tolist(),
    }


def save(data, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    return Path(path)


def series(folder, values, affine=AFFINE, name="IM{}", each=lambda index, data: None, **attributes):
    """Neither the files' names nor their instance numbers are in order. Returns them by position."""
    files = []
    for index, label in enumerate(np.random.default_rng(1).permutation(values.shape[2]).tolist()):
        data = image(values[..., index].T, InstanceNumber=label, **placement(affine, index) | attributes)
        each(index, data)
        files.append(save(data, Path(folder, name.format(label))))
    return files


def _groups(**sequences):
    groups = Dataset()
    for name, attributes in sequences.items():
        item = Dataset()
        item.update(attributes)
        setattr(groups, name, [item])
    return groups


def enhanced(values, order, slopes, affine=AFFINE):
    data = image(values.T[order], SOPClassUID=uid.EnhancedCTImageStorage)
    shared = placement(affine, 0)
    data.SharedFunctionalGroupsSequence = [
        _groups(
            PlaneOrientationSequence={"ImageOrientationPatient": shared["ImageOrientationPatient"]},
            PixelMeasuresSequence={"PixelSpacing": shared["PixelSpacing"]},
        )
    ]
    data.PerFrameFunctionalGroupsSequence = [
        _groups(
            PlanePositionSequence={"ImagePositionPatient": placement(affine, at)["ImagePositionPatient"]},
            PixelValueTransformationSequence={"RescaleSlope": slopes[at], "RescaleIntercept": 0},
        )
        for at in order
    ]
    return data

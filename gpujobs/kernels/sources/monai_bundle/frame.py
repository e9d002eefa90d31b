"""Which of a NIfTI's two transforms MONAI's reader believes."""

from dataclasses import replace

import numpy as np

from gpujobs.loaders.volumes.orientation import orientation_of
from gpujobs.loaders.volumes.units import millimetres
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.text import note


def as_read(volume: Volume) -> Volume:
    """With the qform, where the sform's voxel sizes aren't `pixdim`, as after a registration."""
    qform = _preferred_qform(volume)
    if qform is None or not volume.header.style["fields"]["qform_code"]:
        return volume
    return replace(volume, header=replace(volume.header, affine=tuple(qform.ravel().tolist())))


def note_disagreement(volume: Volume) -> None:
    qform = _preferred_qform(volume)
    if qform is None or np.allclose(qform[:3, :3], np.asarray(volume.affine)[:3, :3], 1e-3, 1e-3):
        return
    choice = "its qform counts, as in MONAI"
    if as_read(volume) is volume:
        choice = "the sform counts, though MONAI would go by pixdim and an unset qform"
    note(f"the sform of {volume.name} has other voxel sizes than its pixdim; {choice}")


def _preferred_qform(volume: Volume) -> np.ndarray | None:
    """In millimetres, and even if its code calls it unset."""
    if not ("nifti" in volume.header.style and orientation_of(volume)):
        return None
    import nibabel

    header = nibabel.Nifti2Header()
    for name, value in volume.header.style["fields"].items():
        header[name] = value
    sizes = np.linalg.norm(header.get_sform()[:3, :3], axis=0)
    if not header["sform_code"] or np.allclose(sizes, header["pixdim"][1:4]):
        return None
    header.quaternion_threshold = nibabel.Nifti1Header.quaternion_threshold  # for float32's rounding
    try:
        qform = header.get_qform()
    except (ValueError, nibabel.spatialimages.HeaderDataError):
        return None
    qform[:3] *= millimetres(volume.header.unit)
    return qform

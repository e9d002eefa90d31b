"""Volumes with a place in the world, saved and loaded by each format's own library."""

import json
from dataclasses import dataclass

import h5py
import mrcfile
import nibabel
import nrrd
import numpy as np
import SimpleITK
import tifffile
import zarr
from nibabel.affines import from_matvec, voxel_sizes

from gpujobs.loaders.volumes.axes import arrange

FLIP = np.diag([-1.0, -1, 1, 1])
MILLIMETRES = {"mm": 1, "millimeter": 1, "µm": 1e-3, "um": 1e-3, "micrometer": 1e-3, "angstrom": 1e-7}


@dataclass
class Placed:
    values: np.ndarray
    """Always with the axes TCXYZ, by the file's own names for them."""
    frame: np.ndarray
    """To millimetres, in the format's own world: LPS for ITK's formats, and RAS or x, y, z for others."""
    step: float | None = None
    """In seconds."""

    def laid_out(self, axes):
        """The values and their letters, without time or channels if there is only one."""
        axes = "".join(a for a in axes if a in "XYZ" or self.values.shape["TC".index(a)] > 1)
        return np.ascontiguousarray(arrange(self.values, "TCXYZ", axes)), axes

    def along(self, axes, unit):
        """The spacing and the origin, for a format that has no directions."""
        sizes, starts = (dict(zip("XYZ", v[:3] / MILLIMETRES[unit], strict=True)) for v in self._straight)
        return [sizes.get(a, self.step if a == "T" else 1) for a in axes], [starts.get(a, 0) for a in axes]

    @property
    def _straight(self):
        return np.diag(self.frame), self.frame[:, 3]


def _by_letters(values, axes, sizes, starts, unit, step=None):
    frame = from_matvec(np.diag([sizes.get(a, 1) for a in "XYZ"]), [starts.get(a, 0) for a in "XYZ"])
    frame = frame * np.array([[MILLIMETRES[unit]]] * 3 + [[1]])
    return Placed(arrange(np.asarray(values), axes, "TCXYZ"), frame, step)


def save_nibabel(name, scan):
    values, axes = scan.laid_out("XYZTC")
    if ".nii" in name:
        image = nibabel.Nifti1Image(values, scan.frame)
        image.header.set_xyzt_units("mm", "sec")
        image.header["pixdim"][4] = scan.step
    else:
        image = nibabel.MGHImage(values, scan.frame)
        image.header["tr"] = 1000 * scan.step
    image.to_filename(name)
    return axes


def load_nibabel(name, rest):
    image = nibabel.load(name)
    values = np.asarray(image.dataobj)
    step = image.header.get_zooms()[3] / (1 if ".nii" in name else 1000) if "T" in rest else None
    return Placed(arrange(values, "XYZ"[: values.ndim] + rest, "TCXYZ"), image.affine, step)


def save_itk(name, scan):
    values, axes = scan.laid_out("TZYXC")
    image, rank = SimpleITK.GetImageFromArray(values, isVector="C" in axes), 3 + ("T" in axes)
    directions = np.eye(rank)
    directions[:3, :3] = scan.frame[:3, :3] / voxel_sizes(scan.frame)
    image.SetDirection(directions.ravel().tolist())
    image.SetSpacing([*voxel_sizes(scan.frame), scan.step][:rank])
    image.SetOrigin([*scan.frame[:3, 3], 0][:rank])
    SimpleITK.WriteImage(image, name, useCompression=name.startswith("packed"))
    return axes[::-1]


def load_itk(name, rest=""):
    image = SimpleITK.ReadImage(name)
    rank, frame = image.GetDimension(), np.eye(4)
    steps, space = np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing(), min(rank, 3)
    frame[:space, :space], frame[:space, 3] = steps[:3, :3], image.GetOrigin()[:3]
    axes = "TZYX"[-rank:] + "C" * (image.GetNumberOfComponentsPerPixel() > 1)
    step = steps[3, 3] if rank == 4 else None
    return Placed(arrange(SimpleITK.GetArrayFromImage(image), axes, "TCXYZ"), frame, step)


def load_nrrd(name, rest):
    values, header = nrrd.read(name)
    steps, frame = header["space directions"]["C" in rest :], np.eye(4)
    space = min(len(steps), 3)
    frame[:space, :space], frame[:space, 3] = steps[:3, :3].T, header["space origin"][:3]
    assert header.get("space", "left-posterior").startswith("left-posterior")
    axes = "C" * ("C" in rest) + "XYZT"[: len(steps)]
    return Placed(arrange(values, axes, "TCXYZ"), frame, steps[3, 3] if "T" in rest else None)


def save_mrc(name, scan):
    values, axes = scan.laid_out("TCZYX")
    with mrcfile.new(name, values, "gzip" if name.endswith(".gz") else None, overwrite=True) as file:
        sizes, starts = scan.along("XYZ", "angstrom")
        file.voxel_size, file.header.origin = tuple(sizes), tuple(starts)
    return axes


def load_mrc(name, rest):
    with mrcfile.open(name) as file:
        assert (file.header.mapc, file.header.mapr, file.header.maps) == (1, 2, 3)
        facts = (dict(zip("XYZ", v.item(), strict=True)) for v in (file.voxel_size, file.header.origin))
        return _by_letters(file.data, (rest + "ZYX")[-file.data.ndim :], *facts, "angstrom")


def save_tiff(name, scan):
    values, axes = scan.laid_out("TZCYX")
    (sizes, starts), options = scan.along("XYZ", "um"), {}
    if ".ome." in name:
        metadata = {f"PhysicalSize{a}": size for a, size in zip("XYZ", sizes, strict=True)}
        first = {f"Position{a}": start for a, start in zip("XYZ", starts, strict=True)}
        metadata |= {"TimeIncrement": scan.step, "Plane": [first] * int(np.prod(values.shape[:-2]))}
    else:
        metadata = {f"{a}origin": -start / size for a, start, size in zip("xyz", starts, sizes, strict=True)}
        metadata |= {"unit": "um", "spacing": sizes[2], "finterval": scan.step}
        options = {"imagej": True, "resolution": (1 / sizes[0], 1 / sizes[1])}
    tifffile.imwrite(name, values, photometric="minisblack", metadata=metadata | {"axes": axes}, **options)
    return axes


def load_tiff(name, rest):
    with tifffile.TiffFile(name) as file:
        values, axes = file.asarray(), file.series[0].axes
        if facts := file.imagej_metadata:
            sizes = dict(
                zip("XY", 1 / np.array(file.pages.first.resolution), strict=True), Z=facts["spacing"]
            )
            starts = {a: -facts[f"{a.lower()}origin"] * size for a, size in sizes.items()}
            return _by_letters(values, axes, sizes, starts, facts["unit"], facts.get("finterval"))
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
    sizes = {a: pixels[f"PhysicalSize{a}"] for a in "XYZ" if a in axes}
    starts = {a: np.ravel(pixels["Plane"])[0][f"Position{a}"] for a in sizes}
    return _by_letters(values, axes, sizes, starts, pixels["PhysicalSizeXUnit"], pixels.get("TimeIncrement"))


def save_ome_zarr(name, scan):
    values, axes = scan.laid_out("TCZYX")
    scale, translation = scan.along(axes, "micrometer")
    kinds = {"T": {"type": "time", "unit": "second"}, "C": {"type": "channel"}}
    named = [{"name": a.lower(), **kinds.get(a, {"type": "space", "unit": "micrometer"})} for a in axes]
    steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}]
    image = {"axes": named, "datasets": [{"path": "0", "coordinateTransformations": steps}]}
    group = zarr.create_group(name, attributes={"ome": {"multiscales": [image]}}, overwrite=True)
    group.create_array("0", data=values)
    return axes


def load_ome_zarr(name, rest):
    group = zarr.open_group(name, mode="r")
    (image,) = group.attrs["ome"]["multiscales"]
    axes, steps = "".join(axis["name"].upper() for axis in image["axes"]), image["datasets"][0]
    sizes, starts = (dict(zip(axes, s[s["type"]], strict=True)) for s in steps["coordinateTransformations"])
    return _by_letters(group["0"][...], axes, sizes, starts, image["axes"][-1]["unit"], sizes.get("T"))


def save_hdf5(name, scan):
    values, axes = scan.laid_out("TCZYX")
    sizes, starts = scan.along("ZYX", "um")
    with h5py.File(name, "w") as file:
        array = file.create_dataset("data", data=values)
        array.attrs.update(axes=axes, voxel_size=sizes, offset=starts, units=["um"] * 3)
    return axes


def load_hdf5(name, rest):
    with h5py.File(name) as file:
        array = file["data"]
        axes, own = array.attrs["axes"], json.loads(array.attrs["gpujobs"])
        sizes = dict(zip("XYZ", array.attrs["element_size_um"][::-1], strict=False))
        starts, step = dict(zip(axes, own["offset"], strict=True)), own.get("timing", {}).get("step")
        scale = {"millisecond": 1e-3}.get(own.get("timing", {}).get("unit"), 1)
        return _by_letters(array[...], axes, sizes, starts, own["unit"], step and step * scale)

"""Files written, and read back, by each format's own library."""

import h5py
import nibabel
import numpy as np
import tifffile
import zarr


def _hdf5(**options):
    def save(path, array):
        with h5py.File(path, "w") as file:
            file.create_dataset("raw/scan", data=array, **options)

    return save


def _zarr(**options):
    return lambda path, array: zarr.create_array(path, data=array, overwrite=True, **options)


def _tiff(**options):
    return lambda path, array: tifffile.imwrite(path, array, photometric="minisblack", **options)


def _nifti(path, array):
    nibabel.Nifti1Image(array, np.eye(4)).to_filename(path)


SAVERS = {
    "plain.npy": np.save,
    "fortran.npy": lambda path, array: np.save(path, np.asfortranarray(array)),
    "stored.npz": np.savez,
    "packed.npz": np.savez_compressed,
    "fortran.npz": lambda path, array: np.savez_compressed(path, np.asfortranarray(array)),
    "plain.nii": _nifti,
    "packed.nii.gz": _nifti,
    "plain.tif": _tiff(byteorder=">"),
    "strips.tif": _tiff(compression="lzw", rowsperstrip=7, byteorder=">"),
    "tiles.tif": _tiff(compression="zlib", tile=(16, 16)),
    "cubes.tif": _tiff(compression="zstd", tile=(2, 16, 16), volumetric=True),
    "pages.tif": _tiff(compression="zlib", metadata=None),
    "imagej.tif": _tiff(imagej=True, metadata={"axes": "ZYX"}),
    "stack.ome.tif": _tiff(metadata={"axes": "ZYX"}),
    "plain.h5": _hdf5(),
    "chunks.h5": _hdf5(chunks=(2, 7, 9), compression="gzip"),
    "two.zarr": _zarr(zarr_format=2, chunks=(2, 7, 9)),
    "three.zarr": _zarr(chunks=(2, 7, 9)),
    "shards.zarr": _zarr(chunks=(2, 7, 9), shards=(4, 14, 18)),
}


def noise(shape=(6, 21, 35), dtype=np.uint16, seed=0):
    return np.random.default_rng(seed).integers(1, 30_000, shape).astype(dtype)


def save(name, array):
    SAVERS[name](name, array)
    return name


def load(name):
    if name.endswith(".npz"):
        with np.load(name) as archive:
            return archive["arr_0"]
    if name.endswith(".h5"):
        with h5py.File(name) as file:
            return file["data"][...]
    if ".nii" in name:
        return np.asarray(nibabel.load(name).dataobj)
    if name.endswith(".zarr"):
        return zarr.open_array(name, path="0" if ".ome." in name else "", mode="r")[...]
    return tifffile.imread(name) if name.endswith(".tif") else np.load(name)


def everything(volume, time=0):
    return volume.read((slice(None),) * len(volume.shape), time)

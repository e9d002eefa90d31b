"""Which module reads and writes which file, and the checks that they all share."""

import os
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError, require
from gpujobs.loaders.volumes.arrays import array_source
from gpujobs.loaders.volumes.axes import resolve_axes
from gpujobs.loaders.volumes.limits import check_array
from gpujobs.loaders.volumes.source import Header, Source, reading
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import ResultSpec, Writer


@dataclass(frozen=True)
class Format:
    reader: str
    writer: str
    library: str = "numpy"
    extra: str = ""
    has_datasets: bool = True

    def load(self, module: str, name: str) -> Any:
        require(self.library, self.extra, name)
        return import_module(f"{__package__}.{module}")

    def read_header(self, path: Path, dataset: str | None) -> tuple[Source, Header]:
        if dataset is not None and not self.has_datasets:
            raise InputError(f"{path.name} holds one array, so it has no {dataset!r}: leave out --dataset")
        reader = self.load(self.reader, path.name)
        with reading(path.name):
            return reader.read_header(path, dataset)

    def plan(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> Writer:
        module, _, name = self.writer.partition(".")
        return getattr(self.load(module, out.name), name)(out, spec, like, token)


_NIFTI = Format("nifti", "nifti.NiftiWriter", "nibabel", "nifti", has_datasets=False)
_TIFF = Format("tiff", "tiff_writer.TiffWriter", "tifffile", "tiff")
_HDF5 = Format("hdf5", "hdf5.Hdf5Writer", "h5py", "hdf5")
_ZARR = Format("zarr", "zarr_writer.ZarrWriter", "zarr", "zarr")
_FORMATS = {
    ".npy": Format("npy", "writer.FileWriter", has_datasets=False),
    ".npz": Format("npz", "npz.NpzWriter"),
    **dict.fromkeys([".nii.gz", ".nii"], _NIFTI),
    **dict.fromkeys([".ome.tif", ".ome.tiff", ".ome.btf", ".tif", ".tiff", ".btf"], _TIFF),
    **dict.fromkeys([".h5", ".hdf5", ".hdf"], _HDF5),
    **dict.fromkeys([".ome.zarr", ".zarr"], _ZARR),
}
_SUFFIXES = ".npy, .npz, .nii, .nii.gz, .tif, .h5 or .zarr"


def split_name(name: str | os.PathLike) -> tuple[str, str]:
    """A file's name as stem and suffix, with .nii.gz and its like kept together."""
    name = Path(name).name
    for suffix in _FORMATS:
        if name.lower().endswith(suffix):
            return name[: -len(suffix)], name[-len(suffix) :]
    return os.path.splitext(name)


def _is_store(path: Path) -> bool:
    return any(os.path.isfile(path / name) for name in ("zarr.json", ".zarray", ".zgroup"))


def _format_of(path: Path) -> Format | None:
    return _ZARR if _is_store(path) else _FORMATS.get(split_name(path)[1].lower())


def is_volume_file(path: str | os.PathLike) -> bool:
    """Whether a folder's entry is one to read. Hidden files, such as macOS's `._scan.nii`, are not."""
    return not Path(path).name.startswith(".") and _format_of(Path(path)) is not None


def open_volume(source: Any, *, axes: str | None = None, dataset: str | None = None) -> Volume:
    """Read the header of a file, or wrap an array, and refuse what can't be a volume."""
    if isinstance(source, Volume):
        return source
    path: Path | None
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.abspath(os.path.expanduser(source)))
        name = path.name
        stored, header = _readable_format(path, os.fspath(source)).read_header(path, dataset)
    else:
        if dataset is not None:
            raise InputError(f"dataset {dataset!r} names an array in a file, but the volume is an array")
        stored, header = _open_array(source)
        path = getattr(stored, "path", None)
        name = path.name if path else "the array"
    check_array(name, stored.shape, stored.dtype)
    return Volume(name, path, stored, resolve_axes(name, stored.shape, header.axes, axes), header)


def open_array(given: Any, dataset: str | None, name: str) -> Source:
    """A file's or the caller's numbers, of any rank and with no meaning given to the axes."""
    if isinstance(given, str | os.PathLike):
        path, name = Path(os.path.abspath(os.path.expanduser(given))), os.fspath(given)
        stored, _ = _readable_format(path, name).read_header(path, dataset)
    else:
        stored, _ = _open_array(given)
    check_array(name, stored.shape, stored.dtype)
    return stored


def _open_array(array: Any) -> tuple[Source, Header]:
    """An array of a format's own library is read from its file where it has one, and not copied."""
    library = type(array).__module__.partition(".")[0]
    for kind in (_ZARR, _HDF5):
        if library == kind.library and (found := kind.load(kind.reader, "the array").adopt(array)):
            return found
    return array_source(array), Header()


def _readable_format(path: Path, given: str) -> Format:
    if not os.path.exists(path):
        raise InputError(f"{given} doesn't exist: check the path")
    kind = _format_of(path)
    if path.is_dir() and not _is_store(path):
        raise InputError(f"{given} is a folder and not a Zarr store: name the files in it")
    if kind is None:
        raise InputError(f"{given} is in no format that gpujobs reads: convert it to {_SUFFIXES}")
    if not path.is_dir() and not (path.is_file() and path.stat().st_size):
        raise InputError(f"{given} is empty: copy or save it again")
    return kind


def plan_result(out: Path, spec: ResultSpec, like: Volume, token: str) -> Writer:
    """Check that the result can be written to `out`, and say how. Nothing is created yet."""
    out = Path(out).expanduser()
    kind = _FORMATS.get(split_name(out)[1].lower())
    if kind is None:
        raise InputError(f"can't tell a format from the name {out}: end it with {_SUFFIXES}")
    _check_destination(out, kind, like.path)
    return kind.plan(out, spec, like, token)


def _check_destination(out: Path, kind: Format, source: Path | None) -> None:
    real = Path(os.path.realpath(out))
    if not os.path.isdir(real.parent):
        raise InputError(f"the folder {out.parent} doesn't exist: create it, or write elsewhere")
    if len(os.fsencode(real.name)) > os.pathconf(real.parent, "PC_NAME_MAX"):
        raise InputError(f"the name {out.name[:40]}... is too long for a file: shorten it")
    if not os.access(real.parent, os.W_OK | os.X_OK) or (real.exists() and not os.access(real, os.W_OK)):
        raise InputError(f"there is no permission to write {out}: write elsewhere")
    if source is not None and (
        real.is_relative_to(source.resolve()) or source.resolve().is_relative_to(real)
    ):
        raise InputError(f"writing {out} would overwrite the input {source.name}: choose another name")
    if real.is_dir():
        if kind is not _ZARR or (not _is_store(real) and any(real.iterdir())):
            raise InputError(f"{out} is a folder and not an earlier result: choose another name")
    elif real.exists() and (kind is _ZARR or not real.is_file()):
        raise InputError(f"{out} exists and is not an earlier result: choose another name")

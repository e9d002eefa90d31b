"""The table of formats, and what goes by it: finding volumes, opening them, and planning a result."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError, require
from gpujobs.loaders.volumes.arrays import array_source
from gpujobs.loaders.volumes.axes import resolve_axes
from gpujobs.loaders.volumes.limits import check_array
from gpujobs.loaders.volumes.missing import with_attributes
from gpujobs.loaders.volumes.source import Header, Source, reading
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import ResultSpec, Writer


@dataclass(frozen=True)
class Format:
    name: str
    """Its extra, and the module here that has `read_header` and, for the library's open arrays, `adopt`."""
    suffixes: str
    """In lower case, and each before any shorter one that it ends in."""
    writer: str
    """A subclass of `Writer`, as "module.Class"."""
    library: str = ""
    has_datasets: bool = True
    markers: tuple[str, ...] = ()
    """For a format that is a folder: files of which any one makes a folder a volume, whatever its name."""

    def marks(self, folder: Path) -> bool:
        return any(os.path.isfile(folder / name) for name in self.markers)

    def load(self, module: str, name: str) -> Any:
        if self.library:
            require(self.library, self.name, name)
        return import_module(f"{__package__}.{module}")


_ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
FORMATS = (
    Format("npy", ".npy", "writer.FileWriter", has_datasets=False),
    Format("npz", ".npz", "npz.NpzWriter"),
    Format("nifti", ".nii .nii.gz", "nifti.NiftiWriter", "nibabel", has_datasets=False),
    Format("tiff", ".ome.tif .ome.tiff .ome.btf .tif .tiff .btf", "tiff.TiffWriter", "tifffile"),
    Format("hdf5", ".h5 .hdf5 .hdf", "hdf5.Hdf5Writer", "h5py"),
    Format("zarr", ".ome.zarr .zarr", "zarr_writer.ZarrWriter", "zarr", markers=_ZARR_MARKERS),
)
_BY_SUFFIX = {suffix: kind for kind in FORMATS for suffix in kind.suffixes.split()}
_SUFFIXES = "one of " + ", ".join(suffix for suffix in _BY_SUFFIX if not suffix.startswith(".ome."))


def split_name(name: str | os.PathLike) -> tuple[str, str]:
    """A file's name as stem and suffix, with .nii.gz and its like kept together."""
    name = Path(name).name
    for suffix in _BY_SUFFIX:
        if name.lower().endswith(suffix):
            return name[: -len(suffix)], name[-len(suffix) :]
    return os.path.splitext(name)


def _format_named(path: Path) -> Format | None:
    return _BY_SUFFIX.get(split_name(path)[1].lower())


def _format_of(path: Path) -> Format | None:
    return next((kind for kind in FORMATS if kind.marks(path)), None) or _format_named(path)


def is_volume_file(path: str | os.PathLike) -> bool:
    """Whether a folder's entry is one to read. Hidden files, such as macOS's `._scan.nii`, are not."""
    return not Path(path).name.startswith(".") and _format_of(Path(path)) is not None


def is_folder(path: Path) -> bool:
    """A Zarr store is a folder on the disk, but stands for one file."""
    return os.path.isdir(path) and _format_of(path) is None


def volumes_in(path: Path) -> list[Path]:
    """A folder's volumes, in `natural_order`. Any other path stands for itself."""
    files = sorted(filter(is_volume_file, path.iterdir()), key=natural_order) if is_folder(path) else [path]
    if not files:
        raise InputError(f"there is no volume in the folder {path}: no file ends in {_SUFFIXES}")
    return files


def natural_order(path: Path) -> tuple[list[Any], str, Path]:
    """A key that sorts by name, with 2 before 10."""
    parts = re.split(r"(\d+)", path.name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path.name, path


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def open_volume(source: Any, *, axes: str | None = None, dataset: str | None = None) -> Volume:
    """Read the header of a file, or wrap an array, and refuse what can't be a volume."""
    if isinstance(source, Volume):
        return source
    if dataset is not None and not is_path(source):
        raise InputError(f"dataset {dataset!r} names an array in a file, but the volume is an array")
    stored, header = _open(source, dataset)
    path = _absolute(source) if is_path(source) else getattr(stored, "path", None)
    name = path.name if path else "the array"
    check_array(name, stored.shape, stored.dtype)
    letters, frame_time = resolve_axes(name, stored.shape, header.axes, axes), None
    if "T" not in letters:
        frame_time = header.timing if axes is None and letters == "XYZC" else None
        header = replace(header, timing=None)
    return Volume(name, path, stored, letters, header, frame_time=frame_time)


def open_array(given: Any, dataset: str | None, name: str) -> Source:
    """A file's or the caller's numbers, of any rank and with no meaning given to the axes."""
    stored, _ = _open(given, dataset)
    check_array(os.fspath(given) if is_path(given) else name, stored.shape, stored.dtype)
    return stored


def _absolute(path: Any) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _open(given: Any, dataset: str | None) -> tuple[Source, Header]:
    if is_path(given):
        return _open_file(_absolute(given), os.fspath(given), dataset)
    # An array of a format's own library is read from its file where it has one, and not copied.
    library = type(given).__module__.partition(".")[0]
    for reader in (kind.load(kind.name, "the array") for kind in FORMATS if kind.library == library):
        if hasattr(reader, "adopt") and (found := reader.adopt(given)):
            return found
    source = array_source(given)
    return source, with_attributes(Header(), getattr(given, "attrs", None), source.dtype)


def _open_file(path: Path, given: str, dataset: str | None) -> tuple[Source, Header]:
    if not os.path.exists(path):
        raise InputError(f"{given} doesn't exist: check the path")
    kind = _format_of(path)
    if path.is_dir() and not (kind and kind.marks(path)):
        raise InputError(f"{given} is a folder and not a Zarr store: name the files in it")
    if kind is None:
        raise InputError(f"{given} is in no format that gpujobs reads: convert it to {_SUFFIXES}")
    if not path.is_dir() and not (path.is_file() and path.stat().st_size):
        raise InputError(f"{given} is empty: copy or save it again")
    if dataset is not None and not kind.has_datasets:
        raise InputError(f"{path.name} holds one array, so it has no {dataset!r}: leave out --dataset")
    reader = kind.load(kind.name, path.name)
    with reading(path.name):
        return reader.read_header(path, dataset)


def plan_result(out: Path, spec: ResultSpec, like: Volume, token: str) -> Writer:
    """Check that the result can be written to `out`, and say how. Nothing is created yet."""
    out = Path(out).expanduser()
    if (kind := _format_named(out)) is None:
        raise InputError(f"can't tell a format from the name {out}: end it with {_SUFFIXES}")
    _check_destination(out, kind, like.path)
    module, _, name = kind.writer.partition(".")
    return getattr(kind.load(module, out.name), name)(out, spec, like, token)


def refuse_overwriting(out: Path, inputs: Collection[str]) -> None:
    """`inputs` are real paths. With Zarr's folders, one may lie in the result, or the result in one."""
    real = Path(os.path.realpath(out))
    inside = real.is_dir() and any(path.startswith(f"{real}/") for path in inputs)
    if inside or any(str(path) in inputs for path in (real, *real.parents)):
        raise InputError(f"writing {out} would overwrite an input: choose another name")


def _check_destination(out: Path, kind: Format, source: Path | None) -> None:
    real = Path(os.path.realpath(out))
    if not os.path.isdir(real.parent):
        raise InputError(f"the folder {out.parent} doesn't exist: create it, or write elsewhere")
    if len(os.fsencode(real.name)) > os.pathconf(real.parent, "PC_NAME_MAX"):
        raise InputError(f"the name {out.name[:40]}... is too long for a file: shorten it")
    if not os.access(real.parent, os.W_OK | os.X_OK) or (real.exists() and not os.access(real, os.W_OK)):
        raise InputError(f"there is no permission to write {out}: write elsewhere")
    refuse_overwriting(out, [os.path.realpath(source)] if source else [])
    if real.is_dir():
        if not kind.markers or (not kind.marks(real) and any(real.iterdir())):
            raise InputError(f"{out} is a folder and not an earlier result: choose another name")
    elif real.exists() and (kind.markers or not real.is_file()):
        raise InputError(f"{out} exists and is not an earlier result: choose another name")

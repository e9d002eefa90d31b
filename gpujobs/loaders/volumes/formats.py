"""The table of formats, and what goes by it: finding volumes, opening them, and planning a result."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError, require
from gpujobs.loaders.volumes.arrays import array_source
from gpujobs.loaders.volumes.axes import resolve_axes
from gpujobs.loaders.volumes.channel_files import ChannelFiles, channel_sets, stacked
from gpujobs.loaders.volumes.coordinates import with_coordinates
from gpujobs.loaders.volumes.limits import check_array
from gpujobs.loaders.volumes.missing import with_attributes
from gpujobs.loaders.volumes.source import Header, Source, reading
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import ResultSpec, Writer
from gpujobs.text import listed, note, printable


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
    Format("nrrd", ".seg.nrrd .nrrd .nhdr", "nrrd.NrrdWriter", "nrrd", has_datasets=False),
    Format("metaimage", ".mha .mhd", "metaimage.MetaImageWriter", "SimpleITK", has_datasets=False),
    Format("mgh", ".mgz .mgh .mgh.gz", "mgh.MghWriter", "nibabel", has_datasets=False),
    Format(
        "mrc",
        ".mrc .mrcs .rec .st .ali .map .ccp4 .mrc.gz .map.gz",
        "mrc.MrcWriter",
        "mrcfile",
        has_datasets=False,
    ),
    Format("hdf5", ".h5 .hdf5 .hdf", "hdf5.Hdf5Writer", "h5py"),
    Format("zarr", ".ome.zarr .zarr", "zarr_writer.ZarrWriter", "zarr", markers=_ZARR_MARKERS),
)
_BY_SUFFIX = {suffix: kind for kind in FORMATS for suffix in kind.suffixes.split()}
_SUFFIXES = "one of " + ", ".join(suffix for suffix in _BY_SUFFIX if not suffix.startswith(".ome."))
_CLUTTER = {"Thumbs.db", "desktop.ini", "__MACOSX", "__pycache__"}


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


def volumes_in(path: Path, known: Iterable[Any] = ()) -> list[Path]:
    """A folder's volumes, in `natural_order`. Any other path stands for itself."""
    return files_in(path, is_volume_file, "volume", _SUFFIXES, known) if is_folder(path) else [path]


def files_in(
    folder: Path, wanted: Callable[[Path], bool], kind: str, suffixes: str, known: Iterable[Any]
) -> list[Path]:
    """A note names what is skipped, unless it is hidden, or is or holds a path `known` to be in use."""
    shown = [path for path in folder.iterdir() if not (path.name.startswith(".") or path.name in _CLUTTER)]
    files = sorted(filter(wanted, shown), key=natural_order)
    if not files:
        raise InputError(f"there is no {kind} in the folder {folder}: no file ends in {suffixes}")
    used = {Path(os.path.realpath(os.path.expanduser(path))) for path in known if is_path(path)}
    used |= {parent for path in used for parent in path.parents}
    others = sorted(
        (p for p in set(shown) - set(files) if Path(os.path.realpath(p)) not in used), key=natural_order
    )
    if others:
        names = listed([printable(path.name) + "/" * os.path.isdir(path) for path in others])
        note(f"skipped in {folder}, as no {kind} that gpujobs reads: {names}")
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
    if isinstance(source, list | tuple) and source and all(map(is_path, source)):
        return _open_channels(list(map(Path, source)), axes, dataset)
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


def _open_channels(files: list[Path], axes: str | None, dataset: str | None) -> Volume:
    """Their names must say that they are channels, since a list could as well mean several volumes."""
    for scan, found in channel_sets(files).items():
        if len(found) == len(files):
            return stacked(scan.name, [open_volume(file, axes=axes, dataset=dataset) for file in found])
    raise InputError(
        "a list of files is one volume only as its channels, NAME_0000, NAME_0001 and so on; "
        "give other files one at a time"
    )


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
    header = with_attributes(Header(), getattr(given, "attrs", None), source.dtype)
    if library == "xarray":  # it unpacks the values, and keeps a valid range that counts packed ones
        coordinates = getattr(given, "coords", ())
        scales = {axis: given[name] for axis, name in enumerate(given.dims) if name in coordinates}
        return source, with_coordinates(replace(header, valid=None), len(source.shape), scales)
    if library == "monai" and not np.array_equal(affine := np.array(given.affine.tolist()), np.eye(4)):
        return source, replace(
            header, affine=tuple(affine.ravel().tolist()) if affine.shape == (4, 4) else None
        )
    return source, header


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
    parts = like.source.parts if isinstance(like.source, ChannelFiles) else [like]
    _check_destination(out, kind, [os.path.realpath(part.path) for part in parts if part.path])
    module, _, name = kind.writer.partition(".")
    return getattr(kind.load(module, out.name), name)(out, spec, like, token)


def refuse_overwriting(out: Path, inputs: Collection[str]) -> None:
    """`inputs` are real paths. With Zarr's folders, one may lie in the result, or the result in one."""
    real = Path(os.path.realpath(out))
    inside = real.is_dir() and any(path.startswith(f"{real}/") for path in inputs)
    if inside or any(str(path) in inputs for path in (real, *real.parents)):
        raise InputError(f"writing {out} would overwrite an input: choose another name")


def _check_destination(out: Path, kind: Format, inputs: Collection[str]) -> None:
    real = Path(os.path.realpath(out))
    if not os.path.isdir(real.parent):
        raise InputError(f"the folder {out.parent} doesn't exist: create it, or write elsewhere")
    if len(os.fsencode(real.name)) > os.pathconf(real.parent, "PC_NAME_MAX"):
        raise InputError(f"the name {out.name[:40]}... is too long for a file: shorten it")
    if not os.access(real.parent, os.W_OK | os.X_OK) or (real.exists() and not os.access(real, os.W_OK)):
        raise InputError(f"there is no permission to write {out}: write elsewhere")
    refuse_overwriting(out, inputs)
    if real.is_dir():
        if not kind.markers or (not kind.marks(real) and any(real.iterdir())):
            raise InputError(f"{out} is a folder and not an earlier result: choose another name")
    elif real.exists() and (kind.markers or not real.is_file()):
        raise InputError(f"{out} exists and is not an earlier result: choose another name")

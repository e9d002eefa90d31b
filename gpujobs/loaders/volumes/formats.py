"""The table of formats, and what goes by it: finding volumes and opening them."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError, require
from gpujobs.loaders.volumes import dicom_files
from gpujobs.loaders.volumes.arrays import array_source
from gpujobs.loaders.volumes.axes import by_rank, resolve_axes
from gpujobs.loaders.volumes.channel_files import channel_sets, stacked
from gpujobs.loaders.volumes.label_group import image_around
from gpujobs.loaders.volumes.limits import check_array
from gpujobs.loaders.volumes.listing import entries, note_skipped
from gpujobs.loaders.volumes.listing import is_path as is_path
from gpujobs.loaders.volumes.listing import natural_order as natural_order
from gpujobs.loaders.volumes.missing import with_attributes
from gpujobs.loaders.volumes.on_demand.libraries import adopt_lazy, holds_arrays, is_named_by_xarray
from gpujobs.loaders.volumes.slice_files import piled
from gpujobs.loaders.volumes.source import Header, Source, reading
from gpujobs.loaders.volumes.text_header import data_files
from gpujobs.loaders.volumes.urls import Url, parsed
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.text import listed, note, printable


@dataclass(frozen=True)
class Format:
    name: str
    """Its extra, and the module here that has `read_header` and, for the library's open arrays, `adopt`."""
    suffixes: str
    """In lower case, and each before any shorter one that it ends in."""
    writer: str
    """A subclass of `Writer`, as "module.Class". Empty for a format that is only read."""
    library: str = ""
    has_datasets: bool = True
    markers: tuple[str, ...] = ()
    """For a format that is a folder: files of which any one makes a folder a volume, whatever its name."""
    gives_way: bool = False
    """Whether a folder's files of it are passed over beside other volumes, as previews or originals."""

    def marks(self, folder: Path) -> bool:
        return any(os.path.isfile(folder / name) for name in self.markers)

    def load(self, module: str, name: str) -> Any:
        if self.library:
            require(self.library, self.name, name)
        return import_module(f"{__package__}.{module}")


_ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
ZARR = Format("zarr", ".ome.zarr .zarr", "zarr_writer.ZarrWriter", "zarr", markers=_ZARR_MARKERS)
DICOM = Format("dicom", dicom_files.SUFFIXES, "", "pydicom", gives_way=True)
IMAGES = Format("images", ".png .jpg .jpeg", "images.ImageWriter", "PIL", has_datasets=False, gives_way=True)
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
    ZARR,
    IMAGES,
    DICOM,
)
_BY_SUFFIX = {suffix: kind for kind in FORMATS for suffix in kind.suffixes.split()}

_DEEPEST_SERIES = 5
"""How many folders down DICOM is looked for. Archives and discs keep it under patient, study and series."""


def suffixes_of(kinds: Iterable[Format]) -> str:
    suffixes = (suffix for kind in kinds for suffix in kind.suffixes.split())
    return "one of " + ", ".join(suffix for suffix in suffixes if not suffix.startswith(".ome."))


_SUFFIXES = suffixes_of(FORMATS)


def split_name(name: str | os.PathLike) -> tuple[str, str]:
    """A file's name as stem and suffix, with .nii.gz and its like kept together."""
    name = Path(name).name
    for suffix in _BY_SUFFIX:
        if name.lower().endswith(suffix):
            return name[: -len(suffix)], name[-len(suffix) :]
    return os.path.splitext(name)


def format_named(path: Path) -> Format | None:
    return _BY_SUFFIX.get(".zarr" if image_around(path) else split_name(path)[1].lower())


def _format_of(path: Path) -> Format | None:
    named = format_named(path)
    if not os.path.isdir(path):
        return named
    marked = next((kind for kind in FORMATS if kind.marks(path)), None)
    return marked or (None if named and named.gives_way else named)


def is_volume_file(path: str | os.PathLike) -> bool:
    """Whether a folder's entry is one to read. Hidden files, such as macOS's `._scan.nii`, are not."""
    return not Path(path).name.startswith(".") and _format_of(Path(path)) is not None


def is_plain_folder(path: Path) -> bool:
    return os.path.isdir(path) and _format_of(path) is None


def _comes_first(path: Path) -> bool:
    return (kind := _format_of(path)) is not None and not kind.gives_way


def is_folder(path: Path) -> bool:
    """A Zarr store and a DICOM series are folders on the disk, but stand for one file."""
    return is_plain_folder(path) and (any(map(_comes_first, entries(path))) or dicom_in(path) != [path])


def dicom_in(folder: Path, depth: int = _DEEPEST_SERIES) -> list[Path]:
    """The DICOM volumes in and under a folder: the folders of series, and files that are whole images."""
    if not (is_plain_folder(folder) and os.access(folder, os.R_OK | os.X_OK)):
        return []
    shown = entries(folder)
    has_files = any(format_named(path) in (None, DICOM) and dicom_files.is_dicom(path) for path in shown)
    inner = [found for path in shown if depth for found in dicom_in(path, depth - 1)]
    if not has_files:
        return inner
    return DICOM.load(DICOM.name, f"the DICOM folder {folder}").volumes_among(folder, bool(inner)) + inner


def volumes_in(path: Path, known: Iterable[Any] = ()) -> list[Path]:
    """A folder's volumes, in `natural_order`. Any other path stands for itself."""
    if not is_plain_folder(path):
        return [path]
    shown, known = entries(path), list(known)
    if any(map(_comes_first, shown)):
        others = [each for each in shown if not _comes_first(each) and _is_readable(each)]
        note_skipped(
            path, others, "since PNG, JPEG and DICOM count only where there is no other volume", known
        )
        data = {file for each in shown for file in data_files(each)}
        files = files_in(path, _comes_first, "volume", _SUFFIXES, [*known, *others, *data])
        return [file for file in files if file not in data]
    if found := dicom_in(path):
        strays = [each for each in shown if not dicom_files.is_dicom(each)]
        note_skipped(path, strays, "as no DICOM image", known + found)
        return found
    return files_in(path, is_volume_file, "volume", _SUFFIXES, known)


def _is_readable(path: Path) -> bool:
    return is_volume_file(path) or dicom_files.is_dicom(path)


def stacks_in(path: Path, known: Iterable[Any] = ()) -> dict[Path, list[Path]]:
    """The slices of a folder or, if it has none, of each folder in it."""
    shown, known = entries(path), list(known)
    if not any(map(_is_readable, shown)):
        inner = [each for each in filter(is_plain_folder, shown) if any(map(_is_readable, entries(each)))]
        if not inner:
            raise InputError(f"there is no slice in the folder {path}: no file ends in {_SUFFIXES}")
        note_skipped(path, shown, "as no folder of slices", known + inner)
        return {each: stacks_in(each, known)[each] for each in inner}
    kinds = {each: _format_of(each) or DICOM for each in filter(_is_readable, shown)}
    commonest = Counter(kinds.values()).most_common(1)[0][0]
    slices = [each for each, kind in kinds.items() if kind == commonest]
    note_skipped(path, shown, "as not of the slices' format", known + slices)
    return {path: slices}


def files_in(
    folder: Path, wanted: Callable[[Path], bool], kind: str, suffixes: str, known: Iterable[Any]
) -> list[Path]:
    """A note names what is skipped, unless it is hidden, or is or holds a path `known` to be in use."""
    found = {path: wanted(path) for path in entries(folder)}
    if not any(found.values()):
        raise InputError(f"there is no {kind} in the folder {folder}: no file ends in {suffixes}")
    note_skipped(
        folder, [path for path in found if not found[path]], f"as no {kind} that gpujobs reads", known
    )
    return [path for path in found if found[path]]


def format_of_input(path: Path) -> Format | None:
    """A DICOM file or folder may have any name."""
    kind = _format_of(path)
    return DICOM if kind is None and (os.path.isdir(path) or dicom_files.is_dicom(path)) else kind


def open_volume(
    source: Any,
    *,
    axes: str | None = None,
    dataset: str | None = None,
    stack: bool = False,
    guess: Callable[[tuple[int, ...]], str | None] | None = None,
) -> Volume:
    """Read the header of a file, or wrap an array, and refuse what can't be a volume.

    With `stack`, a folder or a list of files are the slices of one volume, and `axes` are those of a slice.
    `guess` may give the axes for the shape of an array that names none.
    """
    if isinstance(source, Volume):
        return source
    source = parsed(source)
    if isinstance(source, list | tuple) and source and all(map(is_path, source)):
        files = list(map(_absolute, source))
        if stack and not all(map(is_plain_folder, files)):
            return _open_slices(files, axes, dataset)
        return _open_channels(files, axes, dataset, stack)
    if stack and is_path(source) and is_plain_folder(folder := _absolute(source)):
        if len(stacks := stacks_in(folder)) > 1:
            raise InputError(f"{source} holds {len(stacks)} folders of slices: name one of them")
        return _open_slices(next(iter(stacks.values())), axes, dataset)
    if dataset is not None and not (is_path(source) or isinstance(source, Url) or holds_arrays(source)):
        raise InputError(f"dataset {dataset!r} names an array in a file, but the volume is an array")
    stored, header = _open(source, dataset)
    if axes is None and is_named_by_xarray(source):
        _note_named_axes(header.axes, by_rank(len(stored.shape)))
    path = _absolute(source) if is_path(source) else getattr(stored, "path", None)
    if guess and axes is None and header.axes is None:
        axes = guess(stored.shape)
    return _volume(source if isinstance(source, Url) else path, stored, header, axes)


def _volume(place: Path | Url | None, stored: Source, header: Header, axes: str | None) -> Volume:
    name, path = place.name if place else "the array", place if isinstance(place, Path) else None
    check_array(name, stored.shape, stored.dtype)
    letters, frame_time = resolve_axes(name, stored.shape, header.axes, axes), None
    if "T" not in letters:
        frame_time = header.timing if axes is None and letters == "XYZC" else None
        header = replace(header, timing=None)
    return Volume(
        name, path, stored, letters, header, frame_time=frame_time, url=getattr(stored, "url", None)
    )


def _note_named_axes(named: str | None, ranked: str | None) -> None:
    if named and ranked and named != ranked:
        note(f"by its dimensions' names, the array's axes are {named} and not {ranked}; axes= says otherwise")


def _open_slices(files: Sequence[Path], axes: str | None, dataset: str | None) -> Volume:
    """DICOM files that state their positions go by those, and not by their names."""
    files = sorted(set(files), key=lambda file: (natural_order(Path(file.name.casefold())), file))
    folder = Path(os.path.commonpath([file.parent for file in files]))
    if all(format_of_input(file) == DICOM for file in files):
        reader = DICOM.load(DICOM.name, folder.name)
        if reader.have_positions(files):
            stored, header = reader.read_files(folder.name, files, dataset)
            return _volume(folder, stored, header, axes)
    return piled(folder, [open_volume(file, axes=axes, dataset=dataset) for file in files])


def _open_channels(files: list[Path], axes: str | None, dataset: str | None, stack: bool) -> Volume:
    """Their names must say that they are channels, since a list could as well mean several volumes."""
    for scan, found in channel_sets(files).items():
        if len(found) == len(files):
            return stacked(
                scan.name, [open_volume(file, axes=axes, dataset=dataset, stack=stack) for file in found]
            )
    raise InputError(
        "a list of files is one volume only as its channels, NAME_0000, NAME_0001 and so on; "
        "give other files one at a time, or slices with stack=True"
    )


def open_array(given: Any, dataset: str | None, name: str) -> Source:
    """A file's or the caller's numbers, of any rank and with no meaning given to the axes."""
    stored, _ = _open(given, dataset)
    check_array(os.fspath(given) if is_path(given) else name, stored.shape, stored.dtype)
    return stored


def _absolute(path: Any) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _open(given: Any, dataset: str | None) -> tuple[Source, Header]:
    if isinstance(given, Volume):
        return given.source, given.header
    if isinstance(url := parsed(given), Url):
        return ZARR.load(ZARR.name, url.name).read_url(url, dataset)
    if is_path(given):
        return _open_file(_absolute(given), os.fspath(given), dataset)
    # An array of a format's own library is read from its file where it has one, and not copied.
    library = type(given).__module__.partition(".")[0]
    for reader in (kind.load(kind.name, "the array") for kind in FORMATS if kind.library == library):
        if hasattr(reader, "adopt") and (found := reader.adopt(given)):
            return found
    if found := adopt_lazy(given, dataset):
        return found
    source = array_source(given)
    header = with_attributes(Header(), getattr(given, "attrs", None), source.dtype)
    if library == "monai" and not np.array_equal(affine := np.array(given.affine.tolist()), np.eye(4)):
        return source, replace(
            header, affine=tuple(affine.ravel().tolist()) if affine.shape == (4, 4) else None
        )
    return source, header


def _open_file(path: Path, given: str, dataset: str | None) -> tuple[Source, Header]:
    if not os.path.exists(path):
        raise InputError(f"{given} doesn't exist: check the path")
    kind = format_of_input(path)
    if path.is_dir() and not (kind and kind.marks(path)):
        path = _only_series(path, given)
    if kind is None:
        raise InputError(f"{given} is in no format that gpujobs reads: convert it to {_SUFFIXES}")
    if not path.is_dir() and not (path.is_file() and path.stat().st_size):
        raise InputError(f"{given} is empty: copy or save it again")
    if dataset is not None and not kind.has_datasets:
        raise InputError(f"{path.name} holds one array, so it has no {dataset!r}: leave out --dataset")
    reader = kind.load(kind.name, path.name)
    with reading(path.name):
        return reader.read_header(path, dataset)


def _only_series(folder: Path, given: str) -> Path:
    if not (found := dicom_in(folder)):
        raise InputError(
            f"{given} is a folder and not a Zarr store or a DICOM series: name the files in it, or add "
            "--stack (stack=True) if they are the slices of one volume"
        )
    if folder in found and len(found) > 1:
        inner = listed([printable(str(path.relative_to(folder))) for path in found[1:]], 8)
        note(f"{folder.name}: its own files are one volume, without the DICOM in {inner}")
    if folder in found or all(path.parent == folder and path.is_file() for path in found):
        return folder
    if len(found) > 1:
        names = listed([path.relative_to(folder) for path in found], 8)
        raise InputError(
            f"{given} holds {len(found)} DICOM volumes: name one of {names}, or give -o a folder"
        )
    return found[0]

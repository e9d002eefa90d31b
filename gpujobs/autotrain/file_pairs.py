"""Which file of labels belongs to which image."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from gpujobs.autotrain.file_names import FileNames, case_of, stem_of
from gpujobs.autotrain.options import TrainOptions
from gpujobs.errors import InputError, MissingExtraError
from gpujobs.grouping import by_key
from gpujobs.loaders.volumes.channel_files import channel_sets, with_sets
from gpujobs.loaders.volumes.formats import files_in, is_folder, natural_order, volumes_in
from gpujobs.text import listed

_TABLES = (".csv", ".tsv", ".txt", ".npy")
_TABLES_NAMED = "one of " + ", ".join(_TABLES)


class Problems:
    """Collects what is wrong with the files, so that the user can fix it all in one go."""

    def __init__(self) -> None:
        self._found: dict[str, list[str]] = defaultdict(list)

    def add(self, kind: str, item: str) -> None:
        self._found[kind].append(item)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Note a refusal, and go on with the next file."""
        try:
            yield
        except MissingExtraError:  # no fault of the file
            raise
        except InputError as error:
            self.add("files that can't be read", str(error))

    def raise_any(self) -> None:
        if self._found:
            lines = [f"{kind}: {listed(items)}" for kind, items in self._found.items()]
            raise InputError("\n  ".join(["fix or remove these files before training", *lines]))


def find(options: TrainOptions) -> tuple[list[Path], list[Path]]:
    """The files of images, and those of labels or positions."""
    known: list[Any] = [*options.images, *(options.labels or ()), options.out, options.log_dir]
    known += [options.model and options.model.rpartition(":")[0], *(options.positions or ())]
    if options.labels:
        images = _expand(options.images, partial(volumes_in, known=known))
        return images, _expand(options.labels, partial(volumes_in, known=known))
    # Images and tables may share a folder.
    folders = [path.expanduser() for path in options.positions or () if is_folder(path.expanduser())]
    known += [path for folder in folders for path in folder.iterdir() if _is_table(path)]
    images = _expand(options.images, partial(volumes_in, known=known))
    tables = partial(files_in, wanted=_is_table, kind="table", suffixes=_TABLES_NAMED, known=known + images)
    return images, _expand(options.positions or (), tables)


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLES


def _expand(paths: Iterable[Path], inside: Callable[[Path], list[Path]]) -> list[Path]:
    """The given files and those in the given folders, by name, whatever order they were typed in."""
    files: set[Path] = set()
    for path in map(Path.expanduser, paths):
        if not path.exists():
            raise InputError(f"{path} doesn't exist; check the path")
        files.update(inside(path) if is_folder(path) else [path])
    return sorted(files, key=natural_order)


def scans_among(images: Sequence[Path], partners: Sequence[Path]) -> dict[Path, Path | list[Path]]:
    """Each scan's name and what to open. Numbered files are channels if they have one partner in common."""
    cases, stems = set(map(_case, partners)), set(map(stem_of, partners))
    sets = {
        scan: files
        for scan, files in channel_sets(images).items()
        if (_case(scan) in cases or (len(partners) <= 1 and len(files) == len(images)))
        and scan not in images
        and stems.isdisjoint(map(stem_of, files))
        and cases.isdisjoint(map(_case, files[1:]))
    }
    return {scan: sets.get(scan, scan) for scan in with_sets(images, sets)}


def pair_given(
    given: Sequence[Path], images: Sequence[Path], labels: Sequence[Path], problems: Problems
) -> list[tuple[Path, Path]]:
    """Pair by equal names without their suffixes, and then the rest by their folders and by `case_of`.

    Images that were `given` one by one are a selection: labels that have no image are passed over, and a
    lone image takes lone labels of any name.
    """
    selection = not any(is_folder(path.expanduser()) for path in given)
    if selection and len(images) == len(labels) == 1:
        return [(images[0], labels[0])]
    partners: dict[Path, Path] = {}
    scans, others = FileNames(images), FileNames(labels)
    for key in (FileNames.name, FileNames.only_channel, FileNames.way, FileNames.folder, FileNames.case):
        taken = set(partners.values())
        wanted = by_key((image for image in images if image not in partners), partial(key, scans))
        offered = by_key((label for label in labels if label not in taken), partial(key, others))
        pairs = ((wanted[name], offered[name]) for name in wanted if name in offered)
        partners |= {ours[0]: theirs[0] for ours, theirs in pairs if len(ours) == len(theirs) == 1}
    for name, ours in wanted.items():
        if name not in offered:
            for image in ours:
                problems.add("images without labels", scans.shown(image))
        elif ours[0] not in partners:
            names = [*map(scans.shown, ours), *map(others.shown, offered[name])]
            problems.add("names that pair in several ways", " ".join(names))
    if not selection:
        for label in (label for name in offered if name not in wanted for label in offered[name]):
            problems.add("labels without an image", others.shown(label))
    return [(image, partners[image]) for image in images if image in partners]


def _case(path: Path) -> str:
    return case_of(stem_of(path))

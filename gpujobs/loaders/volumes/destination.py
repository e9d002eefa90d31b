"""Whether a result can be written under a name, and by which writer."""

import os
from collections.abc import Collection
from pathlib import Path

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.formats import FORMATS, Format, format_named, suffixes_of
from gpujobs.loaders.volumes.label_group import image_around
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import ResultSpec, Writer

_SUFFIXES = suffixes_of(kind for kind in FORMATS if kind.writer)


def plan_result(out: Path, spec: ResultSpec, like: Volume, token: str) -> Writer:
    """Check that the result can be written to `out`, and say how. Nothing is created yet."""
    out = Path(out).expanduser()
    if (kind := format_named(out)) is None:
        raise InputError(f"can't tell a format from the name {out.name}: end it with {_SUFFIXES}")
    if not kind.writer:
        raise InputError(f"{out.name} would be DICOM, which gpujobs only reads: write .nii.gz")
    _check_destination(out, kind, [os.path.realpath(path) for path in like.files])
    module, _, name = ("zarr_labels.LabelGroupWriter" if image_around(out) else kind.writer).partition(".")
    return getattr(kind.load(module, out.name), name)(out, spec, like, token)


def refuse_overwriting(out: Path, inputs: Collection[str]) -> None:
    """`inputs` are real paths. With Zarr's folders, one may lie in the result, or the result in one."""
    real = Path(os.path.realpath(out))
    inside = real.is_dir() and any(path.startswith(f"{real}/") for path in inputs)
    around = () if image_around(real) else real.parents  # an image's labels are meant to lie in it
    if inside or any(str(path) in inputs for path in (real, *around)):
        raise InputError(f"writing {out} would overwrite an input: choose another name")


def _check_destination(out: Path, kind: Format, inputs: Collection[str]) -> None:
    real = Path(os.path.realpath(out))
    folder = image_around(real) or real.parent
    if not os.path.isdir(folder):
        raise InputError(f"the folder {out.parent} doesn't exist: create it, or write elsewhere")
    if len(os.fsencode(real.name)) > os.pathconf(folder, "PC_NAME_MAX"):
        raise InputError(f"the name {out.name[:40]}... is too long for a file: shorten it")
    if not os.access(folder, os.W_OK | os.X_OK) or (real.exists() and not os.access(real, os.W_OK)):
        raise InputError(f"there is no permission to write {out}: write elsewhere")
    refuse_overwriting(out, inputs)
    if real.is_dir():
        if not kind.markers or (not kind.marks(real) and any(real.iterdir())):
            raise InputError(f"{out} is a folder and not an earlier result: choose another name")
    elif real.exists() and (kind.markers or not real.is_file()):
        raise InputError(f"{out} exists and is not an earlier result: choose another name")

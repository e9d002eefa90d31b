"""`gpujobs map`: from its arguments to rows, a model and a run."""

import hashlib
import os
import re
from argparse import Namespace
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError, check_choice, require
from gpujobs.inference.model_files import files_of
from gpujobs.inference.options import as_place
from gpujobs.inference.rows import models, pictures
from gpujobs.inference.rows.files import ArrayFile, PathRows, TableRows, bad_rows_file, listing_file, rows_at
from gpujobs.inference.rows.models import ModelOptions
from gpujobs.inference.rows.run import Finished, RunOptions, check_out, run_rows
from gpujobs.inference.rows.sources import Rows
from gpujobs.inference.rows.tables import CsvFile
from gpujobs.inference.rows.task import Task
from gpujobs.inference.uploads import Uploads
from gpujobs.kernels.frameworks import PRECISIONS
from gpujobs.kernels.sources.base import ModelSource
from gpujobs.kernels.sources.factories import FactorySource
from gpujobs.kernels.sources.files import FileSource
from gpujobs.kernels.sources.resolve import source_for
from gpujobs.loaders.volumes.urls import real_name
from gpujobs.log.files import atomic
from gpujobs.scheduler.inputs import with_imports
from gpujobs.text import listed, note

TEXT_SIZES = (32, 1024), (256, 32768)
"""The most texts in a batch and its most tokens, on CPUs and on GPUs. A CPU is quickest within its cache."""
PICTURE_SIZES = (16, None), (128, None)
_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?")


def map_files(args: Namespace) -> Finished:
    place = as_place("-o", args.out)
    assert place
    digest, stem = hashlib.sha256(os.fsencode(real_name(place))).hexdigest()[:8], Path(place.name).stem
    run_dir = args.log_dir / f"map-{re.sub(r'[^A-Za-z0-9_]+', '-', stem)[:40]}-{digest}"
    with Uploads(run_dir, args.cluster) as uploads:
        finished = _map_to_disk(args, out := uploads.on_disk(place), run_dir)
        places = uploads.send(finished.paths.values(), [bad_rows_file(out), listing_file(out)])
    return replace(finished, paths=dict(zip(finished.paths, places, strict=True)))


def _map_to_disk(args: Namespace, out: Path, run_dir: Path) -> Finished:
    source = _network_file(args)
    rows = rows_at(args.inputs, out, args.log_dir, pictures.SUFFIXES)
    if not rows.count:
        raise InputError(f"{rows.name} has no rows")
    options = _model_options(args, rows, source, labelled=out.suffix.lower() != ".npy")
    keep = _columns(rows, args.keep, "--keep")
    if isinstance(rows, PathRows) and options.labelled:
        keep = ("path",)
    for table in rows.tables if isinstance(rows, TableRows) and options.columns else ():
        table.columns = [*dict.fromkeys((*options.columns, *keep))]
    task = Task(
        models.run_model,
        partial(models.load, options, source),
        models.prepare,
        models.length if options.takes == "texts" else None,
        args.batch_size,
        keep=keep,
        default_sizes=TEXT_SIZES if options.takes == "texts" else PICTURE_SIZES,
        key=_key(options, source),
    )
    check_out(out, task)
    run = RunOptions(
        out.name,
        args.devices,
        out,
        run_dir,
        (lambda _: None) if args.on_error == "collect" else None,
        args.threads,
        args.cluster,
        not args.quiet,
        args.fresh,
        source.preload() if source else ["torch"],
        {"Model": args.model},
        files_of(source) if source else [Path(options.name)] * os.path.isdir(options.name),
    )
    finished = run_rows(task, rows, run)
    if isinstance(rows, PathRows) and not options.labelled:
        with atomic(listing := listing_file(out)) as hidden:
            hidden.write_bytes(b"".join(os.fsencode(path) + b"\n" for path in rows.paths))
        note(f"{listing.name} names the file of each row")
    else:
        listing_file(out).unlink(missing_ok=True)  # an earlier result's
    return finished


def _key(options: ModelOptions, source: ModelSource | None) -> dict[str, Any]:
    """Files that it names count by their stamps. An option counts only while it is set."""
    values = {**asdict(options), **asdict(options.steps), "steps": None, "trust_code": None}
    if source:
        home = str(source.source).rpartition(":")[0]
        values["files"] = [*map(str, source.files), *with_imports([home] * home.endswith(".py"), ["."])]
    # Others are quoted, lest a word such as "pictures" be taken for the folder of that name.
    paths = ("name", "processor", "files")
    return {name: value if name in paths else repr(value) for name, value in values.items() if value}


def _network_file(args: Namespace) -> ModelSource | None:
    """None for a model of Hugging Face's, which workers look up."""
    path = Path(args.model).expanduser().absolute()
    if FileSource.recognise(args.model, path) or FactorySource.recognise(args.model, path):
        return source_for(args.model, args.weights)
    if args.weights:
        raise InputError("--weights goes with --model file.py:name")
    if path.is_dir() and not any((path / name).exists() for name in ("config.json", "modules.json")):
        raise InputError(f"{args.model} has no config.json or modules.json; for volumes, use gpujobs infer")
    looks_like_file = path.suffix.lower() in (".onnx", ".pt", ".pth", ".pt2") or args.model.startswith(".")
    if not path.is_dir() and (path.exists() or looks_like_file or not _HUB_NAME.fullmatch(args.model)):
        raise InputError(
            f"the model {args.model} {'is in no known format' if path.exists() else 'does not exist'}. "
            "Give a Hugging Face folder or name, an ONNX, TorchScript or torch.export file, or file.py:name"
        )
    return None


def _model_options(args: Namespace, rows: Rows, source: ModelSource | None, labelled: bool) -> ModelOptions:
    check_choice("--precision", args.precision, PRECISIONS)
    folder = Path(args.model).expanduser()
    name = str(folder.absolute()) if folder.is_dir() else args.model
    options = ModelOptions(name, "texts", (), labelled, args.prompt, args.precision, args.trust_code)
    if args.column and not isinstance(rows, TableRows):
        raise InputError(f"{rows.name} is no table, and so has no --column")
    if isinstance(rows, ArrayFile):
        options = replace(options, takes="numbers")
    elif isinstance(rows, TableRows):
        options = replace(options, columns=_text_columns(rows, args.column))
        if args.pictures:
            options = replace(options, takes="pictures")
    elif rows.read(0, 1)[0].lower().endswith(pictures.SUFFIXES):
        options = replace(options, takes="pictures")
    else:
        options = replace(options, in_files=True)
        if other := next(
            (p for p in rows.read(0, rows.count or 0) if not p.lower().endswith((".txt", ".md"))), None
        ):
            raise InputError(
                f"{other} is no picture or text, and lies among files that aren't all tables; use a pattern"
            )
    if source and options.takes == "texts":
        raise InputError(f"{args.model} brings no tokeniser; give a Hugging Face model, or use map_batches")
    if not source and options.takes == "numbers":
        raise InputError(f"{args.model} takes texts or pictures, and {rows.name} is an array")
    return _with_picture_steps(options, args, source)


def _with_picture_steps(options: ModelOptions, args: Namespace, source: ModelSource | None) -> ModelOptions:
    mean, std = pictures.IMAGENET if args.imagenet else (args.mean, args.std)
    if args.imagenet and (args.mean or args.std):
        raise InputError("--imagenet stands for --mean and --std; give either")
    steps = pictures.PictureSteps(tuple(args.resize), tuple(args.crop), tuple(mean), tuple(std))
    if options.takes == "pictures":  # or the first picture would be blamed
        require("PIL", "images", "reading pictures")
    own_steps = source and options.takes == "pictures" and not args.processor
    if steps != pictures.PictureSteps() and not own_steps:
        raise InputError("--resize, --crop, --mean and --std are for pictures that no processor prepares")
    if (args.processor and options.takes != "pictures") or (args.prompt and options.takes != "texts"):
        raise InputError("--processor is for pictures, and --prompt for texts")
    if own_steps and not (mean or std):
        note("the model gets values from 0 to 1; if it expects others, give --imagenet, or --mean and --std")
    return replace(options, steps=steps, processor=args.processor)


def _text_columns(rows: TableRows, names: list[str]) -> tuple[str, ...]:
    headings = [name for name in rows.tables[0].headings if name]
    if not (names or headings) or (rows.lone_column and names in ([], [rows.lone_column])):
        return ()
    if len(names) > 2:
        raise InputError("--column takes one name, or two for pairs of texts")
    if not names and len(headings) > 1 and "text" not in map(str.casefold, headings):
        raise InputError(f"say with --column which of these is the model's input: {listed(headings)}")
    if not names and isinstance(rows.tables[0], CsvFile) and "text" not in map(str.casefold, headings):
        note(f"taking {headings[0][:60]!r} for the column's name; if it is a row, add a header above it")
    return _columns(rows, names or (headings if len(headings) == 1 else ["text"]), "--column")


def _columns(rows: Rows, names: list[str], flag: str) -> tuple[str, ...]:
    """Those names as the tables spell them."""
    tables: list[Any] = (
        [table for table in rows.tables if table.count] if isinstance(rows, TableRows) else [rows]
    )
    found = []
    for name in names:
        for table in tables:
            headings = [table.lone_column] if table.lone_column else getattr(table, "headings", [])
            like = [each for each in headings if each.casefold() == name.casefold()]
            if name not in headings and (len(like) != 1 or table is not tables[0]):
                raise InputError(
                    f"{flag} {name}: {table.name} has only {listed(headings) or 'rows without columns'}"
                )
            name = name if name in headings else like[0]
        found.append(name)
    return tuple(dict.fromkeys(found))

"""`gpujobs objects`, and the options that `gpujobs infer` shares with it."""

import argparse
import re
from dataclasses import replace
from typing import Any

from gpujobs.cli import options
from gpujobs.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example: gpujobs objects scan.tif --threshold 100 -o labels.ome.zarr --table cells.csv"
    add = parser.add_argument
    add("volume", metavar="VOLUME", help="a map of classes, or any volume with --threshold")
    add("-o", "--out", help="the labels' file (default: under ./log, or none with --table)")
    add_object_options(parser)
    add("--intensity", metavar="FILE", help="a volume on the same grid, to measure in each object")
    add("--intensity-dataset", metavar="NAME", help="its array or DICOM series, of several")
    add("--block", nargs="+", type=int, metavar="N", help="the size of a unit of work")
    add("--axes", help="a letter of TCZYX for each axis, such as YXC")
    add("--dataset", metavar="NAME", help="the array or DICOM series to read, of several")
    add("--stack", action="store_true", help="a folder of 2-D images is one volume")
    options.add_run_options(parser)
    add("--devices", nargs="+", metavar="N", help="a CPU worker for each entry (default: one for each core)")
    options.add_cluster(parser)


def add_object_options(group: Any) -> None:
    add = group.add_argument
    add("--table", metavar="FILE", help="a .csv or .parquet file with a row for each object")
    add("--threshold", type=_number, metavar="T", help="the foreground is above this")
    add(
        "--connectivity",
        type=int,
        default=1,
        metavar="N",
        help="1: faces (the default), 2: edges, 3: corners",
    )
    add("--min-size", type=int, default=0, metavar="N", help="drop objects of fewer voxels")
    add("--peaks", action="store_true", help="list local maxima in place of objects")
    add("--min-distance", nargs="+", type=int, metavar="N", help="between peaks, in voxels (default: 1)")
    add("--channel", type=int, metavar="N", help="the one to search, counted from 0")


def _number(text: str) -> float:
    """A whole one stays whole, so that it compares exactly with any integers."""
    return int(text) if re.fullmatch(r"-?\d{1,18}", text) else float(text)


def object_options(args: argparse.Namespace, labels: str | None, block: Any = None) -> Any:
    from gpujobs.inference.objects.options import ObjectOptions
    from gpujobs.inference.options import as_place

    if args.min_distance and not args.peaks:
        raise InputError("--min-distance needs --peaks")
    distance, paths = (
        args.min_distance or (1 if args.peaks else None),
        (as_place("labels", labels), as_place("table", args.table)),
    )
    return ObjectOptions(
        args.threshold, args.connectivity, args.min_size, distance, args.channel, block, *paths
    )


def run(args: argparse.Namespace) -> int:
    from gpujobs.inference.objects.api import search_volume
    from gpujobs.inference.objects.search_setup import open_intensity
    from gpujobs.inference.output_paths import run_dir_for
    from gpujobs.loaders.volumes import open_volume
    from gpujobs.loaders.volumes.urls import as_typed, real_name

    chosen = object_options(args, args.out, args.block)
    volume = open_volume(args.volume, axes=args.axes, dataset=args.dataset, stack=args.stack)
    intensity = args.intensity and open_intensity(args.intensity, volume, args.intensity_dataset, args.stack)
    # A result has one run directory, whatever the options are.
    named = chosen.labels or chosen.table
    what = chosen.key(), args.dataset, args.axes, args.intensity, args.intensity_dataset
    key = real_name(named or args.volume) + ("" if named else repr(what))
    folder = run_dir_for(args.log_dir, "objects", (named or volume).name, key)
    if not chosen.table:
        chosen = replace(
            chosen,
            table=folder / "table.csv",
            labels=named or (None if args.peaks else folder / "labels.npy"),
        )
    with search_volume(
        volume, chosen, intensity or None, args.devices, args.cluster, folder, not args.quiet, args.fresh
    ):
        paths = [chosen.table, chosen.labels] if not args.table else [chosen.labels, chosen.table]
    for path in filter(None, paths):
        print(as_typed(path))
    return 0

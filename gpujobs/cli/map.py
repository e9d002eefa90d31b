"""`gpujobs map`"""

import argparse
from typing import Any

from gpujobs.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "example: gpujobs map corpus.jsonl --model sentence-transformers/all-MiniLM-L6-v2 -o x.npy"
    )
    add = parser.add_argument
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "NAME"}
    add("inputs", nargs="+", metavar="INPUT", help="JSONL, CSV, text, Parquet or .npy files; or pictures")
    add("-o", "--out", required=True, help="a .npy, .parquet or .jsonl file")
    add("--column", help="the one with the text; two for pairs (default: text)", **names)
    add("--keep", help="columns to put beside the outputs in a table", **names)
    add("--pictures", action="store_true", help="the column or the lines hold the paths of pictures")
    add("--batch-size", type=int, metavar="N", help="rows in a batch (default: by device and length)")
    add(
        "--on-error",
        choices=("raise", "collect"),
        default="raise",
        help="at a bad row, stop (the default), or go on and list it",
    )
    options.add_run_options(parser)
    options.add_devices(parser)
    options.add_cluster(parser)
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        required=True,
        metavar="SOURCE",
        help="a Hugging Face folder or name; an ONNX, TorchScript or torch.export file; or file.py:name",
    )
    add("--weights", metavar="FILE", help="for file.py:name")
    add("--prompt", metavar="TEXT", help="put before each text, such as 'query: '")
    add("--precision", type=str.lower, default="fp32", metavar="X", help="fp32, bf16 or fp16")
    add("--trust-code", action="store_true", help="allow a Hugging Face model's own code to run")
    add = parser.add_argument_group("pictures, for a model that isn't Hugging Face's").add_argument
    add(
        "--resize", nargs="+", type=int, default=[], metavar="N", help="the shorter side, or height and width"
    )
    add("--crop", nargs="+", type=int, default=[], metavar="N", help="then keep so much of the middle")
    add("--mean", nargs="+", type=float, default=[], metavar="X", help="taken off the values from 0 to 1")
    add("--std", nargs="+", type=float, default=[], metavar="X", help="by which they are then divided")
    add("--imagenet", action="store_true", help="ImageNet's mean and std")
    add("--processor", metavar="SOURCE", help="instead, the image processor of this Hugging Face model")


def run(args: argparse.Namespace) -> int:
    from gpujobs.inference.rows.command import map_files
    from gpujobs.loaders.volumes.urls import as_typed

    finished = map_files(args)
    for path in finished.paths.values():
        print(as_typed(path))
    return int(bool(finished.bad_rows))

"""`gpujobs train`: a model from a folder of scans and their labels."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from gpujobs.autotrain.options import DEFAULT_EPOCHS, TrainOptions
from gpujobs.cli import options
from gpujobs.kernels.frameworks import PRECISIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data")
    paths: dict[str, Any] = {"nargs": "+", "type": Path, "metavar": "PATH"}
    group.add_argument("--images", required=True, help="a folder of scans, or files", **paths)
    targets = group.add_mutually_exclusive_group(required=True)
    targets.add_argument("--labels", help="label maps named like the images: trains a segmentation", **paths)
    targets.add_argument("--positions", help="tables of labelled positions: trains a classifier", **paths)
    group.add_argument("--axes", help="the images' axes, such as ZYX or YXC")
    group.add_argument("--dataset", metavar="NAME", help="the image in a file that holds several arrays")
    group.add_argument("--label-dataset", metavar="NAME", help="the labels in such a file")
    group.add_argument("--ignore-label", type=int, metavar="N", help="the value of unlabelled voxels")
    group.add_argument(
        "--validation", type=float, default=0.1, metavar="F", help="the share to hold out (default: 0.1)"
    )

    group = parser.add_argument_group("model")
    group.add_argument(
        "-o", "--out", type=Path, required=True, metavar="MODEL_DIR", help="the folder to write"
    )
    group.add_argument("--model", metavar="SOURCE", help="file.py:name or module:name that returns your own")
    group.add_argument("--patch", nargs="+", type=int, metavar="N", help="the size that the model sees")
    group.add_argument(
        "--orientation", metavar="RAS", help="turn scans to this, or none (default: the usual one)"
    )
    group.add_argument(
        "--spacing",
        nargs="+",
        metavar="MM",
        help="resample scans to this, or none (default: the typical one)",
    )
    options.add_normalize(group)
    group.add_argument("--width", type=int, metavar="N", help="the channels of the network's first level")

    group = parser.add_argument_group("training")
    group.add_argument("--epochs", type=int, metavar="N", help=f"train this long (default: {DEFAULT_EPOCHS})")
    group.add_argument(
        "--minutes", type=float, metavar="M", help="train this long, earlier attempts included"
    )
    group.add_argument("--batch-size", type=int, metavar="N", help="patches in an update, over all devices")
    group.add_argument("--lr", type=float, metavar="RATE", help="the highest learning rate")
    group.add_argument(
        "--precision", type=str.lower, choices=PRECISIONS, help="default: the devices' fastest"
    )
    group.add_argument("--mirror", action=argparse.BooleanOptionalAction, help="along all axes, or none")
    group.add_argument(
        "--hard-negatives", type=float, metavar="F", help="the share of negatives made by shifting positives"
    )
    group.add_argument("--jitter", type=int, metavar="N", help="move positives by up to N voxels")
    group.add_argument("--seed", type=int, default=0, metavar="N", help="for the split, weights and patches")

    options.add_devices(parser)
    parser.add_argument("--cluster", choices=["mpi"], help="train on the ranks that mpiexec or srun started")
    options.add_run_options(parser)


def run(args: argparse.Namespace) -> int:
    from gpujobs.autotrain.train import train

    given = {field.name: getattr(args, field.name) for field in fields(TrainOptions)}
    given |= {"out": args.out.expanduser(), "normalize": options.normalization(args)}
    given["spacing"] = args.spacing and " ".join(args.spacing)
    for line in train(TrainOptions(**given)):
        print(line)
    return 0

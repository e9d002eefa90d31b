"""`gpujobs infer`."""

import argparse
from typing import Any

from gpujobs.cli import options
from gpujobs.cli.objects import add_object_options, object_options
from gpujobs.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("volumes", nargs="+", metavar="VOLUME", help="files, or folders of them")
    parser.add_argument("-o", "--out", help="the result's file; a folder for several (default: under ./log)")
    parser.add_argument("--dry-run", action="store_true", help="print the plan, with its memory and disk")
    options.add_run_options(parser)
    options.add_devices(parser)
    options.add_cluster(parser)
    _add_model(parser.add_argument_group("model"))
    _add_tiling(parser.add_argument_group("tiling (default: exact tiles, found by probing the model)"))
    group = parser.add_argument_group("input and result")
    group.add_argument("--axes", help="a letter of TCZYX for each axis, such as YXC")
    group.add_argument("--dataset", metavar="NAME", help="the array or DICOM series to read, of several")
    group.add_argument("--stack", action="store_true", help="a folder of 2-D images is one volume")
    group.add_argument("--mask", metavar="FILE", help="work only where this is not zero")
    group.add_argument("--roi", type=_roi, metavar="A:B,...", help="only this region, such as 0:100,:,50:")
    group.add_argument("--dtype", help="of the result, such as float16")
    group = parser.add_argument_group("objects in the result")
    add_object_options(group)
    group.add_argument("--labels", metavar="FILE", help="a volume with their ids")


def _add_model(group: Any) -> None:
    group.add_argument(
        "--model",
        metavar="SOURCE",
        help="an ONNX, TorchScript or torch.export file, a trained or nnU-Net folder, a bioimage.io package, "
        "a MONAI bundle, file.py:name, or blobs (the default); repeat it for an ensemble",
        action="append",
    )
    group.add_argument(
        "--weights", metavar="FILE", help="or a training folder; repeat for an ensemble", action="append"
    )
    group.add_argument("--weights-key", metavar="KEY", help="the set to take, of several in the weights")
    group.add_argument("--folds", nargs="+", metavar="N", help="of an nnU-Net folder (default: all it has)")
    group.add_argument("--trust-code", action="store_true", help="allow a package's own code to run")
    group.add_argument("--orientation", metavar="RAS", help="where the axes of the model's input point")
    group.add_argument(
        "--spacing", nargs="+", metavar="MM", help="the model's voxel size, such as 1 or 0.5um"
    )
    options.add_normalize(group)
    group.add_argument("--activation", type=str.lower, metavar="X", help="softmax, sigmoid, argmax or none")
    group.add_argument("--precision", type=str.lower, default="fp32", metavar="X", help="fp32, bf16 or fp16")
    group.add_argument("--compile", action="store_true", help="torch.compile, for windows and patches")
    group.add_argument("--cuda-graphs", action="store_true", help="CUDA graphs, for windows and patches")
    group.add_argument("--tta", action=argparse.BooleanOptionalAction, help="average over mirror images")
    group.add_argument("--mirror-axes", nargs="+", type=int, metavar="N", help="the model's axes for --tta")
    group.add_argument(
        "--channels-last", action=argparse.BooleanOptionalAction, help="the model takes (N, Y, X, C)"
    )
    group.add_argument("--batch-size", type=int, metavar="N", help="inputs in one call (default: by size)")
    group.add_argument("--on-device", action="store_true", help="give a plain function CuPy arrays on a GPU")
    group.add_argument("--instances", action="store_true", help="the model numbers the objects of each tile")
    group.add_argument("--output-key", metavar="KEY", help="the one to keep, of several outputs")
    group.add_argument(
        "--crop", nargs="+", type=int, metavar="N", help="voxels that the output loses per side"
    )
    group.add_argument("--downscale", type=int, default=1, metavar="N", help="how much coarser the output is")


def _add_tiling(group: Any) -> None:
    numbers = {"nargs": "+", "type": int, "metavar": "N"}
    group.add_argument("--window", help="overlapping windows of this size", **numbers)
    group.add_argument("--overlap", type=float, metavar="F", help="of windows (default: the model's, or 0.5)")
    group.add_argument(
        "--blend", type=str.lower, metavar="B", help="gaussian (the default), constant or nnunet"
    )
    group.add_argument("--halo", help="real voxels around each tile", **numbers)
    group.add_argument("--tile", help="the kept part of a tile", **numbers)
    group.add_argument("--align", help="the model's total stride", **numbers)
    group.add_argument("--positions", metavar="FILE", help="a table of positions, for one patch at each")
    group.add_argument("--patch", help="the size of those patches", **numbers)


def run(args: argparse.Namespace) -> int:
    from gpujobs.inference.command import infer_files
    from gpujobs.inference.options import InferOptions

    infer_options = InferOptions(
        _tiling(args),
        args.axes,
        args.dataset,
        args.mask,
        args.roi,
        args.dtype,
        args.batch_size,
        args.threads,
        args.fresh,
        stack=args.stack,
        objects=object_options(args, args.labels).if_wanted(args.instances),
    )
    return 1 if infer_files(_model(args), infer_options, args) else 0


def _model(args: argparse.Namespace) -> Any:
    from gpujobs.kernels.model import Model

    return Model(
        args.model or "blobs",
        weights=args.weights,
        normalize=options.normalization(args),
        activation=args.activation,
        precision=args.precision,
        tta=args.tta,
        on_device=args.on_device,
        output=args.output_key,
        crop=args.crop[0] if args.crop and len(args.crop) == 1 else args.crop,
        downscale=args.downscale,
        weights_key=args.weights_key,
        mirror_axes=args.mirror_axes,
        channels_last=args.channels_last,
        compile=args.compile,
        cuda_graphs=args.cuda_graphs,
        orientation=args.orientation,
        spacing=args.spacing and " ".join(args.spacing),
        folds=args.folds,
        trust_code=args.trust_code,
        instances=args.instances,
    )


def _tiling(args: argparse.Namespace) -> Any:
    from gpujobs.inference.tiling import Points, Tiles, Windows

    windows, tiles, points = (
        {name: getattr(args, name) for name in names if getattr(args, name) is not None}
        for names in (("window", "overlap", "blend"), ("halo", "tile", "align"), ("positions", "patch"))
    )
    if len(kinds := [f"--{next(iter(given))}" for given in (windows, tiles, points) if given]) > 1:
        raise InputError(f"{' and '.join(kinds)} are different ways to cut the volume; choose one")
    if points and args.positions is None:
        raise InputError("--patch needs --positions")
    if windows:
        return Windows(args.window, args.overlap, args.blend)
    if points:
        return Points(args.positions, args.patch)
    return Tiles(args.halo, args.tile, args.align) if tiles else None


def _roi(text: str) -> tuple[slice, ...]:
    try:
        parts = [part.split(":") for part in text.strip("[] ").split(",")]
        return tuple(slice(int(a) if a.strip() else None, int(b) if b.strip() else None) for a, b in parts)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not START:STOP for each axis, as in 0:100,:,50:"
        ) from None

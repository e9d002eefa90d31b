"""`gpujobs demo`."""

import argparse
from importlib.util import find_spec

from gpujobs.cli import options
from gpujobs.devices import gpu_required, parse_entries
from gpujobs.devices.gpus import visible_gpus
from gpujobs.devices.limits import usable_cores
from gpujobs.text import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_log_dir(parser)
    options.add_devices(parser)


def run(args: argparse.Namespace) -> int:
    from gpujobs.inference.command import InferCommand, infer_files
    from gpujobs.inference.demo import write_demo_volume
    from gpujobs.inference.options import InferOptions
    from gpujobs.kernels.model import Model

    devices = args.devices
    if visible_gpus() and not find_spec("cupy") and not gpu_required():
        note("CuPy is missing, so the demo takes CPU workers; for the GPUs, add the extra cuda13 or cuda12")
        devices = ["cpu"] * (len(parse_entries(devices)) if devices else usable_cores())
    args.log_dir.mkdir(parents=True, exist_ok=True)
    volume = args.log_dir / "demo-volume.npy"
    write_demo_volume(volume)
    note(f"made {volume}; this is now the same as: gpujobs infer {volume}")
    infer_options = InferOptions(threads=args.threads, fresh=True)
    infer_files([str(volume)], InferCommand(Model("blobs"), infer_options, None, args.log_dir, devices))
    note("for a page on this run, with a picture of the result: gpujobs report")
    return 0

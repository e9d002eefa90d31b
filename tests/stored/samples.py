"""The calls behind the stored samples. `python -m tests.stored.samples FOLDER` writes a new version's.

`format-N` has a sample of each format, and `model-N` of a model folder alone. `fingerprints-N` has runs that
continue only if their fingerprints do.
A folder that is there has been released: never write it again.
"""

import json
import os
import shutil
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np

import gpujobs
from gpujobs.cli import main

IMAGE = (np.arange(24 * 24).reshape(24, 24) * 37 % 101).astype(np.uint8)


def jobs(values):
    return gpujobs.task_parallel(abs, values, ["cpu"], run_dir="jobs")


def volume(**options):
    model = gpujobs.Model("blobs", normalize="zscore")
    return gpujobs.infer(IMAGE, model, ["cpu"], tiling=gpujobs.Windows(8), threads=1, **options)


def training(epochs, **options):
    import torch

    torch.manual_seed(0)
    x = IMAGE[:, :4].astype(np.float32) / 100
    net, loader = torch.nn.Linear(4, 2), gpujobs.loaders.ArrayLoader(x, x[:, :2].argmax(1), minibatch=8)
    return net, gpujobs.train_multi(loader, ["cpu"], epochs, model=net, microbatch=4, **options)


def train(data):
    options = "--width 2 --epochs 1 --validation 0 --precision fp32 --devices cpu --log-dir unused"
    main(["train", "-o", "model", *options.split(), *data.split()])


def segment(scan=IMAGE):
    return gpujobs.infer(scan, gpujobs.Model("model", activation="softmax"), ["cpu"])


def tensors():
    import torch

    return gpujobs.task_parallel(torch.arange, [3, 4.5], ["cpu"], run_dir="tensors")


def torch_module(**options):
    import torch

    net = torch.nn.Conv2d(1, 1, 3, padding=1, bias=False)
    net.load_state_dict({"weight": torch.arange(9.0).reshape(1, 1, 3, 3)})
    return gpujobs.infer(IMAGE, net, ["cpu"], tiling=gpujobs.Tiles(size=6), threads=1, **options)


def command(*more):
    """Its run directory is named after real paths, so those are made the same in every folder."""
    np.save("image.npy", IMAGE)
    realpath, here = os.path.realpath, os.getcwd()
    options = "--tile 6 --normalize 0 100 --roi 0:24,: --dtype float16 --threads 1 --devices cpu"
    with mock.patch("os.path.realpath", lambda *a, **k: realpath(*a, **k).replace(here, "/proc/self/cwd")):
        return main(["infer", "image.npy", *options.split(), *more])


def libraries():
    """A module's fingerprint covers its layers' bytecode, which differs between these."""
    import torch

    return f"Python 3.{sys.version_info.minor}, torch {torch.__version__.partition('+')[0]}\n"


@contextmanager
def interrupted():
    """As by Ctrl-C, after nine jobs."""
    stop = mock.patch("gpujobs.log.tracker.Tracker.advance", side_effect=[None] * 9 + [KeyboardInterrupt])
    with stop, suppress(KeyboardInterrupt):
        yield


def write_fingerprints():
    tensors()
    with interrupted():
        torch_module(run_dir="module")
    with interrupted():
        command()
    Path("libraries.txt").write_text(libraries())


def write_formats():
    jobs([-1, -2.5])
    training(2, run_dir="training")
    with interrupted():
        volume(run_dir="volume")
    Path("commands.txt").write_text("true\nfalse\n")
    main(["run", "commands.txt", "--devices", "cpu", "--log-dir", "commands"])
    np.save("image.npy", IMAGE)
    np.save("labels.npy", (IMAGE > 50) * 7)
    train("--images image.npy --labels labels.npy --patch 8 8")
    np.save("segmented.npy", segment())


def write_model():
    scan = IMAGE.reshape(8, 6, 12)
    for name, values in (("scan.nii", scan), ("labels.nii", (scan > 50).astype("u1"))):
        nibabel.save(nibabel.Nifti1Image(values, np.diag([-1, -1, 2, 1])), name)
    chosen = "--orientation RAS --spacing 1.5 --normalize percentiles 1 99"
    train(f"--images scan.nii --labels labels.nii --patch 8 8 8 {chosen}")
    np.save("segmented.npy", segment("scan.nii"))


def anonymise():
    """Drop what names this machine."""
    for name in ("image.npy", "labels.npy", "labels.nii", "progress.json", ".gpujobs.lock"):
        for path in Path().rglob(name):
            path.unlink()
    shutil.rmtree("unused", ignore_errors=True)
    for path in Path().rglob("*.json*"):
        text = path.read_text().replace(os.getcwd(), ".").replace(sys.argv[0], "samples.py")
        path.write_text(text.replace(json.dumps(os.uname().nodename), '"host"'))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    writers = {"format": write_formats, "model": write_model, "fingerprints": write_fingerprints}
    writers[Path.cwd().name.partition("-")[0]]()
    anonymise()

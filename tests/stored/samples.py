"""The calls behind the stored samples. `python -m tests.stored.samples FOLDER` writes a new version's.

A folder that is there has been released: never write it again.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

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


def segment():
    return gpujobs.infer(IMAGE, gpujobs.Model("model", activation="softmax"), ["cpu"])


def write():
    jobs([-1, -2.5])
    training(2, run_dir="training")
    # Stopped by Ctrl-C, a third of the way through.
    stop = mock.patch("gpujobs.log.tracker.Tracker.advance", side_effect=[None] * 9 + [KeyboardInterrupt])
    with stop, suppress(KeyboardInterrupt):
        volume(run_dir="volume")
    Path("commands.txt").write_text("true\nfalse\n")
    main(["run", "commands.txt", "--devices", "cpu", "--log-dir", "commands"])
    np.save("image.npy", IMAGE)
    np.save("labels.npy", (IMAGE > 50) * 7)
    options = (
        "--width 2 --patch 8 8 --epochs 1 --validation 0 --precision fp32 --devices cpu --log-dir unused"
    )
    main(["train", "--images", "image.npy", "--labels", "labels.npy", "-o", "model", *options.split()])
    np.save("segmented.npy", segment())


def anonymise():
    """Drop what names this machine."""
    for name in ("image.npy", "labels.npy", "volume/progress.json"):
        Path(name).unlink()
    for path in [*Path("unused").iterdir(), *Path().rglob(".gpujobs.lock")]:
        path.unlink()
    Path("unused").rmdir()
    for path in Path().rglob("*.json*"):
        text = path.read_text().replace(os.getcwd(), ".").replace(sys.argv[0], "samples.py")
        path.write_text(text.replace(json.dumps(os.uname().nodename), '"host"'))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write()
    anonymise()

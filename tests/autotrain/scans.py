"""Small scans with something to learn, and the command run on them in this process."""

from pathlib import Path

import numpy as np

from gpujobs.autotrain.options import TrainOptions
from gpujobs.cli import main

DATA = ["--images", "images", "--labels", "labels"]


def scan(seed, shape=(16, 16), values=(0, 1, 2)):
    """Noise with a bright and a dark box, on a scale of its own, and its labels."""
    rng, classes = np.random.default_rng(seed), np.zeros(shape, int)
    for number in (1, 2):
        corner = rng.integers(np.maximum(np.array(shape) - 6, 1))
        classes[tuple(slice(start, start + 6) for start in corner)] = number
    image = (np.array([0, 3, -3])[classes] + rng.normal(0, 0.3, shape)) * rng.uniform(1, 100) + 1000
    return image.astype(np.float32), np.array(values)[classes]


def save_scans(count=6, **options):
    for folder in ("images", "labels"):
        Path(folder).mkdir(exist_ok=True)
    for number in range(count):
        for folder, array in zip(("images", "labels"), scan(number, **options), strict=True):
            np.save(f"{folder}/case{number}.npy", array)


def train_options(**options):
    given = {"images": [Path("images")], "out": Path("model")}
    return TrainOptions(**given | ({} if "positions" in options else {"labels": [Path("labels")]}) | options)


def train(*arguments, devices=("cpu",), out="model"):
    small = [] if "--model" in arguments else ["--width", "8", "--precision", "fp32"]
    words = ["train", "-o", out, "--batch-size", 4, "--threads", 1, *small, *arguments, "--devices", *devices]
    return main(list(map(str, words)))

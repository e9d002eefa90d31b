"""`gpujobs train` for five minutes on the first 190 hippocampus scans, then `gpujobs infer` on the last 30.

It needs the Medical Segmentation Decathlon's Task04 as `hippocampus/images` and `hippocampus/labels` in the
folder that `GPUJOBS_DATA` names. It runs once, whatever the number of rounds.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, timed
from tests.loaders.volumes.test_resampling import ORIENTATIONS, stored_as
from tests.support import DATA

WORKLOAD = "hippocampus: 5 minutes on the first 190 scans, scored on the last 30"
TRAINED, SCORED, TARGET = 190, 30, 0.86


def command(*arguments: object) -> float:
    line = [sys.executable, "-m", "gpujobs", *map(str, arguments), "--devices", "0", "1"]
    return timed(lambda: subprocess.run(line, check=True, stdout=sys.stderr))()


def dice(result: Path, labels: Path) -> list[float]:
    """Of the anterior and the posterior part, computed without gpujobs."""
    import nibabel

    found, true = (np.rint(nibabel.load(path).get_fdata()) for path in (result, labels))
    return [2 * np.sum((found == k) & (true == k)) / (np.sum(found == k) + np.sum(true == k)) for k in (1, 2)]


def stored_otherwise(image: Path, model: Path, folder: Path) -> Iterator[Row]:
    """One scan and its labels in all 48 axis orders and flips, and with every second slice."""
    import nibabel

    for part in ("images", "labels"):
        (folder / part).mkdir()
        volume = nibabel.load(image.parents[1] / part / image.name)
        for letters in ORIENTATIONS:
            stored_as(volume, letters).to_filename(folder / part / f"{''.join(letters)}.nii")
        stored_as(volume.slicer[:, :, ::2], "LPS").to_filename(folder / part / "thick.nii")
    command("infer", folder / "images", "--model", model, "-o", folder / "found", "--log-dir", folder / "log")
    scores = {
        path.stem: np.mean(dice(path, folder / "labels" / path.name)) for path in folder.glob("found/*.nii")
    }
    thick, spread = scores.pop("thick"), float(np.ptp([*scores.values()]))
    shown = f"Dice {min(scores.values()):.3f}; {thick:.3f} with 2 mm slices"
    yield Row(
        f"the last scan, stored in {len(scores)} ways", shown, f"{spread:g} apart", "0.001", spread <= 0.001
    )


def train_and_score(rounds: int) -> Iterator[Row]:
    data = DATA / "hippocampus"
    if not data.is_dir():
        yield Row(WORKLOAD, "skipped: GPUJOBS_DATA names no folder with these scans", "", f"{TARGET}", None)
        return
    images = sorted((data / "images").glob("*.nii.gz"))
    with tempfile.TemporaryDirectory() as folder:
        model, results, log = (Path(folder, name) for name in ("model", "results", "log"))
        given = ["--images", *images[:TRAINED], "--labels", data / "labels"]
        training = command("train", *given, "--minutes", 5, "-o", model)
        inference = command("infer", *images[-SCORED:], "--model", model, "-o", results, "--log-dir", log)
        scores = [dice(results / image.name, data / "labels" / image.name) for image in images[-SCORED:]]
        others = list(stored_otherwise(images[-1], model, Path(folder)))
    anterior, posterior = np.mean(scores, axis=0)
    mean = float(anterior + posterior) / 2
    times = f"train {training:.0f} s, infer {inference:.1f} s; Dice {anterior:.3f} and {posterior:.3f}"
    yield Row(WORKLOAD, times, f"mean Dice {mean:.3f}", f"{TARGET}", mean >= TARGET)
    yield from others


BENCHMARKS = {"dice": train_and_score}

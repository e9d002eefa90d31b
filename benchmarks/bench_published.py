"""nnU-Net folders beside `nnUNetPredictor`, from file to file. `make test-published` installs that."""

import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from benchmarks.harness import Row, speedup, usage_of
from gpujobs.text import size
from tests.nnunet_folders import body, save_scan, write_folder

PEERS = Path(__file__).parents[1] / ".venv-published"
_THEIRS = """
import sys, torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

predictor = nnUNetPredictor(device=torch.device("cpu"), perform_everything_on_device=False, allow_tqdm=False)
predictor.initialize_from_trained_model_folder(sys.argv[1], None)
predictor.predict_from_files_sequential([[sys.argv[2]]], [sys.argv[3]])
"""


def beside_nnunet(
    workload: str, shape: Any, voxel: Any, rounds: int, memory: float | None, **plans: Any
) -> Iterator[Row]:
    if not (PEERS / "nnunetv2").is_dir():
        yield Row(workload, "", "make test-published installs nnU-Net", "1.5×", None)
        return
    with tempfile.TemporaryDirectory() as name:
        folder = write_folder(
            Path(name, "model"), patch=(64, 64, 64), widths=(32, 64, 128, 256, 320), **plans
        )
        scan = save_scan(body(shape), voxel, Path(name, "scan_0000.nii.gz"))
        ours = ["infer", scan, "--model", folder, "--devices", "cpu", "cpu", "-o", f"{name}/ours.nii.gz"]
        commands = {
            "nnU-Net": ["-c", _THEIRS, folder, scan, f"{name}/theirs"],
            "gpujobs": ["-m", "gpujobs", *ours, "--log-dir", f"{name}/log", "--fresh", "--quiet"],
        }
        environments = {"nnU-Net": os.environ | {"PYTHONPATH": str(PEERS)}, "gpujobs": None}
        runs = [
            {
                who: usage_of([sys.executable, *map(str, each)], environments[who])
                for who, each in commands.items()
            }
            for _ in range(rounds)
        ]
        equal = np.mean(
            np.equal(*(nibabel.load(f"{name}/{each}.nii.gz").dataobj for each in ("ours", "theirs")))
        )
    seconds, peaks = (
        {who: statistics.median(getattr(run[who], figure) for run in runs) for who in commands}
        for figure in ("seconds", "memory")
    )
    yield speedup(workload, seconds, "nnU-Net", 1.5)
    share, shown = (
        peaks["gpujobs"] / peaks["nnU-Net"],
        ", ".join(f"{who} {size(n)}" for who, n in peaks.items()),
    )
    target = f"under {memory}×" if memory else ""
    yield Row("its peak memory", shown, f"{share:.2f}×", target, share < memory if memory else None)
    yield Row("its equal voxels", "", f"{equal:.3%}", "99.8%", bool(equal >= 0.998))


def mirrored(rounds: int) -> Iterator[Row]:
    workload = "nnU-Net, 3 classes, mirrored, 160×160×40"
    return beside_nnunet(workload, (160, 160, 40), (0.8, 0.8, 3), rounds, None, spacing=(1.5,) * 3)


def organs(slices: int, rounds: int) -> Iterator[Row]:
    plans = {"spacing": (2.5,) * 3, "labels": 32, "mirror": None}
    workload = f"nnU-Net, 32 classes, 512×512×{slices}"
    return beside_nnunet(workload, (512, 512, slices), (0.7, 0.7, 3), rounds, 0.5, **plans)


BENCHMARKS = {"mirrored": mirrored, "abdomen": partial(organs, 100), "body": partial(organs, 300)}

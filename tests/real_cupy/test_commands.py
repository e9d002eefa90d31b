"""The commands on GPUs."""

import re
from pathlib import Path

import numpy as np

from gpujobs.checkup.catalogue import CHECKS
from gpujobs.cli import main
from tests.autotrain.scans import DATA, save_scans, train


def test_the_check_passes_copies_and_finds_that_kernels_compute_nothing(monkeypatch, capsys):
    checks = [check for check in CHECKS if not check.framework or check.framework.library == "chainer"]
    monkeypatch.setattr("gpujobs.checkup.catalogue.CHECKS", checks)
    assert main(["devices", "--check"]) == 1
    output = capsys.readouterr().out
    rows = re.findall(r"^(.+?) +(ok|skipped|FAILED) +\d", output, re.MULTILINE)
    assert {name for name, result in rows if result != "FAILED"} == {"peer copy", "prefetch to a GPU"}, output
    assert " ".join(output.split()).count("is off by") == len(checks) - 2, output


def test_a_link_is_trained_and_then_labels_a_scan(monkeypatch, gpu_counts):
    monkeypatch.setattr("gpujobs.autotrain.dataset.EPOCH_BATCHES", (10, 10))
    save_scans(shape=(16, 16, 16), values=(0, 5, 300))
    Path("net.py").write_text("from tests.real_cupy.models import link")
    assert train(*DATA, "--model", "net.py:link", "--patch", 16, 16, 16, "--epochs", 1, devices=[0]) == 0
    assert "adam" in " ".join(gpu_counts().kernels)
    model = ["--model", "net.py:link", "--weights", "model"]
    assert main(["infer", "images/case0.npy", *model, "-o", "found.npy", "--devices", "1"]) == 0
    assert "argmax" in " ".join(gpu_counts().kernels)
    assert (np.load("found.npy").shape, np.load("found.npy").dtype) == ((16, 16, 16), np.uint16)

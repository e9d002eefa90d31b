"""Reports of real runs."""

import base64
import re
from pathlib import Path

import numpy as np
import pytest

import gpujobs
from gpujobs.cli import main


def report(capsys):
    assert main(["report"]) == 0
    return Path(capsys.readouterr().out.splitlines()[-1]).read_text(encoding="utf-8")


def test_shell_commands_with_one_that_fails(capsys):
    Path("jobs.txt").write_text("true\necho '<u>' $((6 * 7)); exit 3\n")
    assert main(["run", "jobs.txt", "--devices", "cpu"]) == 1
    page = report(capsys)
    assert "<b>2</b>jobs</div><div><b>1</b>failed" in page
    assert "echo '&lt;u&gt;' $((6 * 7)); exit 3" in page
    assert "&lt;u&gt; 42" in page


def test_a_volume_with_its_preview(capsys):
    np.save("scan.npy", np.random.default_rng(0).random((40, 40, 40), np.float32))
    assert main(["infer", "scan.npy", "--devices", "cpu", "cpu"]) == 0
    page = report(capsys)
    (preview,) = Path("log").glob("*/preview.png")
    assert base64.b64encode(preview.read_bytes()).decode() in page
    assert "<h1>scan.npy" in page
    assert page.count('class="lane idle"') == 2
    assert '<path d="M' in page.partition('class="lane idle"')[2].partition("Throughput")[0]


def test_training_with_its_curves(capsys):
    chainer = pytest.importorskip("chainer")
    batches = [(np.eye(4, dtype=np.float32), np.arange(4, dtype=np.int32))] * 2
    model = chainer.links.Linear(4, 4)
    history = gpujobs.train_multi(batches, ["cpu"] * 2, 3, model=model, validate=batches, run_dir="log/fit")
    page = report(capsys)
    shown = re.search(r">loss</figcaption>.*?training<b>(.*?)</b>.*?validation<b>(.*?)</b>", page).groups()
    assert [*map(float, shown)] == pytest.approx([history.loss[-1], history.val_loss[-1]], rel=1e-3)
    assert "<b>6</b>steps" in page
    assert page.count("6 steps, ") == 2

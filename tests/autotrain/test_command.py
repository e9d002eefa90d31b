"""`gpujobs train`, and inference with the folder that it writes."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpujobs
from gpujobs.autotrain import dataset
from gpujobs.autotrain.segmentation import _NumberedCrops
from gpujobs.cli import main
from gpujobs.log.checkpoint import read_checkpoint
from tests.autotrain.scans import DATA, save_scans, scan, train
from tests.comm.transports import MPIEXEC
from tests.support import command

pytest.importorskip("torch")

OWN_MODELS = {
    "torch": "import torch\ndef build():\n    return torch.nn.Conv2d(1, {}, 3, padding=1)",
    "chainer": "import chainer\ndef build():\n    return chainer.links.Convolution2D(None, {}, 3, pad=1)",
}


@pytest.fixture(autouse=True)
def short_epochs(monkeypatch):
    """The scans are so easy that this many batches are enough to learn them."""
    monkeypatch.setattr(dataset, "EPOCH_BATCHES", (20, 20))


def weights(folder):
    return read_checkpoint(Path(folder, "last.npz")).weights


def scores():
    return json.loads(Path("model/scores.json").read_text())


def test_the_folder_alone_turns_a_new_scan_into_its_label_map(capsys):
    nibabel = pytest.importorskip("nibabel")
    save_scans(shape=(8, 12, 12), values=(0, 4, 300))
    assert train(*DATA, "--epochs", 1, "--lr", 0.02, devices=["cpu", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["class", "4", "300", "mean", "model"]

    (held,) = scores()["held_out"]
    found, true = gpujobs.infer(f"images/{held}", "model", ["cpu"]) == 4, np.load(f"labels/{held}") == 4
    assert lines[1].split()[1] == f"{2 * (found & true).sum() / (found.sum() + true.sum()):.4f}"

    Path("shared").mkdir()
    for name in ("model.json", "best.npz"):
        shutil.copy(f"model/{name}", "shared")
    image, labels = scan(99, (9, 13, 12), (0, 4, 300))
    nibabel.save(nibabel.Nifti1Image(image, np.eye(4)), "new.nii.gz")
    assert main(["infer", "new.nii.gz", "--model", "shared", "-o", "out.nii.gz", "--devices", "cpu"]) == 0
    result = nibabel.load("out.nii.gz").get_fdata()
    assert all(np.mean(result[labels == value] == value) > 0.7 for value in (0, 4, 300))

    capsys.readouterr()
    assert main(["status"]) == 0
    assert "train-model" in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--labels", "--positions"])
def test_a_missing_extra_is_not_blamed_on_the_scans(flag, monkeypatch, capsys):
    nibabel = pytest.importorskip("nibabel")
    nibabel.save(nibabel.Nifti1Image(np.zeros((8, 8, 8), np.uint8), np.eye(4)), "scan.nii")
    np.save("targets.npy", np.ones((2, 3), int))
    monkeypatch.setitem(sys.modules, "nibabel", None)
    assert train("--images", "scan.nii", flag, "targets.npy") == 2
    assert "error: scan.nii needs nibabel: pip install 'gpujobs[nifti]'\n" in capsys.readouterr().err


def test_positions_train_a_classifier_that_needs_no_patch_size():
    image, classes = scan(0, (40, 40))
    np.save("image.npy", image)
    rows = [f"{y};{x};{['flat', 'Bright', 'dark'][classes[y, x]]}" for y, x in np.ndindex(40, 40)]
    Path("points.csv").write_text("\n".join(["Y;X;Class", *rows]))
    options = ["--patch", 5, "--epochs", 1, "--batch-size", 24, "--lr", 0.01]
    assert train("--images", "image.npy", "--positions", "points.csv", *options) == 0
    assert list(scores()["by_class"]) == ["bright", "dark", "flat"]
    assert scores()["mean"] > 0.8

    image, classes = scan(1, (40, 40))
    pred, pos = gpujobs.multi_inference(image, np.argwhere(classes > 0), "model", ["cpu"])
    np.testing.assert_allclose(pred.sum(axis=1), 1, rtol=1e-5)
    assert np.mean(pred.argmax(axis=1) + 1 == classes[tuple(pos.T)]) > 0.9


@pytest.mark.parametrize("library", OWN_MODELS)
def test_a_users_model_is_trained_and_then_run_with_the_folder_as_its_weights(library, capsys):
    pytest.importorskip(library)
    save_scans(1, shape=(48, 16), values=(0, 255, 0))
    arguments = [*DATA, "--model", "net.py:build", "--epochs", 3, "--lr", 0.3]
    Path("net.py").write_text(OWN_MODELS[library].format(5))
    assert train(*arguments) == 2
    assert "must give (2, 2, 32, 16)" in capsys.readouterr().err

    Path("net.py").write_text(OWN_MODELS[library].format(2))
    assert train(*arguments) == 0
    assert scores()["held_out"] == ["case0.npy[43:48,0:16]"]
    result = gpujobs.infer("images/case0.npy", gpujobs.Model("net.py:build", weights="model"), ["cpu"])
    assert np.mean(result == np.load("labels/case0.npy")) > 0.98


def test_of_a_model_with_deep_supervision_the_first_output_is_scored_and_inferred():
    save_scans(1, shape=(48, 16), values=(0, 255, 0))
    Path("net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Conv2d):\n"
        "    def forward(self, x):\n"
        "        return [y := super().forward(x), y[..., ::2, ::2]]\n"
        "build = lambda: Net(1, 2, 3, padding=1)"
    )
    assert train(*DATA, "--model", "net.py:build", "--epochs", 3, "--lr", 0.3, "--no-mirror") == 0
    assert json.loads(Path("model/model.json").read_text())["mirror_axes"] == []
    result = gpujobs.infer("images/case0.npy", gpujobs.Model("net.py:build", weights="model"), ["cpu"])
    assert np.mean(result == np.load("labels/case0.npy")) > 0.95


def on_two_ranks(*commands):
    """Run the commands, each given with the exit code that both ranks must have, in one launch."""
    script = f"""
from gpujobs import cli
from gpujobs.autotrain import dataset
dataset.EPOCH_BATCHES = {dataset.EPOCH_BATCHES}
for code, *arguments in {commands}:
    assert cli.main(["train", *arguments, "--cluster", "mpi"]) == code
"""
    done = subprocess.run([MPIEXEC, "-n", "2", sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done


def test_a_stopped_run_ends_on_other_devices_with_the_weights_of_an_unbroken_one_and_of_mpi(
    capsys, monkeypatch
):
    pytest.importorskip("mpi4py")
    monkeypatch.setattr(dataset, "EPOCH_BATCHES", (4, 4))
    save_scans()
    flags = "--epochs 2 --validation 0 --batch-size 4 --threads 1 --width 8 --precision fp32"
    options = [*DATA, *flags.split()]
    # Only the first rank looks for the images, and the other must not be left waiting.
    done = on_two_ranks([2, *options, "-o", "whole", "--images", "nowhere"], [0, *options, "-o", "whole"])
    assert (done.stdout, done.stderr.count("no GPU is visible")) == ("whole\n", 1)

    def terminated_in_mid_epoch(loader, epoch, index, batch=_NumberedCrops.batch):
        if (epoch, index) == (1, 2):
            signal.raise_signal(signal.SIGTERM)
        return batch(loader, epoch, index)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(_NumberedCrops, "batch", terminated_in_mid_epoch)
        train(*options)
    Path("images").rename("moved")
    assert train(*options, "--images", "moved", devices=["cpu"] * 3) == 0
    assert "continuing the run in model after 6 steps" in capsys.readouterr().err
    np.testing.assert_equal(weights("model"), weights("whole"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_while_the_model_is_built_is_no_fault_of_the_model(number):
    Path("net.py").write_text(f"import signal\nbuild = lambda: signal.raise_signal({int(number)})")
    save_scans()
    done = command("train", *DATA, "-o", "model", "--model", "net.py:build", "--devices", "cpu")
    assert done.returncode == 128 + number and "error" not in done.stderr


def test_bad_input_ends_all_ranks_before_fresh_deletes_anything():
    pytest.importorskip("mpi4py")
    save_scans()
    Path("model").mkdir()
    Path("model/last.npz").touch()
    refused = [2, *DATA, "-o", "model", "--fresh"]
    done = on_two_ranks([*refused, "--model", "no.py:f"], [*refused, "--devices", "cpu"])
    assert "no.py" in done.stderr and "the device list has 1 entries" in done.stderr
    assert Path("model/last.npz").exists()


def test_another_run_never_mixes_with_or_deletes_the_one_in_the_folder(capsys):
    save_scans()
    same = [*DATA, "--minutes", 1e-4, "--validation", 0]
    assert train(*same) == 0
    before = {path: path.read_bytes() for path in Path("model").iterdir()}

    def refused(*more):
        assert train(*same, *more) == 2
        return capsys.readouterr().err

    assert "started without --patch" in refused("--patch", 8)
    assert "started with --seed 0" in refused("--seed", 1)
    assert "doesn't fit" in refused("--patch", 8, 8, 8, "--fresh")
    np.save("labels/case3.npy", scan(7)[1])
    assert "other images or labels" in refused()
    assert {path: path.read_bytes() for path in Path("model").iterdir()} == before
    assert train(*same, "--patch", 8, "--fresh") == 0
    assert json.loads(Path("model/model.json").read_text())["window"] == [8, 8]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--epochs", 0], "--epochs must be"),
        (["--minutes", "nan"], "--minutes must be"),
        (["--validation", 10], "--validation is the share"),
        (["--patch", 0], "--patch must be"),
        (["--jitter", 1], "goes with --positions"),
        (["--normalize", "median"], "normalize"),
        (["--images", "nowhere"], "nowhere doesn't exist"),
        (["--labels", "images"], "as an image and as labels"),
        (["--model", "math:inf"], "function without arguments"),
        (["-o", "images/case0.npy"], "can't use"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, message, capsys):
    save_scans(2)
    assert train(*DATA, *arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(path.name for path in Path().iterdir()) == ["images", "labels"]


def test_on_gpus_the_network_is_wide_and_loader_processes_feed_it(cupy, capsys):
    save_scans(shape=(8, 8))
    arguments = ["train", *DATA, "-o", "model", "--epochs", "1", "--batch-size", "4", "--devices", "0"]
    assert main([*arguments, "--require-gpu", "--threads", "1"]) == 0
    assert "widths 32-64" in capsys.readouterr().err
    assert scores()["mean"] > 0.8


def test_the_datas_folder_is_refused_as_the_models(capsys):
    save_scans()
    assert main(["train", *DATA, "-o", "labels/../images"]) == 2
    assert "choose another -o" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--patch", 10**6], "more than the memory"),
        (["--batch-size", 10**12], "more than the memory"),
        (["--model", "net.py:build", "--precision", "bf16"], "needs a PyTorch model"),
    ],
)
def test_options_that_cannot_work_are_refused_before_fresh_deletes_anything(options, message, capsys):
    pytest.importorskip("chainer")
    save_scans()
    Path("net.py").write_text(OWN_MODELS["chainer"].format(3))
    Path("model").mkdir()
    Path("model/last.npz").touch()
    assert train(*DATA, "--fresh", *options) == 2
    assert message in capsys.readouterr().err
    assert Path("model/last.npz").exists()


def test_a_model_trained_on_a_file_for_each_channel_is_applied_to_such_files():
    save_scans(2)
    for path in list(Path("images").iterdir()):
        for channel, values in enumerate(both := np.stack([np.load(path), -np.load(path)])):
            np.save(f"images/{path.stem}_000{channel}.npy", values)
        np.save(path.name, both)
        path.unlink()
    assert train(*DATA, "--epochs", 1, "--validation", 0, "--width", 4) == 0

    def run(*words):
        return main(["infer", *words, "--model", "model", "--devices", "cpu"])

    assert (
        run("images", "-o", "out")
        == run("images/case1_0000.npy", "images/case1_0001.npy", "-o", "a.npy")
        == 0
    )
    expected = gpujobs.infer(np.load("case1.npy"), "model", ["cpu"], axes="CYX")
    assert np.array_equal(np.load("out/case1.npy"), expected) and np.array_equal(np.load("a.npy"), expected)

"""`gpujobs map` with networks in files. Hugging Face's models are in tests/hub."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from gpujobs.cli import main

NET = """
import torch
def build():
    torch.manual_seed(1)
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.Dropout(), torch.nn.Flatten(), torch.nn.Linear(4 * 6 * 6, 5)
    return torch.nn.Sequential(*layers)
"""


def run(*args, devices=("cpu",)):
    return main(["map", *map(str, args), "--devices", *map(str, devices), "-q"])


@pytest.fixture
def net():
    Path("net.py").write_text(NET)
    exec(NET, names := {})
    return names["build"]().eval()


@pytest.fixture
def paths():
    rng, paths = (
        np.random.default_rng(0),
        [f"d/{'ab'[n // 20]}/{n:02}.{('png', 'JPG')[n % 2]}" for n in range(37)],
    )
    for n, path in enumerate(paths):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (20, 30, 3), np.uint8))
        image.convert(("RGBA", "L", "P", "RGB")[n % 4]).save(path)
    Path("d/labels.csv").touch()
    return paths


def expected(net, paths, change=lambda image: image.resize((8, 8), Image.BILINEAR), mean=0, std=1):
    pictures = np.stack([np.asarray(change(Image.open(path).convert("RGB"))) for path in paths])
    return net(torch.tensor((pictures / 255 - mean) / std).float().permute(0, 3, 1, 2)).detach().numpy()


class ChannelsLast(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("batch", "last"), [(1, False), (5, True)])
def test_an_onnx_file_of_a_fixed_shape_over_a_folder(net, paths, capsys, batch, last):
    model, shape = (ChannelsLast(*net).eval(), (8, 8, 3)) if last else (net, (3, 8, 8))
    torch.onnx.export(model, (torch.zeros(batch, *shape),), "net.onnx", dynamo=False)
    assert run("d", "--model", "net.onnx", "-o", "x.npy") == 0
    assert_allclose(np.load("x.npy"), expected(net, paths), atol=1e-5)
    out, err = capsys.readouterr()
    assert out == "x.npy\n" and "values from 0 to 1" in err and "passing over 1 file" in err
    assert Path("x.npy.files.txt").read_text().split() == paths
    assert (
        run("d", "--model", "net.onnx", "-o", "x.npy") == 0 and "finished already" in capsys.readouterr().err
    )


def test_a_pytorch_network_with_the_usual_steps_and_a_broken_picture(net, paths, capsys):
    Path(paths[7]).write_text("broken")
    words = ("d", "--model", "net.py:build", "--resize", 10, "--crop", 8, "--imagenet", "-o", "x.jsonl")
    assert (
        run(*words) == 1 and f"{paths[7]} failed" in capsys.readouterr().err and not os.path.exists("x.jsonl")
    )
    assert run(*words, "--on-error", "collect") == 1
    rows = [*map(json.loads, Path("x.jsonl").read_text().splitlines())]
    assert [row["path"] for row in rows] == paths and "cannot identify" in rows.pop(7)["error"]
    del paths[7]
    steps = lambda image: image.resize((15, 10), Image.BILINEAR).crop((4, 1, 12, 9))  # noqa: E731
    right = expected(net, paths, steps, np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225]))
    assert_allclose([row["output"] for row in rows], right, atol=1e-5)


def test_on_gpus(gpus, net, paths):
    assert run("d", "--model", "net.py:build", "--resize", 8, 8, "-o", "x.npy", devices=gpus[:2]) == 0
    assert_allclose(np.load("x.npy"), expected(net, paths), atol=1e-5)


def test_pictures_named_in_a_table_and_rows_of_numbers(net, paths):
    Path("t.csv").write_text("ID;File\n" + "".join(f"0{n};{path}\n" for n, path in enumerate(paths)))
    words = ("--model", "net.py:build", "--resize", 8, 8, "--pictures", "--column", "file", "--keep", "id")
    assert run("t.csv", *words, "-o", "x.jsonl") == 0
    last = json.loads(Path("x.jsonl").read_text().splitlines()[-1])
    assert last["ID"] == "036"
    assert_allclose(last["output"], expected(net, paths)[-1], atol=1e-5)
    Image.new("RGB", (9, 9)).save(paths[-1])
    assert run("t.csv", *words, "-o", "x.jsonl") == 0
    last = json.loads(Path("x.jsonl").read_text().splitlines()[-1])
    assert_allclose(last["output"], expected(net, paths)[-1], atol=1e-5)
    np.save("a.npy", numbers := np.random.default_rng(0).random((20, 3, 8, 8)))
    assert run("a.npy", "--model", "net.py:build", "-o", "x.npy") == 0
    assert_allclose(np.load("x.npy"), net(torch.tensor(numbers).float()).detach(), atol=1e-5)
    Path("net.py").write_text("build = lambda: lambda x: x.sum((1, 2, 3))")
    assert run("a.npy", "--model", "net.py:build", "-o", "x.npy") == 0
    assert_allclose(np.load("x.npy"), numbers.sum((1, 2, 3)), rtol=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("t.csv --model a/b", "which of these is the model's input: id, body"),
        ("t.csv --model a/b --column nope", "has only id, body"),
        ("t.csv --model a/b --column body --keep nope", "--keep nope"),
        ("t.csv --model a/b --column body --keep id", "no place for kept"),
        ("t.csv --model a/b --column body --resize 8", "are for pictures"),
        ("t.csv --model net.py:build --column body", "no tokeniser"),
        ("t.csv --model missing.onnx", "does not exist"),
        ("t.csv --model d", "no config.json"),
        ("d --model net.py:build --column a", "no table"),
        ("d --model net.py:build --std 0", "can't be 0"),
        ("d --model net.py:build --mean 1 2", "one for each of 3"),
        ("nothing --model a/b", "doesn't exist"),
    ],
)
def test_bad_input(net, paths, capsys, words, message):
    Path("t.csv").write_text("id,body\n1,a\n")
    assert run(*words.split(), "-o", "x.npy") == 2 and message in capsys.readouterr().err
    assert not os.path.exists("x.npy")

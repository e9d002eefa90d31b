"""A run that an earlier release began is still recognised, and stays so when a class gets another field."""

import json
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from gpujobs import Model, Points, Tiles, Windows
from gpujobs.inference.options import InferOptions
from gpujobs.kernels.postprocess import Postprocess
from gpujobs.kernels.sources.trained_folder import Architecture, Description
from gpujobs.loaders.volumes.source import Header
from gpujobs.log.stored import key_of, read_record
from tests.stored import samples


@pytest.fixture(params=sorted(Path(__file__).parent.glob("fingerprints-*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def test_tensor_results_are_reused(stored):
    assert [tensor.tolist() for tensor in samples.tensors()] == [[0, 1, 2], [0, 1, 2, 3, 4]]
    assert json.loads(Path("tensors/status.json").read_text())["reused"] == 2


def test_a_torch_module_over_a_volume_continues(stored, capfd):
    if (libraries := Path("libraries.txt").read_text()) != samples.libraries():
        pytest.skip(f"the sample is for {libraries}")
    np.testing.assert_array_equal(samples.torch_module(run_dir="module"), samples.torch_module())
    assert "blocks are reused" in capfd.readouterr().err


def test_the_command_finds_its_run_directory_and_continues(stored, capfd):
    (run_dir,) = Path("log").iterdir()
    assert samples.command() == 0
    assert "blocks are reused" in capfd.readouterr().err
    assert samples.command("-o", "unbroken.npy") == 0
    np.testing.assert_allclose(np.load(run_dir / "result.npy"), np.load("unbroken.npy"), atol=1e-3)


SHAPE = Architecture("unet", 1, 2, (4,), ((3, 3),), ((1, 1),))
KEYS = {
    "Model(source=['a.onnx'], weights=None, normalize=(0.0, 1.0), activation=None, precision='fp32', "
    "tta=None, on_device=False, output=None, crop=None, downscale=1)": Model(["a.onnx"], normalize=(0, 1)),
    "Request(tiling=None, axes=None, dataset=None, mask=None, "
    "roi=(slice(1, 2, None),), dtype=None, batch_size=None, threads=None, fresh=False)": InferOptions(
        roi=(slice(1, 2),), inputs=frozenset({"left out"})
    ),
    "(Windows(size=(8, 4), overlap=0.5, blend='gaussian'), Tiles(halo=2, size=None, align=None))": (
        Windows((8, 4)),
        Tiles(2),
    ),
    "Points(positions='p.csv', size=9)": Points("p.csv", 9),
    "Finish(activation='argmax', labels=(0, 7), stored=None)": Postprocess("argmax", (0, 7)),
    "Header(axes='YX', spacing=None, offset=None, unit=None, scaling=None, affine=None, "
    "style={'a': 1})": Header("YX", style={"a": 1}),
    "Description(architecture=Architecture(name='unet', channels=1, classes=2, widths=(4,), "
    "kernels=((3, 3),), strides=((1, 1),)), normalize='zscore', activation='argmax', window=None, "
    "patch=None, labels=None, tta=False, names=None)": Description(SHAPE, "zscore", "argmax"),
}


@pytest.mark.parametrize("text", KEYS, ids=lambda text: text[:8])
def test_keys_are_spelt_as_in_the_first_release(text):
    assert key_of(KEYS[text]) == text


@dataclass(frozen=True)
class LaterTiles(Tiles):
    margin: int = 0


def test_a_later_field_counts_only_when_it_is_set():
    assert LaterTiles(2).key() == Tiles(2).key()
    assert LaterTiles(2).__getstate__() == vars(Tiles(2))
    assert LaterTiles(2, margin=3).key() == "Tiles(halo=2, size=None, align=None, margin=3)"
    for tiles in (LaterTiles(2), LaterTiles(2, margin=3)):
        assert pickle.loads(pickle.dumps(tiles)) == tiles


def test_a_record_is_read_with_fewer_or_more_fields_than_its_class_has():
    assert read_record(LaterTiles, {"halo": [1, 2], "unknown": 0}) == LaterTiles((1, 2), margin=0)

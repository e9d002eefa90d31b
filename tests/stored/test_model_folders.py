"""A model folder of version 2 has an orientation, a spacing and steps of normalisation."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gpujobs.kernels.sources.trained_folder import read_description, write_description
from tests.stored import samples


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(Path(__file__).with_name("model-2"), tmp_path, dirs_exist_ok=True)


def test_it_predicts_as_it_did():
    np.testing.assert_allclose(samples.segment("scan.nii"), np.load("segmented.npy"), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "version"),
    [
        ({}, 1),
        ({"normalize": (0, 100)}, 1),
        ({"normalize": "percentiles 1 99"}, 2),
        ({"orientation": "RAS"}, 2),
        ({"spacing": (1, 1, 2)}, 2),
    ],
)
def test_version_1_is_written_where_it_holds_everything(changes, version):
    plain = {"normalize": "zscore", "orientation": None, "spacing": None, "depth_axis": None}
    write_description(Path(), replace(read_description(Path("model")), **plain | changes))
    assert json.loads(Path("model.json").read_text())["format"] == version

"""A search of version 1, stopped after its blocks were labelled."""

import platform
import shutil
from pathlib import Path

import numpy as np
from scipy import ndimage

from gpujobs import label_objects
from tests.stored.samples import IMAGE


def run(folder):
    return label_objects(IMAGE, ["cpu"], threshold=60, intensity=IMAGE, block=16, run_dir=folder)


def test_its_blocks_are_reused(capsys):
    labels, table = run(shutil.copytree(Path(__file__).with_name("objects-1"), "run"))
    np.testing.assert_array_equal(labels, ndimage.label(IMAGE > 60)[0])
    np.testing.assert_allclose(table["intensity_mean"], ndimage.mean(IMAGE, labels, table["id"]))
    assert ("4 blocks that are reused" in capsys.readouterr().err) == (platform.machine() == "x86_64")

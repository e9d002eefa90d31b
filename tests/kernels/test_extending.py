"""A framework or a kind of source needs its own files and one row, and no other edit."""

from pathlib import Path

import numpy as np
import pytest

from gpujobs import InputError, Tiles, infer
from gpujobs.kernels.frameworks import FRAMEWORKS
from gpujobs.kernels.sources.resolve import KINDS, resolve
from tests.inference.models import noise
from tests.kernels.toy import LINES, BundleSource, Line


@pytest.fixture
def rows():
    FRAMEWORKS.append(LINES)
    KINDS.insert(0, BundleSource)
    yield
    FRAMEWORKS.remove(LINES)
    KINDS.remove(BundleSource)


@pytest.fixture(params=["object", "file", "bundle"])
def save(request):
    """Gives what a user would pass as the model."""

    def save(slope, offset):
        Path("bundle").mkdir(exist_ok=True)
        Path("bundle/bundled.line").write_text(f"[{slope}, {offset}]")
        return {"object": Line(slope, offset), "file": "bundle/bundled.line", "bundle": "bundle"}[
            request.param
        ]

    return save


def test_without_the_rows_the_toys_are_refused(save):
    with pytest.raises(InputError):
        resolve(save(2, 1))


def test_with_the_rows_they_run_through_infer(rows, save):
    image = noise(9, 10)
    result = infer(image, save(2, 1), ["cpu"], tiling=Tiles(halo=0))
    np.testing.assert_array_equal(result, 2 * image + 1)


def test_their_fingerprints_follow_the_model(rows, save):
    first, same, other = (resolve(save(slope, 1), fingerprint=True).fingerprint for slope in (2, 2, 3))
    assert first == same != other


def test_a_model_that_is_not_found_is_told_of_the_new_kind(rows):
    with pytest.raises(InputError, match="Give a bundle, blobs, "):
        resolve("typo")

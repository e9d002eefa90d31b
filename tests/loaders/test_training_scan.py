"""Loaders that turn and resample give the network what inference does."""

import pickle
import tracemalloc

import nibabel
import numpy as np
import pytest

from gpujobs import InputError, Model, Points, infer
from gpujobs.loaders import CropLoader, PatchLoader
from gpujobs.loaders.volumes import boxes
from tests.inference.test_geometry import resized, saved, scan
from tests.loaders.volumes.test_resampling import ORIENTATIONS, stored_as


@pytest.mark.parametrize("seed", range(6))
def test_patches_are_those_of_inference_to_the_bit(seed, monkeypatch):
    monkeypatch.setattr(boxes, "BLOCK_BYTES", 3000)
    random = np.random.default_rng(seed)
    own, wanted = (ORIENTATIONS[number] for number in random.integers(48, size=2))
    image = stored_as(scan(), own)
    size = (5, 3, 4)[: 2 + seed % 2]
    spacing = random.uniform(0.6, 2, 1 if seed < 2 else 3).tolist()
    options = {"orientation": wanted, "spacing": spacing, "normalize": ["zscore", "minmax", None][seed % 3]}
    positions = [(0, 0, 0), *random.integers(image.shape, size=(5, 3))]
    loader = PatchLoader(saved(image, "scan.nii.gz"), positions, range(6), size, 6, **options)
    x, y = pickle.loads(pickle.dumps(loader)).batch(0, 0)
    model = Model(lambda x: x.reshape(len(x), -1), **options)
    expected = infer("scan.nii.gz", model, ["cpu"], tiling=Points(positions, size))
    assert np.array_equal(x.reshape(6, -1), expected[y])


def test_crops_and_their_labels_are_resampled_together():
    image = scan(spacing=(1.5, 0.5, 3))
    values = image.get_fdata()
    labels = nibabel.Nifti1Image((values > values.mean()).astype(np.uint8), image.affine)
    files = saved(stored_as(image, "PIL")), saved(stored_as(labels, "SLA"), "labels.nii.gz")
    x, y = CropLoader(*files, (30, 8, 33), 1, orientation="RAS", spacing=(1, 1.5, 1)).batch(0, 0)
    np.testing.assert_allclose(x[0, 0], resized(values, (30, 8, 33)), atol=1e-5)
    assert np.array_equal(y[0], resized(labels.get_fdata(), (30, 8, 33), order=0))


def test_resampling_takes_little_memory(monkeypatch):
    monkeypatch.setattr(boxes, "BLOCK_BYTES", 1 << 16)
    name = saved(scan((40, 40, 40), (4, 4, 4)))
    tracemalloc.start()
    CropLoader(name, None, 8, spacing=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 160**3 * 4 / 8


def test_an_array_has_no_orientation_to_change():
    with pytest.raises(InputError, match="doesn't state its orientation"):
        CropLoader(np.zeros((4, 4, 4)), None, 2, orientation="RAS")

"""Objects against scikit-image, cc3d, the OME-Zarr validator and Cellpose."""

import re
from pathlib import Path

import cc3d
import numpy as np
import ome_zarr_models
import pandas as pd
import pytest
import torch
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage import feature, measure

from gpujobs import find_peaks, infer, label_objects
from gpujobs.cli import main
from tests.inference.objects.oracles import balls, renumbered, smooth
from tests.inference.objects.test_label_objects import ome_image
from tests.support import DATA, ROOT, needs_data

VOLUME = smooth((30, 70, 90))


@pytest.mark.parametrize("connectivity", [1, 2, 3])
def test_a_class_maps_table_is_regionprops(connectivity):
    classes, values = VOLUME.round().astype(np.int8), smooth(VOLUME.shape, 1).astype(float)
    labels, _ = label_objects(classes, connectivity=connectivity, intensity=values, block=23, table="t.csv")
    assert_array_equal(labels, measure.label(classes, connectivity=connectivity))
    assert_array_equal(
        labels, renumbered(cc3d.connected_components(classes, connectivity=(6, 18, 26)[connectivity - 1]))
    )
    same = ("intensity_mean", "intensity_std", "intensity_min", "intensity_max")
    theirs = measure.regionprops_table(labels, values, ("label", "area", "centroid", "bbox", *same))
    ours = ["id", "voxels", *"zyx", *(f"{a}_{end}" for end in ("min", "max") for a in "zyx"), *same]
    assert_allclose(pd.read_csv("t.csv")[ours], pd.DataFrame(theirs), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("distance", [1, 2, 5])
def test_peaks_are_peak_local_max(distance):
    table = find_peaks(VOLUME, threshold=0.5, min_distance=distance, block=23)
    theirs = feature.peak_local_max(VOLUME, distance, threshold_abs=0.5, exclude_border=False)
    assert np.c_[table["z"], table["y"], table["x"]].tolist() == sorted(theirs.tolist())


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_results_are_valid(version):
    def validated(path):
        return ome_zarr_models.open_ome_zarr(zarr.open_group(path, mode="r"))

    zarr.create_array("v.zarr", data=VOLUME, zarr_format=version)
    infer("v.zarr", lambda x: np.concatenate([x, x], 1), ["cpu"], out="a.ome.zarr")
    assert len(validated("a.ome.zarr").datasets[0]) == 2
    label_objects("v.zarr", threshold=1, out="l.ome.zarr")
    kinds = ome_zarr_models.v04 if version == 2 else ome_zarr_models.v05
    assert kinds.ImageLabel.from_zarr(zarr.open_group("l.ome.zarr", mode="r"))
    ome_image("i.zarr", version)
    for image in ("i.zarr", "a.ome.zarr"):
        label_objects(image, threshold=1, channel=0, out=f"{image}/labels/cells")
        assert validated(image).labels is not None
        assert kinds.ImageLabel.from_zarr(zarr.open_group(f"{image}/labels/cells", mode="r"))


@needs_data
def test_real_nuclei_from_the_models_result_in_one_command():
    folder = DATA / "models" / "nuclei"
    np.save("nuclei.npy", np.load(folder / "test_input.npy")[0, 0])
    words = ["--normalize", "zscore", "--activation", "sigmoid", "--window", "512", "--min-size", "20"]
    assert (
        main(["infer", "nuclei.npy", "--model", str(folder / "weights.onnx"), *words, "--table", "t.csv"])
        == 0
    )
    areas = [
        each.area
        for each in measure.regionprops(ndimage.label(np.load(folder / "test_output.npy")[0, 0] > 0.5)[0])
    ]
    assert_allclose(pd.read_csv("t.csv")["voxels"], [area for area in areas if area >= 20], atol=2)


def discs(side, count, seed):
    labels, _ = balls((side, side), count, 8, seed)
    inner = ndimage.minimum_filter(labels, 3) == ndimage.maximum_filter(labels, 3)
    noise = np.random.default_rng(seed).normal(0, 0.05, labels.shape)
    return (ndimage.gaussian_filter(1.0 * (labels > 0) * inner, 1) + noise).astype(np.float32), labels


@pytest.mark.timeout(900)
def test_the_manuals_cellpose_recipe_finds_what_cellpose_finds_in_one_piece():
    """Its published weights are downloaded on first use, so the network here learns discs."""
    from cellpose import models, train

    torch.manual_seed(0)
    np.random.seed(0)
    images, masks = zip(*(discs(64, 7, seed) for seed in range(16)), strict=True)
    net = models.CellposeModel(diam_mean=17).net
    options = {"channels": [0, 0], "normalize": False, "rescale": False, "bsize": 64, "batch_size": 4}
    weights = train.train_seg(net, list(images), list(masks), n_epochs=25, save_path=".", **options)[0]
    recipe = re.search(
        r"```python\n(import numpy as np\nfrom cellpose.*?)```", (ROOT / "docs/objects.md").read_text(), re.S
    )
    Path("cells.py").write_text(recipe[1].replace('"nuclei"', repr(str(Path(weights).absolute()))))
    image, _ = discs(300, 120, 99)
    np.save("slide.npy", image)
    words = "infer slide.npy --model cells.py:build --instances --tile 100 --halo 32 -o cells.npy"
    assert main([*words.split(), "--table", "cells.csv"]) == 0
    whole = models.CellposeModel(pretrained_model=str(weights)).eval(
        image, diameter=17, channels=[0, 0], normalize=False
    )[0]
    tiled = np.load("cells.npy")
    assert tiled.max() == len(pd.read_csv("cells.csv")) == whole.max() > 100
    for own in (whole == n for n in range(1, whole.max() + 1)):
        theirs = tiled == np.bincount(tiled[own]).argmax()
        assert (own & theirs).sum() > 0.8 * (own | theirs).sum()

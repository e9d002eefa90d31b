"""Against bioimageio.core, on packages that its own library has written again."""

import os
from pathlib import Path

import numpy as np
import pytest

import gpujobs
from gpujobs.cli import main
from tests.bioimageio_packages import operation, write_package

pytestmark = pytest.mark.filterwarnings("ignore")
SPACE, SIGMOID = ["y", "x"], operation("sigmoid")
ZSCORE = operation("zero_mean_unit_variance", axes=SPACE)
LINEAR = operation("scale_linear", gain=0.01, offset=-1.0)
COLOUR = {"channels": 3}

CASES = {
    "z-score": {"before": [ZSCORE], "after": [SIGMOID], **COLOUR},
    "joint": {"before": [operation("zero_mean_unit_variance")], "weights": "onnx", **COLOUR},
    "code": {"before": [LINEAR], "after": [operation("softmax")], "weights": "pytorch_state_dict"},
    "channels last": {"axes": "byxc", "before": [ZSCORE], "weights": "onnx", **COLOUR},
    "x first": {"axes": "bcxy", "before": [LINEAR]},
    "3-D": {"axes": "bczyx", "before": [operation("zero_mean_unit_variance", axes=["z", *SPACE])]},
    "3-D by slices": {"axes": "bzyxc", "before": [ZSCORE], "after": [LINEAR], "halo": 0},
    "range": {
        "before": [
            operation("scale_range", axes=SPACE, min_percentile=1, max_percentile=90),
            operation("clip", min=0, max=1),
        ],
        **COLOUR,
    },
    "clipped": {"before": [operation("clip", min_percentile=20, max=150, axes=SPACE), LINEAR]},
    "statistics after a step": {"before": [operation("clip", min=30, max=120), ZSCORE]},
    "each channel": {
        "before": [
            operation("fixed_zero_mean_unit_variance", mean=[90, 100, 5], std=[50, 9, 80], axis="channel")
        ],
        "after": [operation("scale_linear", gain=[2, -1], offset=[0, 3], axis="channel")],
        **COLOUR,
    },
    "mask": {"before": [LINEAR], "after": [SIGMOID, operation("binarize", threshold=0.4)]},
    "bytes": {
        "before": [
            operation("ensure_dtype", dtype="uint8"),
            LINEAR,
            operation("ensure_dtype", dtype="float32"),
        ],
        "after": [SIGMOID, operation("scale_linear", gain=255)],
        "output": {"data": {"type": "uint8"}},
    },
    "edge": {"before": [LINEAR], "given": {"pad": {"mode": "edge"}}},
    "no halo": {"before": [ZSCORE], "halo": 0},
    "fixed size": {"before": [LINEAR], "size": (32, 0), "weights": "onnx"},
    "0.4": {"old": True, "before": [operation("zero_mean_unit_variance", mode="per_sample", axes="yx")]},
    "0.4 bytes": {"old": True, "given": {"data_type": "uint8"}, "output": {"data_type": "uint8"}},
    "0.4 fixed": {
        "old": True,
        "before": [operation("zero_mean_unit_variance", mean=[90, 80, 70], std=[50, 40, 30], axes="yx")],
        "after": [SIGMOID],
        "weights": "pytorch_state_dict",
        **COLOUR,
    },
    "0.4 range": {
        "old": True,
        "axes": "bzyxc",
        "before": [operation("scale_range", mode="per_sample", axes="zyx", min_percentile=2)],
    },
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("BIOIMAGEIO_PERFORM_IO_CHECKS", "false")
    monkeypatch.setenv("BIOIMAGEIO_CACHE_PATH", os.path.abspath("cache"))


def packaged(case):
    from bioimageio.spec import load_model_description, save_bioimageio_package

    folder = write_package(**CASES[case])
    described = load_model_description(folder.absolute() / "rdf.yaml", perform_io_checks=False)
    if case == "0.4 fixed":  # whose code it would leave out
        return described, folder
    return described, save_bioimageio_package(described, output_path=Path("package.zip").absolute())


def compare(package, values, expected, axes):
    np.save("image.npy", values)
    flags = ["--model", str(package), "--trust-code", "--devices", "0", "1", "-o", "ours.npy"]
    assert main(["infer", "image.npy", *flags]) == 0
    expected = np.moveaxis(expected.members["map"].data.to_numpy(), axes.index("c"), 1)
    found = np.load("ours.npy")
    assert found.shape == expected.shape and expected.std() > 0.01
    assert found.dtype == (np.uint8 if expected.dtype == bool else expected.dtype)
    assert np.isclose(found, expected, 1e-4, 1e-4).mean() >= (1 if found.dtype.kind == "f" else 0.999)


@pytest.mark.parametrize("case", CASES)
def test_the_test_tensor_gives_what_the_packages_test_computes(case):
    from bioimageio.core import create_prediction_pipeline
    from bioimageio.core.digest_spec import get_test_input_sample

    described, package = packaged(case)
    expected = create_prediction_pipeline(described, devices=["cpu"]).predict_sample_without_blocking(
        get_test_input_sample(described), skip_input_padding=True, skip_output_cropping=True
    )
    compare(package, np.load("package/test_input.npy"), expected, CASES[case].get("axes", "bcyx"))


@pytest.mark.parametrize("case", CASES)
def test_a_larger_image_gives_what_predict_does(case):
    """In blocks where there is a halo, since one pass would count the padding in its statistics."""
    from bioimageio.core import predict

    described, package = packaged(case)
    axes = CASES[case].get("axes", "bcyx")
    shape = [{"b": 1, "c": CASES[case].get("channels", 1), "z": 38, "y": 56}.get(a, 72) for a in axes]
    values = np.random.default_rng(0).gamma(9, 10, shape).clip(0, 250).astype("f4")
    blocks = None if CASES[case].get("old") or CASES[case].get("halo") == 0 else 10
    compare(package, values, predict(model=described, inputs=values, blocksize_parameter=blocks), axes)


@pytest.mark.parametrize("halo", [1, 4])
@pytest.mark.parametrize("shape", [(50, 64), (1504, 1616)])
def test_one_pass_where_it_fits_and_else_its_blocks(shape, halo):
    from bioimageio.core import predict
    from bioimageio.spec import load_model_description

    folder = write_package(before=[LINEAR], halo=halo, size=(32, 16 if shape[0] > 100 else 2))
    described = load_model_description(folder.absolute() / "rdf.yaml", perform_io_checks=False)
    values = np.random.default_rng(0).random((1, 1, *shape), "f4") * 200
    expected = predict(model=described, inputs=values, blocksize_parameter=10 if shape[0] > 100 else None)
    found = gpujobs.infer(values[0, 0], folder, [0, 1])
    np.testing.assert_allclose(found, expected.members["map"].data[0], 1e-4, 1e-4)

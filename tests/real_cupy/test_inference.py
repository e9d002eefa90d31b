"""Inference on a GPU launches kernels, and gives the shapes and dtypes that CPU workers give."""

import numpy as np
import pytest

from gpujobs import Model, Points, Tiles, Windows, infer
from tests.inference.test_geometry import saved, scan, use_order
from tests.real_cupy.models import link, row, three_classes

VOLUME = np.random.default_rng(0).integers(0, 100, (21, 40, 37)).astype("f4")
POSITIONS = np.random.default_rng(1).integers(0, VOLUME.shape, (300, 3))
MASK = np.random.default_rng(2).random(VOLUME.shape) < 0.5
MASK[:, :20] = False
WINDOWS, TILES = {"tiling": Windows(16)}, {"tiling": Tiles(halo=1, size=16)}


def _on_device(source=three_classes, **options):
    return Model(source, on_device=True, **options)


def _layout(result):
    if isinstance(result, dict):
        return {key: _layout(value) for key, value in result.items()}
    return result.shape, result.dtype


@pytest.fixture
def kernels_of(gpu_counts):
    """Runs on a GPU and on a CPU worker, compares them, and gives the names of the kernels."""

    def run(volume, model, devices=(0,), **options):
        found, kernels = infer(volume, model, list(devices), **options), gpu_counts().kernels
        assert _layout(found) == _layout(infer(volume, model, ["cpu"], **options))
        assert kernels
        return " ".join(kernels)

    return run


# The model, the options, and a word in the name of a kernel that the case must launch.
CASES = {
    "blobs": ("blobs", {"tiling": Tiles(size=20)}, "correlate"),
    "softmax of z-scores": (_on_device(normalize="zscore", activation="softmax"), WINDOWS, "exp"),
    "sigmoid of min-max": (_on_device(normalize="minmax", activation="sigmoid"), TILES, "exp"),
    "labels within a mask": (
        _on_device(normalize=(10, 90), activation="argmax"),
        {"tiling": Windows(16, 0.25, "constant"), "mask": MASK},
        "argmax",
    ),
    "tiles within a mask": (_on_device(), TILES | {"mask": MASK}, "multiply"),
    "probed tiles": (_on_device(), {"tiling": Tiles(size=16)}, "multiply"),
    "mirrored windows": (_on_device(tta=True), WINDOWS, "add"),
    "padded slices of a region": (
        _on_device(tta=True, mirror_axes=[1]),
        {"tiling": Windows((48, 24)), "roi": np.s_[3:9, :, 5:]},
        "add",
    ),
    "dense points": (_on_device(row), {"tiling": Points(POSITIONS, 5)}, "mean"),
    "labels at sparse points": (
        _on_device(row, activation="argmax", tta=True),
        {"tiling": Points(POSITIONS[:10], 5)},
        "argmax",
    ),
    "several outputs": (_on_device(lambda x: {"a": x + 1, "b": (x > 1).repeat(2, 1)}), WINDOWS, "greater"),
    "a coarser output": (_on_device(lambda x: -x[..., ::2, ::2, ::2], downscale=2), WINDOWS, "negative"),
    "a cropped output": (_on_device(lambda x: -x[..., 2:-2, 2:-2, 2:-2]), WINDOWS, "negative"),
    "channels last": (_on_device(lambda x: -x.repeat(2, -1), channels_last=True), WINDOWS, "negative"),
    "an ensemble": (_on_device([three_classes, lambda x: -three_classes(x)]), WINDOWS, "negative"),
    "an ensemble on both sides": (
        [lambda x: np.asarray(x) * 2, "blobs"],
        {"tiling": Windows(24)},
        "correlate",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_functions(kernels_of, case):
    model, options, kernel = CASES[case]
    assert kernel in kernels_of(VOLUME, model, **options)


@pytest.mark.parametrize(("order", "activation"), [(1, "softmax"), (3, "argmax")])
def test_resampling(kernels_of, order, activation, monkeypatch):
    use_order(monkeypatch, order)
    model = _on_device(orientation="SPL", spacing=1.4, activation=activation)
    assert "take" in kernels_of(saved(scan()), model, **WINDOWS)


def test_two_gpus_and_a_shared_one(kernels_of):
    assert "argmax" in kernels_of(VOLUME, _on_device(activation="argmax"), [0, 1, 0], tiling=Windows(8))


def test_an_image_with_channels(kernels_of):
    assert "correlate" in kernels_of(VOLUME[:2], "blobs", axes="CYX")


@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i1", "u2", ">u2", "i2", "u4", "i4", "u8", "i8", "f2", ">f4", "f8"]
)
def test_every_dtype_of_input(kernels_of, dtype):
    assert "float32" in kernels_of(VOLUME.astype(dtype), _on_device(normalize=(0, 50)), **WINDOWS)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "uint16", "int16", "int32", "uint64", "float16"])
def test_every_dtype_of_result(kernels_of, dtype):
    assert f"_{dtype}" in kernels_of(VOLUME, _on_device(), dtype=dtype, **TILES)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64"])
def test_every_dtype_of_a_model_s_output(kernels_of, dtype):
    assert f"_{dtype}" in kernels_of(VOLUME, _on_device(lambda x: x.astype(dtype)), **TILES)


@pytest.mark.parametrize("tiling", [Windows(16), Tiles(size=24)], ids=["windows", "probed tiles"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_chainer_link(kernels_of, precision, tiling):
    kernels = kernels_of(VOLUME, Model(link(), precision=precision, activation="softmax"), tiling=tiling)
    assert "im2col" in kernels and "cublas" in kernels and "bn_fwd" in kernels


def test_a_chainer_link_that_is_on_another_gpu_already(gpu_counts):
    assert infer(VOLUME, link().to_device(1), [0], **WINDOWS).shape == (3, *VOLUME.shape)
    assert "im2col" in " ".join(gpu_counts().kernels)


def test_the_volume_and_the_result_go_through_pinned_memory(gpu_counts):
    volume = np.tile(VOLUME, (2, 2, 2))
    result = infer(volume, _on_device(), [0], **WINDOWS)
    counts = gpu_counts()
    assert counts.uploaded >= volume.nbytes and counts.downloaded >= result.nbytes
    assert counts.unpinned < volume.nbytes / 10, counts  # the trial of the model is let off


def test_cupy_s_own_error_for_a_full_gpu_makes_the_batch_smaller(capsys):
    def model(batch):
        import cupy

        if len(batch) > 2:
            cupy.get_default_memory_pool().set_limit(1 << 30)
            cupy.empty(1 << 31, "u1")
        return batch

    volume = np.tile(VOLUME, (2, 4, 4))
    assert infer(volume, _on_device(model), [0], batch_size=4, **WINDOWS).shape == volume.shape
    assert "batch size is now" in capsys.readouterr().err

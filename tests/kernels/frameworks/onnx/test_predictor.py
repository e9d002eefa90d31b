from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from gpujobs import InputError, Model, Tiles, Windows, infer
from gpujobs.devices import Device
from gpujobs.kernels.ensemble import Ensemble
from gpujobs.kernels.sources.resolve import resolve
from tests.inference.models import CPUS, box_filter, noise


def save_box_filter(shape):
    """A 5×5 mean as one convolution."""
    ends = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "xy"]
    weights = numpy_helper.from_array(np.full((1, 1, 5, 5), 1 / 25, np.float32), "w")
    node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[2] * 4)
    graph = helper.make_graph([node], "box", ends[:1], ends[1:], [weights])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), "box.onnx")


@pytest.mark.parametrize(
    ("shape", "tiling"), [(["n", 1, "h", "w"], Tiles(size=20)), ([3, 1, 32, 32], Tiles(halo=2))]
)
def test_tiles_equal_one_pass_with_a_free_or_a_fixed_input(shape, tiling):
    save_box_filter(shape)
    volume = noise(2, 70, 90)
    expected = box_filter(volume[:, None])[:, 0]
    np.testing.assert_allclose(infer(volume, "box.onnx", CPUS, tiling=tiling), expected, atol=1e-5)


def test_a_fixed_input_gets_windows_of_its_size(capfd):
    save_box_filter([1, 1, 16, 24])
    image = noise(50, 60)
    expected = infer(image, box_filter, CPUS, tiling=Windows((16, 24)))
    np.testing.assert_allclose(infer(image, "box.onnx", CPUS), expected, atol=1e-5)
    assert "fixed at 16×24, so it gets windows" in capfd.readouterr().err
    with pytest.raises(InputError, match="fixed at 16×24, so it can't take 32×32"):
        infer(image, "box.onnx", ["cpu"], tiling=Windows(32))
    with pytest.raises(InputError, match=r"takes 1 channel.*has 3"):
        infer(noise(3, 50, 60), "box.onnx", ["cpu"], axes="CYX")


def test_an_ensemble_has_the_fixed_input_of_any_member(capfd):
    save_box_filter(["n", 1, "h", "w"])
    Path("box.onnx").rename("free.onnx")
    save_box_filter([1, 1, 16, 24])
    infer(noise(50, 60), ["free.onnx", "box.onnx"], ["cpu"])
    assert "fixed at 16×24, so it gets windows" in capfd.readouterr().err


def save(nodes, given, returned, dtype=onnx.TensorProto.FLOAT, **constants):
    x = helper.make_tensor_value_info("x", dtype, given)
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, returned)
    arrays = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "net", [x], [y], arrays)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), "net.onnx")


@pytest.mark.parametrize("last", [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize("shape", [(3, 16, 16), (1, 8, 12), (1, 6, 8, 10), (8, 16, 16, 4), (32, 16, 16)])
def test_the_place_of_the_channels_is_told_from_the_shapes(shape, fixed, last):
    axes, weights, batch = list(range(2, len(shape) + 1)), noise(2, shape[0]), noise(2, *shape)
    orders = [[0, *axes, 1] if each else [0, 1, *axes] for each in last]
    nodes = [
        helper.make_node("Transpose", ["x"], ["a"], perm=np.argsort(orders[0]).tolist()),
        helper.make_node("Conv", ["a", "w"], ["b"]),
        helper.make_node("Transpose", ["b"], ["y"], perm=orders[1]),
    ]
    size = shape[1:] if fixed else "dhw"[: len(axes)]
    ends = [
        [("n", count, *size)[i] for i in order] for count, order in zip((shape[0], 2), orders, strict=True)
    ]
    save(nodes, *ends, w=weights.reshape(2, -1, *[1] * len(axes)))
    unclear = fixed and last[0] != last[1] and shape[0] > 4
    model = Model("net.onnx", channels_last=last[0] if unclear else None)
    result = Ensemble(resolve(model), Device(), 1)(batch.copy())[None]
    np.testing.assert_allclose(result, np.einsum("kc,nc...->nk...", weights, batch), atol=1e-4)


def test_any_model_can_be_said_to_have_its_channels_last():
    image = noise(3, 20, 24)
    result = infer(image, Model(lambda x: x[..., ::-1], channels_last=True), ["cpu"], axes="CYX")
    assert np.array_equal(result, image[::-1])


def test_an_input_of_whole_numbers_gets_them_exactly_or_is_refused():
    nodes = [
        helper.make_node("Cast", ["x"], ["a"], to=1),
        helper.make_node("Conv", ["a", "w"], ["y"], pads=[2] * 4),
    ]
    shape = ["n", 1, "h", "w"]
    save(nodes, shape, shape, onnx.TensorProto.UINT8, w=np.full((1, 1, 5, 5), 1 / 25, np.float32))
    image = np.random.default_rng(0).integers(0, 256, (40, 50))
    expected = box_filter(image[None, None].astype(np.float32))[0, 0]
    np.testing.assert_allclose(infer(image, "net.onnx", ["cpu"], tiling=Tiles(size=20)), expected, atol=1e-3)
    with pytest.raises(InputError, match=r"takes uint8.*from 0 to 255"):
        infer(image, Model("net.onnx", normalize="minmax"), ["cpu"])


def test_batch_norm_in_training_mode_is_refused():
    node = helper.make_node("BatchNormalization", ["x", *"abcd"], ["y", "m", "v"], training_mode=1)
    save([node], ["n", 1, 4, 4], ["n", 1, 4, 4], **dict.fromkeys("abcd", np.ones(1, np.float32)))
    with pytest.raises(InputError, match=r"training mode.*eval\(\)"):
        Ensemble(resolve("net.onnx"), Device(), 1)


@pytest.mark.filterwarnings("ignore")
def test_so_is_one_that_pytorch_exported_to_an_old_opset():
    torch = pytest.importorskip("torch")
    options = {"dynamo": False, "opset_version": 11, "training": torch.onnx.TrainingMode.TRAINING}
    torch.onnx.export(torch.nn.BatchNorm2d(1), (torch.ones(1, 1, 4, 4),), "net.onnx", **options)
    with pytest.raises(InputError, match="training mode"):
        Ensemble(resolve("net.onnx"), Device(), 1)


def test_a_damaged_file_is_refused():
    Path("cut.onnx").write_bytes(b"\x08\x09junk")
    with pytest.raises(InputError, match=r"cut\.onnx can't be loaded"):
        infer(noise(9, 9), "cut.onnx", ["cpu"])

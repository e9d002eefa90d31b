from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from gpujobs import InputError, Tiles, Windows, infer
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


def test_a_damaged_file_is_refused():
    Path("cut.onnx").write_bytes(b"\x08\x09junk")
    with pytest.raises(InputError, match=r"cut\.onnx can't be loaded"):
        infer(noise(9, 9), "cut.onnx", ["cpu"])

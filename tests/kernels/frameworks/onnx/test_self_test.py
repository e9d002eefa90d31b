"""To make the shipped file anew, run `python -m tests.kernels.frameworks.onnx.test_self_test`."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gpujobs.checkup.computing import FILTERS
from gpujobs.kernels.frameworks.onnx.self_test import convolution


def test_the_shipped_file_holds_the_checks_filters():
    (weights,) = onnx.load(convolution(FILTERS)).graph.initializer
    np.testing.assert_allclose(numpy_helper.to_array(weights), FILTERS, atol=1e-7)


if __name__ == "__main__":
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 6)
    graph = helper.make_graph([node], "check", [x], [y], [numpy_helper.from_array(FILTERS, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, convolution(FILTERS))

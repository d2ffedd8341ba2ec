"""A layer written as an ONNX model, for the libraries that read those."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.problems import LayerProblem


def layer_model(problem: LayerProblem) -> onnx.ModelProto:
    """A model of one node, from `x` to `y`."""
    layer = problem.layer
    if layer.op == "upsample":
        constants = {"scales": np.array([1, 1, *layer.scale], np.float32)}
        # These are PyTorch's conventions, for which the peers also have their fast paths.
        coordinates = "asymmetric" if layer.mode == "nearest" else "half_pixel"
        node = helper.make_node(
            "Resize",
            ["x", "", "scales"],
            ["y"],
            mode=layer.mode,
            coordinate_transformation_mode=coordinates,
            nearest_mode="floor",
        )
    else:
        constants = {"weight": problem.weight, "bias": problem.bias}
        node = helper.make_node(
            "ConvTranspose" if layer.transposed else "Conv",
            ["x", "weight", "bias"],
            ["y"],
            kernel_shape=layer.kernel,
            strides=layer.stride,
            pads=layer.pads,
            dilations=layer.dilation,
            group=layer.groups,
        )
    graph = helper.make_graph(
        [node],
        layer.name,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, layer.input_shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, layer.output_shape)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)

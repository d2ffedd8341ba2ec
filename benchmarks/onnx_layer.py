"""A layer written as an ONNX model, for the libraries that read those."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.problems import Array, LayerProblem


def layer_model(problem: LayerProblem) -> onnx.ModelProto:
    """A model of one node, from `x` to `y`."""
    node, constants = _node(problem)
    return _model(problem, [node], constants)


def dequantizing_model(problem: LayerProblem, channels_last: bool) -> onnx.ModelProto:
    """An 8-bit layer as its float node between DequantizeLinear and QuantizeLinear."""
    node, constants = _node(problem)
    operands = [name for name in node.input if name in ("x", "weight", "bias")]
    before = [helper.make_node("DequantizeLinear", _quantized(name), [f"real_{name}"]) for name in operands]
    after = [helper.make_node("QuantizeLinear", ["real_y", *_quantized("y")[1:]], ["y"])]
    node.input[:] = [f"real_{name}" if name in operands else name for name in node.input]
    node.output[0] = "real_y"
    if channels_last:
        # OpenVINO finds no integer layer if the input is transposed before it is dequantized.
        last = problem.layer.rank + 1
        node.input[0], after[0].output[0] = "planar_x", "planar_y"
        before.append(
            helper.make_node("Transpose", ["real_x"], ["planar_x"], perm=[0, last, *range(1, last)])
        )
        after.append(helper.make_node("Transpose", ["planar_y"], ["y"], perm=[0, *range(2, last + 1), 1]))
    return _model(problem, [*before, node, *after], constants | _quantization(problem), channels_last)


def integer_model(problem: LayerProblem, channels_last: bool) -> onnx.ModelProto:
    """An 8-bit layer as one QLinearConv or Resize. The channels-last convolution is ONNX Runtime's own."""
    node, constants = _node(problem)
    if problem.layer.op != "upsample":
        node.op_type = "QLinearConv"
        node.input[:] = [*_quantized("x"), *_quantized("weight"), *_quantized("y")[1:], "bias"]
        if channels_last:
            node.domain = "com.microsoft"
            node.attribute.append(helper.make_attribute("channels_last", 1))
    elif channels_last:
        constants["scales"] = np.array([1, *problem.layer.scale, 1], np.float32)
    return _model(problem, [node], constants | _quantization(problem), channels_last)


def _quantized(name: str) -> list[str]:
    return [name, f"{name}_scale", f"{name}_zero"]


def _quantization(problem: LayerProblem) -> dict[str, Array]:
    scales, stored = problem.scales, problem.x.dtype.type
    tensors = {
        "x": (scales.x, stored(problem.x_zero)),
        "weight": (scales.weight, problem.weight.dtype.type(128 if problem.weight.dtype == np.uint8 else 0)),
        "bias": (np.float32(scales.x) * np.float32(scales.weight), np.int32(0)),
        "y": (scales.y, stored(problem.y_zero)),
    }
    constants = {}
    for name, (scale, zero) in tensors.items():
        constants |= {f"{name}_scale": np.array(scale, np.float32), f"{name}_zero": np.array(zero)}
    return constants


def _node(problem: LayerProblem) -> tuple[onnx.NodeProto, dict[str, Array]]:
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
    return node, constants


def _model(
    problem: LayerProblem,
    nodes: list[onnx.NodeProto],
    constants: dict[str, Array],
    channels_last: bool = False,
) -> onnx.ModelProto:
    def port(name: str, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
        shape = (shape[0], *shape[2:], shape[1]) if channels_last else shape
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(problem.x.dtype), shape)

    layer, used = problem.layer, {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        layer.name,
        [port("x", layer.input_shape)],
        [port("y", layer.output_shape)],
        [numpy_helper.from_array(value, name) for name, value in constants.items() if name in used],
    )
    opsets = [
        helper.make_opsetid(domain, 1 if domain else 13) for domain in {"", *(it.domain for it in nodes)}
    ]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)

"""A 2-D layer written as a TFLite model."""

from collections.abc import Sequence

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from benchmarks.layer import Layer
from benchmarks.problems import LayerProblem


class _Writer:
    """Collects a chain of operators. Tensors are known by their index."""

    def __init__(self, problem: LayerProblem) -> None:
        self._problem = problem
        self.graph = schema.SubGraphT(tensors=[], operators=[])
        self.model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()]
        )

    def tensor(self, shape: Sequence[int], role: str, dtype: np.dtype | None = None, buffer: int = 0) -> int:
        """`role` is x, weight, bias or y, whose quantization the tensor takes, or empty."""
        problem, index = self._problem, len(self.graph.tensors)
        code = getattr(schema.TensorType, (dtype or problem.x.dtype).name.upper())
        tensor = schema.TensorT(shape=list(shape), type=code, buffer=buffer, name=str(index))
        if role and (scales := problem.scales):
            scale = scales.x * scales.weight if role == "bias" else getattr(scales, role)
            zero = {"x": problem.x_zero, "y": problem.y_zero}.get(role, 0)
            tensor.quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero])
        self.graph.tensors.append(tensor)
        return index

    def constant(self, array: NDArray[np.generic], role: str = "") -> int:
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        return self.tensor(array.shape, role, array.dtype, len(self.model.buffers) - 1)

    def integers(self, values: Sequence[object]) -> int:
        return self.constant(np.array(values, np.int32))

    def shape(self, tensor: int) -> list[int]:
        return self.graph.tensors[tensor].shape

    def operator(
        self, name: str, inputs: list[int], shape: Sequence[int], options: object = None, role: str = "y"
    ) -> int:
        code = getattr(schema.BuiltinOperator, name)
        operator = schema.OperatorT(len(self.model.operatorCodes), inputs, [self.tensor(shape, role)])
        if options:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), builtinCode=code))
        self.graph.operators.append(operator)
        return operator.outputs[0]

    def transpose(self, tensor: int, order: list[int], role: str) -> int:
        shape = [self.shape(tensor)[axis] for axis in order]
        return self.operator("TRANSPOSE", [tensor, self.integers(order)], shape, role=role)

    def finish(self, x: int, y: int) -> bytes:
        self.graph.inputs, self.graph.outputs = [x], [y]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def layer_model(problem: LayerProblem, channels_first: bool) -> bytes:
    """A transposed layer whose padding TFLite cannot express comes out uncropped."""
    layer, writer = problem.layer, _Writer(problem)
    add_layer = {"upsample": _add_resize, "conv_transpose": _add_transposed}.get(layer.op, _add_convolution)
    if channels_first:
        x = writer.tensor(layer.input_shape, "x")
        y = add_layer(writer, problem, writer.transpose(x, [0, 2, 3, 1], "x"))
        return writer.finish(x, writer.transpose(y, [0, 3, 1, 2], "y"))
    x = writer.tensor([layer.batch, *layer.size, layer.channels], "x")
    return writer.finish(x, add_layer(writer, problem, x))


def _output_shape(layer: Layer) -> list[int]:
    return [layer.batch, *layer.output_size, layer.output_shape[1]]


def _has_same_padding(layer: Layer) -> bool:
    large, small = (layer.output_size, layer.size) if layer.transposed else (layer.size, layer.output_size)
    return all(
        few == -(-many // stride) and after - before in (0, 1) and before + after == needed
        for many, few, stride, reach, (before, after) in zip(
            large, small, layer.stride, layer.reach, layer.padding, strict=True
        )
        for needed in [max((few - 1) * stride + reach - many, 0)]
    )


def _geometry(layer: Layer) -> dict[str, int]:
    padding = schema.Padding.SAME if _has_same_padding(layer) else schema.Padding.VALID
    return {"padding": padding, "strideH": layer.stride[0], "strideW": layer.stride[1]}


def _add_resize(writer: _Writer, problem: LayerProblem, x: int) -> int:
    layer = problem.layer
    if layer.mode == "nearest":
        name, options = "RESIZE_NEAREST_NEIGHBOR", schema.ResizeNearestNeighborOptionsT()
    else:
        name, options = "RESIZE_BILINEAR", schema.ResizeBilinearOptionsT(halfPixelCenters=True)
    return writer.operator(name, [x, writer.integers(layer.output_size)], _output_shape(layer), options)


def _padded(shape: list[int], layer: Layer) -> list[int]:
    return [size + sum(pair) for size, pair in zip(shape, [(), *layer.padding, ()], strict=True)]


def _add_transposed(writer: _Writer, problem: LayerProblem, x: int) -> int:
    layer = problem.layer
    shape = _output_shape(layer) if _has_same_padding(layer) else _padded(_output_shape(layer), layer)
    weight = writer.constant(problem.weight.transpose(1, 2, 3, 0), "weight")
    inputs = [writer.integers(shape), weight, x, writer.constant(problem.bias, "bias")]
    return writer.operator("TRANSPOSE_CONV", inputs, shape, schema.TransposeConvOptionsT(**_geometry(layer)))


def _add_convolution(writer: _Writer, problem: LayerProblem, x: int) -> int:
    layer = problem.layer
    if any(layer.pads) and not _has_same_padding(layer):  # XNNPACK folds this into the convolution.
        pads = writer.integers([(0, 0), *layer.padding, (0, 0)])
        x = writer.operator("PAD", [x, pads], _padded(writer.shape(x), layer), role="x")
    geometry = _geometry(layer) | {"dilationHFactor": layer.dilation[0], "dilationWFactor": layer.dilation[1]}
    if layer.op == "depthwise":
        name, order = "DEPTHWISE_CONV_2D", (1, 2, 3, 0)
        multiplier = layer.out_channels // layer.channels
        options = schema.DepthwiseConv2DOptionsT(depthMultiplier=multiplier, **geometry)
    else:
        name, order, options = "CONV_2D", (0, 2, 3, 1), schema.Conv2DOptionsT(**geometry)
    inputs = [
        x,
        writer.constant(problem.weight.transpose(order), "weight"),
        writer.constant(problem.bias, "bias"),
    ]
    return writer.operator(name, inputs, _output_shape(layer), options)

"""Converters for ONNX Runtime's operators on 8-bit tensors: dequantize, the plain operator, and quantize.

Each tensor is followed by its scale and its zero point. `Regions` turns the three steps into 8-bit ones.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial

from upfold.frontends.axes import positive_axis
from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.quantization import byte_input, dequantize, quantize, single, zero_point_of
from upfold.frontends.onnx.regions import Regions
from upfold.frontends.onnx.table import Operator
from upfold.frontends.onnx.windowed import WINDOW, pool_op
from upfold.frontends.refusals import Malformed
from upfold.ir.composites import norms
from upfold.ir.composites.statistics import reduce
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr, where
from upfold.ir.values import Value
from upfold.support.types import DType

# Takes the builder, the node, and its dequantized tensors.
_Plain = Callable[..., Value]


def _between(b: Regions, node: Call, plain: _Plain, tensors: Sequence[int], result: int) -> Value:
    """`tensors` are the places of the 8-bit inputs, and `result` is that of the output's scale."""

    def parameters(index: int, dtype: DType) -> tuple[Value, Value]:
        return single(b, node.real(index)), single(b, zero_point_of(node, index + 1, dtype))

    stored = {index: byte_input(node, index) for index in tensors}
    reals = [dequantize(b, x, *parameters(index + 1, x.dtype)) for index, x in stored.items()]
    return quantize(b, plain(b, node, *reals), *parameters(result, stored[tensors[0]].dtype))


def _operator(plain: _Plain, count: int = 1, attributes: tuple[str, ...] = (), first: int = 0) -> Operator:
    """For `count` tensors from the input `first` on, and then the output's parameters."""
    result = first + 3 * count
    convert = partial(_between, plain=plain, tensors=range(first, result, 3), result=result)
    return Operator(convert, attributes, result + 2)


def _elementwise(function: Callable[..., Expr]) -> _Plain:
    return lambda b, node, *values: b.map(function, *values)


def _leaky_relu(b: Regions, node: Call, x: Value) -> Value:
    return b.map(partial(functions.leaky_relu, slope=node.number("alpha", 0.01)), x)


def _where(b: Regions, node: Call, x: Value, y: Value) -> Value:
    if (condition := node.value(0)).dtype != "bool":
        raise Malformed(f"its condition must have the type bool, got {condition.dtype}")
    return b.map(where, condition, x, y)


def _softmax(b: Regions, node: Call, x: Value) -> Value:
    axis = positive_axis(node.integer("axis", -1), x.rank)
    return norms.softmax(b, x, range(axis, x.rank) if node.integer("opset") < 13 else [axis])


def _pool(b: Regions, node: Call, x: Value) -> Value:
    if x.rank < 3:
        raise Malformed(f"its input must have at least 3 axes, got shape {x.shape}")
    channels_last = node.flag("channels_last")
    x = b.to_channels_first(x) if channels_last else x
    y = reduce(b, "mean", x, range(2, x.rank)) if "Global" in node.op_type else b.add(pool_op(node), x)
    return b.to_channels_last(y) if channels_last else y


def _concat(b: Regions, node: Call) -> Value:
    def plain(b: Regions, node: Call, *parts: Value) -> Value:
        return b.concat(parts, positive_axis(node.integer("axis"), parts[0].rank))

    return _between(b, node, plain, range(2, max(len(node.inputs), 3), 3), 0)


OPERATORS = {
    "com.microsoft.QLinearAdd": _operator(_elementwise(operator.add), 2),
    "com.microsoft.QLinearMul": _operator(_elementwise(operator.mul), 2),
    "com.microsoft.QLinearSigmoid": _operator(_elementwise(functions.sigmoid)),
    "com.microsoft.QLinearLeakyRelu": _operator(_leaky_relu, 1, ("alpha",)),
    "com.microsoft.QLinearWhere": _operator(_where, 2, first=1),
    "com.microsoft.QLinearSoftmax": _operator(_softmax, 1, ("axis", "opset")),
    "com.microsoft.QLinearGlobalAveragePool": _operator(_pool, 1, ("channels_last",)),
    "com.microsoft.QLinearAveragePool": _operator(
        _pool, 1, (*WINDOW, "ceil_mode", "count_include_pad", "channels_last")
    ),
    "com.microsoft.QLinearConcat": Operator(_concat, ("axis",), None),
}

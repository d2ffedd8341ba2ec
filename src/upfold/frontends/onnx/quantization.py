"""Converters for QuantizeLinear and DequantizeLinear."""

import numpy as np

from upfold.frontends.axes import check_size, positive_axis
from upfold.frontends.onnx.call import BYTES, FLOATS, Call
from upfold.frontends.onnx.file import TENSOR_TYPES
from upfold.frontends.onnx.regions import Packed, Regions
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.frontends.unsigned import held_offset
from upfold.ir.encoding import Encoding, Quantized, in_steps
from upfold.ir.expr.core import Operand
from upfold.ir.ops.map import Map
from upfold.ir.quantization import Quantization, settled, to_steps
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.types import Array, DType

# With a scale and a zero point for each position along an axis, these are operands.
_X, _SCALE, _ZERO = map(Operand, range(3))
_TO_REAL, _TO_BYTES = Map(settled((_X - _ZERO) * _SCALE)), Map(to_steps(in_steps(_X, _SCALE), _ZERO, "uint8"))


def quantize_linear(b: Regions, node: Call) -> Value:
    node.require("precision", 0)
    scale, zero = _parameters(b, node)
    dtype = _output_type(node, node.value(2).dtype if node.has_input(2) else "uint8", BYTES)
    _check_zero_type(node, dtype)
    x = node.real()
    if scale.size == 1 and not x.is_constant:
        return b.stored_as(dtype, b.quantize(x, unsigned_encoding(dtype, scale, zero)).value)
    unsigned_zero = constant(zero.astype(np.float32) + held_offset(dtype))
    return b.stored_as(dtype, b.add(_TO_BYTES, x, constant(scale), unsigned_zero, dtype="uint8"))


def dequantize_linear(b: Regions, node: Call) -> Value:
    (scale, zero), x = _parameters(b, node), node.value()
    dtype = _output_type(node, node.value(1).dtype, FLOATS)
    _check_zero_type(node, x.dtype)
    if x.is_known:
        packed = Packed(node.constant(0, "its input", bulk=True), scale, zero)
    elif not x.is_integer:
        raise Malformed(f"its input must have an integer type, got {x.dtype}")
    elif scale.size == 1 and x.dtype in BYTES:
        return b.dequantize(Quantized(b.unsigned(x), unsigned_encoding(x.dtype, scale, zero)), dtype)
    y = b.add(_TO_REAL, x, constant(scale), constant(zero, "float32"), dtype=dtype)
    if x.is_known:
        b.packed[y] = packed
    return y


def unsigned_encoding(dtype: DType, scale: Array, zero: Array) -> Encoding:
    """The encoding of the uint8 tensor that holds one of the file's."""
    return Encoding.of(dtype, Quantization(scale.ravel(), zero.ravel())).unsigned()


def zero_point(node: Call, index: int) -> Array:
    return node.constant(index, "a zero point") if node.has_input(index) else np.zeros((), np.uint8)


def _parameters(b: Regions, node: Call) -> tuple[Array, Array]:
    """The scale and the zero point, shaped to broadcast against the input."""
    node.require("block_size", 0)
    scale, zero, x = node.floats(1, "a scale"), zero_point(node, 2), node.value()
    shape = [1] * x.rank
    if not scale.size or zero.size not in (1, scale.size):
        raise Malformed(f"the scale's shape {scale.shape} does not fit the zero point's, {zero.shape}")
    if scale.size > 1:
        if scale.ndim > 1:
            raise Malformed(f"without blocks, the scale must be a vector, got shape {scale.shape}")
        size = x.shape[axis := positive_axis(node.integer("axis", 1), x.rank)]
        shape[axis] = scale.size
        check_size(b, scale.size, size, "{} scales do not fit axis {}, of size {}", scale.size, axis, size)
    return scale.reshape(shape), zero.reshape(shape if zero.size > 1 else [1] * x.rank)


def _check_zero_type(node: Call, wanted: str) -> None:
    if node.has_input(2) and node.value(2).dtype != wanted:
        raise Malformed(f"a zero point of type {node.value(2).dtype} does not fit {wanted}")


def _output_type(node: Call, default: str, supported: tuple[DType, ...]) -> DType:
    code = node.integer("output_dtype", 0)
    name = TENSOR_TYPES.get(code, f"number {code}") if code else default
    for dtype in supported:
        if dtype == name:
            return dtype
    raise Unsupported(f"type {name}")


_QUANTIZATION = ("axis", "block_size", "output_dtype")

OPERATORS = {
    "QuantizeLinear": Operator(quantize_linear, (*_QUANTIZATION, "precision", "saturate"), 3),
    "DequantizeLinear": Operator(dequantize_linear, _QUANTIZATION, 3),
}

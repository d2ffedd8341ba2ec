"""Converters for QuantizeLinear and DequantizeLinear."""

import numpy as np

from upfold.frontends.axes import positive_axes
from upfold.frontends.onnx.builder import FLOATS, SIGNED_OFFSET, Builder, Packed
from upfold.frontends.onnx.file import TENSOR_TYPES
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.refusals import Malformed
from upfold.support.errors import Unsupported
from upfold.ir.encoding import Encoding, Quantized, in_steps
from upfold.ir.expr.core import Operand
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.quantization import Quantization, settled, to_steps
from upfold.support.types import Array, DType

BYTES: tuple[DType, ...] = ("uint8", "int8")
# With a scale and a zero point for each position along an axis, these are operands.
_X, _SCALE, _ZERO = map(Operand, range(3))
_REAL = settled((_X - _ZERO) * _SCALE)


def quantize_linear(builder: Builder, node: SourceNode) -> None:
    node.require("precision", 0)
    x, (scale, zero) = node.input(0), _parameters(builder, node)
    dtype = _output_type(node, zero.dtype.name if node.has_input(2) else "uint8", BYTES)
    _check_zero_type(node, zero, dtype)
    if builder.type_of(x) not in FLOATS:
        raise Unsupported(f"type {builder.type_of(x)}")
    if x in builder.constants:
        steps = to_steps(in_steps(_X, _SCALE), _ZERO, dtype)
        builder.evaluate(node.output, steps, [builder.constants[x], scale, zero], dtype)
        return
    if scale.size == 1:
        held = builder.regions.quantize(builder.tensor(x), held_encoding(dtype, scale, zero)).name
    else:
        op = Elementwise(to_steps(in_steps(_X, _SCALE), _ZERO, "uint8"))
        held = builder.append(op, _operands(builder, x, scale, zero, dtype), "uint8")
    builder.hold(node.output, held, dtype)


def dequantize_linear(builder: Builder, node: SourceNode) -> None:
    x, (scale, zero) = node.input(0), _parameters(builder, node)
    dtype = _output_type(node, builder.type_of(node.input(1)), FLOATS)
    if x in builder.constants:
        builder.packed[node.output] = packed = Packed(
            builder.constant(node, 0, "its input", bulk=True), scale, zero
        )
        _check_zero_type(node, zero, packed.values.dtype.name)
        builder.evaluate(node.output, _REAL, packed, dtype)
        return
    _check_zero_type(node, zero, stored := builder.type_of(x))
    if stored in FLOATS:
        raise Malformed(f"its input must have an integer type, got {stored}")
    if scale.size == 1 and stored in BYTES:
        source = Quantized(builder.tensor(x), held_encoding(stored, scale, zero))
        builder.regions.dequantize(source, dtype, node.output)
    else:
        builder.append(Elementwise(_REAL), _operands(builder, x, scale, zero, stored), dtype, node.output)


def held_encoding(dtype: DType, scale: Array, zero: Array) -> Encoding:
    """The encoding of the uint8 tensor that holds one of the file's."""
    return Encoding.of(dtype, Quantization(scale.ravel(), zero.ravel())).unsigned()


def zero_point(builder: Builder, node: SourceNode, index: int) -> Array:
    return builder.constant(node, index, "a zero point") if node.has_input(index) else np.zeros((), np.uint8)


def _parameters(builder: Builder, node: SourceNode) -> tuple[Array, Array]:
    """The scale and the zero point, shaped to broadcast against the input."""
    node.require("block_size", 0)
    scale, zero = builder.floats(node, 1, "a scale"), zero_point(builder, node, 2)
    x = node.input(0)
    shape = [1] * builder.rank(x)
    if not scale.size or zero.size not in (1, scale.size):
        raise Malformed(f"the scale's shape {scale.shape} does not fit the zero point's, {zero.shape}")
    if scale.size > 1:
        if scale.ndim > 1:
            raise Malformed(f"without blocks, the scale must be a vector, got shape {scale.shape}")
        (axis,) = positive_axes([node.integer("axis", 1)], len(shape))
        shape[axis] = scale.size
        builder.check_size(x, axis, scale.size, "scales")
    return scale.reshape(shape), np.broadcast_to(zero.ravel(), scale.size).reshape(shape)


def _check_zero_type(node: SourceNode, zero: Array, wanted: str) -> None:
    if node.has_input(2) and zero.dtype.name != wanted:
        raise Malformed(f"a zero point of type {zero.dtype} does not fit {wanted}")


def _output_type(node: SourceNode, default: str, supported: tuple[DType, ...]) -> DType:
    code = node.integer("output_dtype", 0)
    name = TENSOR_TYPES.get(code, f"number {code}") if code else default
    for dtype in supported:
        if dtype == name:
            return dtype
    raise Unsupported(f"type {name}")


def _operands(builder: Builder, x: str, scale: Array, zero: Array, dtype: DType) -> list[str]:
    zero = zero.astype(np.float32) + (SIGNED_OFFSET if dtype == "int8" else 0)
    return [builder.tensor(x), builder.new_constant(x, scale), builder.new_constant(x, zero)]

"""Converters for QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear."""

from collections.abc import Callable
from typing import cast

import numpy as np

from upfold.frontends.axes import check_size, positive_axis
from upfold.frontends.onnx.call import BYTES, FLOATS, Call
from upfold.frontends.onnx.file import numpy_type
from upfold.frontends.onnx.regions import Packed, Regions
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.frontends.unsigned import held_offset, held_type
from upfold.ir import quantized
from upfold.ir.composites.shaping import unsqueeze
from upfold.ir.dims import product
from upfold.ir.encoding import Encoding, Quantized, in_steps
from upfold.ir.expr import casts
from upfold.ir.expr.core import Expr, convert
from upfold.ir.expr.functions import clamp, nearest_float16
from upfold.ir.ops.base import with_item
from upfold.ir.quantization import Quantization, settled, to_steps
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.integers import ceil_div
from upfold.support.recipes import as_type
from upfold.support.types import Array, DType

_SMALL_FLOATS = ("float8_e4", "float8_e5", "float6", "float4")
_INTEGERS = (*BYTES, "uint16", "int16", "uint4", "int4", "uint2", "int2")
_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "float16": nearest_float16,
    "bfloat16": lambda x: casts.decoded(casts.encoded(x, "bfloat16"), "bfloat16"),
}


def quantize_linear(b: Regions, node: Call) -> Value:
    saturates, precision, x = node.flag("saturate", True), division_type(node), node.value()
    dtype = _output_type(node, node.value(2).dtype if node.has_input(2) else "uint8")
    if dtype not in _INTEGERS and not dtype.startswith(_SMALL_FLOATS):
        raise Unsupported(f"type {dtype}")
    if x.dtype not in (*FLOATS, "bfloat16", "int32"):
        raise Unsupported(f"type {x.dtype}")
    scale, zero = _parameters(b, node, dtype)
    if rounded := _ROUNDINGS.get(precision):
        x = b.map(lambda x, y: rounded(rounded(x) / rounded(y)), b.cast(x, "float32"), scale, dtype="float32")
        scale = constant(1, "float32")
    if dtype in _INTEGERS:
        return quantize(b, x, scale, zero)
    largest = casts.largest(dtype)

    def nearest(x: Expr, scale: Expr, zero: Expr) -> Expr:
        steps = x / scale + zero if node.has_input(2) else x / scale
        return clamp(steps, -largest, largest) if saturates else steps

    return b.map(nearest, x, scale, zero, dtype=dtype)


def division_type(node: Call) -> str:
    """Of QuantizeLinear. Before opset 23 it is not specified."""
    if code := node.integer("precision", 0):
        if (name := numpy_type(code).name) not in (*_ROUNDINGS, "float32"):
            raise Unsupported(f"precision={code}")
        return name
    follows_scale = node.op_type == "QuantizeLinear" and node.file.opset >= 23
    return node.value(1).dtype if follows_scale and node.value(1).dtype in _ROUNDINGS else "float32"


def dequantize_linear(b: Regions, node: Call) -> Value:
    x = node.value()
    if not (x.is_integer or x.dtype.startswith(_SMALL_FLOATS)):
        raise Malformed(f"its input must have an integer type, got {x.dtype}")
    if (dtype := _output_type(node, node.value(1).dtype)) not in (*FLOATS, "bfloat16"):
        raise Unsupported(f"type {dtype}")
    return dequantize(b, x, *_parameters(b, node, x.dtype), dtype)


def dynamic_quantize_linear(b: Regions, node: Call) -> list[Value]:
    return list(quantized.quantize_by_range(b, node.real()))


def quantize(b: Regions, x: Value, scale: Value, zero: Value) -> Value:
    """To the integer type of `zero`. It and `scale` broadcast against `x`."""
    dtype = zero.dtype
    if x.dtype in FLOATS and not x.is_constant and (to := _encoding(scale, zero)):
        return b.stored_as(dtype, b.quantize(x, to).value)
    held, offset = held_type(dtype), float(held_offset(dtype))

    def stored(x: Expr, scale: Expr, zero: Expr) -> Expr:
        return to_steps(in_steps(x, scale), zero + offset if offset else zero, held)

    return b.stored_as(dtype, b.map(stored, x, scale, zero, dtype=held))


def dequantize(b: Regions, x: Value, scale: Value, zero: Value, dtype: DType = "float32") -> Value:
    """`scale` and `zero` broadcast against `x`."""
    if dtype in FLOATS and not x.is_known and (encoding := _encoding(scale, zero)):
        return b.dequantize(Quantized(b.unsigned(x), encoding), dtype)
    y = b.map(
        lambda x, scale, zero: settled(convert(x - zero, "float32") * scale), x, scale, zero, dtype=dtype
    )
    if y.is_constant and x.is_integer:
        scales, zeros = (b.raise_rank(part, x.rank).array for part in (scale, zero))
        b.packed[y] = Packed(x.array, as_type(scales, np.float32), as_type(zeros, np.int32))
    return y


def unsigned_encoding(dtype: DType, scale: Array, zero: Array) -> Encoding:
    """The encoding of the uint8 tensor that holds one of the file's."""
    return Encoding.of(dtype, Quantization(scale.ravel(), zero.ravel())).unsigned()


def zero_point(node: Call, index: int) -> Array:
    return node.constant(index, "a zero point") if node.has_input(index) else np.zeros((), np.uint8)


def zero_point_of(node: Call, index: int, dtype: DType) -> Value:
    """It may be computed."""
    if not node.has_input(index):
        return constant(np.zeros((), dtype))
    if (zero := node.value(index)).dtype != dtype:
        raise Malformed(f"a zero point of type {zero.dtype} does not fit {dtype}")
    return zero


def byte_input(node: Call, index: int) -> Value:
    if (x := node.value(index)).dtype not in BYTES:
        raise Unsupported(f"type {x.dtype}")
    return x


def held_bytes(b: Regions, node: Call, index: int, zero_index: int) -> tuple[Value, Value]:
    """An 8-bit input and its zero point, both as the graph holds them."""
    x = byte_input(node, index)
    return b.unsigned(x), b.unsigned(zero_point_of(node, zero_index, x.dtype))


def single(b: Regions, parameter: Value) -> Value:
    """A scale or a zero point that must serve a whole tensor."""
    check_size(
        b, product(parameter.shape), 1, "it needs one scale or zero point, got shape {}", parameter.shape
    )
    return b.reshape(parameter, ())


def _encoding(scale: Value, zero: Value) -> Encoding | None:
    """If they are constants, for a whole 8-bit tensor."""
    if zero.dtype in BYTES and all(part.is_constant and part.array.size == 1 for part in (scale, zero)):
        return unsigned_encoding(zero.dtype, scale.array.astype(np.float32), zero.array)
    return None


def _parameters(b: Regions, node: Call, dtype: DType) -> tuple[Value, Value]:
    """The scale and the zero point, shaped to broadcast against the input."""
    block, axis = node.integer("block_size", 0), node.integer("axis", 1)
    x, scale, zero = node.value(), node.value(1), zero_point_of(node, 2, dtype)
    if "float" not in scale.dtype or scale.dtype == "float64":
        raise Unsupported(f"a scale of type {scale.dtype}")
    if block < 0:
        raise Malformed(f"block_size cannot be negative, got {block}")
    if product(zero.shape) != 1:
        message = "the scale's shape {} does not fit the zero point's, {}"
        check_size(b, product(scale.shape), product(zero.shape), message, scale.shape, zero.shape)
    return _spread(b, scale, x, axis, block), _spread(b, zero, x, axis, block)


def _spread(b: Regions, parameter: Value, x: Value, axis: int, block: int) -> Value:
    if product(parameter.shape) == 1:
        return b.reshape(parameter, ())
    size = x.shape[axis := positive_axis(axis, x.rank)]
    if not block:
        if parameter.rank > 1:
            raise Malformed(f"without blocks, the scale must be a vector, got shape {parameter.shape}")
        (count,) = parameter.shape
        check_size(b, count, size, "{} scales do not fit axis {}, of size {}", count, axis, size)
        return b.reshape(parameter, with_item([1] * x.rank, axis, count))
    shape = with_item(x.shape, axis, ceil_div(size, block))
    message = "scales of shape {} do not fit blocks of {} in shape {}"
    b.require.same_shape(parameter.shape, shape, message, parameter.shape, block, x.shape)
    if shape[axis] == 1:
        return parameter
    single_ones = unsqueeze(b, parameter, [axis + 1])
    repeated = b.broadcast(single_ones, with_item(single_ones.shape, axis + 1, block))
    return b.slice(b.reshape(repeated, with_item(x.shape, axis, shape[axis] * block)), axis, 0, size)


def _output_type(node: Call, default: DType) -> DType:
    code = node.integer("output_dtype", 0)
    return cast(DType, numpy_type(code).name) if code else default


_QUANTIZATION = ("axis", "block_size", "output_dtype")
# ONNX Runtime has its own pair for the 16-bit and 4-bit types, which older opsets lack.
_DOMAINS = ("", "com.microsoft.")

OPERATORS = {
    **{
        f"{domain}QuantizeLinear": Operator(quantize_linear, (*_QUANTIZATION, "precision", "saturate"), 3)
        for domain in _DOMAINS
    },
    **{f"{domain}DequantizeLinear": Operator(dequantize_linear, _QUANTIZATION, 3) for domain in _DOMAINS},
    "DynamicQuantizeLinear": Operator(dynamic_quantize_linear),
}

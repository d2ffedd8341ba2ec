"""Converters for arithmetic, activations and changes of type."""

from collections.abc import Callable
from math import isclose, isfinite

import numpy as np

from upfold.frontends.tflite.operation import Operation
from upfold.frontends.unsigned import held_offset, held_type
from upfold.ir import quantized
from upfold.ir.builder import Builder
from upfold.ir.encoding import UNBOUNDED, Bounds, Quantized
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr, Operand
from upfold.ir.quantization import to_steps
from upfold.ir.values import Value, constant
from upfold.support.errors import Error, Unsupported
from upfold.support.types import DType

_FUSED_ACTIVATIONS: dict[int, Bounds] = {0: UNBOUNDED, 1: (0.0, None), 2: (-1.0, 1.0), 3: (0.0, 6.0)}


def fused_bounds(op: Operation, field: int) -> Bounds:
    code = op.options.integer(field, "b")
    if code not in _FUSED_ACTIVATIONS:
        raise Unsupported("a fused activation that is not a clamp")
    return _FUSED_ACTIVATIONS[code]


def clamped(b: Builder, x: Value, bounds: Bounds) -> Value:
    return x if bounds == UNBOUNDED else b.map(lambda x: functions.clamp(x, *bounds), x)


def check_same_scale(op: Operation, *indices: int) -> None:
    """The specification demands it of some operators, and LiteRT's kernels for them do not rescale."""
    y = op.output
    for x in map(op.tensor, indices):
        if x.quantization and y.quantization and x.quantization != y.quantization:
            near = isclose(x.encoding.scale, y.encoding.scale, rel_tol=1e-3)  # a quarter of a step
            if x.encoding.zero != y.encoding.zero or not near:
                raise Error(f"its tensors must be quantized alike, got {x.quantization} and {y.quantization}")


def unary(function: Callable[[Expr], Expr], b: Builder, op: Operation) -> Value:
    op.require_real(0)
    if not op.output.eight_bit:
        return b.map(function, op.operand(0))
    _check_takes_8_bits(op)
    return quantized.activate(b, op.quantized(0), function(Operand(0)), op.output.encoding).value


def clamp(bounds: Bounds, b: Builder, op: Operation) -> Value:
    if not op.output.eight_bit:
        return clamped(b, op.operand(0), bounds)
    return quantized.requantize(b, op.quantized(0), op.output.encoding, bounds).value


def leaky_relu(b: Builder, op: Operation) -> Value:
    if not isfinite(alpha := op.options.number(0)):
        raise Error(f"its alpha must be finite, got {alpha}")
    return unary(lambda x: functions.leaky_relu(x, alpha), b, op)


def gelu(b: Builder, op: Operation) -> Value:
    return unary(functions.gelu_tanh if op.options.integer(0, "B") else functions.gelu, b, op)


def binary(function: Callable[[Expr, Expr], Expr], b: Builder, op: Operation) -> Value:
    bounds = fused_bounds(op, 0)  # those without an activation have no options at all
    if op.name in ("MAXIMUM", "MINIMUM"):
        check_same_scale(op, 0, 1)
    if not op.output.eight_bit:
        x, y = op.operand(0), op.operand(1)
        if op.name in ("DIV", "FLOOR_DIV") and y.is_integer and y.is_known and not y.array.all():
            raise Error("it divides integers by zero")
        return b.map(lambda x, y: _as(functions.clamp(function(x, y), *bounds), op.output.dtype), x, y)
    _check_takes_8_bits(op)
    p, q, to = op.quantized(0), op.quantized(1), op.output.encoding
    if op.name in ("ADD", "SUB"):
        return quantized.add(b, p, q, to, bounds, subtract=op.name == "SUB").value
    if op.name == "MUL":
        return quantized.multiply(b, p, q, to, bounds).value
    return quantized.combine(b, function, [p, q], to, bounds).value


def cast(b: Builder, op: Operation) -> Value:
    source, target = op.tensor(0).dtype, op.output.dtype
    x = op.value(0) if target == "float32" else op.data(0)  # any integer may be rounded to a float
    offset = held_offset(source)
    if op.output.eight_bit and x.is_integer and source != target:
        return b.map(lambda x: _low_byte(x + (held_offset(target) - offset)), x, dtype="uint8")
    return b.map(lambda x: _as(x - offset if offset else x, target), x, dtype=held_type(target))


def quantize(b: Builder, op: Operation) -> Value:
    op.require_real(0)
    x, source = op.data(0), op.tensor(0)
    if source.eight_bit:
        return quantized.requantize(b, Quantized(x, source.encoding), op.output.encoding).value
    return quantized.quantize(b, x, op.output.encoding).value


def dequantize(b: Builder, op: Operation) -> Value:
    op.require_real(0)
    if op.is_constant(0):
        return constant(op.reals(0, "values"))
    if op.tensor(0).eight_bit:
        return quantized.dequantize(b, Quantized(op.data(0), op.tensor(0).encoding))
    return b.map(lambda x: x, op.data(0), dtype="float32")


def _check_takes_8_bits(op: Operation) -> None:
    """On 8-bit tensors, LiteRT's kernels for these work on the stored integers and ignore the scales."""
    if op.name in ("FLOOR_DIV", "NEG"):
        raise Unsupported(f"type {op.output.dtype}")


def _low_byte(x: Expr) -> Expr:
    """An integer wraps around when it is narrowed, as in C."""
    return to_steps(x - functions.floor(x * (1 / 256)) * 256, 0, "uint8")


def _as(x: Expr, dtype: DType) -> Expr:
    """`x` as the graph holds a value of the file's type. An integer is cut towards zero, as in C."""
    if "float" in dtype:
        return x
    held, whole = held_type(dtype), functions.sign(x) * functions.floor(functions.absolute(x))
    # In float32, a wide type's largest value would round up, and so out of its range.
    most = None if held == "uint8" else int(np.nextafter(np.float32(np.iinfo(held).max), np.float32(0)))
    return to_steps(whole, held_offset(dtype), held, high=most)

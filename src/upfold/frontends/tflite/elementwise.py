"""Converters for arithmetic, activations and changes of type."""

from collections.abc import Callable
from math import isclose, isfinite

import numpy as np

from upfold.support.errors import Unsupported
from upfold.frontends.tflite.builder import Builder
from upfold.frontends.tflite.file import SourceOperator
from upfold.frontends.tflite.value import Value
from upfold.ir import quantized
from upfold.ir.encoding import UNBOUNDED, Bounds
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr, Operand
from upfold.ir.quantization import to_steps
from upfold.support.errors import Error

_FUSED_ACTIVATIONS: dict[int, Bounds] = {0: UNBOUNDED, 1: (0.0, None), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
# On 8-bit tensors, LiteRT's kernels for these work on the stored integers and ignore the scales.
_NOT_FOR_8_BITS = ("FLOOR_DIV", "NEG")


def fused_bounds(operator: SourceOperator, field: int) -> Bounds:
    code = operator.options.integer(field, "b")
    if code not in _FUSED_ACTIVATIONS:
        raise Unsupported("a fused activation that is not a clamp")
    return _FUSED_ACTIVATIONS[code]


def clamped(builder: Builder, x: Value, bounds: Bounds) -> Value:
    if bounds == UNBOUNDED:
        return x
    if x.eight_bit:
        return builder.made(
            quantized.requantize(builder.draft, builder.quantized(x), x.encoding, bounds).name, x
        )
    return builder.apply(lambda x: functions.clamp(x, *bounds), [x], x)


def same_type(builder: Builder, operator: SourceOperator, *inputs: Value) -> Value:
    """The output's type, which `inputs` must share."""
    like = builder.output_type(operator)
    for x in inputs:
        if x.dtype != like.dtype:
            raise Unsupported(f"{x.dtype} in and {like.dtype} out")
    return like


def check_same_scale(like: Value, *inputs: Value) -> None:
    """The specification demands it of some operators, and LiteRT's kernels for them do not rescale."""
    for x in inputs:
        if x.quantization and like.quantization and x.quantization != like.quantization:
            a, b = x.encoding, like.encoding
            if a.zero != b.zero or not isclose(a.scale, b.scale, rel_tol=1e-3):  # a quarter of a step
                raise Error(
                    f"its tensors must be quantized alike, got {x.quantization} and {like.quantization}"
                )


def require_real(x: Value) -> None:
    if x.dtype.kind != "f" and not x.eight_bit:
        raise Unsupported(f"type {x.dtype}")


def unary(function: Callable[[Expr], Expr], builder: Builder, operator: SourceOperator) -> Value:
    x = builder.input(operator, 0)
    like = same_type(builder, operator, x)
    require_real(x)
    if not x.eight_bit:
        return builder.apply(function, [x], like)
    _check_takes_8_bits(operator, x)
    result = quantized.activate(builder.draft, builder.quantized(x), function(Operand(0)), like.encoding)
    return builder.made(result.name, like)


def clamp(bounds: Bounds, builder: Builder, operator: SourceOperator) -> Value:
    x = builder.input(operator, 0)
    like = same_type(builder, operator, x)
    if not x.eight_bit:
        return clamped(builder, x, bounds)
    result = quantized.requantize(builder.draft, builder.quantized(x), like.encoding, bounds)
    return builder.made(result.name, like)


def leaky_relu(builder: Builder, operator: SourceOperator) -> Value:
    if not isfinite(alpha := operator.options.number(0)):
        raise Error(f"its alpha must be finite, got {alpha}")
    return unary(lambda x: functions.leaky_relu(x, alpha), builder, operator)


def gelu(builder: Builder, operator: SourceOperator) -> Value:
    return unary(
        functions.gelu_tanh if operator.options.integer(0, "B") else functions.gelu, builder, operator
    )


def binary(function: Callable[[Expr, Expr], Expr], builder: Builder, operator: SourceOperator) -> Value:
    inputs = [builder.input(operator, 0), builder.input(operator, 1)]
    like = same_type(builder, operator, *inputs)
    bounds = fused_bounds(operator, 0)  # those without an activation have no options at all
    if operator.name in ("MAXIMUM", "MINIMUM"):
        check_same_scale(like, *inputs)
    elif like.dtype in (np.int32, np.int64):
        _check_divisor(operator, inputs)
    if not like.eight_bit:
        return builder.apply(lambda a, b: _as(functions.clamp(function(a, b), *bounds), like), inputs, like)
    _check_takes_8_bits(operator, like)
    a, b = map(builder.quantized, builder.broadcast(inputs))
    if operator.name in ("ADD", "SUB"):
        result = quantized.add(builder.draft, a, b, like.encoding, bounds, subtract=operator.name == "SUB")
    elif operator.name == "MUL":
        result = quantized.multiply(builder.draft, a, b, like.encoding, bounds)
    else:
        result = quantized.combine(builder.draft, function, [a, b], like.encoding, bounds)
    return builder.made(result.name, like)


def cast(builder: Builder, operator: SourceOperator) -> Value:
    x, like = builder.input(operator, 0), builder.output_type(operator)
    if like.eight_bit and x.dtype.kind != "f" and x.dtype != like.dtype:
        return builder.apply(lambda stored: _low_byte(stored + (like.offset - x.offset)), [x], like)
    return builder.apply(lambda stored: _as(stored - x.offset if x.offset else stored, like), [x], like)


def quantize(builder: Builder, operator: SourceOperator) -> Value:
    x, like = builder.input(operator, 0), builder.output_type(operator)
    require_real(x)
    if x.eight_bit:
        return requantized(builder, x, like)
    return builder.made(quantized.quantize(builder.draft, builder.tensor(x), like.encoding).name, like)


def requantized(builder: Builder, x: Value, like: Value) -> Value:
    return builder.made(quantized.requantize(builder.draft, builder.quantized(x), like.encoding).name, like)


def dequantize(builder: Builder, operator: SourceOperator) -> Value:
    x, like = builder.input(operator, 0), builder.output_type(operator)
    require_real(x)
    if like.storage != "float32":
        raise Error(f"its output must be float32, got {like.dtype}")
    if x.array is not None:
        return Value.constant(x.real_values("values"))
    if not x.eight_bit:
        return builder.apply(lambda x: x, [x], like)
    return builder.made(quantized.dequantize(builder.draft, builder.quantized(x)), like)


def _check_takes_8_bits(operator: SourceOperator, x: Value) -> None:
    if operator.name in _NOT_FOR_8_BITS:
        raise Unsupported(f"type {x.dtype}")


def _check_divisor(operator: SourceOperator, inputs: list[Value]) -> None:
    if operator.name in ("DIV", "FLOOR_DIV") and inputs[1].array is not None and not inputs[1].array.all():
        raise Error("it divides integers by zero")


def _low_byte(x: Expr) -> Expr:
    """An integer wraps around when it is narrowed, as in C."""
    return to_steps(x - functions.floor(x * (1 / 256)) * 256, 0, "uint8")


def _as(x: Expr, like: Value) -> Expr:
    """`x` as the graph stores it in `like`'s type. An integer is cut towards zero, as in C."""
    if like.dtype.kind == "f":
        return x
    # In float32, a wide type's largest value would round up, and so out of its range.
    most = None if like.eight_bit else int(np.nextafter(np.float32(np.iinfo(like.dtype).max), np.float32(0)))
    whole = functions.sign(x) * functions.floor(functions.absolute(x))
    return to_steps(whole, like.offset, like.storage, high=most)

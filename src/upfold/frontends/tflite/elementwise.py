"""Converters for arithmetic, comparisons, activations and changes of type."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from math import isclose, isfinite

import numpy as np

from upfold.frontends.tflite.operation import Operation
from upfold.ir import quantized
from upfold.ir.builder import Builder
from upfold.ir.composites.shaping import unsqueeze
from upfold.ir.encoding import UNBOUNDED, Bounds, Quantized
from upfold.ir.expr import arithmetic, casts, functions
from upfold.ir.expr.core import Expr, Operand, at_least, where
from upfold.ir.values import Value, constant
from upfold.support.errors import Error, Unsupported
from upfold.support.types import DType

Function = Callable[..., Expr]

_FUSED_ACTIVATIONS: dict[int, Bounds] = {0: UNBOUNDED, 1: (0, None), 2: (-1, 1), 3: (0, 6)}
_DIVISIONS = ("DIV", "FLOOR_DIV", "FLOOR_MOD")
_ON_PLAIN_BYTES = ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM")  # LiteRT's others count on a scale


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


def unary(function: Function, b: Builder, op: Operation, exact: str = "") -> Value:
    """One with an `exact` function of NumPy's also takes integers, and sizes."""
    if op.output.eight_bit:
        _check_follows_scales(op)
        return quantized.activate(b, op.quantized(0), function(Operand(0)), op.output.encoding).value
    return _apply(b, function, exact, op.term(0) if exact else op.real(0))


def clamp(bounds: Bounds, b: Builder, op: Operation) -> Value:
    if not op.output.eight_bit:
        return clamped(b, op.term(0), bounds)
    return quantized.requantize(b, op.quantized(0), op.output.encoding, bounds).value


def leaky_relu(b: Builder, op: Operation) -> Value:
    if not isfinite(alpha := op.options.number(0)):
        raise Error(f"its alpha must be finite, got {alpha}")
    return unary(lambda x: functions.leaky_relu(x, alpha), b, op)


def gelu(b: Builder, op: Operation) -> Value:
    return unary(functions.gelu_tanh if op.options.integer(0, "B") else functions.gelu, b, op)


def binary(function: Function, b: Builder, op: Operation, exact: str = "") -> Value:
    bounds = fused_bounds(op, 0)  # those without an activation have no options at all
    if op.name in ("MAXIMUM", "MINIMUM"):
        check_same_scale(op, 0, 1)
    if op.output.dtype == "bool":
        raise Unsupported("type bool")
    if op.output.quantization:
        _check_follows_scales(op)
    unscaled = not any(x.quantization for x in (op.tensor(0), op.tensor(1), op.output))
    if not op.output.eight_bit or (unscaled and op.name in _ON_PLAIN_BYTES):
        has_byte_slopes = op.name == "PRELU" and op.output.quantization and op.tensor(1).quantization
        x, y = op.term(0), op.number(1) if has_byte_slopes else op.term(1)
        if op.name in _DIVISIONS and y.is_integer and y.is_constant and not y.array.all():
            raise Error("it divides integers by zero")
        return clamped(b, _apply(b, function, exact, x, y, dtype=x.dtype), bounds)
    p, q, to = op.quantized(0), op.quantized(1), op.output.encoding
    if op.name in ("ADD", "SUB"):
        return quantized.add(b, p, q, to, bounds, subtract=op.name == "SUB").value
    if op.name == "MUL":
        return quantized.multiply(b, p, q, to, bounds).value
    return quantized.combine(b, function, [p, q], to, bounds).value


def divide(x: Expr, y: Expr) -> Expr:
    return x / y if x.is_float else arithmetic.quotient(x, y)


def floor_divide(x: Expr, y: Expr) -> Expr:
    return functions.floor(x / y) if x.is_float else arithmetic.floor_divide(x, y)


def add_all(b: Builder, op: Operation) -> Value:
    return reduce(partial(_apply, b, operator.add, "add"), map(op.term, range(op.input_count or 1)))


def compare(function: Function, exact: str, b: Builder, op: Operation) -> Value:
    """Quantized tensors compare by what they stand for."""
    if (first := op.tensor(0).dtype) != (second := op.tensor(1).dtype):
        raise Error(f"it cannot compare {first} with {second}")
    return _apply(b, function, exact, op.number(0), op.number(1), dtype="bool")


def logical(function: Function, exact: str, count: int, b: Builder, op: Operation) -> Value:
    if op.output.dtype != "bool":
        raise Error(f"its output must be bool, got {op.output.dtype}")
    return _apply(b, function, exact, *map(op.operand, range(count)))


def select(b: Builder, op: Operation) -> Value:
    """Like LiteRT, it picks stored values, whatever their scales."""
    condition, x, y = op.value(0), op.operand(1), op.operand(2)
    if condition.dtype != "bool":
        raise Error(f"its condition must be bool, got {condition.dtype}")
    if op.name == "SELECT" and condition.rank == 1:  # it chooses whole rows
        condition = unsqueeze(b, condition, range(1, x.rank))
    return _apply(b, where, "where", condition, x, y, dtype=x.dtype)


def cast(b: Builder, op: Operation) -> Value:
    """Of the stored values. A float saturates, and an integer wraps around."""
    x, target = op.stored(0), op.output.dtype
    if "float" not in x.dtype or "int" not in target or (x.is_known and not x.is_constant):
        return b.cast(x, target)
    limits = np.iinfo(target)

    def saturated(x: Expr, largest: Expr) -> Expr:
        """In float32, a wide type's largest value would round up, and so out of its range."""
        cut = casts.cast(at_least(x, float(limits.min)), target)
        return where(x >= float(limits.max + 1), largest, cut)

    return b.map(saturated, x, constant(limits.max, target), dtype=target)


def quantize(b: Builder, op: Operation) -> Value:
    source, to = op.tensor(0), op.output.encoding
    source.require_real()
    if source.eight_bit and op.output.eight_bit:
        return quantized.requantize(b, Quantized(op.value(0), source.encoding), to).value
    return quantized.quantize(b, op.number(0), to).value


def dequantize(b: Builder, op: Operation) -> Value:
    op.tensor(0).require_real()
    if op.output.dtype != "float32":
        raise Error(f"its output must be float32, got {op.output.dtype}")
    return b.cast(op.number(0), "float32")


def _apply(b: Builder, function: Function, exact: str, *values: Value, dtype: DType | None = None) -> Value:
    """What is worked out from free sizes stays known, through NumPy's function `exact`."""
    if exact and all(x.is_known for x in values) and not all(x.is_constant for x in values):
        return b.compute(exact, *values, dtype=dtype)
    return b.map(function, *values, dtype=dtype)


def _check_follows_scales(op: Operation) -> None:
    """LiteRT's kernels for these work on the stored integers, and ignore the scales."""
    if op.name in ("FLOOR_DIV", "FLOOR_MOD", "NEG"):
        raise Unsupported(f"type {op.output.dtype}")

"""Builds every 8-bit node, so that each operator has one formula.

Each function adds nodes to a `Draft` and returns the result, which has the encoding `to` and, if one is
given, the `name`. In the formulas, arithmetic is float32 and rounded after every step, `x` has the scale `sx`
and the zero point `zx`, and `store(v)` is `saturate(round_half_even(v) + zy)`, held within `bounds`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from upfold.ir.draft import Draft
from upfold.ir.encoding import UNBOUNDED, Bounds, Encoding, Quantized
from upfold.ir.expr.core import Expr, Operand, Term
from upfold.ir.expr.evaluate import evaluate
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.ops.indexing import Take
from upfold.ir.ops.movement import Concat, Copy, DepthToSpace, Pad, Reshape, UnitAxes
from upfold.ir.ops.pooling import Pool, Reduce
from upfold.ir.ops.resize import Resize
from upfold.ir.ops.window import Window
from upfold.ir.quantization import Quantization, multipliers, settled
from upfold.support.errors import Error
from upfold.support.types import Array, DType, Op

_X = Operand(0)


class Sums(NamedTuple):
    """The int32 output of `op`, and the scales of what it multiplies."""

    name: str
    op: Convolution
    source: Quantization
    weight: Quantization


def quantize(
    draft: Draft, x: str, to: Encoding, bounds: Bounds = UNBOUNDED, name: str | None = None
) -> Quantized:
    """`store(x / sy)` of a float tensor. NaN gives the least value."""
    return _elementwise(draft, to.from_real(_X, bounds), [x], to, name)


def dequantize(draft: Draft, x: Quantized, dtype: DType = "float32", name: str | None = None) -> str:
    """`(x - zx) * sx`."""
    return draft.append(Elementwise(x.encoding.real(_X)), [x.name], dtype, name)


def requantize(
    draft: Draft, x: Quantized, to: Encoding, bounds: Bounds = UNBOUNDED, name: str | None = None
) -> Quantized:
    """`store((x - zx) * (sx / sy))`. If that changes nothing and no name is asked for, `x` itself."""
    if bounds != UNBOUNDED or x.encoding.unsigned() != to.unsigned():
        return _elementwise(draft, to.stored(x.encoding.rescaled(_X, to), bounds), [x.name], to, name)
    if x.encoding != to:
        return _elementwise(draft, _X + (to.zero - x.encoding.zero), [x.name], to, name)
    return x if name is None else Quantized(draft.append(Copy(), [x.name], to.dtype, name), to)


def integer_convolution(
    weight: Array,
    weight_zero: int | Sequence[int],
    bias: Array | None,
    windows: tuple[Window, ...],
    groups: int = 1,
) -> Convolution:
    """The operator for a raw int8 or uint8 weight, with one zero point or one for each output channel."""
    if weight.dtype not in (np.int8, np.uint8):
        raise Error(f"a quantized weight must be int8 or uint8, got {weight.dtype}")
    if bias is not None and bias.dtype != np.int32:
        raise Error(f"the bias of a quantized convolution must be int32, got {bias.dtype}")
    zeros, limits = np.asarray(weight_zero), np.iinfo(weight.dtype)
    if zeros.min() < limits.min or zeros.max() > limits.max:
        raise Error(f"the weight's zero point {weight_zero} does not fit {weight.dtype}")
    # Zeros at first: the bound on the sums holds only for weights less their zero point.
    op = Convolution(np.zeros(weight.shape, np.int16), None, windows, groups)
    _check_per_channel("zero point", zeros, op)
    centred = op.grouped_weight()
    by_output = np.broadcast_to(zeros, op.out_channels).reshape(groups, 1, -1, *[1] * len(windows))
    op.weight[...] = weight
    centred -= by_output.astype(np.int16)
    return replace(op, bias=bias)


def sum_products(draft: Draft, x: Quantized, op: Convolution, name: str | None = None) -> str:
    """The exact `bias + sum((x - zx) * (w - zw))` of an `integer_convolution`. Padding counts as `zx`."""
    return draft.append(replace(op, input_zero=x.encoding.zero), [x.name], "int32", name)


def convolve(
    draft: Draft,
    x: Quantized,
    op: Convolution,
    weight_scale: float | Sequence[float],
    to: Encoding,
    bounds: Bounds = UNBOUNDED,
    name: str | None = None,
) -> Quantized:
    """`store(float32(sum) * (sx * sw / sy))` of an `integer_convolution`, with one `sw` or one an output."""
    sums = Sums(sum_products(draft, x, op), op, x.encoding.quantization, Quantization(weight_scale))
    return requantize_sums(draft, sums, to, bounds, name)


def requantize_sums(
    draft: Draft, sums: Sums, to: Encoding, bounds: Bounds = UNBOUNDED, name: str | None = None
) -> Quantized:
    """The second half of `convolve`."""
    inputs = [sums.name]
    factor = _by_channel(draft, multipliers(sums.source, sums.weight, to.quantization), sums.op, inputs)
    return _elementwise(draft, to.stored(_X * factor, bounds), inputs, to, name)


def dequantize_sums(
    draft: Draft, sums: Sums, bias: Array | None, dtype: DType = "float32", name: str | None = None
) -> str:
    """`float32(sum) * (sx * sw) + bias`, for a float bias."""
    inputs = [sums.name]
    factor = _by_channel(draft, multipliers(sums.source, sums.weight, Quantization(1.0)), sums.op, inputs)
    real = settled(_X * factor)
    real = real if bias is None else real + _by_channel(draft, bias, sums.op, inputs)
    return draft.append(Elementwise(real), inputs, dtype, name)


def add(
    draft: Draft,
    a: Quantized,
    b: Quantized,
    to: Encoding,
    bounds: Bounds = UNBOUNDED,
    name: str | None = None,
    subtract: bool = False,
) -> Quantized:
    """`store((a - za) * (sa / sy) + (b - zb) * (sb / sy))`, or the difference."""

    def steps(x: Expr, y: Expr) -> Expr:
        x, y = settled(a.encoding.rescaled(x, to)), settled(b.encoding.rescaled(y, to))
        return to.stored(x - y if subtract else x + y, bounds)

    return _of_tensors(draft, steps, [a, b], to, name)


def multiply(
    draft: Draft,
    a: Quantized,
    b: Quantized,
    to: Encoding,
    bounds: Bounds = UNBOUNDED,
    name: str | None = None,
) -> Quantized:
    """`store((a - za) * (b - zb) * (sa * sb / sy))`."""
    factor = float(multipliers(a.encoding.quantization, b.encoding.quantization, to.quantization))

    def steps(x: Expr, y: Expr) -> Expr:
        return to.stored(a.encoding.steps(x) * b.encoding.steps(y) * factor, bounds)

    return _of_tensors(draft, steps, [a, b], to, name)


def combine(
    draft: Draft,
    function: Callable[..., Expr],
    inputs: Sequence[Quantized],
    to: Encoding,
    bounds: Bounds = UNBOUNDED,
    name: str | None = None,
) -> Quantized:
    """`store(function((a - za) * sa, ...) / sy)`. Exact if `function` adds no product that is not settled."""

    def steps(*operands: Expr) -> Expr:
        reals = [x.encoding.real(operand) for x, operand in zip(inputs, operands, strict=True)]
        return to.from_real(function(*reals), bounds)

    return _of_tensors(draft, steps, inputs, to, name)


def activate(draft: Draft, x: Quantized, function: Expr, to: Encoding, name: str | None = None) -> Quantized:
    """`store(function((x - zx) * sx) / sy)`, where `function` is of `Operand(0)`: see `table`."""
    return look_up(draft, x, table(function, x.encoding, to), to, name)


def table(function: Expr, source: Encoding, to: Encoding) -> Array:
    """The result of `activate` for each value of `source`, the least first, worked out by NumPy."""
    reals = evaluate(source.real(_X), [np.arange(256) + source.least])
    results = np.broadcast_to(evaluate(function, [reals]), 256)
    return evaluate(to.from_real(_X), [results]).astype(to.dtype)


def look_up(draft: Draft, x: Quantized, values: Array, to: Encoding, name: str | None = None) -> Quantized:
    """`values[x - least]`, for 256 values of `to`'s type."""
    return Quantized(draft.append(Take(), [x.name, draft.new_constant("table", values)], to.dtype, name), to)


def only_picks(op: Op) -> bool:
    """Whether `op` is one for `move`."""
    match op:
        case Pool(statistic) | Reduce(statistic):
            return statistic == "max"
        case Resize(mode):
            return mode == "nearest"
    return isinstance(op, Concat | Copy | DepthToSpace | Pad | Reshape | UnitAxes)


def move(
    draft: Draft,
    op: Op,
    inputs: Sequence[Quantized],
    to: Encoding,
    bounds: Bounds = UNBOUNDED,
    name: str | None = None,
) -> Quantized:
    """An operator that only picks values: movement, a maximum or a nearest resize. Then `requantize`.

    Inputs that differ in encoding are requantized first instead. A `Pad` has its real value.
    """
    shared = inputs[0].encoding if len({x.encoding for x in inputs}) == 1 else to
    if isinstance(op, Pad) and op.mode == "constant":
        # Another value than zero may lie outside the input's range.
        shared = to if op.value else shared
        op = replace(op, value=shared.nearest(op.value))
    names = [requantize(draft, x, shared).name for x in inputs]
    if shared == to and bounds == UNBOUNDED:
        return Quantized(draft.append(op, names, to.dtype, name), to)
    return requantize(draft, Quantized(draft.append(op, names, shared.dtype), shared), to, bounds, name)


def blend(
    draft: Draft,
    op: Pool | Reduce | Resize,
    x: Quantized,
    to: Encoding,
    bounds: Bounds = UNBOUNDED,
    name: str | None = None,
) -> Quantized:
    """`store((op(x) - zx) * (sx / sy))`, for a mean or a linear resize of the stored values in float32.

    A mean that counts padding is `store(op(x - zx) * (sx / sy))`, because padding is zero.
    """
    source, encoding = x
    if isinstance(op, Pool) and op.count_padding and any(window.padding != (0, 0) for window in op.windows):
        source = draft.append(Elementwise(encoding.steps(_X)), [source])
        encoding = replace(encoding, zero=0)
    blended = draft.append(op, [source])
    return _elementwise(draft, to.stored(encoding.rescaled(_X, to), bounds), [blended], to, name)


def _of_tensors(
    draft: Draft, function: Callable[..., Expr], inputs: Sequence[Quantized], to: Encoding, name: str | None
) -> Quantized:
    operands = {source: Operand(index) for index, source in enumerate(dict.fromkeys(x.name for x in inputs))}
    return _elementwise(draft, function(*[operands[x.name] for x in inputs]), list(operands), to, name)


def _elementwise(draft: Draft, expr: Expr, inputs: list[str], to: Encoding, name: str | None) -> Quantized:
    return Quantized(draft.append(Elementwise(expr), inputs, to.dtype, name), to)


def _by_channel(draft: Draft, values: Array, op: Convolution, inputs: list[str]) -> Term:
    """A number if all `values` are equal, and otherwise a constant operand, which joins `inputs`."""
    _check_per_channel("scale", values, op)
    if (values == values.flat[0]).all():
        return float(values.flat[0])
    inputs.append(draft.new_constant("by_channel", values.reshape(1, -1, *[1] * len(op.windows))))
    return Operand(len(inputs) - 1)


def _check_per_channel(what: str, values: Array, op: Convolution) -> None:
    if values.size not in (1, op.out_channels):
        raise Error(
            f"the weight must have one {what}, or one for each of {op.out_channels} output channels; "
            f"got {values.size}"
        )

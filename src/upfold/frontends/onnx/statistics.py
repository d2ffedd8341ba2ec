"""Converters for reductions, softmax and the normalizations."""

from functools import partial, reduce
from math import prod

import numpy as np

from upfold.frontends.axes import check_size, positive_axis
from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.composites import norms, shaping, statistics
from upfold.ir.dims import Size
from upfold.ir.ops.reduce import Statistic
from upfold.ir.values import Value, constant
from upfold.support.errors import Error, Unsupported

_EPSILON = 1e-5  # the specification's default


def reduced_axes(node: Call) -> list[int]:
    rank = node.value().rank
    # The specification does not forbid naming an axis twice.
    axes = sorted({positive_axis(axis, rank) for axis in node.indices(1, "axes") or []})
    return axes if axes or node.flag("noop_with_empty_axes") else list(range(rank))


def reduction(statistic: Statistic, b: Builder, node: Call) -> Value:
    keep_axes, x = node.flag("keepdims", True), node.value() if statistic == "max" else node.real()
    return statistics.reduce(b, statistic, x, reduced_axes(node), keep_axes)


def known_reduction(name: str, b: Builder, node: Call) -> Value:
    """By NumPy's function `name` of two arguments."""
    x, axes, function = node.value(), reduced_axes(node), getattr(np, name)
    b.budget.work(x.array.size)
    b.budget.compute(8 * prod(size for axis, size in enumerate(x.array.shape) if axis not in axes))
    if x.is_constant:
        with np.errstate(all="ignore"):
            wide = None if x.is_integer else np.float64
            x = constant(function.reduce(x.array, tuple(axes), wide, keepdims=True), x.dtype)
    else:
        for axis in axes:
            terms = (b.slice(x, axis, index, 1) for index in range(x.array.shape[axis]))
            x = reduce(partial(b.compute, name), terms, constant(function.identity, x.dtype))
    return x if node.flag("keepdims", True) else shaping.squeeze(b, x, axes)


def global_pool(statistic: Statistic, b: Builder, node: Call) -> Value:
    x = _with_channels(node.value() if statistic == "max" else node.real())
    return statistics.reduce(b, statistic, x, range(2, x.rank))


def softmax(b: Builder, node: Call) -> Value:
    """Before opset 13 it takes all axes from `axis` on as one."""
    x, old = node.real(), node.file.opset < 13
    axis = positive_axis(node.integer("axis", 1 if old else -1), x.rank)
    return norms.softmax(b, x, range(axis, x.rank) if old else [axis])


def layer_normalization(b: Builder, node: Call) -> Value:
    node.require("stash_type", 1)
    x, terms = node.real(), [node.real(index) for index in ((1, 2) if node.has_input(2) else (1,))]
    for term in terms:
        check_broadcasts(b, term, x)
    axes = range(positive_axis(node.integer("axis", -1), x.rank), x.rank)
    gain, offset, *_ = *terms, 0.0
    return norms.layer_norm(b, x, axes, gain, offset, node.number("epsilon", _EPSILON))


def group_normalization(b: Builder, node: Call) -> Value:
    """Also InstanceNormalization, in which each channel is a group."""
    node.require("stash_type", 1)
    x = _with_channels(node.real())
    channels = groups = x.shape[1]
    if node.op_type == "GroupNormalization":
        if (groups := node.integer("num_groups")) < 1:
            raise Malformed(f"num_groups must be positive, got {groups}")
        check_size(b, channels % groups, 0, "{} channels do not make {} groups", channels, groups)
    count = groups if node.file.opset < 21 else channels
    gain, offset = (_by_channel(b, node.real(index), count, x) for index in (1, 2))
    return norms.group_norm(b, x, groups, gain, offset, node.number("epsilon", _EPSILON))


def batch_normalization(b: Builder, node: Call) -> Value:
    node.require("training_mode", 0)
    node.require("spatial", 1)
    if any(node.outputs[1:]):  # before opset 14 that asks for training, even if nothing reads them
        raise Unsupported("more than one output")
    parameters = [node.constant(index, "parameters") for index in range(1, 5)]
    if any(p.ndim != 1 or p.shape != parameters[0].shape or p.dtype.kind != "f" for p in parameters):
        raise Error(f"its parameters must be equally long float vectors, got {[p.shape for p in parameters]}")
    x, (gain, offset, mean, variance) = node.real(), parameters
    if x.rank < 2:
        raise Unsupported("fewer than 2 axes")
    message = "{} channels of parameters do not fit axis 1, of size {}"
    check_size(b, len(gain), x.shape[1], message, len(gain), x.shape[1])
    return norms.batch_norm(b, x, mean, variance, gain, offset, node.number("epsilon", _EPSILON))


def check_broadcasts(b: Builder, term: Value, to: Value) -> None:
    """Where the specification lets only one of two operands grow."""
    complaint = ("cannot broadcast {} to {}", term.shape, to.shape)
    b.require.at_least(to.rank, term.rank, *complaint)
    for size, wanted in zip(term.shape[::-1], to.shape[::-1], strict=False):
        b.require.broadcasts(size, wanted, *complaint)


def _with_channels(x: Value) -> Value:
    if x.rank < 2:
        raise Malformed(f"its input needs a batch and channels, got {x.rank} axes")
    return x


def _by_channel(b: Builder, vector: Value, count: Size, x: Value) -> Value:
    """From one value for each of `count` equal runs of channels."""
    complaint = ("its scale and bias must hold {} values, got shape {}", count, vector.shape)
    b.require.same_shape(vector.shape, (count,), *complaint)
    if count != x.shape[1]:
        vector = b.broadcast(b.reshape(vector, (count, 1)), (count, x.shape[1] // count))
    return b.reshape(vector, (x.shape[1], *[1] * (x.rank - 2)))


_REDUCTION = ("axes", "keepdims", "noop_with_empty_axes")

OPERATORS = {
    "GlobalAveragePool": Operator(partial(global_pool, "mean")),
    "GlobalMaxPool": Operator(partial(global_pool, "max")),
    "ReduceMean": Operator(partial(reduction, "mean"), _REDUCTION, 2),
    "ReduceMax": Operator(partial(reduction, "max"), _REDUCTION, 2),
    "ReduceSum": Operator(partial(reduction, "sum"), _REDUCTION, 2, partial(known_reduction, "add")),
    "Softmax": Operator(softmax, ("axis",)),
    "BatchNormalization": Operator(
        batch_normalization, ("epsilon", "momentum", "spatial", "training_mode"), 5
    ),
    "LayerNormalization": Operator(layer_normalization, ("axis", "epsilon", "stash_type"), 3),
    "GroupNormalization": Operator(group_normalization, ("num_groups", "epsilon", "stash_type"), 3),
    "InstanceNormalization": Operator(group_normalization, ("epsilon",), 3),
    "ReduceL2": Operator(None, _REDUCTION, 2, partial(known_reduction, "hypot")),
    "ReduceProd": Operator(None, _REDUCTION, 2, partial(known_reduction, "multiply")),
}

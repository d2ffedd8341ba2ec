"""Converters for softmax and the normalizations."""

from collections.abc import Callable, Sequence
from functools import partial

from upfold.frontends.axes import check_broadcasts, check_size, positive_axes, positive_axis
from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.statistics import norm_order, with_channels
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.composites import norms, statistics
from upfold.ir.dims import Size
from upfold.ir.expr import functions
from upfold.ir.ops.view import Reshape
from upfold.ir.values import Value
from upfold.support.errors import Error, Unsupported

_EPSILON = 1e-5  # the specification's default


def softmax(function: Callable[..., Value], b: Builder, node: Call) -> Value:
    """Before opset 13 it takes all axes from `axis` on as one."""
    x, old = node.floating(), node.file.opset < 13
    axis = positive_axis(node.integer("axis", 1 if old else -1), x.rank)
    return function(b, x, range(axis, x.rank) if old else [axis])


def layer_normalization(b: Builder, node: Call) -> Sequence[Value]:
    x, axes, gain, offset = _row_norm_inputs(b, node)
    y, *moments = norms.layer_norm_with_statistics(b, x, axes, gain, offset, node.number("epsilon", _EPSILON))
    return [y, *(b.cast(moment, "float32") for moment in moments)]


def rms_normalization(b: Builder, node: Call) -> Value:
    x, axes, gain, _ = _row_norm_inputs(b, node)
    return b.cast(norms.rms_norm(b, x, axes, gain, node.number("epsilon", _EPSILON)), gain.dtype)


def lp_normalization(b: Builder, node: Call) -> Value:
    x = node.floating()
    return norms.lp_norm(b, x, [positive_axis(node.integer("axis", -1), x.rank)], norm_order(node), 0.0)


def mean_variance_normalization(b: Builder, node: Call) -> Value:
    x, epsilon = node.floating(), node.number("epsilon", 1e-9)
    axes = positive_axes(node.integers("axes") if "axes" in node.attributes else [0, 2, 3], x.rank)
    axes = axes or list(range(x.rank))
    mean = statistics.reduce(b, "mean", x, axes, dtype=statistics.statistics_type(x))
    deviation = b.map(lambda v: functions.sqrt(v) + epsilon, statistics.variance(b, x, axes, mean))
    return b.map(lambda x, mean, deviation: (x - mean) / deviation, x, mean, deviation)


def local_response_normalization(b: Builder, node: Call) -> Value:
    if (size := node.integer("size")) < 1:
        raise Malformed(f"size must be positive, got {size}")
    alpha, beta, bias = node.number("alpha", 1e-4), node.number("beta", 0.75), node.number("bias", 1.0)
    return norms.local_response_norm(b, with_channels(node.floating()), size, alpha, beta, bias)


def group_normalization(b: Builder, node: Call) -> Value:
    """Also InstanceNormalization, in which each channel is a group."""
    node.require("stash_type", 1)
    x = with_channels(node.floating())
    channels = groups = count = x.shape[1]
    if node.op_type == "GroupNormalization":
        if (groups := node.integer("num_groups")) < 1:
            raise Malformed(f"num_groups must be positive, got {groups}")
        check_size(b, channels % groups, 0, "{} channels do not make {} groups", channels, groups)
        count = groups if node.file.opset < 21 else channels
    else:
        x = _ungrouped(b, x)
    gain, offset = (_by_channel(b, node.floating(index), count, x) for index in (1, 2))
    y = norms.group_norm(b, x, groups, gain, offset, node.number("epsilon", _EPSILON))
    return b.reshape(y, node.value().shape)


def _ungrouped(b: Builder, x: Value) -> Value:
    """Exporters reshape a group norm's input so that each group is a channel, which would take two copies."""
    if (before := b.producer(x)) and isinstance(before.op, Reshape) and (source := before.inputs[0]).rank > 2:
        channels, groups = source.shape[1], x.shape[1]
        if source.shape[0] == x.shape[0] and isinstance(groups, int) and groups and channels % groups == 0:
            return source
    return x


def batch_normalization(b: Builder, node: Call) -> Value:
    node.require("training_mode", 0)
    node.require("spatial", 1)
    if any(node.outputs[1:]):  # before opset 14 that asks for training, even if nothing reads them
        raise Unsupported("more than one output")
    x, parameters = node.floating(), [node.floating(index) for index in range(1, 5)]
    if any(p.rank != 1 for p in parameters):
        raise Error(f"its parameters must be vectors, got {[p.shape for p in parameters]}")
    if x.rank < 2:
        raise Unsupported("fewer than 2 axes")
    for (count,) in (p.shape for p in parameters):
        message = "{} channels of parameters do not fit axis 1, of size {}"
        check_size(b, count, x.shape[1], message, count, x.shape[1])
    epsilon = node.number("epsilon", _EPSILON)
    if all(p.is_constant for p in parameters) and x.dtype != "float64":
        gains, offsets, means, variances = (p.array for p in parameters)
        return norms.batch_norm(b, x, means, variances, gains, offsets, epsilon)
    gain, offset, mean, variance = (_by_channel(b, p, x.shape[1], x) for p in parameters)
    wide = statistics.statistics_type(x)
    scale = b.map(lambda g, v: g / functions.sqrt(v + epsilon), gain, variance, dtype=wide)
    return b.map(functions.normalize, x, mean, scale, offset, dtype=x.dtype)


def _row_norm_inputs(b: Builder, node: Call) -> tuple[Value, range, Value, Value | float]:
    """The input, the axes to normalize, the gain and the offset."""
    node.require("stash_type", 1)
    x, *terms = (node.floating(index) for index in range(3 if node.has_input(2) else 2))
    for term in terms:
        check_broadcasts(b, term, x.shape)
    axes = range(positive_axis(node.integer("axis", -1), x.rank), x.rank)
    return x, axes, terms[0], terms[1] if node.has_input(2) else 0.0


def _by_channel(b: Builder, vector: Value, count: Size, x: Value) -> Value:
    """From one value for each of `count` equal runs of channels."""
    complaint = ("its scale and bias must hold {} values, got shape {}", count, vector.shape)
    b.require.same_shape(vector.shape, (count,), *complaint)
    if count != x.shape[1]:
        vector = b.broadcast(b.reshape(vector, (count, 1)), (count, x.shape[1] // count))
    return b.reshape(vector, (x.shape[1], *[1] * (x.rank - 2)))


_ROW_NORM = ("axis", "epsilon", "stash_type")

OPERATORS = {
    "BatchNormalization": Operator(
        batch_normalization, ("epsilon", "momentum", "spatial", "training_mode"), 5
    ),
    "GroupNormalization": Operator(group_normalization, ("num_groups", "epsilon", "stash_type"), 3),
    "InstanceNormalization": Operator(group_normalization, ("epsilon",), 3),
    "LayerNormalization": Operator(layer_normalization, _ROW_NORM, 3),
    "LogSoftmax": Operator(partial(softmax, norms.log_softmax), ("axis",)),
    "LpNormalization": Operator(lp_normalization, ("axis", "p")),
    "LRN": Operator(local_response_normalization, ("alpha", "beta", "bias", "size")),
    "MeanVarianceNormalization": Operator(mean_variance_normalization, ("axes", "epsilon")),
    "RMSNormalization": Operator(rms_normalization, _ROW_NORM, 2),
    "Softmax": Operator(partial(softmax, norms.softmax), ("axis",)),
}

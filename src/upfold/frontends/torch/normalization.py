"""Converters for normalizations and other statistics.

`torch.batch_norm` and its like order their arguments differently, but take one more, so their calls do not
match.
"""

from typing import Any

import numpy as np
from torch.fx import Node

from upfold.frontends.torch.arguments import Ints
from upfold.frontends.torch.elementwise import per_channel
from upfold.frontends.torch.traced import traced_shape
from upfold.ir.builder import Builder
from upfold.ir.composites import norms, statistics
from upfold.ir.dims import Size
from upfold.ir.ops.reduce import Statistic
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.types import Array

# Statistics along a shorter axis leave the vectors half empty.
_LEAST_TERMS = 32


def batch_norm(
    b: Builder,
    input: Value,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Value:
    if training or running_mean is None or running_var is None:
        raise Unsupported("the batch's own statistics")
    gain, offset = np.ones(1) if weight is None else weight, np.zeros(1) if bias is None else bias
    return norms.batch_norm(b, input, running_mean, running_var, gain, offset, eps)


def instance_norm(
    b: Builder,
    input: Value,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Value:
    if not use_input_stats:
        return batch_norm(b, input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None or running_var is not None:
        raise Unsupported("running statistics to update")
    return group_norm(b, input, input.shape[1], weight, bias, eps)


def group_norm(
    b: Builder,
    input: Value,
    num_groups: Size,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Value:
    gain = 1 if weight is None else per_channel(weight, input)
    offset = 0 if bias is None else per_channel(bias, input)
    return norms.group_norm(b, input, num_groups, gain, offset, eps)


def layer_norm(
    b: Builder,
    input: Value,
    normalized_shape: Ints,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    node: Node,
) -> Value:
    if len(normalized_shape) > 1:
        raise Unsupported("more than one axis")
    gain, offset = 1 if weight is None else constant(weight), 0 if bias is None else constant(bias)
    return norms.layer_norm(b, input, [_long_axis(node, -1)], gain, offset, eps)


def softmax(
    b: Builder, input: Value, dim: int | None, _stacklevel: Any = 3, dtype: Any = None, *, node: Node
) -> Value:
    if dim is None:
        raise Unsupported("an implicit axis")
    return norms.softmax(b, input, [_long_axis(node, dim)])


def reduce(statistic: Statistic, b: Builder, input: Value, dim: Ints, keepdim: bool = False) -> Value:
    axes = [axis + input.rank * (axis < 0) for axis in dim or [0]]
    if min(axes) < 2:
        raise Unsupported("axes that are not spatial")
    return statistics.reduce(b, statistic, input, axes, keepdim)


def _long_axis(node: Node, axis: int) -> int:
    shape = traced_shape(node)
    if not shape or shape[axis] < _LEAST_TERMS:
        raise Unsupported("an axis so short that PyTorch is faster")
    return axis % len(shape)

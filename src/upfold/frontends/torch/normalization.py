"""Converters for normalizations and other statistics.

`torch.batch_norm` and its like order their arguments differently, but take one more, so their calls do not
match.
"""

from typing import Any

import numpy as np

from upfold.frontends.torch.arguments import Ints
from upfold.frontends.torch.elementwise import per_channel
from upfold.ir import composites
from upfold.ir.builder import Builder
from upfold.ir.dims import Size
from upfold.ir.ops.reduce import Statistic
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.types import Array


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
    return composites.batch_norm(b, input, running_mean, running_var, gain, offset, eps)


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
    return composites.group_norm(b, input, num_groups, gain, offset, eps)


def layer_norm(
    b: Builder,
    input: Value,
    normalized_shape: Ints,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Value:
    gain, offset = 1 if weight is None else constant(weight), 0 if bias is None else constant(bias)
    return composites.layer_norm(b, input, range(input.rank)[-len(normalized_shape) :], gain, offset, eps)


def softmax(b: Builder, input: Value, dim: int, _stacklevel: Any = 3, dtype: Any = None) -> Value:
    return composites.softmax(b, input, _axes(input, [dim]))


def reduce(statistic: Statistic, b: Builder, input: Value, dim: Ints, keepdim: bool = False) -> Value:
    return composites.reduce(b, statistic, input, _axes(input, dim), keepdim)


def _axes(x: Value, dims: Ints) -> list[int]:
    if not x.rank or not dims or None in dims:
        raise Unsupported("axes that are not named")
    return [axis % x.rank for axis in dims]

"""Converters for batch, instance and group normalization.

`torch.batch_norm` and `torch.instance_norm` order their arguments differently, but take one more, so their
calls do not match.
"""

import operator
from functools import partial
from typing import Any

import numpy as np
from torch.fx import Node

from upfold.support.errors import Unsupported
from upfold.frontends.torch.builder import Builder
from upfold.frontends.torch.traced import example, fixed
from upfold.ir.expr import functions
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.pooling import Reduce
from upfold.ir.ops.window import Window
from upfold.support.types import Array


def batch_norm(
    builder: Builder,
    node: Node,
    input: Node,
    running_mean: Node | None,
    running_var: Node | None,
    weight: Node | None = None,
    bias: Node | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> str:
    if training:
        raise Unsupported("the batch's own statistics")
    x = builder.tensor(input)
    average, variance = (_per_channel(builder, input, given) for given in (running_mean, running_var))
    gain, offset = _gain_and_offset(builder, input, weight, bias)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + builder.number(eps))
        return builder.elementwise(functions.normalize, x, average, scale, offset)


def instance_norm(
    builder: Builder,
    node: Node,
    input: Node,
    running_mean: Node | None = None,
    running_var: Node | None = None,
    weight: Node | None = None,
    bias: Node | None = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> str:
    if not use_input_stats:
        return batch_norm(builder, node, input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None or running_var is not None:
        raise Unsupported("running statistics to update")
    return group_norm(builder, node, input, example(input).shape[1], weight, bias, eps)


def group_norm(
    builder: Builder,
    node: Node,
    input: Node,
    num_groups: Any,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: Any = 1e-5,
) -> str:
    x, groups, floor = builder.tensor(input), fixed(num_groups), builder.number(eps)
    rank = example(input).ndim
    if rank < 3:
        raise Unsupported("no spatial axes")
    channels = fixed(example(input).shape[1])

    def mean(source: str) -> str:
        means = builder.append(Reduce("mean", tuple(range(2, rank))), [source])
        if groups == channels:
            return means
        shares = np.full((channels, channels // groups, *[1] * (rank - 2)), groups / channels, np.float32)
        over_group = partial(Convolution, shares, None, (Window(1),) * (rank - 2), groups)
        rough = builder.append(over_group(), [means])
        # A large mean comes out several roundings off. What is left of the channels' means says by how much.
        rest = builder.append(over_group(), [builder.elementwise(operator.sub, means, rough)])
        return builder.elementwise(operator.add, rough, rest)

    average = mean(x)
    variance = mean(builder.elementwise(lambda x, m: (distance := x - m) * distance, x, average))
    gain, offset = _gain_and_offset(builder, input, weight, bias)
    scale = builder.elementwise(lambda v, g: g / functions.sqrt(v + floor), variance, gain)
    return builder.elementwise(functions.normalize, x, average, scale, offset)


def _gain_and_offset(
    builder: Builder, input: Node, weight: Node | None, bias: Node | None
) -> tuple[Array, Array]:
    return (
        np.ones(()) if weight is None else _per_channel(builder, input, weight),
        np.zeros(()) if bias is None else _per_channel(builder, input, bias),
    )


def _per_channel(builder: Builder, input: Node, values: Node | None) -> Array:
    return builder.constant(values).astype(np.float64).reshape(-1, *[1] * (example(input).ndim - 2))

"""Converters for normalizations.

`torch.batch_norm` and its like order their arguments differently, but take one more, so their calls do not
match.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from upfold.frontends.axes import positive_axis
from upfold.frontends.torch.arguments import Ints, Mismatch, Promoted
from upfold.frontends.torch.elementwise import per_channel
from upfold.frontends.torch.reductions import reduced_axes
from upfold.ir.builder import Builder
from upfold.ir.composites import norms
from upfold.ir.dims import Dims, Size
from upfold.ir.values import Value
from upfold.support.errors import Unsupported
from upfold.support.types import Array


def batch_norm(
    b: Builder,
    input: Value,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Value:
    if training or running_mean is None or running_var is None:
        raise Unsupported("the batch's own statistics")
    if not all(values.is_constant for values in (weight, bias) if values):
        raise Unsupported("weights that are computed from the input")
    gain, offset = weight.array if weight else np.ones(1), bias.array if bias else np.zeros(1)
    return norms.batch_norm(b, input, running_mean, running_var, gain, offset, eps)


def instance_norm(
    b: Builder,
    input: Value,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: Value | None = None,
    bias: Value | None = None,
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
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: Any = True,
) -> Value:
    gain, offset = weight and per_channel(b, weight, input), bias and per_channel(b, bias, input)
    return norms.group_norm(b, input, num_groups, gain or 1, offset or 0, eps)


def layer_norm(
    b: Builder,
    input: Value,
    normalized_shape: Dims,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: Any = True,
) -> Value:
    return norms.layer_norm(b, input, _last_axes(input, normalized_shape), weight or 1, bias or 0, eps)


def rms_norm(
    b: Builder, input: Value, normalized_shape: Dims, weight: Value | None = None, eps: float | None = None
) -> Value:
    epsilon = float(np.finfo(np.float32).eps) if eps is None else eps
    return norms.rms_norm(b, input, _last_axes(input, normalized_shape), weight or 1, epsilon)


def normalize(
    b: Builder, input: Value, p: float = 2.0, dim: Ints = (1,), eps: float = 1e-12, out: Any = None
) -> Value:
    if not p > 0:
        raise Unsupported("an order that is not positive")
    if eps <= 0:
        raise Mismatch("no least norm, so that zeros give NaN")
    return norms.lp_norm(b, input, reduced_axes(input, dim), p, eps)


def softmax(
    function: Callable[..., Value],
    b: Builder,
    input: Promoted,
    dim: int | None,
    _stacklevel: Any = 3,
    dtype: Any = None,
) -> Value:
    if dim is None:
        raise Unsupported("an implicit axis")
    return function(b, input, [positive_axis(dim, input.rank)])


def _last_axes(x: Value, shape: Dims) -> Sequence[int]:
    return range(x.rank - len(shape), x.rank)

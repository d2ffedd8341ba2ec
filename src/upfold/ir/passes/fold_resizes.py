"""Convolve before enlarging instead of after.

Repeating pixels and then convolving is one transposed convolution: nearest 2x and a 3x3 kernel take 16
products for each input pixel, not 36. A pointwise convolution just changes places with any enlargement. A
convolution over a concatenation splits into the enlarged parts and the rest.
"""

import operator
from collections.abc import Iterable
from functools import partial
from math import gcd

import numpy as np

from upfold.ir.graph import Graph, Node
from upfold.ir.ops.concat import Concat
from upfold.ir.ops.conv import Filter
from upfold.ir.ops.resize import Resize, ResizeAxis
from upfold.ir.passes.base import Rewriter, filter_of, graph_pass
from upfold.ir.passes.reweight import absorb_repeats
from upfold.ir.values import Value
from upfold.support.types import Array

# With fewer enlarged channels, the second pass over the output costs more than the split saves.
_FEWEST_SPLIT_CHANNELS = 16


@graph_pass()
def fold_resizes(graph: Graph) -> Graph:
    b = Rewriter(graph)
    return b.run(partial(_fold, b))


def _fold(b: Rewriter, node: Node) -> Value | None:
    conv, before = filter_of(node), b.feeder(node.inputs[0])
    if not conv or not before or conv.op.transposed or conv.integer or not conv.finite:
        return None
    if isinstance(before.op, Resize) and conv.op.is_pointwise and _is_cheaper_first(conv, before.op):
        small = b.conv(before.inputs[0], conv, node.output.dtype)
        b.labels = before.labels
        return b.add(before.op, small)
    if (factors := _repeats(before)) and (folded := absorb_repeats(conv, factors)):
        b.merge_labels(before.labels)
        return b.conv(before.inputs[0], folded)
    if before.op == Concat(1) and conv.op.groups == 1 and not conv.op.is_pointwise:
        return _split(b, node, conv, before)
    return None


def _repeats(node: Node | None) -> tuple[int, ...] | None:
    return node.op.repeats(node.inputs[0].shape) if node and isinstance(node.op, Resize) else None


def _split(b: Rewriter, node: Node, conv: Filter, concat: Node) -> Value | None:
    counts = [x.shape[1] if isinstance(x.shape[1], int) else 0 for x in concat.inputs]
    resizes = list(map(b.feeder, concat.inputs))
    enlarged = {i: (resize, f) for i, resize in enumerate(resizes) if resize and (f := _repeats(resize))}
    if min(counts) < 1 or sum(counts[i] for i in enlarged) < _FEWEST_SPLIT_CHANNELS:
        return None

    def share(parts: Iterable[int], bias: Array | None) -> Filter:
        weights = np.split(conv.weight, np.cumsum(counts)[:-1], axis=1)
        return Filter.of(conv.op, np.hstack([weights[i] for i in parts]), bias)

    common = tuple(gcd(*along) for along in zip(*(factors for _, factors in enlarged.values()), strict=True))
    if not (folded := absorb_repeats(share(enlarged, conv.bias), common)):
        return None
    small = []
    for resize, factors in enlarged.values():
        axes = (ResizeAxis(scale=f // c) for f, c in zip(factors, common, strict=True))
        b.labels, rest = resize.labels, Resize("nearest", (None, None, *axes), "asymmetric", "floor")
        small.append(resize.inputs[0] if factors == common else b.add(rest, resize.inputs[0]))
    plain = [i for i in range(len(counts)) if i not in enlarged]
    b.labels = node.labels
    first = b.conv(b.concat(small, 1), folded, "float32")
    if not plain:
        return first
    second = b.conv(b.concat([concat.inputs[i] for i in plain], 1), share(plain, None), "float32")
    return b.map(operator.add, second, first)


def _is_cheaper_first(conv: Filter, resize: Resize) -> bool:
    """Whether `resize` only enlarges pictures, and would not get many more channels to enlarge."""
    enlarges = all(axis is None or axis.enlarges for axis in resize.axes[2:])
    return enlarges and resize.spatial_only and conv.out_channels <= 2 * conv.in_channels

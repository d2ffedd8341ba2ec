"""Frees a graph of the sizes that it was made for, so that it can run on pieces."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction

from upfold.ir.graph import Graph, Node
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.movement import Reshape, UnitAxes
from upfold.ir.ops.resize import Resize, ResizeAxis
from upfold.ir.ops.window import TransposedWindow, Window
from upfold.pieces.axis import refusing
from upfold.support.types import Op, Shape, from_channels_first


def for_any_size(graph: Graph, shapes: Mapping[str, Shape], keep_resizes: bool) -> Graph:
    """It gives the same at `shapes`, but with scales and paddings where it had sizes."""
    nodes = []
    for node in graph.nodes:
        kept = keep_resizes and isinstance(node.op, Resize)
        with refusing(node):
            op = node.op if kept else _freed(node, shapes[node.inputs[0]], shapes[node.output])
        nodes.append(replace(node, op=op))
    return replace(graph, nodes=tuple(nodes))


def _freed(node: Node, source: Shape, output: Shape) -> Op:
    match node.op:
        case Resize(aspect_policy="stretch") as op:
            return replace(op, axes=tuple(map(_by_scale, op.axes, source, output)))
        case Convolution(transposed=True) as op:
            windows = tuple(map(_by_padding, op.windows, source[2:]))
            return op if windows == op.windows else replace(op, windows=windows)
        case Reshape() as op:
            return _as_unit_axes(op, source) or op
    return node.op


def _by_scale(axis: ResizeAxis | None, source: int, output: int) -> ResizeAxis | None:
    if axis is None or axis.size is None:
        return axis
    return None if source == output else ResizeAxis(Fraction(output, source))


def _by_padding(window: Window, size: int) -> Window:
    if not isinstance(window, TransposedWindow) or window.wanted_size is None:
        return window
    before, after = window.pads(size)
    more = window.output_padding + max(-after, 0)
    return replace(window, padding=(before, max(after, 0)), output_padding=more, wanted_size=None)


def _as_unit_axes(op: Reshape, source: Shape) -> UnitAxes | None:
    """If it only adds and drops axes of size 1, and leaves the others in their order."""

    def long_axes(shape: Shape) -> list[int]:
        return [axis for axis in from_channels_first(tuple(range(len(shape))), op.layout) if shape[axis] != 1]

    old, new = long_axes(source), long_axes(op.shape)
    if [source[axis] for axis in old] != [op.shape[axis] for axis in new]:
        return None
    sources = tuple(map(dict(zip(new, old, strict=True)).get, range(len(op.shape))))
    return UnitAxes(sources) if [axis for axis in sources if axis is not None] == sorted(old) else None

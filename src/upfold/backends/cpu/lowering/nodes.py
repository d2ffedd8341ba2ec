"""Turns each node into a stage.

Stages are reused at other sizes. So they may depend on a shape only through its channel count and through
the node's `variant`; the rest of it serves just to estimate costs.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from upfold.backends.axes import INTERLEAVED, C, Order, as_box, tensor_axes
from upfold.backends.cpu.kernels.formula import OperandKind, compile_formula
from upfold.backends.cpu.lowering import basic, indexing, pooling, resampling
from upfold.backends.cpu.lowering.basic import Finish
from upfold.backends.cpu.lowering.convolution import Chooser, PreparedConvolution
from upfold.backends.cpu.stage import SAME, SAME_BOX, Input, Reach, Stage, all_of
from upfold.backends.cpu.target import Target
from upfold.backends.placement import Layouts
from upfold.backends.shapes import broadcast_axes, reshape_order
from upfold.ir.expr.core import Expr, Operand
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.ops.indexing import ArgMax, Take
from upfold.ir.ops.movement import Copy, DepthToSpace, Pad, UnitAxes
from upfold.ir.ops.pooling import Pool, Reduce
from upfold.ir.ops.resize import Resize
from upfold.support.types import Layout, Shape


class Lowering:
    def __init__(
        self, graph: Graph, layout: Layout, target: Target, choose: Chooser, varied_sizes: bool
    ) -> None:
        self._target = target
        first, *rest = graph.nodes
        activation = rest[0].op.expr if rest and isinstance(rest[0].op, Elementwise) else None
        # A lone layer is cheap to plan at each size, pays for its conversions, and has its own accuracy.
        alone = not rest or (activation and len(rest) == 1 and rest[0].inputs == (first.output,))
        self._alone = bool(alone)
        setting = (False, layout == "channels_first", activation) if alone else (varied_sizes, False, None)
        self._convolutions = {
            node.op: PreparedConvolution(node.op, graph.dtype(node.inputs[0]), choose, *setting)
            for node in graph.nodes
            if isinstance(node.op, Convolution)
        }

    def required_order(self, shapes: Mapping[str, Shape], node: Node) -> Order | None:
        """None if the node works in either order."""
        match node.op:
            case Convolution() as op:
                return self._convolutions[op].method(shapes[node.inputs[0]], shapes[node.output]).order
            case Pool() | Reduce() | DepthToSpace():
                return INTERLEAVED
        return reshape_order(node.op)

    def variant(self, node: Node, shapes: Mapping[str, Shape]) -> Any:
        """All that the node's stage takes from the shapes. It is hashable."""
        op, source = node.op, shapes[node.inputs[0]]
        match op:
            case Convolution():
                return self._convolutions[op].method(source, shapes[node.output])
            case Elementwise() if len(node.inputs) > 1:
                return broadcast_axes(node, shapes)
            case Resize():
                return resampling.resized_axes(op, source)
            case Pool():
                return tuple([window.pads(size) for window, size in zip(op.windows, source[2:], strict=True)])
            case UnitAxes():
                return as_box(shapes[node.output])[C]
        return None

    def suits(self, node: Node, typical: Mapping[str, Shape], shapes: Mapping[str, Shape]) -> bool:
        """Whether the node's stage for `typical` shapes, which broadcast alike, is right for `shapes` too."""
        op, source, output = node.op, node.inputs[0], node.output
        if as_box(typical[output])[C] != as_box(shapes[output])[C]:
            return False
        if not isinstance(op, Convolution | Elementwise):
            return bool(self.variant(node, typical) == self.variant(node, shapes))
        # Stages take short cuts along an axis of one element, and a lone layer's count on long rows.
        sizes = zip(typical[source] + typical[output], shapes[source] + shapes[output], strict=True)
        if self._alone or any(usual <= 1 < size for usual, size in sizes):
            return False
        return isinstance(op, Elementwise) or all(
            window.pads(usual) == window.pads(size)
            for window, usual, size in zip(op.windows, typical[source][2:], shapes[source][2:], strict=True)
        )

    def stage(self, node: Node, shapes: Mapping[str, Shape], layouts: Layouts) -> Stage:
        stage = self._stage(node, self.variant(node, shapes), shapes, layouts)
        return replace(
            stage,
            output=node.output,
            edges=node.output,
            dtype=layouts.dtypes[node.output],
            labels=node.labels,
        )

    def _stage(self, node: Node, variant: Any, shapes: Mapping[str, Shape], layouts: Layouts) -> Stage:
        op, source, target = node.op, node.inputs[0], self._target
        shape, order = shapes[source], layouts.orders[node.output]
        match op:
            case Convolution():
                finish = _finish(node.epilogue or Operand(0), node, shapes, layouts)[1]
                return self._convolutions[op].stage(
                    variant, source, finish, node.output not in layouts.inside
                )
            case Elementwise():
                return basic.map_stage(*_finish(op.expr, node, shapes, layouts), order, target)
            case Resize():
                return resampling.resize_stage(
                    op, variant, source, layouts.dtypes[source], shape, order, target
                )
            case Pool():
                return pooling.pool_stage(
                    op, variant, source, layouts.dtypes[source], shapes[node.output], target
                )
            case Reduce():
                return pooling.reduce_stage(op, source, shape, target)
            case Pad(mode="constant"):
                return self._pad(op, source, shape, order)
            case Pad():
                (axis,) = (axis for axis, pads in enumerate(op.pads) if any(pads))
                return resampling.repeat_padding_stage(op, axis, source, len(shape), order, target)
            case DepthToSpace():
                return self._depth_to_space(op, source, shape)
            case ArgMax():
                return indexing.arg_max_stage(op, source, shape, order)
            case Take():
                return indexing.take_stage(source, node.inputs[1], order)
            case Copy() if layouts.orders[source] != order:
                return basic.relayout_stage(source, order, shape[1], target)
            case Copy():
                return basic.shift_stage(Input(source, SAME_BOX), order, target)
        raise NotImplementedError(op)

    def _pad(self, op: Pad, source: str, shape: Shape, order: Order) -> Stage:
        before, reach = [0] * 5, list(SAME_BOX)
        for axis, (ahead, behind) in zip(tensor_axes(len(shape)), op.pads, strict=True):
            before[axis] = ahead
            if ahead or behind:
                reach[axis] = (
                    all_of(shape[1]) if axis == C else Reach(before=-ahead, after=-ahead) if ahead else SAME
                )
        return basic.shift_stage(Input(source, tuple(reach)), order, self._target, before, op.value)

    def _depth_to_space(self, op: DepthToSpace, source: basic.Source, shape: Shape) -> Stage:
        block = [*[1] * (5 - len(shape)), *[op.block] * (len(shape) - 2)]
        channels = op.output_shape(shape)[1]
        if op.channel_major:
            picks = np.arange(shape[1]).reshape(channels, -1).T.ravel()
            source = basic.pick_channels_stage(source, picks, self._target)
        return basic.unstack_stage(source, block, (0, 0, 0), channels, (1,) * 5, self._target)


def _finish(expr: Expr, node: Node, shapes: Mapping[str, Shape], layouts: Layouts) -> tuple[Input, Finish]:
    """The first operand, and the formula with the others. A convolution's first operand is its own sum."""
    output, inner = as_box(shapes[node.output]), layouts.orders[node.output][-1]
    convolves = isinstance(node.op, Convolution)

    def operand(index: int, name: str) -> tuple[Input, OperandKind]:
        box = output if convolves and index == 0 else as_box(shapes[name])
        if convolves and index and name in layouts.constants and box == (1, 1, 1, 1, output[C]):
            return Input(np.ascontiguousarray(layouts.constants[name].reshape(box))), "channel"
        return Input(name, SAME_BOX if box == output else None), "full" if box[inner] == output[
            inner
        ] else "repeated"

    (first, *rest), kinds = zip(*map(operand, count(), node.inputs), strict=True)
    dtype = layouts.dtypes[node.output]
    formula, scalars = compile_formula(expr, kinds, to_bytes=dtype in ("uint8", "int8"), after_sums=convolves)
    return first, Finish(dtype, formula, tuple(scalars), tuple(rest))

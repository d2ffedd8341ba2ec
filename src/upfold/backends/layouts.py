"""Decides how each tensor lies in memory, and adds the copies that this takes.

A view, a part of a concatenation, and a result that an output is a view of, all lie inside another tensor.
Copies are made only where a kernel needs another axis to be contiguous, or strides cannot express a reshape.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from upfold.backends.axes import NCHW, NHWC, Order
from upfold.backends.guards import Specializer
from upfold.backends.placement import Copy, Inside, Layouts, dense, tensors_of
from upfold.ir.dims import Size
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.base import inverse
from upfold.ir.ops.concat import Concat
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.view import Reshape, Slice, Strided, Transpose, View
from upfold.ir.passes.base import substituted
from upfold.ir.values import Value
from upfold.support.types import DType

# The order of a node's tensors. With None it takes either. With "strided" it reads any strides as they are,
# and writes in NCHW.
Required = Callable[[Node], Order | Literal["strided"] | None]


def lay_out(graph: Graph, specializer: Specializer | None, required: Required) -> Layouts:
    """Without a `specializer` the result holds at all sizes, even if a free axis 1 now has one element."""
    draft = _Draft(graph, specializer, required)
    for node in graph.nodes:
        draft.add(node)
    return draft.finish()


class _Draft:
    """Takes the nodes in running order."""

    def __init__(self, graph: Graph, specializer: Specializer | None, required: Required) -> None:
        self._specializer, self._required, self._results = specializer, required, graph.outputs
        self._conversions: dict[tuple[Value, Order], Value] = {}
        self._movable: set[Value] = set()  # results that can still be told to lie inside another tensor
        self._layouts = Layouts(graph.inputs, (), orders=dict.fromkeys(graph.inputs, NCHW))
        self._orders, self._inside = self._layouts.orders, self._layouts.inside
        producers = graph.producers()
        self._layouts = replace(
            self._layouts, outputs=tuple(self._place_output(y, producers) for y in graph.outputs)
        )

    def add(self, node: Node) -> None:
        op, output = node.op, node.output
        self._orders.update((x, NCHW) for x in tensors_of(node) if x.is_known)
        if isinstance(op, View):
            if output not in self._orders:
                self._add_view(op, node.inputs[0], output)
            return
        order = self._required(node)
        if order != "strided":
            order = NCHW if output.rank <= 2 else order or self._order_of_inputs(node)
            node = substituted(node, {x: self._converted(x, order) for x in tensors_of(node)})
        order = NCHW if order == "strided" else order
        if output not in self._orders:
            self._orders[output] = order
            self._movable.add(output)
            self._compute(node)
        elif self._orders[output] == order:
            self._compute(node)
        elif self._lies_in(output, order):
            self._compute(replace(node, outputs=(self._alias(output, order),)))
        else:
            inner = self._conversions[output, order] = self._twin(output, order)
            self._compute(replace(node, outputs=(inner,)))
            self._copy(inner, output)

    def finish(self) -> Layouts:
        for result, output in zip(self._results, self._layouts.outputs, strict=True):
            if output is not result:
                self._orders.setdefault(result, NCHW)
                self._copy(result, output)
        return self._layouts

    def _place_output(self, y: Value, producers: dict[Value, Node]) -> Value:
        """The caller's array: `y` if a node can write it, even through views, and else a new tensor."""
        value, inside, places = y, dict[Value, Inside](), {y: dense(y.shape, NCHW)}
        while (node := producers.get(value)) and value not in self._orders:
            if not isinstance(node.op, View):
                if not (order := self._order_of(value, places[value], True)):
                    break
                self._inside.update(inside)
                self._orders.update({v: self._order_of(v, places[v], False) for v in inside})
                self._orders.update({value: order, y: NCHW})
                return y
            source = node.inputs[0]
            undone: View
            match node.op:
                case Transpose(axes):
                    undone = Transpose(inverse(axes))
                case Reshape():
                    undone = Reshape(source.shape)
                case _:
                    break
            if not (viewed := undone.strided(value.shape, places[value])):
                break
            inside[source], places[source], value = Inside(value, undone), viewed, source
        return self._twin(y, NCHW)

    def _compute(self, node: Node) -> None:
        match node.op:
            case Concat(axis):
                start: Size = 0
                for source in node.inputs:
                    self._inside[self._claim(source, node.output)] = Inside(
                        node.output, Slice(axis, start, source.shape[axis])
                    )
                    start += source.shape[axis]
            case Pad(pads, "empty") if not node.epilogue:
                (axis,), (source,) = node.op.axes, node.inputs
                part = Slice(axis, pads[axis][0], source.shape[axis])
                self._inside[self._claim(source, node.output)] = Inside(node.output, part)
            case _:
                self._layouts.nodes.append(node)

    def _add_view(self, op: View, source: Value, output: Value) -> None:
        if isinstance(op, Slice) and op.step == 1:
            # Its strides are its source's, wherever that comes to lie.
            source = self._conversions.get((source, NHWC), source)
            self._inside[output], self._orders[output] = Inside(source, op), self._orders[source]
            return
        if not op.strided(source.shape, self._layouts.place(source)):
            source = self._copy(source, self._twin(source, NCHW))
        self._inside[output] = Inside(source, op)
        self._movable.discard(self._layouts.owner(source))
        backwards = isinstance(op, Slice) and op.step < 0
        place = self._layouts.place(output)
        self._orders[output] = None if backwards else self._order_of(output, place, isinstance(op, Transpose))

    def _order_of_inputs(self, node: Node) -> Order:
        tensors = tensors_of(node)
        nhwc = any(self._orders[x] == NHWC or (x, NHWC) in self._conversions for x in tensors)
        return NHWC if nhwc else NCHW

    def _order_of(self, value: Value, place: Strided, rather_nhwc: bool) -> Order | None:
        """`rather_nhwc` settles it for a tensor of one channel, which may be in both orders."""
        planar = self._is_contiguous(value, place, NCHW)
        if value.rank > 2 and self._is_contiguous(value, place, NHWC):
            return NCHW if planar and value.shape[1] == 1 and not rather_nhwc else NHWC
        return NCHW if planar else None

    def _lies_in(self, value: Value, order: Order) -> bool:
        return self._is_contiguous(value, self._layouts.place(value), order)

    def _is_contiguous(self, value: Value, place: Strided, order: Order) -> bool:
        axis = 1 if order == NHWC else value.rank - 1
        if axis < 0 or 1 in (value.shape[axis], place.strides[axis]):
            return True
        # Steps are made for one count of channels in any case.
        specializer = self._specializer
        if specializer and value.rank > 2 and specializer.sizes[value.shape[1]] == 1:
            specializer.assume(value.shape[1])
            return axis == 1 or place.strides[axis] == value.shape[1]
        return False

    def _converted(self, value: Value, order: Order) -> Value:
        order = order if value.rank > 2 else NCHW
        if self._orders[value] == order:
            return value
        if (value, order) not in self._conversions:
            if value.is_known:
                converted = self._twin(value, order, known=True)
            elif self._lies_in(value, order):
                converted = self._alias(value, order)
            else:
                self._movable.add(converted := self._copy(value, self._twin(value, order)))
            self._conversions[value, order] = converted
        return self._conversions[value, order]

    def _claim(self, value: Value, whole: Value) -> Value:
        """`value` if it can be moved into `whole`, and otherwise a copy."""
        if value in self._movable and value.dtype == whole.dtype:
            self._movable.remove(value)
            return value
        return self._copy(value, self._twin(value, self._layouts.order(whole), whole.dtype))

    def _alias(self, value: Value, order: Order) -> Value:
        """The same memory, which is in both orders."""
        alias = self._twin(value, order)
        self._inside[alias] = Inside(value, Transpose(tuple(range(value.rank))))
        self._movable.discard(self._layouts.owner(value))
        return alias

    def _copy(self, source: Value, output: Value) -> Value:
        order = self._layouts.order(output)
        if self._orders[source] != order and self._orders[source] and self._lies_in(source, order):
            source = self._alias(source, order)
        self._layouts.nodes.append(Node(Copy(), (source,), (output,)))
        return output

    def _twin(self, value: Value, order: Order, dtype: DType | None = None, known: bool = False) -> Value:
        """A new tensor of the same shape."""
        twin = Value(dtype or value.dtype, value.shape, value.data if known else None)
        self._orders[twin] = order
        return twin

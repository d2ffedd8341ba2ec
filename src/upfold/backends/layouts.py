"""Decides how each tensor lies in memory, and adds the copies that this takes.

A view, a part of a concatenation, and a result that an output is a view of, all lie inside another tensor.
Copies are made only where a kernel needs another axis to be contiguous, or strides cannot express a reshape.
Such a reshape is put off until a node reads it, so that one copy serves for all the views up to there.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

from upfold.backends.axes import NCHW, NHWC, Order
from upfold.backends.guards import Specializer
from upfold.backends.placement import Copy, Inside, Layouts, dense, tensors_of
from upfold.backends.rearrangement import Restride, Runs, pieces, runs_of, strides_of, viewed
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


class _PutOff(NamedTuple):
    """A view that has no memory yet. Its runs count from the first element of `root`."""

    root: Value
    runs: Runs
    op: Reshape | Transpose
    source: Value


class _Draft:
    """Takes the nodes in running order."""

    def __init__(self, graph: Graph, specializer: Specializer | None, required: Required) -> None:
        self._specializer, self._required, self._results = specializer, required, graph.outputs
        self._conversions: dict[tuple[Value, Order], Value] = {}
        self._movable: set[Value] = set()  # results that can still be told to lie inside another tensor
        self._put_off: dict[Value, _PutOff] = {}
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
        for x in tensors_of(node):
            self._settle(x, NCHW if order == "strided" else order)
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
            if output is result or (
                (view := self._put_off.get(result)) and self._rearrange(view.root, view.runs, output)
            ):
                continue
            self._settle(result, NCHW)
            if not self._rearrange_disordered(result, output):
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
        if isinstance(op, Reshape | Transpose) and self._follow(op, source, output):
            return
        self._settle(source, NCHW if isinstance(op, Reshape) else None)
        self._add_plain_view(op, source, output)

    def _add_plain_view(self, op: View, source: Value, output: Value) -> None:
        if isinstance(op, Slice) and op.step == 1:
            # Its strides are its source's, wherever that comes to lie.
            source = self._conversions.get((source, NHWC), source)
            self._inside[output], self._orders[output] = Inside(source, op), self._orders[source]
            return
        if not op.strided(source.shape, self._layouts.place(source)):
            source = self._new_copy(source, NCHW)
        self._inside[output] = Inside(source, op)
        self._movable.discard(self._layouts.owner(source))
        backwards = isinstance(op, Slice) and op.step < 0
        place = self._layouts.place(output)
        self._orders[output] = None if backwards else self._order_of(output, place, isinstance(op, Transpose))

    def _follow(self, op: Reshape | Transpose, source: Value, output: Value) -> bool:
        """Takes a view that strides cannot express, or a view of one, if runs can."""
        if earlier := self._put_off.get(source):
            root, runs = earlier.root, earlier.runs
        elif op.strided(source.shape, place := self._layouts.place(source)):
            return False
        else:
            root, runs = source, runs_of(source.shape, place.strides)
        if not (result := viewed(op, source.shape, runs)):
            return False
        self._movable.discard(self._layouts.owner(root))
        if strides := strides_of(result):
            self._add_view(Restride(0, strides), root, output)
        else:
            self._put_off[output] = _PutOff(root, result, op, source)
        return True

    def _settle(self, value: Value, order: Order | None) -> None:
        """Gives memory to a view that was put off: in `order`, or else so that whole runs are copied."""
        if not (view := self._put_off.pop(value, None)):
            return
        order = order or (NHWC if value.rank > 2 and 1 in [run.stride for run in view.runs[1][-1:]] else NCHW)
        self._orders[value] = order if value.rank > 2 else NCHW
        if not self._rearrange(view.root, view.runs, value):
            self._settle(view.source, NCHW)
            self._add_plain_view(view.op, view.source, value)

    def _rearrange(self, root: Value, runs: Runs, output: Value) -> bool:
        """Copies into `output`, which must stay where it is. False if that would take too many axes."""
        copies = pieces(runs, self._layouts.place(output).strides, self._layouts.order(output))
        for shape, views, orders in copies or ():
            source, target = ends = Value(root.dtype, shape), Value(output.dtype, shape)
            self._orders.update(zip(ends, orders, strict=True))
            self._inside.update(zip(ends, map(Inside, (root, output), views), strict=True))
            self._layouts.nodes.append(Node(Copy(), (source,), (target,)))
        return bool(copies)

    def _rearrange_disordered(self, value: Value, output: Value) -> bool:
        """A view in neither order may still have a contiguous axis, by which it is copied fast."""
        if self._orders.setdefault(value, NCHW):
            return False
        return self._rearrange(value, runs_of(value.shape, self._layouts.place(value).strides), output)

    def _new_copy(self, value: Value, order: Order) -> Value:
        if not self._rearrange_disordered(value, copy := self._twin(value, order)):
            self._movable.add(self._copy(value, copy))
        return copy

    def _order_of_inputs(self, node: Node) -> Order:
        """A tensor of one pixel lies in both orders, so larger ones decide."""
        tensors = [x for x in tensors_of(node) if {*x.shape[2:]} != {1}] or tensors_of(node)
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
                converted = self._new_copy(value, order)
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

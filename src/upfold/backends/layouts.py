"""Decides how each tensor lies in memory, and adds the conversions and copies that this takes."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from upfold.backends.axes import INTERLEAVED, PLANAR, Order
from upfold.backends.placement import Inside, Layouts
from upfold.ir.graph import Graph, Node
from upfold.ir.names import FreshNames
from upfold.ir.ops.movement import Concat, Copy, Embed, Part, Reshape, UnitAxes
from upfold.support.types import DType, Layout, Shape

# The order that a node must work in, or None if it takes either.
Required = Callable[[Node], Order | None]


def lay_out(graph: Graph, shapes: Mapping[str, Shape], layout: Layout, required: Required) -> Layouts:
    """`layout` is that of the caller's arrays."""
    draft = _Draft(graph, shapes, layout, required)
    for node in graph.nodes:
        draft.add(node)
    return draft.layouts


class _Draft:
    """Takes the nodes in running order."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Shape], layout: Layout, required: Required) -> None:
        self._shapes, self._required, self._fresh = shapes, required, FreshNames(shapes)
        self._callers_order = {
            name: INTERLEAVED
            if (layout == "channels_last" or name in graph.states) and len(shapes[name]) > 2
            else PLANAR
            for name in (*graph.inputs, *graph.outputs)
        }
        # With one channel, both orders are the same, unless the tensor is part of a larger one.
        self._in_both_orders = {name for name in self._callers_order if shapes[name][1:2] == (1,)}
        self._conversions: dict[tuple[str, Order], str] = {}
        # Results that can still be told to lie inside another tensor.
        self._movable: set[str] = set()
        self._orders = {name: self._callers_order[name] for name in graph.inputs}
        self._orders.update(dict.fromkeys(graph.constants, PLANAR))
        self._dtypes = {name: graph.dtype(name) for name in shapes}
        self.layouts = Layouts(
            frozenset(self._callers_order), self._dtypes, dict(graph.constants), orders=self._orders
        )

    def add(self, node: Node) -> None:
        if isinstance(node.op, Part | Embed):
            self._add_range(node, node.op)
            return
        order, output = self._order_for(node), node.output
        wanted = order if output in self._in_both_orders else self._callers_order.get(output, order)
        # A reshape's result lies inside its copy of the input, and so cannot be the caller's array.
        if wanted == order and not (
            output in self._callers_order and isinstance(node.op, UnitAxes | Reshape)
        ):
            self._add_in_order(node, order)
            return
        inner = self._twin(output)
        self._add_in_order(replace(node, output=inner), order)
        self._conversions[output, self._orders[inner]] = inner
        self._add_copy(inner, output, wanted)

    def _order_for(self, node: Node) -> Order:
        interleaved = any(
            self._orders[name] == INTERLEAVED or (name, INTERLEAVED) in self._conversions
            for name in node.inputs
        )
        return self._required(node) or (INTERLEAVED if interleaved else PLANAR)

    def _add_in_order(self, node: Node, order: Order) -> None:
        inputs = tuple(self._converted(name, order) for name in node.inputs)
        self._orders[node.output] = order
        if isinstance(node.op, UnitAxes | Reshape):
            self._add_reshape(inputs[0], node.output, order)
            return
        if isinstance(node.op, Concat):
            self._add_concat(inputs, node.output, node.op.axis)
        else:
            self.layouts.nodes.append(replace(node, inputs=inputs))
        if node.output not in self._callers_order:
            self._movable.add(node.output)

    def _add_reshape(self, source: str, output: str, order: Order) -> None:
        # The copy is dense, which a part of a concatenation is not.
        dense = self._add_copy(source, self._twin(source, self._dtypes[output]), order)
        self.layouts.inside[output] = Inside(dense)
        if self._rank(output) <= 2:
            self._orders[output] = PLANAR

    def _add_concat(self, sources: tuple[str, ...], output: str, axis: int) -> None:
        parts: list[str] = []
        for source in sources:
            part = self._claim(source, output)
            self.layouts.inside[part] = Inside(output, axis, tuple(parts))
            parts.append(part)

    def _add_range(self, node: Node, op: Part | Embed) -> None:
        source, bounds = node.inputs
        source = self._conversions.get((source, INTERLEAVED), source)
        self._orders[node.output] = self._orders[source]
        if isinstance(op, Part):
            self.layouts.inside[node.output] = Inside(source, op.axis, bounds=bounds)
        else:
            self.layouts.inside[self._claim(source, node.output)] = Inside(
                node.output, op.axis, bounds=bounds
            )
            self._movable.add(node.output)

    def _claim(self, name: str, whole: str) -> str:
        """`name` if it can be moved into `whole`, and otherwise a copy."""
        dtype = self._dtypes[whole]
        if name in self._movable and self._dtypes[name] == dtype:
            self._movable.remove(name)
            return name
        return self._add_copy(name, self._twin(name, dtype), self._orders[whole])

    def _converted(self, name: str, order: Order) -> str:
        if self._orders[name] == order or name in self._in_both_orders or self._rank(name) <= 2:
            return name
        if (name, order) not in self._conversions:
            converted, constants = self._twin(name), self.layouts.constants
            self._conversions[name, order] = converted
            if name in constants:
                constants[converted], self._orders[converted] = constants[name], order
            else:
                self._add_copy(name, converted, order)
        return self._conversions[name, order]

    def _add_copy(self, source: str, output: str, order: Order) -> str:
        self.layouts.nodes.append(Node(Copy(), (source,), output))
        self._orders[output] = order if self._rank(output) > 2 else PLANAR
        return output

    def _rank(self, name: str) -> int:
        return len(self._shapes[self.layouts.twins.get(name, name)])

    def _twin(self, name: str, dtype: DType | None = None) -> str:
        """A new tensor of the same shape."""
        twin, twins = self._fresh(name), self.layouts.twins
        twins[twin] = twins.get(name, name)
        self._dtypes[twin] = dtype or self._dtypes[name]
        return twin

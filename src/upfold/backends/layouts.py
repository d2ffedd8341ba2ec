"""Decides how each tensor lies in memory, and adds the conversions and copies that this takes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from upfold.backends.axes import INTERLEAVED, PLANAR, Order, as_box, dense_strides, tensor_axes
from upfold.graph.graph import Graph, Node
from upfold.graph.memory import share_buffers
from upfold.graph.names import FreshNames
from upfold.ops.base import Array, DType, Layout, Shape
from upfold.ops.movement import Concat, Copy, Embed, Part, Reshape, UnitAxes


@dataclass(frozen=True)
class Inside:
    """A tensor that has no memory of its own.

    It is the part of `whole` that follows `earlier` along `axis`; with no axis, all of it, in another shape.
    With `bounds`, the second input of a `Part` or `Embed`, it starts where that says.
    """

    whole: str
    axis: int | None = None
    earlier: tuple[str, ...] = ()
    bounds: str | None = None


class Place(NamedTuple):
    """Where a tensor lies, counted in elements."""

    owner: str  # the tensor whose memory it is in
    offset: int
    strides: list[int]


class Layouts:
    """`nodes` lack the operators that `inside` replaces. A Copy between two orders converts."""

    def __init__(
        self,
        graph: Graph,
        shapes: Mapping[str, Shape],
        layout: Layout,
        required: Callable[[Node], Order | None],
    ) -> None:
        self.nodes: list[Node] = []
        self.orders: dict[str, Order] = {}
        self.inside: dict[str, Inside] = {}
        self.twins: dict[str, str] = {}  # for each added tensor, the graph's one that has its shape
        self.dtypes: dict[str, DType] = {name: graph.dtype(name) for name in shapes}
        self.constants = dict(graph.constants)
        self._graph, self._required, self._fresh = graph, required, FreshNames(shapes)
        self._shapes = shapes
        self._made: dict[tuple[str, Order], str] = {}
        self._movable: set[str] = set()
        outside = {
            name: INTERLEAVED
            if (layout == "channels_last" or name in graph.states) and len(shapes[name]) > 2
            else PLANAR
            for name in (*graph.inputs, *graph.outputs)
        }
        self.orders.update({name: outside[name] for name in graph.inputs})
        self.orders.update(dict.fromkeys(graph.constants, PLANAR))
        # With one channel, both orders are the same, unless the tensor is part of a larger one.
        self._either = {name for name in outside if shapes[name][1:2] == (1,)}
        for node in graph.nodes:
            if isinstance(node.op, Part | Embed):
                self._add_range(node, node.op)
                continue
            order = self._order_for(node)
            if node.output in self._either:
                outside[node.output] = order
            if outside.get(node.output, order) == order and not (
                node.output in outside and isinstance(node.op, UnitAxes | Reshape)
            ):
                self._add(node, order)
                continue
            inner = self._twin(node.output)
            self._add(replace(node, output=inner), order)
            self._made[node.output, self.orders[inner]] = inner
            self._add_copy(inner, node.output, outside[node.output])

    def with_twins(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {**shapes, **{twin: shapes[name] for twin, name in self.twins.items()}}

    def owner(self, name: str) -> str:
        return self.owner(self.inside[name].whole) if name in self.inside else name

    def place(self, name: str, shapes: Mapping[str, Shape]) -> Place:
        """`shapes` must hold the twins too."""
        strides, inside = dense_strides(as_box(shapes[name]), self.orders[name]), self.inside.get(name)
        if inside is None:
            return Place(name, 0, strides)
        whole = self.place(inside.whole, shapes)
        if inside.axis is None:
            return whole._replace(strides=strides)
        start = sum(shapes[earlier][inside.axis] for earlier in inside.earlier)
        start += Part.start(shapes[inside.bounds]) if inside.bounds else 0
        step = whole.strides[tensor_axes(len(shapes[name]))[inside.axis]]
        return whole._replace(offset=whole.offset + start * step)

    def shared_buffers(self, steps: Iterable[Iterable[str]], sizes: Mapping[str, int]) -> list[list[str]]:
        """Groups of intermediate tensors that can share memory, given those that each step uses."""
        lifetimes: dict[str, tuple[int, int]] = {}
        outside = {*self._graph.inputs, *self._graph.outputs, *self.constants}
        for index, names in enumerate(steps):
            for name in map(self.owner, names):
                if name not in outside:
                    lifetimes[name] = (lifetimes.get(name, (index,))[0], index)
        return share_buffers(lifetimes, sizes)

    def constant_in_order(self, name: str) -> Array:
        """A view of a constant, with its axes as they must lie in memory."""
        array = self.constants[name]
        return np.moveaxis(array, 1, -1) if self.orders[name] == INTERLEAVED else array

    def _order_for(self, node: Node) -> Order:
        interleaved = any(
            self.orders[n] == INTERLEAVED or (n, INTERLEAVED) in self._made for n in node.inputs
        )
        return self._required(node) or (INTERLEAVED if interleaved else PLANAR)

    def _add(self, node: Node, order: Order) -> None:
        inputs = tuple(self._in_order(name, order) for name in node.inputs)
        self.orders[node.output], dtype = order, self.dtypes[node.output]
        if isinstance(node.op, UnitAxes | Reshape):
            # The copy is dense, which a part of a concatenation is not.
            self.inside[node.output] = Inside(self._add_copy(inputs[0], self._twin(inputs[0], dtype), order))
            if self._rank(node.output) <= 2:
                self.orders[node.output] = PLANAR
        elif isinstance(node.op, Concat):
            parts: list[str] = []
            for name in inputs:
                part = self._claim(name, dtype, order)
                self.inside[part] = Inside(node.output, node.op.axis, tuple(parts))
                parts.append(part)
        else:
            self.nodes.append(replace(node, inputs=inputs))
        if node.output not in self._graph.outputs and not isinstance(node.op, UnitAxes | Reshape):
            self._movable.add(node.output)

    def _add_range(self, node: Node, op: Part | Embed) -> None:
        source, bounds = node.inputs
        source = self._made.get((source, INTERLEAVED), source)
        order = self.orders[node.output] = self.orders[source]
        if isinstance(op, Part):
            self.inside[node.output] = Inside(source, op.axis, bounds=bounds)
        else:
            part = self._claim(source, self.dtypes[node.output], order)
            self.inside[part] = Inside(node.output, op.axis, bounds=bounds)
            self._movable.add(node.output)

    def _claim(self, name: str, dtype: DType, order: Order) -> str:
        """`name` if it can be moved into another tensor, and otherwise a copy."""
        movable = name in self._movable and self.dtypes[name] == dtype
        part = name if movable else self._add_copy(name, self._twin(name, dtype), order)
        self._movable.discard(part)
        return part

    def _in_order(self, name: str, order: Order) -> str:
        if self.orders[name] == order or name in self._either or self._rank(name) <= 2:
            return name
        if (name, order) not in self._made:
            converted = self._made[name, order] = self._twin(name)
            if name in self.constants:
                self.constants[converted], self.orders[converted] = self.constants[name], order
            else:
                self._add_copy(name, converted, order)
        return self._made[name, order]

    def _add_copy(self, source: str, output: str, order: Order) -> str:
        self.nodes.append(Node(Copy(), (source,), output))
        self.orders[output] = order if self._rank(output) > 2 else PLANAR
        return output

    def _rank(self, name: str) -> int:
        return len(self._shapes[self.twins.get(name, name)])

    def _twin(self, name: str, dtype: DType | None = None) -> str:
        twin = self._fresh(name)
        self.twins[twin] = self.twins.get(name, name)
        self.dtypes[twin] = dtype or self.dtypes[name]
        return twin

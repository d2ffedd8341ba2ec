"""Brings a model's graph into a form in which the streamed axis can be followed node by node."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from upfold.ir.builder import Builder
from upfold.ir.composites.indexing import checked
from upfold.ir.composites.positions import iota
from upfold.ir.conditions import branches
from upfold.ir.dims import Dim, Size, Sizes, is_natural, is_symbolic
from upfold.ir.expr.core import where
from upfold.ir.free_sizes import depends_on
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.base import Op, with_item
from upfold.ir.ops.concat import Concat
from upfold.ir.ops.indexing import Gather
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.view import Broadcast, Reshape, Slice
from upfold.ir.passes import optimize
from upfold.ir.values import Value, constant
from upfold.pieces.axis import refusing
from upfold.pieces.growth import growth, one_period
from upfold.pieces.stream_attention import band_attention
from upfold.pieces.stream_batches import put_time_first
from upfold.pieces.stream_clocks import attach_clocks
from upfold.pieces.stream_frames import find_frames
from upfold.pieces.stream_sizes import LongSizes
from upfold.support.errors import Error
from upfold.support.types import Shape


class StreamModel:
    """`graph` is the model's, for inputs of `shapes` that are streamed along `axes`.

    The lengths count only if they are `exact`. If the other sizes are `guessed`, only a batch of 1 does.
    """

    def __init__(
        self, graph: Graph, axes: Sequence[int | None], shapes: Sequence[Shape], exact: bool, guessed: bool
    ) -> None:
        pairs = list(zip(graph.inputs, axes, strict=True))
        self._lengths = [x.shape[axis] for x, axis in pairs if axis is not None]
        lengths = [length for length in self._lengths if isinstance(length, Dim)]
        sizes = zip(chain(*graph.signature.shapes), chain(*shapes), strict=True)
        free = {dim: size for dim, size in sizes if isinstance(dim, Dim)}
        batches = {size for x in graph.inputs for size in x.shape[:1]}
        guesses = [dim for dim, size in free.items() if guessed and not (dim in batches and size == 1)]
        tables = {_table_length(node.op, node.inputs[0]) for node in graph.nodes} - {0}
        self._sizes = LongSizes(free, lengths, guesses, tables, exact)
        self._free, self._branches = free, branches(graph.signature.conditions)
        for branch in () if guessed else self._branches:
            if exact or not depends_on(branch.margin, lengths):
                branch.check(Sizes(free))
        if lengths:
            graph = put_time_first(_Plain(self._sizes).rebuild(graph), self._sizes)
            graph = optimize(find_frames(graph, self._sizes))
            graph = attach_clocks(band_attention(graph, self._sizes), self._sizes)
        self.graph = graph
        self.places = {x: axis for x, axis in zip(graph.inputs, axes, strict=True) if axis is not None}

    def check(self, lengths: Sequence[int]) -> None:
        """Raises if the model treats inputs of these lengths unlike longer ones."""
        given = {dim: n for dim, n in zip(self._lengths, lengths, strict=True) if isinstance(dim, Dim)}
        if not self._sizes.hold_for(given):
            raise Error(
                f"the model treats a signal of length {lengths[0]} unlike longer ones, "
                "so call it on the whole signal, or pass length= to stream()"
            )
        for branch in self._branches:
            branch.check(Sizes(self._free | given))


class _Plain(Builder):
    """Builds a graph anew with plain sizes. Moves that then do nothing are left out."""

    def __init__(self, sizes: LongSizes) -> None:
        super().__init__()
        self._sizes = sizes

    def rebuild(self, graph: Graph) -> Graph:
        new = {x: self.input(x.name, x.dtype, self._sizes.shape(x.shape)) for x in graph.inputs}

        def plain(x: Value) -> Value:
            if x.is_known and not x.is_constant:
                items = np.array([*map(self._sizes.bind, x.array.flat)], object)
                return constant(items.reshape(x.array.shape), x.dtype)
            return new.get(x, x)

        for node in graph.nodes:
            self.labels = node.labels
            with refusing(node):
                new[node.output] = self._redo(node, self._sizes.bind(node.op), list(map(plain, node.inputs)))
        return self.graph(list(map(plain, graph.outputs)))

    def _redo(self, node: Node, op: Op, inputs: list[Value]) -> Value:
        x, grows = inputs[0], self._sizes.grows
        match op:
            case Slice(axis, int(start), count, 1) if _table_length(op, x) and grows(count):
                positions = self.map(lambda i: i + start, iota(self, count, axis, x.rank))
                return self.add(Gather(axis), x, checked(self, positions, x.shape[axis], from_end=False))
            case Slice(axis, start, count, step):
                return self.slice(x, axis, start, count, step)
            case Reshape(shape):
                return self.reshape(x, shape)
            case Broadcast(shape):
                return self.broadcast(x, shape)
            case Pad():
                return self._pad(x, op)
            case Concat(axis) if joined := self._as_padding(inputs, axis) or self._with_prefix(inputs, axis):
                return joined
        return self.add(op, *inputs, dtype=node.output.dtype)

    def _pad(self, x: Value, op: Pad) -> Value:
        """Padding at the end that varies with the length, or crops, becomes a fixed one and a slice."""
        for axis, (before, after) in enumerate(op.pads):
            varying = growth(after)
            if not (self._sizes.grows(x.shape[axis]) and varying and not varying.rate):
                continue
            amounts = one_period(after)
            if after != max(*amounts, 0) and (
                op.mode != "reflect" or min(amounts) >= 0 or is_natural(-before)
            ):
                padded = self._pad(x, replace(op, pads=with_item(op.pads, axis, (before, max(*amounts, 0)))))
                return self.slice(padded, axis, 0, x.shape[axis] + before + after)
        return self.add(op, x) if op.axes else x

    def _as_padding(self, parts: list[Value], axis: int) -> Value | None:
        """A signal between constants of one value."""
        (index, *others) = [i for i, x in enumerate(parts) if not x.is_constant] or [0]
        if others or not self._sizes.grows(parts[index].shape[axis]):
            return None
        values = {value for x in parts if x.is_constant for value in np.unique(x.array).tolist()}
        if len(values) != 1:
            return None
        sizes: list[Size] = [x.shape[axis] for x in parts]
        pads = with_item([(0, 0)] * parts[index].rank, axis, (sum(sizes[:index]), sum(sizes[index + 1 :])))
        return self.add(Pad(pads, value=values.pop()), parts[index])

    def _with_prefix(self, parts: list[Value], axis: int) -> Value | None:
        """A signal after a few other positions, as in pre-emphasis: a choice between two equally long."""
        *heads, body = parts
        count = sum(x.shape[axis] for x in heads)
        if not (isinstance(count, int) and count and self._sizes.grows(body.shape[axis])):
            return None

        def padded(x: Value, before: int, after: Size) -> Value:
            return self._pad(x, Pad(with_item([(0, 0)] * x.rank, axis, (before, after))))

        head, body = self.concat(heads, axis), padded(body, count, 0)
        positions = iota(self, length := body.shape[axis], axis, body.rank)
        match self.producer(head):
            case Node(Slice(along, 0, _, 1), (signal,)) if along == axis and self._sizes.grows(
                signal.shape[axis]
            ):
                head = padded(signal, 0, length - signal.shape[axis])
            case _:
                head = self.add(Gather(axis), head, positions)
        return self.map(
            lambda body, head, i: where(i < count, head, body), body, head, positions, dtype=body.dtype
        )


def _table_length(op: Op, x: Value) -> int:
    """0 unless the operator takes as much of a fixed axis as a size says, as of stored positions or masks."""
    length = x.shape[op.axis] if isinstance(op, Slice) and is_symbolic(op.count) else 0
    return length if isinstance(length, int) else 0

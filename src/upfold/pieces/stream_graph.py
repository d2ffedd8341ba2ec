"""Rewrites a graph so that one run takes a stream one push further.

A tensor that is read with a delay goes through a buffer: what was kept of it, what is new, and the padding
after the stream's end. Its readers take parts of that, and another part is kept for the next run. All ranges
are parameters, so the first push, the later ones and the flush are one graph.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upfold.ir.dims import Dim
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.base import Permutation, inverse, permute, with_item
from upfold.ir.ops.concat import Concat
from upfold.ir.values import Value, constant
from upfold.pieces.axis import SplitAxis
from upfold.pieces.piece_builder import PieceBuilder, Range
from upfold.pieces.reach import IN_PLACE, AxisReach


class Reader(NamedTuple):
    sources: list[Value]  # all of its inputs that have the axis
    output: Value
    reach: AxisReach
    pads_itself: bool  # if not, any padding comes from the buffer
    part: Range  # what it reads of the buffer
    trim: Range | None  # which of its results are new


@dataclass
class Buffer:
    tensor: Value  # of the model
    fill: int
    order: Permutation  # of the axes in its state
    joined: Value
    tail: Dim | None  # the length of the padding at its end
    kept: Range
    next_state: Value
    readers: list[Reader] = field(default_factory=list)


class StreamGraph:
    """`graph` takes the model's inputs and a state for each buffer. It gives the outputs and the states."""

    def __init__(self, graph: Graph, axis: SplitAxis) -> None:
        self._axis, self._builder = axis, (b := PieceBuilder(graph, axis.sizes, [axis]))
        self._buffers: dict[tuple[Value, int], Buffer] = {}
        # These are computed as far as they can be, and all others only as far as they are needed.
        self.eager = [value for value in (*graph.inputs, *graph.outputs) if value in axis.places]
        self._views = set(graph.inputs)  # with what only rearranges them, which so takes no buffer
        for node, sources in axis.sources.items():
            if (
                node.op.moves
                and axis.reaches[node] == IN_PLACE
                and len(sources) == 1
                and sources[0] in self._views
            ):
                self._views.add(node.output)
                self.eager.append(node.output)
        self._uses = Counter([*self.eager, *(x for node in graph.nodes for x in node.inputs)])
        self._fills = {
            axis.sources[node][0]: fill for node in axis.nodes if (fill := node.op.stream_padding) is not None
        }
        self._followed_by_padding = {
            x
            for node in axis.nodes
            if _may_read_past_end(node, axis.reaches[node])
            for x in axis.sources[node]
        }
        for node in graph.nodes:
            if node in axis.sources:
                self._add(node)
            else:
                b.redo(node, axis.sizes.bind(node.op), [b[x] for x in node.inputs])
        self.buffers = list(self._buffers.values())
        self.graph = b.graph(
            [*(b[y] for y in graph.outputs), *(buffer.next_state for buffer in self.buffers)]
        )

    def _add(self, node: Node) -> None:
        b, axis, y = self._builder, self._axis, node.output
        reach, padding = axis.reaches[node], node.op.stream_padding
        pads_itself = reach != IN_PLACE and padding is None
        trim = b.range() if pads_itself or reach.divisor > 1 else None
        inputs, sources = {x: b[x] for x in node.inputs}, axis.sources[node]
        # A lone reader takes just what is new.
        direct = [x for x in sources if reach == IN_PLACE and (self._uses[x] == 1 or y in self._views)]
        # With one symbol for all its inputs, no plan has to check that they agree.
        length = inputs[direct[0]].shape[axis.places[direct[0]]] if direct else b.parameter("count")
        for x in dict.fromkeys(x for x in sources if x not in direct):
            buffer = self._buffer(x, self._fills.get(x, 0) if padding is None else padding)
            part = Range(b.parameter("start"), length)
            buffer.readers.append(Reader(sources, y, reach, pads_itself, part, trim))
            inputs[x] = b.slice(buffer.joined, axis.places[x], *part)
        op = axis.stretched(node, axis.sizes.bind(node.op), length)
        op = op.for_stream(axis.shape(sources[0]), axis.places[sources[0]])
        b.redo(node, op, [inputs[x] for x in node.inputs])
        if trim:
            b[y] = b.slice(b[y], axis.places[y], *trim)

    def _buffer(self, tensor: Value, fill: int) -> Buffer:
        if (tensor, fill) not in self._buffers:
            b, place, shape = self._builder, self._axis.places[tensor], self._axis.shape(tensor)
            # Layers keep channels last in memory, so a state in that order is not converted at each push.
            order = (0, *range(2, tensor.rank), 1) if place >= 2 else tuple(range(tensor.rank))
            state = b.input("state", tensor.dtype, permute(with_item(shape, place, None), order))
            parts, tail = [b.transpose(state, inverse(order)), b[tensor]], None
            if tensor in self._followed_by_padding:
                tail, filler = b.parameter("tail"), constant(np.array(fill, tensor.dtype))
                parts.append(b.broadcast(filler, with_item(b[tensor].shape, place, tail)))
            joined, kept = b.concat(parts, place), b.range()
            # Joining one part copies it: at once, so that the buffer's memory is soon free for the next.
            next_state = b.transpose(b.add(Concat(place), b.slice(joined, place, *kept)), order)
            self._buffers[tensor, fill] = Buffer(tensor, fill, order, joined, tail, kept, next_state)
        return self._buffers[tensor, fill]


def _may_read_past_end(node: Node, reach: AxisReach) -> bool:
    """An operator that pads itself cannot run on nothing, so it reads a filler while it has nothing to do."""
    if node.op.stream_padding is None:
        return reach != IN_PLACE
    return any(reach.stop(reach.size(size)) > size for size in range(reach.step))

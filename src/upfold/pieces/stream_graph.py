"""Rewrites a graph so that one run takes a stream one push further.

A tensor that is read with a delay goes through a buffer: what was kept of it, what is new, and the padding
after the stream's end. Its readers take parts of that, and another part is kept for the next run. All
lengths come with the inputs, so the first push, the later ones and the flush are one graph.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from upfold.ir.graph import Graph, Node
from upfold.ir.names import FreshNames
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.movement import Concat, Copy, Part
from upfold.ir.ops.pooling import Pool
from upfold.ir.ops.window import TransposedWindow, Window
from upfold.pieces.axis import SplitAxis
from upfold.pieces.network import with_size
from upfold.pieces.reach import SAME_PLACE, Reach
from upfold.support.types import Op


class Reader(NamedTuple):
    node: Node
    reach: Reach
    pads_itself: bool  # if not, any padding comes from the buffer
    bounds: str  # the input that says which part of the buffer it reads
    trim: str | None  # the input that says which of its results are new


@dataclass
class Buffer:
    """`state`, `tail` and `bounds` name inputs, and `kept` the output that is the next run's `state`."""

    tensor: str
    fill: int
    joined: str
    state: str
    tail: str | None
    bounds: str
    kept: str
    readers: list[Reader] = field(default_factory=list)


class StreamGraph:
    """`graph` takes the model's inputs, the states, and then `settings`. It gives the outputs and states."""

    def __init__(self, graph: Graph, axis: SplitAxis) -> None:
        self._source, self._axis, self._fresh = graph, axis, FreshNames.for_graph(graph)
        self._nodes: list[Node] = []
        self._dtypes = dict(graph.dtypes)
        self._buffers: dict[tuple[str, int], Buffer] = {}
        self.settings: list[str] = []
        self._uses = Counter(
            [*graph.inputs, *graph.outputs, *(n for node in graph.nodes for n in node.inputs)]
        )
        self._fills = {
            node.inputs[0]: node.op.input_zero for node in axis.nodes if isinstance(node.op, Convolution)
        }
        self._followed_by_padding = {
            node.inputs[0] for node in axis.nodes if _may_read_past_end(node, axis.reach(node))
        }
        for node in graph.nodes:
            if node.output in axis.places:
                self._add(node)
            else:
                self._nodes.append(node)
        self.buffers = list(self._buffers.values())
        states, kept = [b.state for b in self.buffers], [b.kept for b in self.buffers]
        tails = [b.tail for b in self.buffers if b.tail]
        self.graph = Graph(
            (*graph.inputs, *states, *self.settings),
            (*graph.outputs, *kept),
            tuple(self._nodes),
            graph.constants,
            self._dtypes,
            frozenset([*states, *kept, *tails]),
        )

    def _add(self, node: Node) -> None:
        place, own = self._axis.places[node.output], self._axis.reach(node)
        convolves = isinstance(node.op, Convolution)
        trim = self._setting() if own.divisor > 1 or (own != SAME_PLACE and not convolves) else None
        inputs = list(node.inputs)
        for index, name, reach in self._axis.reads(node):
            # Tensors are computed only as far as they are needed, so a lone reader takes just what is new.
            if reach == SAME_PLACE and self._uses[name] == 1:
                continue
            fill = node.op.input_zero if isinstance(node.op, Convolution) and not index else None
            buffer = self._buffer(name, self._fills.get(name, 0) if fill is None else fill)
            pads_itself = reach != SAME_PLACE and not convolves
            reader = Reader(node, reach, pads_itself, self._setting(), None if index else trim)
            buffer.readers.append(reader)
            inputs[index] = self._append(Part(self._axis.places[name]), (buffer.joined, reader.bounds))
        output = self._like(node.output) if trim else node.output
        op = _for_pieces(node.op, place, own)
        self._nodes.append(replace(node, op=op, inputs=tuple(inputs), output=output))
        if trim and node.output in self._source.outputs:
            self._append(Copy(), (self._append(Part(place), (output, trim)),), node.output)
        elif trim:
            self._append(Part(place), (output, trim), node.output)

    def _buffer(self, name: str, fill: int) -> Buffer:
        if (name, fill) not in self._buffers:
            place, state = self._axis.places[name], self._like(name)
            tail = self._setting(name) if name in self._followed_by_padding else None
            joined = self._append(Concat(place), (state, name, tail) if tail else (state, name))
            bounds = self._setting()
            kept = self._append(Copy(), (self._append(Part(place), (joined, bounds)),))
            self._buffers[name, fill] = Buffer(name, fill, joined, state, tail, bounds, kept)
        return self._buffers[name, fill]

    def _append(self, op: Op, inputs: tuple[str, ...], output: str | None = None) -> str:
        self._nodes.append(Node(op, inputs, output or self._like(inputs[0])))
        return self._nodes[-1].output

    def _setting(self, like: str = "bounds") -> str:
        self.settings.append(self._like(like) if like in self._axis.places else self._fresh(like))
        return self.settings[-1]

    def _like(self, name: str) -> str:
        fresh = self._fresh(name)
        self._dtypes[fresh] = self._dtypes.get(name, "float32")
        return fresh


def _may_read_past_end(node: Node, reach: Reach) -> bool:
    """Padding and resizes cannot run on nothing, so they read a filler while they have nothing to do."""
    if not isinstance(node.op, Convolution):
        return reach != SAME_PLACE
    return any(reach.stop(reach.size(size)) > size for size in range(reach.step))


def _for_pieces(op: Op, place: int, reach: Reach) -> Op:
    if not isinstance(op, Convolution | Pool) or place < 2:
        return op
    window = op.windows[place - 2]
    piece: Window
    if isinstance(window, TransposedWindow):
        # It gives a whole stride of outputs for each input, once it has the earlier ones that these need.
        overlap = window.span - window.stride
        crop = (reach.last - reach.first, max(overlap, 0))
        piece = replace(window, padding=crop, output_padding=max(-overlap, 0), wanted_size=None)
    elif isinstance(op, Convolution):
        piece = replace(window, padding=(0, 0))
    elif isinstance(window.padding, str):
        piece = replace(window, padding=(-reach.first, reach.last))
    else:
        piece = window
    return replace(op, windows=with_size(op.windows, place - 2, replace(piece, may_be_empty=True)))

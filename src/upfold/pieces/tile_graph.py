"""Rewrites a graph for tiles, and works out the range of each tensor that a tile takes.

Every operator runs with its own padding, which is right at the picture's edges. At a tile's other edges it
spoils a margin, which the halo absorbs. The halo that is still needed shrinks towards the outputs, so the
nodes form sections, and each section takes only a part of the tensors that earlier ones made.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from math import lcm, prod
from typing import NamedTuple

from upfold.ir.dims import Size, Sizes
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.base import Op, with_item
from upfold.ir.ops.pad import Pad
from upfold.ir.values import Value
from upfold.pieces.axis import LONG, SplitAxis
from upfold.pieces.piece_builder import PieceBuilder, Range

Ranges = Mapping[Value, tuple[int, int]]

# A new section keeps layers from sharing the cache, so it must leave at most this share of the pixels.
_WORTH_A_SECTION = 0.95
# Joining in place saves a few percent of the time, but holds the whole result in memory.
_MOST_JOINED_ELEMENTS = 48 << 20


class Span(NamedTuple):
    """One tile along one axis. An input or output that lacks the axis has None."""

    inputs: list[slice | None]
    parameters: dict[Size, int]
    results: list[slice | None]  # what is wanted of the tile's results
    outputs: list[slice | None]  # where that goes


class _Meaning(NamedTuple):
    """Of a `Range`: it is the one that `value` has in `section`."""

    axis: SplitAxis
    value: Value
    section: int
    relative: bool  # whether it starts from the tensor's own range, which lets inner tiles share a plan


class TileGraph:
    """The parameters of `graph` say where a tile lies. Two rewrites of one model are alike if `key` is."""

    def __init__(self, graph: Graph, sizes: Sizes, axes: Sequence[SplitAxis], tile: Sequence[int]) -> None:
        self._source, self._axes = graph, axes
        self._sections = dict.fromkeys(graph.inputs, 0) | _sections(graph, axes, tile)
        self._homes = dict(self._sections)  # the section whose range each tensor has
        self._ranges: dict[Range, _Meaning] = {}
        self._moved: dict[tuple[Value, int], Value] = {}
        b = PieceBuilder(graph, sizes, axes)
        for node in graph.nodes:
            if self._joins_a_skip(node) and self._elements(node.output, sizes, tile) <= _MOST_JOINED_ELEMENTS:
                self._homes[node.output] = min(self._homes[x] for x in node.inputs)
            inputs = {x: self._within(b, self._homes[node.output], x) for x in node.inputs}
            op = sizes.bind(node.op)
            for axis in (axis for axis in axes if node in axis.sources):
                op = self._for_pieces(b, node, op, axis, inputs[axis.sources[node][0]])
            b.redo(node, op, [inputs[x] for x in node.inputs])
        self.graph, self.key = b.graph([b[y] for y in graph.outputs]), tuple(b.history)

    def _joins_a_skip(self, node: Node) -> bool:
        """Such a result is as large as the skip, which is then written into it, not cropped and copied."""
        return (
            node.op.moves
            and len(node.inputs) > 1
            and node.output not in self._source.outputs
            and all(x in self._homes and x not in self._source.inputs for x in node.inputs)
        )

    def _elements(self, value: Value, sizes: Sizes, tile: Sequence[int]) -> int:
        """Of a tensor in one tile, without the halo."""
        shape = list(sizes.shape(value.shape))
        for axis, size in zip(self._axes, tile, strict=True):
            if value in axis.places:
                shape[axis.places[value]] = min(axis.scaled(value, size), axis.lengths[value])
        return prod(shape)

    def _range(self, b: PieceBuilder, axis: SplitAxis, value: Value, section: int, relative: bool) -> Range:
        self._ranges[new := b.range()] = _Meaning(axis, value, section, relative)
        return new

    def _within(self, b: PieceBuilder, section: int, value: Value) -> Value:
        """A tensor with the range of a section. What that has more than its own is undefined."""
        home, piece = self._homes.get(value, section), b[value]
        if home == section or (value, section) in self._moved:
            return self._moved.get((value, section), piece)
        for axis in (axis for axis in self._axes if value in axis.places):
            place, (start, size) = axis.places[value], self._range(b, axis, value, section, relative=True)
            if home < section:
                piece = b.slice(piece, place, start, size)
            else:
                pads = with_item([(0, 0)] * value.rank, place, (start, size - start - piece.shape[place]))
                piece = b.add(Pad(pads, "empty"), piece)
        self._moved[value, section] = piece
        return piece

    def _for_pieces(self, b: PieceBuilder, node: Node, op: Op, axis: SplitAxis, piece: Value) -> Op:
        x, section = axis.sources[node][0], self._homes[node.output]
        if not axis.reaches[node].rough_rate:
            return axis.stretched(node, op, piece.shape[axis.places[x]])
        source, result = (self._range(b, axis, value, section, relative=False) for value in (x, node.output))
        anchored = axis.anchored(node, op, source.start, *result)
        assert anchored
        return anchored

    def spans(self, axis: SplitAxis, tile: int) -> list[Span]:
        """The tiles along one of the axes."""
        lengths = axis.lengths
        outputs = [y for y in self._source.outputs if y in lengths]
        starts = [
            start
            for start in range(0, lengths[next(iter(axis.places))], tile)
            if any(axis.scaled(y, start) < lengths[y] for y in outputs)
        ]
        edges = {y: [*(min(axis.scaled(y, n), lengths[y]) for n in starts), lengths[y]] for y in outputs}
        return [
            self._span(axis, {y: (edges[y][i], edges[y][i + 1]) for y in outputs}) for i in range(len(starts))
        ]

    def _span(self, axis: SplitAxis, wanted: Ranges) -> Span:
        graph, margins = self._source, self._margins(axis, wanted)

        def held(value: Value, section: int | None = None) -> tuple[int, int]:
            head, tail = margins[self._homes[value] if section is None else section]
            return axis.scaled(value, head), axis.lengths[value] - axis.scaled(value, tail)

        parameters = {}
        for given, (along, value, section, relative) in self._ranges.items():
            if along is axis:
                start, stop = held(value, section)
                parameters[given.start] = abs(start - held(value)[0]) if relative else start
                parameters[given.size] = stop - start
        return Span(
            [slice(*held(x)) if x in axis.places else None for x in graph.inputs],
            parameters,
            [slice(*(n - held(y)[0] for n in wanted[y])) if y in wanted else None for y in graph.outputs],
            [slice(*wanted[y]) if y in wanted else None for y in graph.outputs],
        )

    def _margins(self, axis: SplitAxis, wanted: Ranges) -> list[tuple[int, int]]:
        """For each section, how much of the first input it leaves out at each end.

        Both are whole periods, so each operator finds its strides and padding as in a whole run.
        """
        lengths = axis.lengths
        needs: list[list[tuple[Value, int, int]]] = [[] for _ in range(max(self._sections.values()) + 1)]
        for node, ranges in _needs(axis, wanted).items():
            needs[self._sections[node.output]] += ranges
        needs[0] += [(x, *wanted.get(x, (lengths[x], 0))) for x in self._source.inputs if x in lengths]
        margins = [(LONG**2, LONG**2)]
        for ranges in reversed(needs):
            (head, tail), period = margins[-1], 1
            for value, start, stop in ranges:
                up, down = axis.rates[value].as_integer_ratio()
                head, tail = min(head, start * down // up), min(tail, (lengths[value] - stop) * down // up)
                period = lcm(period, down)
            margins.append((head - head % period, tail - tail % period))
        return margins[:0:-1]


def _needs(axis: SplitAxis, wanted: Ranges) -> dict[Node, list[tuple[Value, int, int]]]:
    """For each node, the range of its output that must be right, and those of its inputs that this takes."""
    # No tensor may be empty, even if nothing of it is wanted.
    needed = {
        x: (min(start, axis.lengths[x] - 1), max(stop, min(start + 1, axis.lengths[x])))
        for x, (start, stop) in wanted.items()
    }
    needs = {}
    for node in reversed(axis.nodes):
        (first, end), reach = needed[node.output], axis.reaches[node]
        needs[node] = [(node.output, first, end)]
        for x in axis.sources[node]:
            stop = reach.piece_stop(end, axis.lengths[x])
            start = reach.piece_start(first, stop)
            needs[node].append((x, start, stop))
            others = needed.get(x, (start, stop))
            needed[x] = (min(start, others[0]), max(stop, others[1]))
    return needs


def _sections(graph: Graph, axes: Sequence[SplitAxis], tile: Sequence[int]) -> dict[Value, int]:
    """The section of each node's output, judged by a tile in the middle."""
    widths = []  # along each axis, what each node and all later ones need
    for axis, size in zip(axes, tile, strict=True):
        start = max(axis.lengths[next(iter(axis.places))] - size, 0) // 2 // axis.period * axis.period
        wanted = {
            x: (axis.scaled(x, start), min(axis.scaled(x, start + size), axis.lengths[x]))
            for x in graph.outputs
            if x in axis.places
        }
        needs = _needs(axis, wanted)
        own = [
            max([Fraction(0), *((stop - start) / axis.rates[n] for n, start, stop in needs.get(node, ()))])
            for node in reversed(graph.nodes)
        ]
        widths.append([*accumulate(own, max, initial=Fraction(0))][::-1])
    sections, section, held = {}, 0, prod(width[0] for width in widths)
    for position, node in enumerate(graph.nodes):
        pixels = prod(width[position] for width in widths)
        if pixels < _WORTH_A_SECTION * held and _is_costly(node, axes):
            section, held = section + 1, pixels
        sections[node.output] = section
    return sections


def _is_costly(node: Node, axes: Sequence[SplitAxis]) -> bool:
    """Whether it sums or enlarges. Other work is best left in the store of the node before it."""
    sums = not node.op.picks and node.op.terms(*(x.shape for x in node.inputs)) != 1
    return sums or any(node in axis.reaches and axis.reaches[node].rate > 1 for axis in axes)

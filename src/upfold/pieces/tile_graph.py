"""Rewrites a graph for tiles, and works out the range of each tensor that a tile takes.

Every operator runs with its own padding, which is right at the picture's edges. At a tile's other edges it
spoils a margin, which the halo absorbs. The halo that is still needed shrinks towards the outputs, so the
nodes form sections, and each section takes only a part of the tensors that earlier ones made.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate
from math import lcm, prod
from typing import NamedTuple

from upfold.ir.graph import Graph, Node
from upfold.ir.names import FreshNames
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.movement import Concat, Embed, Part
from upfold.ir.ops.resize import Piece, Resize, ResizeAxis
from upfold.pieces.axis import LONG, SplitAxis
from upfold.support.types import Shape

# A new section keeps layers from sharing the cache, so it must leave at most this share of the pixels.
_WORTH_A_SECTION = 0.95
# Joining in place saves a few percent of the time, but holds the whole result in memory.
_MOST_JOINED_ELEMENTS = 48 << 20


class Move(NamedTuple):
    """A `Part` or an `Embed`, which gives a tensor the range of another section."""

    tensor: str
    section: int
    axis: int  # which of the split axes


class Offsets(NamedTuple):
    """Tells a resize how much of its input and its output lies before the tile."""

    source: str
    result: str
    axis: int


class Span(NamedTuple):
    """One tile along one axis. An input or output that lacks the axis has None."""

    inputs: list[slice | None]
    settings: dict[Move | Offsets, tuple[int, int]]
    results: list[slice | None]  # what is wanted of the tile's results
    outputs: list[slice | None]  # where that goes


class TileGraph:
    """`graph` takes the model's inputs, and then one for each of `settings`."""

    def __init__(
        self, graph: Graph, shapes: Mapping[str, Shape], axes: Sequence[SplitAxis], tile: Sequence[int]
    ) -> None:
        self._source, self._shapes, self._axes = graph, shapes, axes
        self._sizes = [{name: shapes[name][place] for name, place in axis.places.items()} for axis in axes]
        self._sections = dict.fromkeys(graph.inputs, 0) | _sections(graph, axes, self._sizes, tile)
        self.settings: dict[Move | Offsets, str] = {}
        self._fresh, self._dtypes = FreshNames.for_graph(graph), dict(graph.dtypes)
        self._nodes: list[Node] = []
        self._homes = dict(self._sections)  # the section whose range each tensor has
        self._moved: dict[tuple[str, int], str] = {}
        for node in graph.nodes:
            if self._joins_a_skip(node) and self._elements(node.output, tile) <= _MOST_JOINED_ELEMENTS:
                self._homes[node.output] = min(self._homes[name] for name in node.inputs)
            inputs = tuple(self._within(self._homes[node.output], name) for name in node.inputs)
            op = self._for_pieces(node, node.op) if isinstance(node.op, Resize) else node.op
            self._nodes.append(replace(node, op=op, inputs=inputs))
        inputs = (*graph.inputs, *self.settings.values())
        self.graph = replace(graph, inputs=inputs, nodes=tuple(self._nodes), dtypes=self._dtypes)

    def _joins_a_skip(self, node: Node) -> bool:
        """Such a result is as large as the skip, which is then written into it, not cropped and copied."""
        return (
            isinstance(node.op, Concat)
            and node.output not in self._source.outputs
            and all(name in self._homes and name not in self._source.inputs for name in node.inputs)
        )

    def _elements(self, name: str, tile: Sequence[int]) -> int:
        """Of a tensor in one tile, without the halo."""
        shape = list(self._shapes[name])
        for axis, size in zip(self._axes, tile, strict=True):
            if name in axis.places:
                shape[axis.places[name]] = min(axis.scaled(name, size), shape[axis.places[name]])
        return prod(shape)

    def _within(self, section: int, tensor: str) -> str:
        home = self._homes.get(tensor, section)
        if home == section:
            return tensor
        if (tensor, section) not in self._moved:
            name = tensor
            for index, axis in enumerate(self._axes):
                if tensor in axis.places:
                    bounds = self.settings[Move(tensor, section, index)] = self._fresh("bounds")
                    op = (Part if home < section else Embed)(axis.places[tensor])
                    self._nodes.append(Node(op, (name, bounds), self._fresh(tensor)))
                    name = self._nodes[-1].output
                    self._dtypes[name] = self._source.dtype(tensor)
            self._moved[tensor, section] = name
        return self._moved[tensor, section]

    def _for_pieces(self, node: Node, op: Resize) -> Resize:
        source, axes = self._shapes[node.inputs[0]], list(op.axes)
        for index, axis in enumerate(self._axes):
            if node.output in axis.places and (rate := axis.reach(node).rough_rate):
                offsets = self.settings[Offsets(node.inputs[0], node.output, index)] = self._fresh("offsets")
                place = axis.places[node.output]
                whole = op.sampling(source, place)
                axes[place] = ResizeAxis(
                    rate, piece=Piece(whole, whole.size - int(source[place] * rate), offsets)
                )
        return replace(op, axes=tuple(axes))

    def spans(self, index: int, tile: int) -> list[Span]:
        """The tiles along one of the axes."""
        axis, graph, sizes = self._axes[index], self._source, self._sizes[index]
        outputs = [name for name in graph.outputs if name in sizes]
        length = sizes[next(iter(axis.places))]
        starts = [
            start
            for start in range(0, length, tile)
            if any(axis.scaled(name, start) < sizes[name] for name in outputs)
        ]
        edges = {n: [*(min(axis.scaled(n, start), sizes[n]) for start in starts), sizes[n]] for n in outputs}
        return [
            self._span(index, sizes, {name: (edges[name][i], edges[name][i + 1]) for name in outputs})
            for i in range(len(starts))
        ]

    def _span(self, index: int, sizes: Mapping[str, int], wanted: Mapping[str, tuple[int, int]]) -> Span:
        axis, graph = self._axes[index], self._source
        margins = self._margins(axis, sizes, wanted)

        def held(name: str, section: int | None = None) -> tuple[int, int]:
            head, tail = margins[self._homes[name] if section is None else section]
            return axis.scaled(name, head), sizes[name] - axis.scaled(name, tail)

        def numbers(setting: Move | Offsets) -> tuple[int, int]:
            if isinstance(setting, Offsets):
                return held(setting.source, self._sections[setting.result])[0], held(setting.result)[0]
            start, stop = held(setting.tensor, setting.section)
            return abs(start - held(setting.tensor)[0]), stop - start

        return Span(
            [slice(*held(name)) if name in sizes else None for name in graph.inputs],
            {setting: numbers(setting) for setting in self.settings if setting.axis == index},
            [
                slice(*(n - held(name)[0] for n in wanted[name])) if name in sizes else None
                for name in graph.outputs
            ],
            [slice(*wanted[name]) if name in sizes else None for name in graph.outputs],
        )

    def _margins(
        self, axis: SplitAxis, sizes: Mapping[str, int], wanted: Mapping[str, tuple[int, int]]
    ) -> list[tuple[int, int]]:
        """For each section, how much of the first input it leaves out at each end.

        Both are whole periods, so each operator finds its strides and padding as in a whole run.
        """
        needs: list[list[tuple[str, int, int]]] = [[] for _ in range(max(self._sections.values()) + 1)]
        for node, ranges in _needs(axis, sizes, wanted).items():
            needs[self._sections[node.output]] += ranges
        needs[0] += [(name, sizes[name], 0) for name in self._source.inputs if name in sizes]
        margins = [(LONG**2, LONG**2)]
        for ranges in reversed(needs):
            (head, tail), period = margins[-1], 1
            for name, start, stop in ranges:
                up, down = axis.rates[name].as_integer_ratio()
                head, tail = min(head, start * down // up), min(tail, (sizes[name] - stop) * down // up)
                period = lcm(period, down)
            margins.append((head - head % period, tail - tail % period))
        return margins[:0:-1]


def _needs(
    axis: SplitAxis, sizes: Mapping[str, int], wanted: Mapping[str, tuple[int, int]]
) -> dict[Node, list[tuple[str, int, int]]]:
    """For each node, the range of its output that must be right, and those of its inputs that this takes."""
    # No tensor may be empty, even if nothing of it is wanted.
    needed = {
        name: (min(start, sizes[name] - 1), max(stop, min(start + 1, sizes[name])))
        for name, (start, stop) in wanted.items()
    }
    needs = {}
    for node in reversed(axis.nodes):
        first, end = needed[node.output]
        needs[node] = [(node.output, first, end)]
        for _, name, reach in axis.reads(node):
            stop = reach.piece_stop(end, sizes[name])
            start = reach.piece_start(first, stop)
            needs[node].append((name, start, stop))
            others = needed.get(name, (start, stop))
            needed[name] = (min(start, others[0]), max(stop, others[1]))
    return needs


def _sections(
    graph: Graph, axes: Sequence[SplitAxis], all_sizes: Sequence[Mapping[str, int]], tile: Sequence[int]
) -> dict[str, int]:
    """The section of each node's output, judged by a tile in the middle."""
    widths = []  # along each axis, what each node and all later ones need
    for axis, sizes, size in zip(axes, all_sizes, tile, strict=True):
        start = max(sizes[next(iter(axis.places))] - size, 0) // 2 // axis.period * axis.period
        wanted = {
            name: (axis.scaled(name, start), min(axis.scaled(name, start + size), sizes[name]))
            for name in graph.outputs
            if name in sizes
        }
        needs = _needs(axis, sizes, wanted)
        own = [
            max([Fraction(0), *((stop - start) / axis.rates[n] for n, start, stop in needs.get(node, ()))])
            for node in reversed(graph.nodes)
        ]
        widths.append([*accumulate(own, max)][::-1])
    sections, section, held = {}, 0, prod(width[0] for width in widths)
    for position, node in enumerate(graph.nodes):
        pixels = prod(width[position] for width in widths)
        if isinstance(node.op, Convolution | Resize) and pixels < _WORTH_A_SECTION * held:
            section, held = section + 1, pixels
        sections[node.output] = section
    return sections

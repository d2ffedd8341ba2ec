"""Inputs of known shapes, cut into tiles that can be computed in any order."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from upfold.backends.report import Runnable
from upfold.ir.graph import Graph
from upfold.ir.ops.movement import Pad
from upfold.ir.ops.resize import Resize
from upfold.pieces.axis import SplitAxis
from upfold.pieces.network import Network, Recent
from upfold.pieces.tile_graph import Span, TileGraph
from upfold.runtime.arguments import check_shape, integer, per_axis
from upfold.runtime.arrays import as_array
from upfold.support.errors import Error
from upfold.support.types import Array, Shape

Tile = int | Sequence[int | None] | None
Index = tuple[int, ...]  # a tile's number along each axis that is split
Region = tuple[slice, ...]

_DEFAULT_TILES = (65536, 768, 96)  # by the number of spatial axes


class Tiling:
    """`programs` lets tilings that differ only in their number of tiles share one."""

    def __init__(
        self, network: Network, shapes: tuple[Shape, ...], tile: Tile, programs: Recent[Runnable]
    ) -> None:
        self.network, self.input_shapes, self._programs = network, shapes, programs
        imported = network.imported
        rank = max(len(info.shape) for info in imported.inputs)
        if rank < 3:
            raise Error("the model has no input with spatial axes to cut into tiles")
        tile = _DEFAULT_TILES[rank - 3] if tile is None else tile
        sizes = {
            place: _size(size)
            for place, size in enumerate(per_axis("tile", tile, rank - 2), 2)
            if size is not None
        }
        order = network.array_axes(rank)
        for info, shape in zip(imported.inputs, shapes, strict=True):
            free = [
                order[place] for place in sizes if len(info.shape) == rank and info.shape[order[place]] != 1
            ]
            check_shape(info, shape, free)
        self._graph = graph = network.graph_for(shapes, tiled=True)
        self._shapes = network.infer_shapes(graph, shapes)
        self._axes: list[SplitAxis] = []
        lengths = []
        for place, size in sizes.items():
            inputs = [n for n in graph.inputs if len(self._shapes[n]) == rank and self._shapes[n][place] > 1]
            if inputs:
                self._axes.append(
                    axis := SplitAxis(graph, dict.fromkeys(inputs, place), self._shapes, tiled=True)
                )
                lengths.append(max(size - size % axis.period, axis.period))
        self._rewritten = TileGraph(graph, self._shapes, self._axes, lengths)
        self._spans = [self._rewritten.spans(i, length) for i, length in enumerate(lengths)]
        self.counts = tuple(map(len, self._spans))
        self.output_shapes = [network.array_shape(self._shapes[name]) for name in graph.outputs]
        # The largest tile, for which the program is made.
        largest = tuple(max(range(len(spans)), key=lambda i: _extent(spans[i])) for spans in self._spans)
        self._typical = (
            *(_shape_of(region) for region in self.input_regions(largest)),
            *(bounds.shape for bounds in self._bounds(largest)),
        )
        # A string is hashed only once.
        self._key = repr((_structure(self._rewritten.graph), self._typical))

    def indices(self) -> Iterator[Index]:
        return product(*map(range, self.counts))

    def input_regions(self, index: Index) -> list[Region]:
        """What a tile reads of each input, halo included."""
        return self._regions(self._graph.inputs, [span.inputs for span in self._at(index)])

    def output_regions(self, index: Index) -> list[Region]:
        return self._regions(self._graph.outputs, [span.outputs for span in self._at(index)])

    def prepared(self, pieces: Sequence[Any]) -> list[Array]:
        """A tile's regions of the inputs, as `run` takes them."""
        infos = self.network.imported.inputs
        return [as_array(f"input {i.name!r}", x, i.dtype) for i, x in zip(infos, pieces, strict=True)]

    def run(self, index: Index, arrays: Sequence[Array]) -> list[Array]:
        """From a tile's regions of the inputs to those of the outputs."""
        program = self._programs.get(
            self._key, lambda: self.network.program(self._rewritten.graph, self._typical)
        )
        results = program.run((*arrays, *self._bounds(index)))
        regions = self._regions(self._graph.outputs, [span.results for span in self._at(index)])
        return [np.asarray(result[region]) for result, region in zip(results, regions, strict=True)]

    def _at(self, index: Index) -> list[Span]:
        return [spans[number] for spans, number in zip(self._spans, index, strict=True)]

    def _bounds(self, index: Index) -> list[Array]:
        spans = self._at(index)
        return [
            self.network.bounds(*spans[setting.axis].settings[setting])
            for setting in self._rewritten.settings
        ]

    def _regions(self, names: Sequence[str], ranges: Sequence[Sequence[slice | None]]) -> list[Region]:
        regions = []
        for number, name in enumerate(names):
            region = [slice(0, size) for size in self._shapes[name]]
            for axis, along in zip(self._axes, ranges, strict=True):
                if part := along[number]:
                    region[axis.places[name]] = part
            regions.append(tuple([region[axis] for axis in self.network.graph_axes(len(region))]))
        return regions


def _size(value: object) -> int:
    if (size := integer("tile", value)) < 1:
        raise Error(f"tile must be at least 1, got {size}")
    return size


def _extent(span: Span) -> int:
    return sum(part.stop - part.start for part in span.inputs if part)


def _shape_of(region: Region) -> Shape:
    return tuple(part.stop - part.start for part in region)


def _structure(graph: Graph) -> list[Any]:
    """What may differ between the rewritten graphs of one model."""
    return [
        (node.inputs, node.op if isinstance(node.op, Pad | Resize) else getattr(node.op, "windows", None))
        for node in graph.nodes
    ]

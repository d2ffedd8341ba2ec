"""Inputs of known shapes, cut into tiles that can be computed in any order."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from upfold.backends.report import Runnable
from upfold.ir.values import Value
from upfold.pieces.axis import SplitAxis
from upfold.pieces.network import Network
from upfold.pieces.tile_graph import Span, TileGraph
from upfold.runtime.arguments import check_shape, integer, per_axis
from upfold.runtime.arrays import as_array
from upfold.support.errors import Error
from upfold.support.recent import Recent
from upfold.support.types import Array, Shape

Tile = int | Sequence[int | None] | None
Index = tuple[int, ...]  # a tile's number along each axis that is split
Region = tuple[slice, ...]

_DEFAULT_TILES = (65536, 768, 96)  # by the number of spatial axes; far wider than usual halos


class Tiling:
    """`programs` lets tilings that differ only in their number of tiles share one."""

    def __init__(
        self, network: Network, shapes: tuple[Shape, ...], tile: Tile, programs: Recent[Runnable]
    ) -> None:
        self.network, self._programs = network, programs
        self._graph = graph = network.imported.graph
        ranks = [x.rank for x in graph.inputs]
        if (rank := max(ranks)) < 3:
            raise Error("the model has no input with spatial axes to cut into tiles")
        wanted = per_axis("tile", _DEFAULT_TILES[rank - 3] if tile is None else tile, rank - 2)
        spatial = zip(network.spatial_axes(ranks.index(rank)), wanted, strict=True)
        tile_sizes = {place: _size(size) for place, size in spatial if size is not None}
        for info, shape in zip(network.imported.inputs, shapes, strict=True):
            check_shape(
                info, shape, [p for p in tile_sizes if len(info.shape) == rank and info.shape[p] != 1]
            )
        self._sizes = graph.signature.bind(shapes)
        self._axes: list[SplitAxis] = []
        lengths = []
        for place, size in tile_sizes.items():
            if inputs := [
                x for x, n in zip(graph.inputs, shapes, strict=True) if x.rank == rank and n[place] > 1
            ]:
                self._axes.append(axis := SplitAxis(graph, dict.fromkeys(inputs, place), shapes, tiled=True))
                lengths.append(max(size - size % axis.period, axis.period))
        rewritten = TileGraph(graph, self._sizes, self._axes, lengths)
        self._tile_graph, self._spans = rewritten.graph, list(map(rewritten.spans, self._axes, lengths))
        self.counts = tuple(map(len, self._spans))
        self.output_shapes = list(map(self._shape, graph.outputs))
        # The program is made for the largest tile.
        largest = tuple(max(range(len(spans)), key=lambda i: _extent(spans[i])) for spans in self._spans)
        tile_shapes, parameters = (
            tuple(map(_shape_of, self.input_regions(largest))),
            self._parameters(largest),
        )
        self._tuned_for = self._tile_graph.signature.bind(tile_shapes, parameters)
        self._key = frozenset([(rewritten.key, tile_shapes)])  # which is hashed only once

    def indices(self) -> Iterator[Index]:
        return product(*map(range, self.counts))

    def input_regions(self, index: Index) -> list[Region]:
        """What a tile reads of each input, halo included."""
        return self._regions(self._graph.inputs, [span.inputs for span in self._at(index)])

    def output_regions(self, index: Index) -> list[Region]:
        return self._regions(self._graph.outputs, [span.outputs for span in self._at(index)])[
            : len(self.output_shapes)
        ]

    def prepared(self, pieces: Sequence[Any]) -> list[Array]:
        """A tile's regions of the inputs, as `run` takes them."""
        infos = self.network.imported.inputs
        return [as_array(f"input {i.name!r}", x, i.dtype) for i, x in zip(infos, pieces, strict=True)]

    def run(self, index: Index, arrays: Sequence[Array]) -> tuple[Array, ...]:
        """From a tile's regions of the inputs to those of the outputs."""
        program = self._programs.get_or_make(
            self._key, lambda: self.network.program(self._tile_graph, self._tuned_for)
        )
        results = program.run(tuple(arrays), None, self._parameters(index))
        regions = self._regions(self._graph.outputs, [span.results for span in self._at(index)])
        return tuple([np.asarray(y[at]) for y, at in zip(results, regions, strict=True)])

    def _at(self, index: Index) -> list[Span]:
        return [spans[number] for spans, number in zip(self._spans, index, strict=True)]

    def _parameters(self, index: Index) -> tuple[int, ...]:
        numbers = {dim: n for span in self._at(index) for dim, n in span.parameters.items()}
        return tuple([numbers[dim] for dim in self._tile_graph.signature.parameters])

    def _shape(self, value: Value) -> Shape:
        lengths = {axis.places[value]: axis.lengths[value] for axis in self._axes if value in axis.places}
        return tuple([lengths.get(place, n) for place, n in enumerate(self._sizes.shape(value.shape))])

    def _regions(self, values: Sequence[Value], ranges: Sequence[Sequence[slice | None]]) -> list[Region]:
        regions = []
        for number, value in enumerate(values):
            region = [slice(0, size) for size in self._sizes.shape(value.shape)]
            for axis, along in zip(self._axes, ranges, strict=True):
                if part := along[number]:
                    region[axis.places[value]] = part
            regions.append(tuple(region))
        return regions


def _size(value: object) -> int:
    if (size := integer("tile", value)) < 1:
        raise Error(f"tile must be at least 1, got {size}")
    return size


def _extent(span: Span) -> int:
    return sum(part.stop - part.start for part in span.inputs if part)


def _shape_of(region: Region) -> Shape:
    return tuple(part.stop - part.start for part in region)

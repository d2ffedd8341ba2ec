"""Works out what each push of a stream computes and keeps. That depends on lengths alone."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from math import ceil
from typing import NamedTuple

import numpy as np

from upfold.backends.report import Runnable
from upfold.ir.graph import Graph
from upfold.ir.ops.convolution import Convolution
from upfold.pieces.axis import LONG, SplitAxis, refusing
from upfold.pieces.network import Network, Recent, with_size
from upfold.pieces.stream_graph import Buffer, Reader, StreamGraph
from upfold.support.errors import Error
from upfold.support.lazy import cached_property
from upfold.support.types import Array, Shape

Lengths = tuple[int, ...]  # one for each input that is streamed

_MOST_STEPS = 512
_MOST_PROGRAMS = 4  # each holds its own packed weights


class Position(NamedTuple):
    """Where a stream stands between two pushes."""

    done: dict[str, int]  # how much of each tensor is computed
    kept_from: list[int]  # for each buffer; below 0 lies padding


class Step(NamedTuple):
    settings: tuple[Array, ...]
    received: Lengths  # afterwards, less whole periods, so that a steady stream repeats its steps


class Timeline:
    """How far each tensor has come, once the inputs have come so far."""

    def __init__(self, graph: Graph, axis: SplitAxis) -> None:
        self.graph, self.axis = graph, axis
        self.inputs = [name for name in graph.inputs if name in axis.places]
        self.outputs = [name for name in graph.outputs if name in axis.places]

    def determined(self, received: Lengths) -> dict[str, int]:
        counts = dict(zip(self.inputs, received, strict=True))
        for node in self.axis.nodes:
            counts[node.output] = min([r.determined(counts[name]) for _, name, r in self.axis.reads(node)])
        return counts

    def steady(self, periods: int = 0) -> Lengths:
        """What a stream has received long after its start."""
        return tuple(self.axis.scaled(name, (LONG + periods) * self.axis.period) for name in self.inputs)

    @cached_property
    def latency(self) -> int:
        axis, most = self.axis, Fraction(0)
        for length in range(LONG * axis.period, (LONG + 1) * axis.period):
            counts = self.determined(tuple(axis.scaled(name, length) for name in self.inputs))
            most = max([most, *(length - counts[name] / axis.rates[name] for name in self.outputs)])
        return ceil(most)


class StreamSteps:
    """For chunks of `shapes`, whatever their length. All streams of such chunks share one."""

    def __init__(self, network: Network, timeline: Timeline, shapes: Sequence[Shape]) -> None:
        self._network, self._timeline, self._axis = network, timeline, timeline.axis
        self._rewritten = StreamGraph(timeline.graph, timeline.axis)
        self._shapes = self._cross_sections(shapes)
        self._buffered = {buffer.tensor for buffer in self._rewritten.buffers}
        self._programs: Recent[Runnable] = Recent(_MOST_PROGRAMS)
        self._positions: Recent[Position] = Recent(_MOST_STEPS)
        self._steps: Recent[Step] = Recent(_MOST_STEPS)

    def step(self, received: Lengths, lengths: Lengths, last: bool) -> Step:
        return self._steps.get((received, lengths, last), lambda: self._step(received, lengths, last))

    def first_states(self) -> tuple[Array, ...]:
        starts = self._position((0,) * len(self._timeline.inputs)).kept_from
        return tuple(map(self._padding, self._rewritten.buffers, [-start for start in starts]))

    def program(self, periods: int) -> Runnable:
        """It takes chunks of any length, but is fastest on so many periods."""
        return self._programs.get(periods, lambda: self._make_program(periods))

    def _make_program(self, periods: int) -> Runnable:
        before, after = self._timeline.steady(), self._timeline.steady(periods)
        lengths = tuple(end - start for start, end in zip(before, after, strict=True))
        new, position = dict(zip(self._timeline.inputs, lengths, strict=True)), self._position(before)
        typical = [self._array_shape(name, new.get(name, 0)) for name in self._timeline.graph.inputs]
        for buffer, start in zip(self._rewritten.buffers, position.kept_from, strict=True):
            typical.append(self._array_shape(buffer.tensor, position.done[buffer.tensor] - start))
        typical += [array.shape for array in self.step(before, lengths, False).settings]
        return self._network.program(self._rewritten.graph, typical)

    def _step(self, received: Lengths, lengths: Lengths, last: bool) -> Step:
        total = tuple(map(sum, zip(received, lengths, strict=True)))
        old, new = self._position(received), self._position(total, last)
        settings: dict[str, Array] = {}
        for buffer, origin, kept_from in zip(
            self._rewritten.buffers, old.kept_from, new.kept_from, strict=True
        ):
            end = furthest = new.done[buffer.tensor]
            for reader in buffer.readers:
                start, stop, first_output = self._read(reader, buffer.tensor, old, new)
                if start == stop:
                    start = stop = origin
                settings[reader.bounds] = self._network.bounds(start - origin, stop - start)
                furthest = max(furthest, stop)
                if reader.trim:
                    done, wanted = old.done[reader.node.output], new.done[reader.node.output]
                    settings[reader.trim] = self._network.bounds(done - first_output, wanted - done)
            settings[buffer.bounds] = self._network.bounds(kept_from - origin, end - kept_from)
            if buffer.tail:
                settings[buffer.tail] = self._padding(buffer, furthest - end)
        return Step(tuple([settings[name] for name in self._rewritten.settings]), self._rebased(total, new))

    def _read(self, reader: Reader, tensor: str, old: Position, new: Position) -> tuple[int, int, int]:
        """The range that `reader` is given, and the position of the first output that it makes of that."""
        reach, done, wanted = reader.reach, old.done[reader.node.output], new.done[reader.node.output]
        start = _next_start(reader, tensor, old.done)
        if not reader.pads_itself:
            if done == wanted:
                return start, start, done
            return start, reach.stop(wanted), (start * reach.divisor - reach.first) // reach.step
        if done == wanted:
            return start, start + max(reach.piece_stop(1, LONG), 1), done
        return start, new.done[tensor], start * reach.divisor // reach.step

    def _position(self, received: Lengths, last: bool = False) -> Position:
        return self._positions.get((received, last), lambda: self._position_at(received, last))

    def _position_at(self, received: Lengths, last: bool) -> Position:
        timeline, axis = self._timeline, self._axis
        limits = self._final_lengths(received) if last else timeline.determined(received)
        done = dict.fromkeys(limits, 0) | {name: limits[name] for name in timeline.inputs + timeline.outputs}
        for node in reversed(axis.nodes):
            wanted, own = done[node.output], axis.reach(node)
            if not wanted:
                continue
            convolves = isinstance(node.op, Convolution)
            if convolves and own.divisor > 1 and node.output in self._buffered:
                # The rest of the last stride comes for free now.
                wanted = done[node.output] = min(own.covered(own.stop(wanted)), limits[node.output])
            for _, name, reach in axis.reads(node):
                stop = reach.stop(wanted) if convolves else reach.piece_stop(wanted, limits[name])
                done[name] = max(done[name], min(stop, limits[name]))
        kept_from = [
            min([done[b.tensor], *(_next_start(reader, b.tensor, done) for reader in b.readers)])
            for b in self._rewritten.buffers
        ]
        return Position(done, kept_from)

    def _final_lengths(self, received: Lengths) -> dict[str, int]:
        """Raises where a whole run would."""
        graph, axis = self._timeline.graph, self._axis
        lengths = dict(zip(self._timeline.inputs, received, strict=True))
        shapes = graph.infer_shapes([self._shape(name, lengths.get(name, 0)) for name in graph.inputs])
        actual = SplitAxis(graph, {name: axis.places[name] for name in lengths}, shapes)
        for node in axis.nodes:
            with refusing(node):
                if actual.reach(node) != axis.reach(node):
                    raise Error("the stream was prepared for another length, which is padded differently")
                if len({r.size(shapes[name][axis.places[name]]) for _, name, r in axis.reads(node)}) > 1:
                    raise Error("its inputs end at different lengths")
        return {name: shapes[name][place] for name, place in axis.places.items()}

    def _rebased(self, received: Lengths, position: Position) -> Lengths:
        axis, buffers = self._axis, self._rewritten.buffers
        marks = [*position.done.items(), *zip([b.tensor for b in buffers], position.kept_from, strict=True)]
        # Nothing may come back to its start, where the padding is.
        periods = max(min([(mark - 1) // axis.scaled(name, axis.period) for name, mark in marks]), 0)
        pairs = zip(self._timeline.inputs, received, strict=True)
        return tuple(length - axis.scaled(name, periods * axis.period) for name, length in pairs)

    def _cross_sections(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        """Every tensor's shape, but for its length."""
        graph, places = self._timeline.graph, self._axis.places
        shapes = {name: array.shape for name, array in graph.constants.items()}
        for name, shape in zip(graph.inputs, inputs, strict=True):
            shapes[name] = tuple(shape[axis] for axis in self._network.array_axes(len(shape)))
        for node in graph.nodes:
            given = [with_size(shapes[n], places[n], LONG) if n in places else shapes[n] for n in node.inputs]
            with refusing(node):
                shapes[node.output] = node.op.output_shape(*given)
        return shapes

    def _shape(self, name: str, length: int) -> Shape:
        place = self._axis.places.get(name)
        return self._shapes[name] if place is None else with_size(self._shapes[name], place, length)

    def _array_shape(self, name: str, length: int) -> Shape:
        return self._network.array_shape(self._shape(name, length))

    def _padding(self, buffer: Buffer, length: int) -> Array:
        dtype = self._timeline.graph.dtype(buffer.tensor)
        return np.full(self._array_shape(buffer.tensor, length), buffer.fill, dtype)

    def no_outputs(self) -> tuple[Array, ...]:
        graph = self._timeline.graph
        return tuple(np.empty(self._array_shape(name, 0), graph.dtype(name)) for name in graph.outputs)


def _next_start(reader: Reader, tensor: str, done: Mapping[str, int]) -> int:
    """The first position of `tensor` that `reader` still needs."""
    if reader.pads_itself:
        return reader.reach.piece_start(done[reader.node.output], done[tensor])
    return reader.reach.start(done[reader.node.output])

"""What all streams of a model along one axis share."""

from collections.abc import Sequence

from upfold.ir.graph import Graph
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.ops.movement import Pad
from upfold.pieces.axis import SplitAxis
from upfold.pieces.network import Network, Recent, with_size
from upfold.pieces.stream_steps import StreamSteps, Timeline
from upfold.runtime.explain import describe_shape
from upfold.runtime.signature import TensorInfo
from upfold.support.errors import Error
from upfold.support.types import Shape

_SOME_SIZE = 1536  # for a free axis that is not streamed: the usual strides divide it


class StreamPlan:
    def __init__(self, network: Network, axis: int | None, length: int | None, whole: Sequence[str]) -> None:
        imported, self.network = network.imported, network
        if unknown := set(whole) - {info.name for info in imported.inputs}:
            raise Error(f"whole= takes a list of the model's inputs, got {sorted(unknown)}")
        # For each input, the axis of its array that is streamed.
        self.axes = [None if i.name in whole else _time_axis(network, i, axis) for i in imported.inputs]
        if all(index is None for index in self.axes):
            raise Error("the model has no input with an axis to stream along")
        if length is not None and length < 1:
            raise Error(f"length must be at least 1, got {length}")
        self.length = length
        self.timeline = self._timeline(self.guessed_shapes())
        self._steps: Recent[StreamSteps] = Recent(4)

    def steps(self, shapes: tuple[Shape, ...]) -> StreamSteps:
        """For chunks of these shapes, whatever their length."""

        def make() -> StreamSteps:
            timeline = self.timeline if self.length is None else self._timeline(shapes)
            return StreamSteps(self.network, timeline, shapes)

        return self._steps.get(shapes, make)

    def guessed_shapes(self) -> tuple[Shape, ...]:
        """Stand-ins for the chunks' shapes, until one is pushed."""
        imported, shapes = self.network.imported, []
        for name, info, axis in zip(imported.graph.inputs, imported.inputs, self.axes, strict=True):
            guesses = (1, _channels(imported.graph, name), *[1 if axis is None else _SOME_SIZE] * 3)
            places = zip(info.shape, self.network.graph_axes(len(info.shape)), strict=True)
            shapes.append(tuple(size if isinstance(size, int) else guesses[place] for size, place in places))
        return tuple(shapes)

    def _timeline(self, chunks: tuple[Shape, ...]) -> Timeline:
        network, imported, length = self.network, self.network.imported, self.length
        pairs = list(zip(chunks, self.axes, strict=True))
        if length is not None:
            shapes = tuple(shape if axis is None else with_size(shape, axis, length) for shape, axis in pairs)
        else:
            shapes = network.declared_shapes() or ()
        if imported.graph_for and not shapes:
            raise Error("the model computes with its inputs' sizes, so pass length= to stream()")
        graph = network.graph_for(shapes) if shapes else imported.graph
        places = {
            name: network.graph_axes(len(shape))[axis]
            for name, (shape, axis) in zip(graph.inputs, pairs, strict=True)
            if axis is not None
        }
        split = SplitAxis(graph, places, network.infer_shapes(graph, shapes) if shapes else None)
        for info, name in zip(imported.outputs, graph.outputs, strict=True):
            if name not in split.places:
                raise Error(f"output {info.name!r} does not depend on any input that is streamed")
        return Timeline(graph, split)


def _time_axis(network: Network, info: TensorInfo, axis: int | None) -> int | None:
    """None for an input that has no such axis, as a speaker's embedding has not."""
    shape, rank = info.shape, len(info.shape)
    if axis is not None:
        if not -rank <= axis < rank:
            raise Error(f"input {info.name!r} of shape {describe_shape(shape)} has no axis {axis}")
        return None if shape[axis] == 1 else axis % rank
    # An input of two axes is a batch of waveforms, unless it is one of several and has a fixed width.
    spatial = network.array_axes(rank)[2 if rank > 2 else 1 :]
    free = [index for index in spatial if not isinstance(shape[index], int)]
    may_be_fixed = rank > 2 or len(network.imported.inputs) == 1
    found = free or [index for index in spatial if shape[index] != 1 and may_be_fixed]
    if len(found) > 1:
        raise Error(
            f"input {info.name!r} of shape {describe_shape(shape)} has several spatial axes: "
            "name the one to stream along with axis=, or use map_tiles"
        )
    return found[0] if found else None


def _channels(graph: Graph, name: str) -> int:
    """Those that the first convolution after a tensor takes, if only elementwise nodes lie between them."""
    alike = {name}
    for node in graph.nodes:
        if isinstance(node.op, Convolution) and node.inputs[0] in alike:
            return node.op.in_channels
        if isinstance(node.op, Elementwise | Pad) and alike.intersection(node.inputs):
            alike.add(node.output)
    return 1

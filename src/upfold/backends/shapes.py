"""What both back ends ask of a graph and its shapes."""

from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from dataclasses import replace

from upfold.backends.axes import INTERLEAVED, PLANAR, Order
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.movement import Reshape, UnitAxes
from upfold.support.errors import Error
from upfold.support.types import MAX_RANK, Layout, Op, Shape, to_channels_first


def infer_shapes(graph: Graph, array_shapes: Sequence[Shape], layout: Layout) -> dict[str, Shape]:
    """Every tensor's shape, from those of input arrays in `layout`."""
    for shape in array_shapes:
        if len(shape) > MAX_RANK:
            raise Error(f"an input may have at most {MAX_RANK} axes, got shape {shape}")
    try:
        return graph.infer_shapes([to_channels_first(shape, layout) for shape in array_shapes])
    except Error as error:
        # A layer's errors are about its input already. A model's may be about any tensor.
        if not any(node.labels for node in graph.nodes):
            raise
        listed = " and ".join(map(str, array_shapes))
        raise Error(f"{error}. So the model does not take input of shape {listed}") from None


def with_own_operators(graph: Graph) -> Graph:
    """Gives each convolution node an operator of its own, by which it is known through rewrites."""
    nodes = (replace(n, op=copy(n.op)) if isinstance(n.op, Convolution) else n for n in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


def reshape_order(op: Op) -> Order | None:
    """The order in which an operator that only changes the shape moves nothing. None for any other."""
    if isinstance(op, Reshape) and op.layout == "channels_last":
        return INTERLEAVED
    return PLANAR if isinstance(op, Reshape | UnitAxes) else None


def broadcast_axes(node: Node, shapes: Mapping[str, Shape]) -> Hashable:
    output = shapes[node.output]
    return tuple(
        [shapes[name] == output or tuple(map(int.__eq__, shapes[name], output)) for name in node.inputs]
    )

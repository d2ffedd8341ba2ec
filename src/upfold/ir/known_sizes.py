"""The sizes that a graph fixes whatever its inputs' shapes are."""

from upfold.ir.graph import Graph, Node
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.ops.indexing import ArgMax, Take
from upfold.ir.ops.movement import Concat, Copy, Pad, Reshape, UnitAxes
from upfold.ir.ops.pooling import Pool, Reduce
from upfold.ir.ops.resize import Resize

Sizes = dict[int, int]  # by axis; an axis that is left out may have any size


def known_sizes(graph: Graph) -> dict[str, Sizes]:
    known: dict[str, Sizes] = {name: {} for name in graph.inputs}
    known.update((name, dict(enumerate(array.shape))) for name, array in graph.constants.items())
    for node in graph.nodes:
        known[node.output] = output_sizes(node, [known[name] for name in node.inputs])
    return known


def is_pointwise(op: Convolution) -> bool:
    """Whether each output pixel is made from the input pixel at the same place, and no other."""
    return not op.transposed and not reads_padding(op) and all(w.kernel == w.stride == 1 for w in op.windows)


def reads_padding(op: Convolution) -> bool:
    """Whether some outputs may sum over fewer inputs than others."""
    return op.transposed or any(
        window.kernel > 1 if isinstance(window.padding, str) else any(window.padding) for window in op.windows
    )


def output_sizes(node: Node, inputs: list[Sizes]) -> Sizes:
    first = inputs[0]
    match node.op:
        case Elementwise():
            return first if len(inputs) == 1 else _broadcast(inputs)
        case Convolution() as op:
            return {**(first if first and is_pointwise(op) else {}), 1: op.out_channels}
        case Reduce(_, axes):
            return first | dict.fromkeys(axes, 1)
        case Pool():
            return {axis: size for axis, size in first.items() if axis < 2}
        case Resize(_, axes):
            return {axis: size for axis, size in first.items() if axes[axis] is None}
        case Pad(pads):
            return {axis: size + sum(pads[axis]) for axis, size in first.items()}
        case Concat(axis) if all(axis in sizes for sizes in inputs):
            return first | {axis: sum(sizes[axis] for sizes in inputs)}
        case UnitAxes(sources):
            return {a: 1 if s is None else first[s] for a, s in enumerate(sources) if s is None or s in first}
        case ArgMax(axis):
            return first | {axis: 1}
        case Reshape(shape):
            return dict(enumerate(shape))
        case Copy() | Take():
            return first
    return {}


def _broadcast(inputs: list[Sizes]) -> Sizes:
    result = {axis: 1 for axis in inputs[0] if all(axis in sizes for sizes in inputs)}
    return result | {axis: size for sizes in inputs for axis, size in sizes.items() if size != 1}

"""What every prepared layer does with its input."""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from upfold.arguments import Method, check_target, shape_of
from upfold.arrays import as_float32, check_out, is_ready
from upfold.backends.cpu import Program
from upfold.errors import Error
from upfold.explain import describe_steps
from upfold.expr.activations import Activation, activation_expr
from upfold.graph.graph import Graph, Node
from upfold.ops.base import Array, Layout, Op, Shape, from_channels_first, to_channels_first
from upfold.ops.elementwise import Elementwise

Prepared = tuple[Op, Program]


class Layer:
    """One operator and its activation, for inputs of any batch and spatial size."""

    def __init__(self, activation: Activation, layout: Layout, method: Method, device: str) -> None:
        check_target(layout, method, device)
        self._activation = activation_expr(activation)
        self._layout = layout
        self._method = method
        self._by_rank: dict[int, Prepared] = {}

    def __call__(self, x: ArrayLike, out: Array | None = None) -> Array:
        """The result for `x`: a new array, or `out` filled in."""
        array: Array = x if is_ready(x) else as_float32("the input", x)
        program = self._select(array.shape)[1]
        if out is None:
            return program.run((array,))[0]
        if is_ready(out):
            program.run((array,), out)
        else:
            check_out(out, self.output_shape(array.shape))
            out[...] = program.run((array,))[0]
        return out

    def output_shape(self, shape: Sequence[int]) -> Shape:
        """The result's shape for an input of `shape`, or an `Error`. Nothing is compiled."""
        shape = shape_of("shape", shape)
        op = self._select(shape)[0]
        return from_channels_first(op.output_shape(to_channels_first(shape, self._layout)), self._layout)

    def explain(self, shape: Sequence[int]) -> str:
        """The method, tile and instruction set that would run on an input of `shape`."""
        shape = shape_of("shape", shape)
        return describe_steps(self._select(shape)[1].explain((shape,)), self._layout)

    def _select(self, shape: Shape) -> Prepared:
        """What to run on an input of `shape`."""
        try:
            return self._by_rank[len(shape)]
        except KeyError:
            ranks = " or ".join(map(str, self._by_rank))
            raise Error(
                f"the input must have {ranks} axes (batch, channels and the spatial ones), got shape {shape}"
            ) from None

    def _prepare(self, op: Op) -> Prepared:
        nodes = [Node(op, ("input",), "result")]
        if self._activation is not None:
            nodes.append(Node(Elementwise(self._activation), ("result",), "activated"))
        graph = Graph(("input",), (nodes[-1].output,), tuple(nodes))
        return op, Program(graph, self._layout, self._method)

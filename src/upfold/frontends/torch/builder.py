"""The graph under construction, and what it takes from the nodes around it."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from upfold.support.errors import Unsupported
from upfold.frontends.torch.traced import example, is_plain_float32, is_tensor, traced_shape, traced_value
from upfold.ir.draft import Draft
from upfold.ir.expr.core import Expr, Operand, Scalar
from upfold.ir.graph import Graph
from upfold.ir.names import FreshNames
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.ops.movement import Copy, UnitAxes
from upfold.support.types import Array, DType, Op, Shape

# A traced tensor or number, a literal number, a constant, or the name of a tensor of the graph.
Term = Node | float | Array | str


class Builder(Draft):
    """`weights` are the tensors that may become constants, and `evaluate` gives their values and numbers'.

    Without `evaluate`, constants hold stand-ins: that shows what can be converted, and what it reads.
    """

    def __init__(self, weights: Container[Node], evaluate: Callable[[Node], Any] | None = None) -> None:
        super().__init__(FreshNames(()))
        self._weights, self._evaluate = weights, evaluate
        self._names: dict[Node, str] = {}
        self.shapes: dict[str, Shape] = {}  # at the sizes that were traced
        self.inputs: list[Node] = []  # tensors and numbers that each run reads
        self.built_in: dict[Node, None] = {}  # those whose values the graph holds

    def define(self, node: Node, name: str) -> None:
        if self.shapes[name] != traced_shape(node):
            raise Unsupported("a result of another shape")
        self._names[node] = name

    def tensor(self, node: Any) -> str:
        """The graph's name for a tensor. One that no earlier node has defined becomes an input."""
        if not is_tensor(node) or not is_plain_float32(node):
            raise Unsupported("an input that is not float32 on the CPU")
        return self._named(node, traced_shape(node))

    def constant(self, node: Any) -> Array:
        if not isinstance(node, Node) or node not in self._weights:
            raise Unsupported("weights that are computed from the input, or whose sizes are free")
        self.built_in[node] = None
        if self._evaluate is None:
            return np.broadcast_to(np.float32(1), traced_shape(node))
        return np.asarray(self._evaluate(node))

    def number(self, value: Any) -> float:
        """A setting of an operator. A trace with free sizes passes even a module's own as arguments."""
        if is_tensor(value) or not isinstance(traced := traced_value(value), int | float):
            raise Unsupported("a setting that is not a real number")
        if not isinstance(value, Node):
            return traced
        self.built_in[value] = None
        return traced if self._evaluate is None else float(self._evaluate(value))

    def append(self, op: Op, inputs: Sequence[str], dtype: DType = "float32", name: str | None = None) -> str:
        shape = op.output_shape(*[self.shapes[source] for source in inputs])
        name = super().append(op, inputs, dtype, name)
        self.shapes[name] = shape
        return name

    def elementwise(self, function: Callable[..., Expr], *terms: Term) -> str:
        """Applies `function` to an expression for each term, with NumPy's broadcasting."""
        rank = max(map(self._rank, terms))
        operands: dict[str, Expr] = {}
        arguments: list[Expr] = []
        for term in terms:
            operand = self._operand(term, rank)
            if isinstance(operand, str):
                arguments.append(operands.setdefault(operand, Operand(len(operands))))
            else:
                arguments.append(Scalar(operand))
        if all(name in self.constants for name in operands):
            raise Unsupported("only constant inputs")
        return self.append(Elementwise(function(*arguments)), list(operands))

    def finish(self, outputs: Sequence[Node]) -> Graph:
        unclaimed = {node.output for node in self.nodes}
        results = []
        for name in map(self._names.__getitem__, outputs):
            results.append(name if name in unclaimed else self.append(Copy(), [name]))
            unclaimed.discard(name)
        return self.graph([self._names[node] for node in self.inputs], results)

    def _named(self, node: Node, shape: Shape) -> str:
        if node not in self._names:
            name = self._names[node] = self.fresh(node.name)
            self.shapes[name] = shape
            self.inputs.append(node)
        return self._names[node]

    def _rank(self, term: Term) -> int:
        return len(self.shapes[term]) if isinstance(term, str) else getattr(example(term), "ndim", 0)

    def _operand(self, term: Term, rank: int) -> str | float:
        if isinstance(term, Node):
            if not is_tensor(term):
                term = self._named(term, ())
            elif term in self._weights and _at_most_per_channel(traced_shape(term), rank):
                term = self.constant(term)
            else:
                term = self.tensor(term)
        if isinstance(term, str):
            missing = rank - len(self.shapes[term])
            return (
                self.append(UnitAxes((*[None] * missing, *range(rank - missing))), [term])
                if missing
                else term
            )
        if not isinstance(term, np.ndarray):
            return float(self.number(term))
        if term.size == 1:
            return float(term.item())
        name = self.new_constant("constant", term.astype(np.float32)[(None,) * (rank - term.ndim)])
        self.shapes[name] = self.constants[name].shape
        return name


def _at_most_per_channel(shape: Shape, rank: int) -> bool:
    """Only such a weight can be folded into a convolution. Another is cheaper to read than to watch."""
    return all(size == 1 for axis, size in enumerate(shape, rank - len(shape)) if axis != 1)

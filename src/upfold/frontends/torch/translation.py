"""What the nodes of a trace stand for in the graph, and what the graph takes from the nodes around it."""

import operator
from collections.abc import Callable, Container, Sequence
from functools import reduce
from typing import Any

import numpy as np
from torch.fx import Node

from upfold.frontends.torch import traced
from upfold.frontends.torch.traced import example, is_tensor, traced_shape, traced_value
from upfold.ir.builder import Builder
from upfold.ir.dims import Dim, Size, Sizes, size_formula, symbol
from upfold.ir.graph import Graph
from upfold.ir.ops.base import Permutation, inverse, permute
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.types import Array

# By the name of the SymPy class that a trace writes it with.
_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}


class Translation:
    """`weights` are the tensors that may become constants, and `evaluate` gives their values and numbers'.

    Without `evaluate`, constants hold stand-ins: that shows what can be converted, and what it reads.
    """

    def __init__(self, weights: Container[Node], evaluate: Callable[[Node], Any] | None = None) -> None:
        self.builder, self._weights, self._evaluate = Builder(), weights, evaluate
        self.inputs: list[Node] = []  # tensors and numbers that each run reads
        self.parameters: list[Node] = []  # free sizes that no input shows
        self.built_in: dict[Node, None] = {}  # those whose values the graph holds
        self._values: dict[Node, Value] = {}
        self._dims: dict[Any, Size] = {}  # by the trace's formulas
        self._traced: dict[Dim, int] = {}

    def traced_sizes(self) -> Sizes:
        return Sizes(self._traced)

    def graph(self, outputs: Sequence[Node], orders: Sequence[Permutation]) -> Graph:
        """Its inputs and outputs have their axes in the order of their memory."""
        values = map(self._values.__getitem__, outputs)
        return self.builder.graph(list(map(self.builder.transpose, values, orders)))

    def define(self, node: Node, value: Value) -> None:
        if value.is_known:
            raise Unsupported("only constant inputs")
        # The trace's guards may fix a size that the graph takes for free.
        pairs = list(zip(traced.sizes(node), value.shape, strict=False))
        if value.rank != example(node).ndim or any(type(a) is type(b) and a != b for a, b in pairs):
            raise Unsupported("a result of another shape")
        shape = [size if isinstance(size, int) else dim for size, dim in pairs]
        self._values[node] = value if tuple(shape) == value.shape else self.builder.reshape(value, shape)
        for size, dim in pairs:
            if not isinstance(size, int):
                offset, rest = size.as_coeff_Add()  # SymPy multiplies sums out, so only `rest` is seen again
                self._dims.setdefault(rest, dim - int(offset))

    def tensor(self, node: Any) -> Value:
        """One that no earlier node has defined becomes an input."""
        if not is_tensor(node) or not traced.is_plain_float32(node):
            raise Unsupported("an input that is not float32 on the CPU")
        if node not in self._values:
            order = traced.memory_order(node, example(node))
            shape = [size if isinstance(size, int) else symbol(str(size)) for size in traced.sizes(node)]
            self._traced |= {
                d: n for d, n in zip(shape, traced_shape(node), strict=True) if isinstance(d, Dim)
            }
            self.define(
                node, self.builder.transpose(self._input(node, permute(shape, order)), inverse(order))
            )
        return self._values[node]

    def weight(self, node: Any) -> Array:
        if not isinstance(node, Node) or node not in self._weights:
            raise Unsupported("weights that are computed from the input, or whose sizes are free")
        self.built_in[node] = None
        if self._evaluate is None:
            return np.broadcast_to(np.float32(1), traced_shape(node))
        return np.asarray(self._evaluate(node))

    def setting(self, value: Any) -> float:
        """A trace with free sizes passes even a module's own as arguments."""
        if is_tensor(value) or not isinstance(number := traced_value(value), int | float):
            raise Unsupported("a setting that is not a real number")
        if not isinstance(value, Node):
            return number
        self.built_in[value] = None
        return number if self._evaluate is None else float(self._evaluate(value))

    def term(self, value: Any, rank: int) -> Value | float:
        """An operand of arithmetic whose result has `rank` axes."""
        if not isinstance(value, Node):
            return self.setting(value)
        if not is_tensor(value):
            return self._values.get(value) or self._values.setdefault(value, self._input(value, ()))
        # Only a weight for each channel can be folded. Another is cheaper to read than to watch.
        shape = traced_shape(value)
        per_channel = all(size == 1 for axis, size in enumerate(shape, rank - len(shape)) if axis != 1)
        return constant(self.weight(value)) if per_channel and value in self._weights else self.tensor(value)

    def size(self, number: Any, reader: Node) -> Size:
        """An integer that may depend on free sizes."""
        formula = traced.formula(number)
        if not isinstance(formula, int) and not getattr(formula, "is_integer", False):
            raise Unsupported("an amount that is not a whole number")
        return self._dim(formula, reader)

    def _dim(self, formula: Any, reader: Node) -> Size:
        if isinstance(formula, int) or formula.is_Integer:
            return int(formula)
        if formula in self._dims:
            return self._dims[formula]
        if formula.is_Symbol:
            return self._dims.setdefault(formula, self._parameter(formula, reader))
        if function := _ARITHMETIC.get(type(formula).__name__):
            return reduce(function, [self._dim(argument, reader) for argument in formula.args])
        free = {name: self._dim(name, reader) for name in sorted(formula.free_symbols, key=str)}
        return size_formula(_substituted, formula, *free.items())

    def _parameter(self, name: Any, reader: Node) -> Size:
        for node in reader.graph.find_nodes(op="placeholder"):
            if not is_tensor(node) and traced.formula(node) == name:
                self.parameters.append(node)
                dim = self.builder.parameter(node.name)
                self._traced[dim] = traced_value(node)
                return dim if name.is_nonnegative else size_formula(int, dim)  # an argument may be negative
        raise Unsupported("an amount that depends on a tensor's data")

    def _input(self, node: Node, shape: Sequence[Size]) -> Value:
        self.inputs.append(node)
        return self.builder.input(node.name, "float32", shape)


def _substituted(formula: Any, *values: tuple[Any, int]) -> int:
    return int(formula.subs(values))

"""What the nodes of a trace stand for in the graph, and what the graph takes from the nodes around it."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from upfold.frontends.torch import traced
from upfold.frontends.torch.formulas import plain_size
from upfold.frontends.torch.traced import DTYPES, HALVES, example, is_tensor, traced_shape, traced_value
from upfold.ir.builder import Builder
from upfold.ir.conditions import Branch
from upfold.ir.dims import Dim, Formula, Size, Sizes, size_formula, symbol
from upfold.ir.expr import casts
from upfold.ir.expr.core import Expr
from upfold.ir.expr.functions import nearest_float16
from upfold.ir.graph import Graph
from upfold.ir.ops.base import Permutation, inverse, permute
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.types import Array, DType

Results = Value | Sequence[Value | None]


class Translation:
    """`weights` are the tensors that may become constants, and `evaluate` gives their values and numbers'.

    Without `evaluate`, constants hold stand-ins: that shows what can be converted, and what it reads.
    """

    def __init__(
        self, trace: torch.fx.Graph, weights: Container[Node], evaluate: Callable[[Node], Any] | None = None
    ) -> None:
        self.builder, self._trace, self._weights, self._evaluate = Builder(), trace, weights, evaluate
        self.inputs: list[Node] = []  # tensors and numbers that each run reads
        self.parameters: list[Node] = []  # free sizes that no input shows
        self.built_in: dict[Node, None] = {}  # those whose values the graph holds
        self._values: dict[Node, Value] = {}
        self._stored: dict[Node, Value] = {}
        self._constants: dict[Node, Value] = {}
        self._tuples: dict[Node, Sequence[Value | None]] = {}
        self._outer: dict[Node, Node] = {}  # what the arguments of a decomposition stand for
        self._dims: dict[Any, Size] = {}  # by the trace's formulas
        self._traced: dict[Dim, int] = {}

    def traced_sizes(self) -> Sizes:
        return Sizes(self._traced)

    def graph(self, outputs: Sequence[Node], orders: Sequence[Permutation]) -> Graph:
        """Its inputs and outputs have their axes in the order of their memory."""
        values = [self._as_stored(self._values[node], node) for node in outputs]
        return self.builder.graph(list(map(self.builder.transpose, values, orders)))

    def rounded(self, value: Value, half: torch.dtype) -> Value:
        """To the nearest number of a 16-bit type."""
        nearest = nearest_float16 if half == torch.float16 else _nearest_bfloat16
        return self.builder.map(nearest, value, dtype="float32")

    def enter(self, arguments: Mapping[Node, Node]) -> None:
        """Lets each node of a decomposition's arguments stand for one of the trace."""
        self._outer |= arguments

    def define(self, node: Node, results: Results) -> None:
        if isinstance(results, Value):
            self._values[node] = self._as_traced(results, example(node))
        else:
            pairs = zip(results, example(node), strict=True)
            self._tuples[node] = [
                None if like is None else x and self._as_traced(x, like) for x, like in pairs
            ]

    def item(self, node: Node) -> Value:
        """For a node that picks one of several results."""
        source, index = node.args
        if (value := self._tuples[source][index]) is None:  # type: ignore[index]
            raise Unsupported("positions of equal values, whose order is PyTorch's own")
        return value

    def tensor(self, node: Any, as_input: bool = False) -> Value:
        """One that no earlier node has defined becomes a constant if it is a weight, and else an input.

        `as_input`, it is never a constant, and has the type of its memory, which `define` takes too.
        """
        node = self._outer.get(node, node) if isinstance(node, Node) else node
        if not is_tensor(node) or not traced.is_runnable(example(node)):
            raise Unsupported("an input that is empty, or of another type or device")
        if node in self._weights and not (as_input and traced.is_given(node)):
            return self._constant(node)
        if node not in self._values:
            order = traced.memory_order(node, example(node))
            shape = [size if isinstance(size, int) else symbol(str(size)) for size in traced.sizes(node)]
            self._traced |= {
                d: n for d, n in zip(shape, traced_shape(node), strict=True) if isinstance(d, Dim)
            }
            stored = self._input(node, traced.stored_type(node), permute(shape, order))
            self._stored[node] = self.builder.transpose(stored, inverse(order))
            self.define(node, self._stored[node])
        return self._stored.get(node, self._values[node]) if as_input else self._values[node]

    def declare(self, node: Node, name: str) -> Value:
        """An input whose sizes the trace may have tied to each other, or found to be multiples."""
        b, formulas = self.builder, traced.sizes(node)
        x = b.input(name, traced.stored_type(node), [n if isinstance(n, int) else None for n in formulas])
        self._values[node] = x
        for axis, (formula, size) in enumerate(zip(formulas, x.shape, strict=True)):
            if isinstance(formula, int):
                continue
            offset, rest = formula.as_coeff_Add()
            factor, free = rest.as_coeff_Mul()
            if free.is_Symbol:
                self._dims.setdefault(free, (size - int(offset)) // int(factor))
            message = "axis {} of input {!r} cannot have size {}, where the module would take {}"
            expected = self._dim(formula)
            b.require.equal(size, expected, message, axis, name, size, expected, error=Branch)
        return x

    def condition(self, formula: Any) -> Size:
        """1 where a formula of the sizes is true, and else 0."""
        return self._dim(formula) if formula.free_symbols else int(bool(formula))

    def weight(self, node: Any) -> Array:
        if not (value := self.tensor(node)).is_constant:
            raise Unsupported("weights that are computed from the input, or whose sizes are free")
        return value.array

    def setting(self, value: Any) -> float:
        """A trace with free sizes passes even a module's own as arguments."""
        if is_tensor(value) or not isinstance(number := traced_value(value), int | float):
            raise Unsupported("a setting that is not a real number")
        if not isinstance(value, Node):
            return number
        self.built_in[value := self._in_trace(value)] = None
        return number if self._evaluate is None else float(self._evaluate(value))

    def term(self, value: Any, dtype: DType) -> Value | float:
        """An operand of arithmetic in `dtype`."""
        if is_tensor(value):
            return self.builder.cast(self.tensor(value), dtype)
        if not isinstance(traced_value(value), int | float):
            raise Unsupported("an operand that is not a real number")
        formula = traced.formula(value)
        names = sorted(getattr(formula, "free_symbols", ()), key=str)
        if not names:
            return np.asarray(traced_value(value)).astype(dtype).item()  # type: ignore[no-any-return]
        if all(name.is_integer and name.is_nonnegative for name in names):  # as sizes are
            if isinstance(traced_value(value), int):  # a trace's formula takes any remainder for whole
                return self.builder.cast(constant(self._dim(formula)), dtype)
            number = Formula(_substituted, (float, formula, *[(n, self._dim(n)) for n in names]), False)
            return self.builder.cast(constant(number, "float64"), dtype)
        if (node := self._in_trace(value)) not in self._values:
            self._values[node] = self._input(node, traced.number_type(node), ())
        return self.builder.cast(self._values[node], dtype)

    def size(self, number: Any) -> Size:
        """An integer that may depend on free sizes."""
        formula = traced.formula(traced.held_number(number))
        if not isinstance(formula, int) and not getattr(formula, "is_integer", False):
            raise Unsupported("an amount that is not a whole number")
        return self._dim(formula)

    def _in_trace(self, number: Node) -> Node:
        if (node := self._outer.get(number, number)).graph is not self._trace:
            raise Unsupported("a number that PyTorch works out anew at each call")
        return node

    def _as_traced(self, value: Value, like: torch.Tensor) -> Value:
        # The trace's guards may fix a size that the graph takes for free.
        pairs = list(zip(traced.sizes(like), value.shape, strict=False))
        if value.rank != like.ndim or any(type(a) is type(b) and a != b for a, b in pairs):
            raise Unsupported("a result of another shape")
        if value.dtype == HALVES[torch.bfloat16]:
            value = self.builder.map(_decoded, value, dtype="float32")
        elif value.dtype == "float16":
            value = self.builder.cast(value, "float32")
        if value.dtype != DTYPES[like.dtype]:
            raise Unsupported("a result of another type")
        for size, dim in pairs:
            if not isinstance(size, int):
                offset, rest = size.as_coeff_Add()  # SymPy multiplies sums out, so only `rest` is seen again
                self._dims.setdefault(rest, dim - int(offset))
        shape = tuple([size if isinstance(size, int) else dim for size, dim in pairs])
        return value if shape == value.shape else self.builder.reshape(value, shape)

    def _as_stored(self, value: Value, node: Node) -> Value:
        if (half := traced.half_type(node)) == torch.bfloat16:
            return self.builder.map(lambda x: casts.encoded(x, "bfloat16"), value, dtype=HALVES[half])
        return self.builder.cast(value, "float16") if half else value

    def _constant(self, node: Node) -> Value:
        if node not in self._constants:
            dtype = DTYPES[example(node).dtype]
            # Zero is a valid index, and one a valid variance.
            stand_in = np.broadcast_to(np.array(dtype == "float32", dtype), traced_shape(node))
            self._constants[node] = constant(self._evaluate(node) if self._evaluate else stand_in)
            self.built_in[node] = None
        return self._constants[node]

    def _dim(self, formula: Any) -> Size:
        if isinstance(formula, int) or formula.is_Integer:
            return int(formula)
        if formula in self._dims:
            return self._dims[formula]
        if formula.is_Symbol:
            return self._dims.setdefault(formula, self._parameter(formula))
        if (size := plain_size(formula, self._dim)) is not None:
            return size
        free = {name: self._dim(name) for name in sorted(formula.free_symbols, key=str)}
        # Bitwise functions do not know that they are integers.
        is_truth = formula.is_Boolean or formula.is_Relational
        return size_formula(_substituted, bool if is_truth else int, formula, *free.items())

    def _parameter(self, name: Any) -> Size:
        for node in self._trace.find_nodes(op="placeholder"):
            if not is_tensor(number := traced.held_number(node)) and traced.formula(number) == name:
                self.parameters.append(node)
                dim = self.builder.parameter(str(name))
                self._traced[dim] = traced_value(number)
                return dim if name.is_nonnegative else size_formula(int, dim)  # an argument may be negative
        raise Unsupported("an amount that depends on a tensor's data")

    def _input(self, node: Node, dtype: DType, shape: Sequence[Size]) -> Value:
        self.inputs.append(node)
        return self.builder.input(node.name, dtype, shape)


def _decoded(bits: Expr) -> Expr:
    return casts.decoded(bits, "bfloat16")


def _nearest_bfloat16(x: Expr) -> Expr:
    return _decoded(casts.encoded(x, "bfloat16"))


def _substituted(kind: type, formula: Any, *values: tuple[Any, int]) -> Any:
    return kind(formula.subs(values))

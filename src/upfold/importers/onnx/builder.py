"""The graph under construction, and what is known about each of the file's tensors."""

from collections.abc import Callable, Sequence

import numpy as np

from upfold.errors import Error
from upfold.expr.core import Expr, Operand, Scalar
from upfold.expr.evaluate import evaluate
from upfold.graph.graph import Graph, Node
from upfold.graph.names import FreshNames
from upfold.importers.imported import TensorInfo
from upfold.importers.onnx.source_node import SourceNode, Unsupported
from upfold.ops.base import MAX_RANK, Array, Op, Shape
from upfold.ops.elementwise import Elementwise
from upfold.ops.movement import Copy, UnitAxes


class Blocked(Exception):
    """A tensor is needed that comes from a node which was already refused."""


class Builder:
    """Converters read their attributes before their inputs, so that `Blocked` hides no refusal."""

    def __init__(self, opset: int, names: FreshNames) -> None:
        self.opset = opset
        self.fresh = names
        self.constants: dict[str, Array] = {}  # of any type
        self.static_shapes: dict[str, Shape] = {}  # where the inputs' declared sizes fix them
        self._ranks: dict[str, int] = {}  # of run-time tensors
        self._aliases: dict[str, str] = {}
        self._nodes: list[Node] = []

    def add_input(self, info: TensorInfo) -> None:
        if info.dtype != np.float32:
            raise Unsupported(f"type {info.dtype}")
        self._declare(info.name, len(info.shape))
        sizes = tuple(size for size in info.shape if isinstance(size, int))
        if len(sizes) == len(info.shape):
            self.static_shapes[info.name] = sizes

    def rank(self, name: str) -> int:
        if name in self.constants:
            return self.constants[name].ndim
        if name not in self._ranks:
            raise Blocked
        return self._ranks[name]

    def constant(self, node: SourceNode, index: int, role: str) -> Array:
        name = node.input(index)
        if name not in self.constants:
            self.rank(name)
            raise Unsupported(f"{role} computed at run time")
        return self.constants[name]

    def floats(self, node: SourceNode, index: int, role: str) -> Array:
        return _float32(self.constant(node, index, role))

    def integers(self, node: SourceNode, index: int, role: str) -> list[int] | None:
        """An optional input's values. Before some opset most of these were attributes called `role`."""
        if role in node.attributes:
            return node.integers(role)
        if not node.has_input(index):
            return None
        values = self.constant(node, index, role)
        if values.dtype.kind not in "iu":
            raise Error(f"{role} must be integers, got {values.dtype}")
        return [int(value) for value in values.flat]

    def tensor(self, name: str) -> str:
        """The graph's name for the file's tensor, as the input of a node."""
        if name in self.constants:
            _float32(self.constants[name])
            self.static_shapes[name] = self.constants[name].shape
        _check_rank(self.rank(name))
        return self._aliases.get(name, name)

    def alias(self, output: str, name: str) -> None:
        if name in self.constants:
            self.constants[output] = self.constants[name]
        else:
            self._declare(output, self.rank(name))
            self._aliases[output] = self.tensor(name)

    def emit(self, node: SourceNode, op: Op, inputs: Sequence[str], output: str | None = None) -> str:
        """Adds a step that stands for `node`, and by default gives its output."""
        return self._append(op, inputs, output or node.output, node.label)

    def emit_elementwise(
        self,
        node: SourceNode,
        inputs: Sequence[str],
        function: Callable[..., Expr],
        output: str | None = None,
    ) -> None:
        """Applies `function` to an expression for each input, with NumPy's broadcasting."""
        output = output or node.output
        rank = max(map(self.rank, inputs))
        if all(name in self.constants for name in inputs):
            expr = function(*map(Operand, range(len(inputs))))
            self.constants[output] = evaluate(expr, [_float32(self.constants[name]) for name in inputs])
            return
        operands: dict[str, Expr] = {}
        arguments: list[Expr] = []
        for name in inputs:
            if name in self.constants and self.constants[name].size == 1:
                arguments.append(Scalar(_float32(self.constants[name]).item()))
            else:
                arguments.append(operands.setdefault(self._raised(node, name, rank), Operand(len(operands))))
        self.emit(node, Elementwise(function(*arguments)), list(operands), output)

    def new_constant(self, hint: str, values: Array) -> str:
        name = self.fresh(hint)
        self.constants[name] = values
        return name

    def finish(self, inputs: list[str], outputs: list[str]) -> Graph:
        unclaimed = {node.output for node in self._nodes}
        results = []
        for output in outputs:
            name = self.tensor(output)
            results.append(
                name if name in unclaimed else self._append(Copy(), [name], self.fresh(name), output)
            )
            unclaimed.discard(name)
        constants = {n: self.constants[n] for node in self._nodes for n in node.inputs if n in self.constants}
        return Graph(tuple(inputs), tuple(results), tuple(self._nodes), constants)

    def _append(self, op: Op, inputs: Sequence[str], output: str, label: str) -> str:
        names = tuple([self.tensor(name) for name in inputs])
        self._declare(output, len(op.sources) if isinstance(op, UnitAxes) else self.rank(names[0]))
        if all(name in self.static_shapes for name in names):
            self.static_shapes[output] = op.output_shape(*[self.static_shapes[name] for name in names])
        self._nodes.append(Node(op, names, output, (label,)))
        return output

    def _raised(self, node: SourceNode, name: str, rank: int) -> str:
        """`name` with leading axes of size 1 up to `rank`."""
        missing = rank - self.rank(name)
        if not missing:
            return self.tensor(name)
        if name in self.constants:
            return self.new_constant(name, self.constants[name][(None,) * missing])
        return self.emit(
            node, UnitAxes((*[None] * missing, *range(rank - missing))), [name], self.fresh(name)
        )

    def _declare(self, name: str, rank: int) -> None:
        _check_rank(rank)
        self._ranks[name] = rank


def _check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise Unsupported(f"more than {MAX_RANK} axes")


def _float32(values: Array) -> Array:
    if values.dtype != np.float32:
        raise Unsupported(f"type {values.dtype}")
    return values

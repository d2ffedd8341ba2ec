"""A graph under construction."""

from collections.abc import Sequence

from upfold.ir.graph import Graph, Node
from upfold.ir.names import FreshNames
from upfold.support.types import Array, DType, Op


class Draft:
    def __init__(self, fresh: FreshNames) -> None:
        self.fresh = fresh
        self.labels: tuple[str, ...] = ()  # given to the nodes that are added next
        self.nodes: list[Node] = []
        self.constants: dict[str, Array] = {}
        self.dtypes: dict[str, DType] = {}  # whoever declares an input enters its type here

    def append(self, op: Op, inputs: Sequence[str], dtype: DType = "float32", name: str | None = None) -> str:
        """Adds a node, and returns its output's name."""
        name = name or self.fresh(inputs[0].partition("#")[0])
        self.nodes.append(Node(op, tuple(inputs), name, self.labels))
        if dtype != "float32":
            self.dtypes[name] = dtype
        return name

    def new_constant(self, hint: str, values: Array) -> str:
        name = self.fresh(hint)
        self.constants[name] = values
        return name

    def graph(self, inputs: Sequence[str], outputs: Sequence[str]) -> Graph:
        constants = {n: self.constants[n] for node in self.nodes for n in node.inputs if n in self.constants}
        return Graph(tuple(inputs), tuple(outputs), tuple(self.nodes), constants, dict(self.dtypes))

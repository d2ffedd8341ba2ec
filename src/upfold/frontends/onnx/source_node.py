"""A node of the file, with checked access to its attributes."""

from collections.abc import Collection
from typing import Any, TypeVar

from upfold.frontends.onnx.file import STANDARD_DOMAINS, WITH_BODIES, subgraphs
from upfold.frontends.onnx.schema import AttributeProto, GraphProto, NodeProto, TensorProto
from upfold.frontends.refusals import Malformed
from upfold.support.errors import Unsupported
from upfold.support.limits import MOST_NODES, check_limit

CONVOLUTIONS = ("Conv", "ConvTranspose", "ConvInteger", "QLinearConv")

Text = TypeVar("Text", bound=str)
_FIELDS: dict[int, str] = {
    AttributeProto.FLOAT: "f",
    AttributeProto.FLOATS: "floats",
    AttributeProto.GRAPH: "g",
    AttributeProto.INT: "i",
    AttributeProto.INTS: "ints",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
}
_NO_VALUES = ("name", "type", "doc_string")


class SourceNode:
    """Fields are read once, because each access to a protobuf builds a new object.

    `inputs` end with the outer tensors that the node's subgraphs read.
    """

    __slots__ = ("attributes", "inputs", "op_type", "outputs", "proto")

    def __init__(self, proto: NodeProto) -> None:
        self.proto = proto
        kind, domain, listed = proto.op_type, proto.domain, proto.attribute[:]
        self.op_type = str(kind) if domain in STANDARD_DOMAINS else f"{domain}.{kind}"
        self.inputs: list[str] = proto.input[:]
        self.outputs: list[str] = proto.output[:]
        self.attributes: dict[str, AttributeProto] = {a.name: a for a in listed}
        if len(self.attributes) < len(listed):
            raise Malformed(f"node {self.label!r} has two attributes of one name")
        if self.op_type in WITH_BODIES or self.op_type != kind:
            self.inputs += [name for graph in subgraphs(proto) for name in captured(graph)]

    @property
    def output(self) -> str:
        return self.outputs[0]

    @property
    def label(self) -> str:
        return str(self.proto.name or f"{self.op_type} {next(iter(self.outputs), '')}")

    def has_input(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] != ""

    def input(self, index: int) -> str:
        if not self.has_input(index):
            raise Malformed(f"input {index} is missing")
        return self.inputs[index]

    def integer(self, name: str, default: int | None = None) -> int:
        """The attribute's value. Without a default, it must be there."""
        if name not in self.attributes and default is not None:
            return default
        return self._attribute(name, AttributeProto.INT).i

    def number(self, name: str, default: float) -> float:
        return self._attribute(name, AttributeProto.FLOAT).f if name in self.attributes else default

    def numbers(self, name: str) -> list[float]:
        return list(self._attribute(name, AttributeProto.FLOATS).floats)

    def integers(self, name: str, default: list[int] | None = None) -> list[int]:
        """The attribute's values, which must be as many as the default's."""
        if name not in self.attributes and default is not None:
            return default
        values: list[int] = self._attribute(name, AttributeProto.INTS).ints[:]
        if default is not None and len(values) != len(default):
            raise Malformed(f"{name} must have {len(default)} values, got {values}")
        return values

    def tensor(self, name: str) -> TensorProto:
        return self._attribute(name, AttributeProto.TENSOR).t

    def sparse_tensor(self, name: str) -> Any:
        return self._attribute(name, AttributeProto.SPARSE_TENSOR).sparse_tensor

    def graph(self, name: str) -> GraphProto:
        return self._attribute(name, AttributeProto.GRAPH).g

    def flag(self, name: str, default: bool = False) -> bool:
        """Runtimes disagree on other values than 0 and 1."""
        if (value := self.integer(name, int(default))) not in (0, 1):
            raise Unsupported(f"{name}={value}")
        return bool(value)

    def text(self, name: str) -> str:
        return self._attribute(name, AttributeProto.STRING).s.decode(errors="replace")

    def choice(self, name: str, default: Text, supported: Collection[Text]) -> Text:
        if name not in self.attributes:
            return default
        text = self.text(name) or default
        for option in supported:
            if option == text:
                return option
        raise Unsupported(f"{name}={text!r}")

    def require(self, name: str, supported: int) -> None:
        """Refuses any other value of an attribute whose default is `supported`."""
        if (value := self.integer(name, supported)) != supported:
            raise Unsupported(f"{name}={value}")

    def _attribute(self, name: str, kind: AttributeProto.AttributeType) -> AttributeProto:
        attribute = self.attributes.get(name)
        if attribute is None or attribute.type != kind:
            raise Malformed(f"it needs an attribute {name} of type {AttributeProto.AttributeType.Name(kind)}")
        # An attribute of another type, or a function's parameter, would read as zero.
        field = _FIELDS[kind]
        if not getattr(attribute, field) and not {field, *_NO_VALUES} >= {
            held.name for held, _ in attribute.ListFields()
        }:
            raise Malformed(f"its attribute {name} does not hold what its type says")
        return attribute


def captured(graph: GraphProto) -> list[str]:
    """The tensors that a subgraph reads of the graphs around it."""
    check_limit("nodes in a subgraph", len(graph.node), MOST_NODES)
    nodes = [SourceNode(proto) for proto in graph.node]
    given = (*graph.input, *graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
    own = {value.name for value in given} | {name for node in nodes for name in node.outputs}
    read = [*(name for node in nodes for name in node.inputs), *(value.name for value in graph.output)]
    return [name for name in dict.fromkeys(read) if name and name not in own]

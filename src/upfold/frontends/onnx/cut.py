"""The part of an ONNX graph that lies between the inputs and outputs wanted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from upfold.frontends import cut
from upfold.frontends.onnx.schema import AttributeProto, GraphProto, NodeProto, TensorProto
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.refusals import Malformed
from upfold.support.lazy import cached_property
from upfold.support.limits import MOST_CONNECTIONS, check_limit

# How the names of such operators start.
_CHANGING_RANK = (
    *("Expand", "Flatten", "Gather", "Gemm", "MatMul", "Reduce"),
    *("Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"),
)


@dataclass(frozen=True)
class Cut(cut.Cut[SourceNode]):
    initializers: list[TensorProto]

    def fresh_names(self) -> Iterator[str]:
        taken = {*self.used, *self.inputs, *(name for node in self.nodes for name in node.outputs)}
        return (name for number in count() if (name := f"upfold's {number}") not in taken)

    @cached_property
    def ranks_from_use(self) -> dict[str, int]:
        """The rank of the first convolution or pool that each tensor reaches with its rank unchanged."""
        weight_ranks = {tensor.name: len(tensor.dims) for tensor in self.initializers}
        first: dict[str, tuple[int, int]] = {}  # that node's place, and the rank
        for place, node in reversed(list(enumerate(self.nodes))):
            if node.op_type.startswith(_CHANGING_RANK):
                continue
            if "kernel_shape" in node.attributes:
                found = place, len(node.attributes["kernel_shape"].ints) + 2
            elif node.op_type.startswith("Conv") and node.has_input(1) and node.inputs[1] in weight_ranks:
                found = place, weight_ranks[node.inputs[1]]
            elif later := [first[name] for name in node.outputs if name in first]:
                found = min(later)
            else:
                continue
            first |= {name: min(found, first.get(name, found)) for name in node.inputs if name}
        return {name: rank for name, (_, rank) in first.items()}


def cut_graph(
    graph: GraphProto, inputs: Sequence[str] | None, outputs: Sequence[str] | None, outer: Sequence[str] = ()
) -> Cut:
    """`outer` names the tensors that a subgraph reads of the graphs around it. They count as inputs."""
    listed = (graph.input, graph.output, graph.initializer, graph.sparse_initializer, graph.value_info)
    check_limit("tensors", sum(map(len, listed)), MOST_CONNECTIONS)
    initializers: dict[str, TensorProto] = {}
    for tensor in graph.initializer:
        # Some exporters write a shared weight twice.
        if (first := initializers.setdefault(tensor.name, tensor)) is not tensor and first != tensor:
            raise Malformed(f"the model defines tensor {tensor.name!r} twice")
    _check_names([tensor.values.name for tensor in graph.sparse_initializer])
    sparse = [NodeProto(op_type="Constant", output=[it.values.name]) for it in graph.sparse_initializer]
    for node, values in zip(sparse, graph.sparse_initializer, strict=True):
        node.attribute.add(name="sparse_value", type=AttributeProto.SPARSE_TENSOR, sparse_tensor=values)
    # Old files list their weights among the inputs as well.
    weights = {*initializers, *(node.output[0] for node in sparse)}
    file_inputs = [value.name for value in graph.input if value.name not in weights]
    ends = ([*file_inputs, *outer], [value.name for value in graph.output])
    part = cut.cut_nodes(list(map(SourceNode, (*sparse, *graph.node))), initializers, ends, inputs, outputs)
    _check_names([*part.inputs, *part.used, *(name for node in part.nodes for name in node.outputs if name)])
    needed = part.used.difference(part.inputs)
    read = [tensor for name, tensor in initializers.items() if name in needed]
    return Cut(part.inputs, part.outputs, part.nodes, part.used, read)


def _check_names(names: Sequence[object]) -> None:
    for name in names:
        if not name or not isinstance(name, str):  # protobuf gives bytes for what it cannot decode
            raise Malformed(f"a tensor's name must be text in UTF-8, and not empty, got {name!r}")

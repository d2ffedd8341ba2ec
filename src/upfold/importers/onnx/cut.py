"""The part of an ONNX graph that lies between the inputs and outputs wanted."""

from collections.abc import Sequence
from dataclasses import dataclass

from upfold.importers import cut
from upfold.importers.onnx.schema import GraphProto, TensorProto
from upfold.importers.onnx.source_node import SourceNode


@dataclass(frozen=True)
class Cut(cut.Cut[SourceNode]):
    initializers: list[TensorProto]


def cut_graph(graph: GraphProto, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> Cut:
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    # Old files list their weights among the inputs as well.
    file_inputs = [value.name for value in graph.input if value.name not in initializers]
    ends = (file_inputs, [value.name for value in graph.output])
    part = cut.cut_nodes([SourceNode(proto) for proto in graph.node], initializers, ends, inputs, outputs)
    read = [t for name, t in initializers.items() if name in part.used and name not in part.inputs]
    return Cut(part.inputs, part.outputs, part.nodes, part.used, read)

"""Nodes that draw random numbers. Each session of ONNX Runtime's starts their sequences anew."""

from upfold.frontends.onnx.cut import Cut
from upfold.frontends.onnx.file import ModelFile, with_inner_nodes
from upfold.frontends.onnx.schema import NodeProto

_DRAWING = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def random_nodes(file: ModelFile, cut: Cut) -> list[NodeProto]:
    """With those of subgraphs and functions. A Dropout counts if it can be told to train."""
    nodes = [*(node.proto for node in cut.nodes), *(n for body in file.model.functions for n in body.node)]
    return [
        node
        for node in with_inner_nodes(nodes)
        if node.op_type in _DRAWING or (node.op_type == "Dropout" and any(node.input[2:]) and is_seeded(node))
    ]


def is_seeded(node: NodeProto) -> bool:
    return any(attribute.name == "seed" for attribute in node.attribute)


def seeding_places(file: ModelFile) -> dict[str, int]:
    """For each random node's output, the node's number: ONNX Runtime adds that to the process's seed."""
    numbered = enumerate(node for node in file.model.graph.node if node.op_type != "Constant")
    return {name: number for number, node in numbered if node.op_type in _DRAWING for name in node.output}

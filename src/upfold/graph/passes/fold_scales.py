"""Fold constant scales and shifts, batch normalization among them, into a neighbouring convolution."""

from dataclasses import replace

import numpy as np

from upfold.expr.affine import multiply_add
from upfold.expr.core import Expr, Operand, Scalar
from upfold.graph.affine_chains import Chain, affine_chains
from upfold.graph.graph import Graph, Node, joined_labels
from upfold.graph.names import FreshNames
from upfold.graph.reweight import scale_inputs, scale_outputs
from upfold.ops.base import Array
from upfold.ops.convolution import Convolution
from upfold.ops.elementwise import Elementwise


def fold_scales(graph: Graph) -> Graph:
    """A chain goes into the convolution before it, else into the one after it, else into a single node."""
    uses = graph.use_counts()
    chains = affine_chains(graph)
    constants = dict(graph.constants)
    fresh = FreshNames.for_graph(graph)
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        if chain := chains.get(node.output):
            producer = nodes.get(chain.source) if uses[chain.source] == 1 else None
            if producer and (folded := _into_producer(producer, chain, node.output)):
                node = folded
                del chains[node.output]
            elif chain.rank and chain.affine.keeps_precision():  # numbers are left to `simplify`
                node = _single_node(chain, node.output, constants, fresh)
        elif (chain := chains.get(node.inputs[0])) and uses[node.inputs[0]] == 1:
            node = _into_reader(chain, node) or node
        nodes[node.output] = node
    return replace(graph, nodes=tuple(nodes.values()), constants=constants)


def _into_producer(producer: Node, chain: Chain, output: str) -> Node | None:
    op = scale_outputs(producer.op, chain.affine) if isinstance(producer.op, Convolution) else None
    return Node(op, producer.inputs, output, joined_labels(producer.labels, chain.labels)) if op else None


def _into_reader(chain: Chain, reader: Node) -> Node | None:
    if not isinstance(reader.op, Convolution):
        return None
    if any(np.shape(term) not in ((), (reader.op.in_channels,)) for term in chain.affine):
        return None  # a faulty model, which shape inference will report
    op = scale_inputs(reader.op, chain.affine)
    return Node(op, (chain.source,), reader.output, reader.labels + chain.labels) if op else None


def _single_node(chain: Chain, output: str, constants: dict[str, Array], fresh: FreshNames) -> Node:
    inputs = [chain.source]
    terms: list[Expr | None] = []
    for term, neutral in zip(chain.affine, (1, 0), strict=True):
        if isinstance(term, np.ndarray) and (term != neutral).any():
            terms.append(Operand(len(inputs)))
            inputs.append(fresh(output))
            constants[inputs[-1]] = term.astype(np.float32).reshape(1, -1, *[1] * (chain.rank - 2))
        else:
            terms.append(None if np.all(term == neutral) else Scalar(float(term)))
    return Node(Elementwise(multiply_add(Operand(0), *terms)), tuple(inputs), output, chain.labels)

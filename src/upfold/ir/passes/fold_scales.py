"""Fold constant scales and shifts, batch normalization among them, into a neighbouring convolution.

What no convolution takes is computed step by step, as the file has it.
"""

from dataclasses import replace

import numpy as np

from upfold.ir.affine_chains import affine_chains
from upfold.ir.graph import Graph, Node, joined_labels
from upfold.ir.ops.convolution import Convolution
from upfold.ir.reweight import scale_inputs, scale_outputs


def fold_into_producers(graph: Graph) -> Graph:
    uses, chains = graph.use_counts(), affine_chains(graph, shifts=True)
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        chain = chains.get(node.output)
        producer = nodes.get(chain.source) if chain and uses[chain.source] == 1 else None
        if chain and producer and isinstance(producer.op, Convolution):
            op = scale_outputs(producer.op, chain.affine)
            if op:
                node = Node(op, producer.inputs, node.output, joined_labels(producer.labels, chain.labels))
        nodes[node.output] = node
    return replace(graph, nodes=tuple(nodes.values()))


def fold_into_readers(graph: Graph) -> Graph:
    """Scales only. A shift may cancel most of its input, and in the bias it would do so too late."""
    uses, chains = graph.use_counts(), affine_chains(graph, shifts=False)
    nodes = []
    for node in graph.nodes:
        chain = chains.get(node.inputs[0]) if uses[node.inputs[0]] == 1 else None
        if chain and isinstance(node.op, Convolution):
            scale = chain.affine.scale
            # Otherwise it is a faulty model, which shape inference will report.
            if np.shape(scale) in ((), (node.op.in_channels,)) and (op := scale_inputs(node.op, scale)):
                node = Node(op, (chain.source,), node.output, node.labels + chain.labels)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))

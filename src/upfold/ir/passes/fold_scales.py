"""Fold constant scales and shifts, batch normalization among them, into a neighbouring convolution.

What no convolution takes is computed step by step, as the file has it.
"""

from upfold.ir.graph import Graph, Node
from upfold.ir.passes.affine_chains import affine_chains
from upfold.ir.passes.base import Rewriter, filter_of, graph_pass
from upfold.ir.passes.reweight import scale_inputs, scale_outputs
from upfold.ir.values import Value


@graph_pass()
def fold_into_producers(graph: Graph) -> Graph:
    b, chains = Rewriter(graph), affine_chains(graph, shifts=True)

    def rule(node: Node) -> Value | None:
        chain = chains.get(node.outputs[0])
        producer = chain and b.feeder(chain.source)
        if (
            chain
            and producer
            and (conv := filter_of(producer))
            and (folded := scale_outputs(conv, chain.affine))
        ):
            b.labels = chain.labels
            b.merge_labels(producer.labels)
            return b.conv(producer.inputs[0], folded)
        return None

    return b.run(rule)


@graph_pass()
def fold_into_readers(graph: Graph) -> Graph:
    """Scales only. A shift may cancel most of its input, and in the bias it would do so too late."""
    b, chains = Rewriter(graph), affine_chains(graph, shifts=False)

    def rule(node: Node) -> Value | None:
        chain = chains.get(node.inputs[0]) if b.uses[node.inputs[0]] == 1 else None
        if chain and (conv := filter_of(node)) and (folded := scale_inputs(conv, chain.affine.scale)):
            b.labels += chain.labels
            return b.conv(chain.source, folded)
        return None

    return b.run(rule)

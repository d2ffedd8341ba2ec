"""Add a mask to attention's scores in their own shape, so that no reshape parts them from their softmax.

Windowed transformers split the scores' batch into pictures and windows, add each window's mask, and join it
again. Here the much smaller mask is repeated for each picture instead.
"""

from upfold.ir.graph import Graph, Node
from upfold.ir.ops.dot import Dot
from upfold.ir.ops.map import Map
from upfold.ir.ops.view import Broadcast, Reshape
from upfold.ir.passes.base import Rewriter, graph_pass
from upfold.ir.values import Value

_KEPT = 3  # the heads, queries and keys


@graph_pass()
def hoist_masks(graph: Graph) -> Graph:
    b = Rewriter(graph)

    def scores_in(x: Value) -> Value | None:
        """What `x` regroups the batch of, if maps make that of a product."""
        match b.producer(x):
            case Node(Reshape(), (scores,)) if (
                min(x.rank, scores.rank) > _KEPT and x.shape[-_KEPT:] == scores.shape[-_KEPT:]
            ):
                node = b.producer(scores)
                while node and isinstance(node.op, Map):
                    node = b.producer(node.inputs[0])
                return scores if node and isinstance(node.op, Dot) else None
        return None

    def regrouped(mask: Value, y: Value, scores: Value) -> Value:
        own = mask.shape[-_KEPT:]
        if set(mask.shape[:-_KEPT]) == {1}:
            return b.raise_rank(b.reshape(mask, own), scores.rank)
        if mask.shape != (shape := y.shape[:-_KEPT] + own):
            # Not folded: as a constant, each layer's would take memory of its own.
            b.keep(Node(Broadcast(shape), (mask,), (mask := Value(mask.dtype, shape),), b.labels))
        return b.reshape(mask, scores.shape[:-_KEPT] + own)

    def rule(node: Node) -> Value | None:
        x, y = node.inputs[0], node.output
        if not (isinstance(node.op, Map | Reshape) and (scores := scores_in(x))):
            return None
        if isinstance(node.op, Reshape):
            # With free sizes, the batch may come back in another spelling.
            return (
                scores
                if y.shape[1:] == scores.shape[1:] and all(isinstance(n, int) and n for n in y.shape[1:])
                else None
            )
        if x.shape != y.shape:
            return None
        masks = (regrouped(mask, y, scores) for mask in node.inputs[1:])
        return b.reshape(b.add(node.op, scores, *masks, dtype=y.dtype), y.shape)

    return b.run(rule)

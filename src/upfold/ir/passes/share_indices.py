"""Work out each tensor of indices once, and take coordinates from where they were before they were stacked.

PyTorch exports `x[..., 0] = y` and `x[mask]` as a dozen nodes that build indices, anew for each use. They are
quick to run, but every step is planned for each new size.
"""

from collections.abc import Hashable
from functools import partial

from upfold.ir.expr.core import Spellings
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.concat import Concat
from upfold.ir.ops.map import Map
from upfold.ir.ops.view import Slice, Transpose
from upfold.ir.passes.base import Rewriter, graph_pass
from upfold.ir.values import Value

_MOST_COMPARED = 8  # elements of a known value; larger ones count as equal only to themselves


@graph_pass()
def share_indices(graph: Graph) -> Graph:
    if not any(node.output.dtype == "int64" for node in graph.nodes):
        return graph
    b = Rewriter(graph)
    return Rewriter(b.run(partial(_stacked_part, b))).run(partial(_repeated, {}, Spellings()))


def _repeated(first: dict[Hashable, Value], spelled: Spellings, node: Node) -> Value | None:
    if node.output.dtype != "int64":
        return None
    op = spelled(node.op.expr) if isinstance(node.op, Map) else node.op
    earlier = first.setdefault((op, *map(_identity, node.inputs)), node.output)
    return None if earlier is node.output else earlier


def _stacked_part(b: Rewriter, node: Node) -> Value | None:
    """The input of a concatenation that a slice takes back out, perhaps after a transpose."""
    if not isinstance(op := node.op, Slice) or node.output.dtype != "int64" or op.step != 1:
        return None
    stack, order = b.producer(node.inputs[0]), tuple(range(node.output.rank))
    if stack and isinstance(stack.op, Transpose):
        order, stack = stack.op.order, b.producer(stack.inputs[0])
    if not stack or stack.op != Concat(axis := order[op.axis]):
        return None
    start = op.start
    for part in stack.inputs:
        if start == 0 and tuple(part.shape[a] for a in order) == node.output.shape:
            return b.transpose(part, order)
        start -= part.shape[axis]
    return None


def _identity(x: Value) -> Hashable:
    if not x.is_known or x.array.size > _MOST_COMPARED:
        return x
    return x.dtype, x.shape, x.array.tobytes() if x.is_constant else tuple(x.array.flat)

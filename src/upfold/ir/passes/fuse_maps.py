"""Fuse connected elementwise nodes, so that the tensors between them are never stored."""

from collections import defaultdict
from dataclasses import dataclass, replace

from upfold.ir.expr.casts import as_stored
from upfold.ir.expr.core import Apply, Expr, Operand, nodes, substitute
from upfold.ir.graph import Graph, Node, needed_nodes
from upfold.ir.ops.conv import Conv
from upfold.ir.ops.map import Map
from upfold.ir.ops.view import Broadcast
from upfold.ir.passes.base import graph_pass, substituted
from upfold.ir.quantization import settled
from upfold.ir.values import Value

# Each input takes a pointer and a stream in the cache, and the expression is inlined for every register of
# a tile. Neither bound is finely tuned: they leave room for two costly activations and a few residuals.
MAX_INPUTS = 6
MAX_PRIMITIVES = 96


@dataclass(eq=False)
class _Group:
    members: list[tuple[Node, Expr]]  # readers first; only the first one's result is read from outside
    inputs: set[Value]
    primitives: int


@graph_pass()
def fuse_maps(graph: Graph) -> Graph:
    """Walks backwards. A node joins a group that holds all its readers, so no work is done twice."""
    # None stands for any reader that is not elementwise, the caller included.
    readers: defaultdict[Value, set[_Group | None]] = defaultdict(set, {y: {None} for y in graph.outputs})
    steps: list[Node | _Group] = []
    sums = {node.output for node in graph.nodes if isinstance(node.op, Conv) and node.output.is_integer}
    for node in reversed(_without_broadcasts(graph)):
        group = None
        if isinstance(node.op, Map):
            primitives = sum(isinstance(part, Apply) for part in nodes(node.op.expr))
            group = next(iter(readers[node.output])) if len(readers[node.output]) == 1 else None
            if group is None or not _may_join(group, node, primitives, sums):
                group = _Group([], set(), 0)
                steps.append(group)
            group.members.append((node, node.op.expr))
            group.inputs = group.inputs.union(node.inputs) - {node.output}
            group.primitives += primitives
        else:
            steps.append(node)
        for x in node.inputs:
            readers[x].add(group)
    return replace(graph, nodes=tuple(_fused(s) if isinstance(s, _Group) else s for s in reversed(steps)))


def _without_broadcasts(graph: Graph) -> tuple[Node, ...]:
    """A map broadcasts by itself, as long as another input gives it its shape."""
    sources = {node.output: node.inputs[0] for node in graph.nodes if isinstance(node.op, Broadcast)}

    def absorbing(node: Node) -> Node:
        shaped = any(x not in sources and x.shape == node.output.shape for x in node.inputs)
        return substituted(node, sources) if shaped else node

    return needed_nodes([absorbing(n) if isinstance(n.op, Map) else n for n in graph.nodes], graph.outputs)


def _may_join(group: _Group, node: Node, primitives: int, sums: set[Value]) -> bool:
    result = group.members[0][0].output
    # Work on a tensor that is broadcast later, such as a gate, would be repeated for every pixel.
    broadcast = any(size == 1 and to != 1 for size, to in zip(node.output.shape, result.shape, strict=True))
    # Only one convolution can store a group's result. Another would have to write int32 instead of 8 bits.
    second_sum = not sums.isdisjoint(group.inputs) and not sums.isdisjoint(node.inputs)
    return (
        not broadcast
        and not second_sum
        and len(group.inputs.union(node.inputs)) - 1 <= MAX_INPUTS
        and group.primitives + max(primitives, 1) <= MAX_PRIMITIVES
    )


def _fused(group: _Group) -> Node:
    last = group.members[0][0]
    if len(group.members) == 1:
        return last
    members = group.members[::-1]
    inputs = tuple(dict.fromkeys(x for node, _ in members for x in node.inputs if x in group.inputs))
    exprs: dict[Value, Expr] = {x: Operand(index) for index, x in enumerate(inputs)}
    for node, expr in members:
        result = substitute(expr, [exprs[x] for x in node.inputs])
        exprs[node.output] = result if node is last else _read_back(result, node.output)
    labels = tuple(dict.fromkeys(label for node, _ in members for label in node.labels))
    return Node(Map(exprs[last.output]), inputs, last.outputs, labels)


def _read_back(result: Expr, y: Value) -> Expr:
    """A node's product is rounded before the next node adds to it, or `a * a - a * a` would not be zero."""
    is_product = isinstance(result, Apply) and result.primitive == "mul" and result.is_float
    return as_stored(settled(result) if is_product else result, y.dtype)

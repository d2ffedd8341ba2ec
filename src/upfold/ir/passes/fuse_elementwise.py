"""Fuse connected elementwise nodes, so that the tensors between them are never stored."""

from collections import defaultdict
from dataclasses import dataclass, replace

from upfold.ir.expr.core import Apply, Expr, Operand, nodes, substitute
from upfold.ir.graph import Graph, Node
from upfold.ir.known_sizes import Sizes, known_sizes
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.quantization import settled

# Each input takes a pointer and a stream in the cache, and the expression is inlined for every register of
# a tile. Neither bound is finely tuned: they leave room for two costly activations and a few residuals.
MAX_INPUTS = 6
MAX_PRIMITIVES = 96


@dataclass(eq=False)
class _Group:
    members: list[tuple[Node, Expr]]  # readers first; only the first one's result is read from outside
    inputs: set[str]
    primitives: int


def fuse_elementwise(graph: Graph) -> Graph:
    """Walks backwards. A node joins a group that holds all its readers, so no work is done twice."""
    sizes = known_sizes(graph)
    # None stands for any reader that is not elementwise, the caller included.
    readers: defaultdict[str, set[_Group | None]] = defaultdict(set, {name: {None} for name in graph.outputs})
    steps: list[Node | _Group] = []
    for node in reversed(graph.nodes):
        group = None
        if isinstance(node.op, Elementwise):
            primitives = sum(isinstance(part, Apply) for part in nodes(node.op.expr))
            group = next(iter(readers[node.output])) if len(readers[node.output]) == 1 else None
            if group is None or not _may_join(graph, group, node, primitives, sizes):
                group = _Group([], set(), 0)
                steps.append(group)
            group.members.append((node, node.op.expr))
            group.inputs = group.inputs.union(node.inputs) - {node.output}
            group.primitives += primitives
        else:
            steps.append(node)
        for name in node.inputs:
            readers[name].add(group)
    return replace(graph, nodes=tuple(_fused(s) if isinstance(s, _Group) else s for s in reversed(steps)))


def _may_join(graph: Graph, group: _Group, node: Node, primitives: int, sizes: dict[str, Sizes]) -> bool:
    result = sizes[group.members[0][0].output]
    # Work on a tensor that is broadcast later, such as a gate, would be repeated for every pixel.
    broadcast = any(size == 1 and result.get(axis) != 1 for axis, size in sizes[node.output].items())
    # Only one convolution can store a group's result. Another would have to write int32 instead of 8 bits.
    second_sum = all("int32" in map(graph.dtype, names) for names in (group.inputs, node.inputs))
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
    inputs = tuple(dict.fromkeys(name for node, _ in members for name in node.inputs if name in group.inputs))
    values: dict[str, Expr] = {name: Operand(index) for index, name in enumerate(inputs)}
    for node, expr in members:
        values[node.output] = substitute(expr, [_as_stored(values[name]) for name in node.inputs])
    labels = tuple(dict.fromkeys(label for node, _ in members for label in node.labels))
    return Node(Elementwise(values[last.output]), inputs, last.output, labels)


def _as_stored(value: Expr) -> Expr:
    """A node's product is rounded before the next node adds to it, or `a * a - a * a` would not be zero."""
    return settled(value) if isinstance(value, Apply) and value.primitive == "mul" else value

"""Merge neighbouring axes that a chain of maps and reductions treats alike, so that its rows are long.

Only chains on dense, planar tensors are taken. After a convolution, a reshape would cost a change of layout.
"""

from collections.abc import Hashable
from dataclasses import replace
from itertools import groupby

from upfold.ir.dims import Dims, product
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.dot import Dot
from upfold.ir.ops.map import Map
from upfold.ir.ops.reduce import Reduce
from upfold.ir.ops.view import Reshape
from upfold.ir.passes.base import Rewriter, graph_pass
from upfold.ir.values import Value

_FEWEST_ROWS = 16  # with fewer results, a reduction stays in two steps, so that threads can share the first


@graph_pass()
def merge_axes(graph: Graph) -> Graph:
    groups = {node.output: merged for chain in _chains(graph) if (merged := _groups(chain)) for node in chain}
    if not groups:
        return graph
    b = Rewriter(graph)

    def rule(node: Node) -> Value | None:
        if not (merged := groups.get(node.output)):
            return None
        op, y = node.op, node.output
        if isinstance(op, Reduce):
            op = replace(op, axes=tuple(i for i, group in enumerate(merged) if group[0] in op.axes))
        inputs = [b.reshape(x, [product(x.shape[a] for a in group) for group in merged]) for x in node.inputs]
        return b.reshape(b.add(op, *inputs, dtype=y.dtype), y.shape)

    return b.run(rule)


def _chains(graph: Graph) -> list[list[Node]]:
    """Connected maps and reductions that read only planar tensors."""
    planar, chains = set(graph.inputs), dict[Value, list[Node]]()
    for node in graph.nodes:
        reads_planar = all(x in planar or x.is_constant for x in node.inputs)
        if isinstance(node.op, Dot) or (reads_planar and isinstance(node.op, Map | Reduce | Reshape)):
            planar.add(node.output)
        if reads_planar and isinstance(node.op, Map | Reduce):
            earlier = {id(chain): chain for x in node.inputs if (chain := chains.get(x))}
            chain, *others = sorted(earlier.values(), key=len, reverse=True) or [[]]
            joining = [*(member for other in others for member in other), node]
            chain += joining
            chains.update((member.output, chain) for member in joining)
    return list({id(chain): chain for chain in chains.values()}.values())


def _groups(chain: list[Node]) -> list[list[int]] | None:
    """None if there is nothing to gain."""
    reductions = [(node.op.axes, node.output.shape) for node in chain if isinstance(node.op, Reduce)]
    shapes: list[Dims] = list({x.shape: 0 for node in chain for x in node.inputs})
    sizes = [set(along) - {1} for along in zip(*shapes, strict=True)]
    axes = [axis for axis, own in enumerate(sizes) if own]
    if not reductions or any(set(axes).isdisjoint(reduced) for reduced, _ in reductions):
        return None
    few = [
        reduced for reduced, shape in reductions if isinstance(n := product(shape), int) and n < _FEWEST_ROWS
    ]
    apart = {min(set(reduced).intersection(axes)) for reduced in few}

    def treatment(axis: int) -> Hashable:
        if len(sizes[axis]) > 1 or axis in apart:  # unequal free sizes may broadcast
            return axis
        return *(shape[axis] == 1 for shape in shapes), *(axis in reduced for reduced, _ in reductions)

    groups = [list(group) for _, group in groupby(axes, treatment)]
    return groups if len(groups) < len(sizes) else None

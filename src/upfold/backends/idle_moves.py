"""Drops the paddings and crops that do nothing at the sizes which a graph is compiled for.

Exporters work their amounts out from free sizes, often in floats, where the algebra cannot see that they are
zero. Such a node costs a copy, or keeps its neighbours from sharing a step.
"""

from dataclasses import replace

from upfold.backends.guards import Specializer
from upfold.ir.dims import Size, equal
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.view import Slice
from upfold.ir.passes.base import Rewriter
from upfold.ir.values import Value


def without_idle_moves(graph: Graph, specializer: Specializer) -> Graph:
    """Only an amount of zero adds a guard. So steps that are compiled for another serve all amounts."""
    b = Rewriter(graph)

    def settled(amount: Size) -> Size:
        return 0 if specializer.sizes[amount] == 0 and specializer.assume(equal(amount, 0)) else amount

    def rule(node: Node) -> Value | None:
        op, x = node.op, node.inputs[0]
        if x.is_known or x.dtype != node.output.dtype or node.output in graph.outputs:
            return None
        if isinstance(op, Slice) and op.step == 1:
            return x if settled(x.shape[op.axis] - op.count) == 0 else None
        if not isinstance(op, Pad) or op.mode == "empty":
            return None
        pad = replace(op, pads=tuple((settled(before), settled(after)) for before, after in op.pads))
        return None if pad == op else b.add(pad, x) if pad.axes else x

    return b.run(rule)

"""The converter for If. Only the branch that is taken becomes part of the graph."""

from upfold.frontends.onnx.call import Blocked, Call
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.frontends.staging import Postponed
from upfold.ir.builder import Builder
from upfold.ir.values import Value

_BRANCHES = ("else_branch", "then_branch")  # by the condition's value


def branch(b: Builder, node: Call) -> list[Value]:
    graphs = [node.graph(name) for name in _BRANCHES]
    if any(len(graph.output) != len(node.outputs) for graph in graphs):
        raise Malformed(f"each branch must have {len(node.outputs)} outputs")
    try:
        condition = node.constant(0, "a condition")
    except (Blocked, Postponed):
        for graph in graphs:
            node.check_subgraph(graph)
        raise
    if condition.size != 1 or condition.dtype != bool:
        raise Malformed(f"its condition must be one bool, got {condition.dtype} of shape {condition.shape}")
    return node.inline(graphs[condition.item()])


OPERATORS = {"If": Operator(branch, _BRANCHES, None)}

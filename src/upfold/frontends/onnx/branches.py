"""The converter for If. Only the branch that is taken becomes part of the graph."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from upfold.frontends.onnx.call import Blocked, Call
from upfold.frontends.onnx.cut import Cut, cut_graph
from upfold.frontends.onnx.source_node import captured
from upfold.frontends.refusals import Malformed
from upfold.frontends.staging import Postponed
from upfold.ir.builder import Builder
from upfold.ir.values import Value

BRANCHES = ("else_branch", "then_branch")  # by the condition's value


def branch(body: Callable[[Cut, Mapping[str, Value]], list[Value]], b: Builder, node: Call) -> list[Value]:
    cuts = [_cut(node, name) for name in BRANCHES]
    try:
        condition = node.constant(0, "a condition")
    except (Blocked, Postponed):
        for cut in cuts:  # for the refusals that need no values
            with suppress(Blocked, Postponed):
                body(replace(cut, initializers=[]), {})
        raise
    if condition.size != 1 or condition.dtype != bool:
        raise Malformed(f"its condition must be one bool, got {condition.dtype} of shape {condition.shape}")
    cut = cuts[bool(condition.item())]
    return body(cut, node.values_of(cut.inputs))


def _cut(node: Call, name: str) -> Cut:
    graph = node.graph(name)
    if graph.input or len(graph.output) != len(node.outputs):
        raise Malformed(f"its {name} must have no inputs and {len(node.outputs)} outputs")
    return cut_graph(graph, None, None, captured(graph))

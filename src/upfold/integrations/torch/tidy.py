"""Rewrites idioms of a trace that would needlessly end a stretch."""

import torch
from torch.fx import Graph, Node

from upfold.frontends.torch.traced import example, formula, is_tensor, operator_name, sizes, spelling


def tidy(graph: Graph) -> None:
    for node in list(graph.nodes):
        if spelling(node) in ("expand", "expand_as") and is_tensor(node):
            _leave_to_broadcasting(node)
        elif spelling(node) in ("chunk", "split") and node.args and is_tensor(node.args[0]):
            _narrow_each_part(graph, node)
        elif node.target is not torch._C._log_api_usage_once:  # left by slicing a list of modules
            continue
        if not node.users:
            graph.erase_node(node)


def _leave_to_broadcasting(expanded: Node) -> None:
    """`x * gate.expand_as(x)` is `x * gate`."""
    source = expanded.all_input_nodes[0]
    for user in list(expanded.users):
        if operator_name(user) not in ("add", "sub", "mul", "div", "truediv") or len(user.args) != 2:
            continue
        first, second = user.args
        # A tensor without axes would count for less in the choice of the result's type.
        if (
            second is expanded
            and is_tensor(first)
            and example(source).ndim
            and sizes(first) == sizes(expanded)
        ):
            user.update_arg(1, source)


def _narrow_each_part(graph: Graph, split: Node) -> None:
    axis = split.args[2] if len(split.args) > 2 else split.kwargs.get("dim", 0)
    if not isinstance(axis, int):
        return
    lengths = [formula(part.shape[axis]) for part in example(split)]
    if not all(isinstance(length, int) for length in lengths):
        return
    for user in list(split.users):
        if spelling(user) == "getitem" and isinstance(part := user.args[1], int):
            user.op, user.target = "call_method", "narrow"
            user.args = (split.args[0], axis, sum(lengths[:part]), lengths[part])

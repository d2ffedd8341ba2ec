"""Finds the tensors of a trace that depend on nothing but a model's weights."""

from typing import Any

import torch
from torch.fx import Graph, Node

from upfold.frontends.torch.operators import CASTS, CONVOLUTIONS, RESHAPES
from upfold.frontends.torch.traced import example, has_fixed_shape, is_plain_float32, spelling

_TAKE_WEIGHTS = CONVOLUTIONS | {"batch_norm", "prelu"}
# What weight and spectral normalization, masks and merged branches are made of. None is random or in place.
_PURE = {
    *RESHAPES,
    *CASTS,
    *("add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "sqrt", "rsqrt", "exp", "abs", "clamp"),
    *("sigmoid", "tanh", "softmax", "softplus", "sum", "mean", "var", "std", "norm", "normalize"),
    *("_weight_norm", "dot", "vdot", "mv", "mm", "matmul"),
    *("clone", "getitem", "t", "transpose", "permute", "flip", "expand", "repeat", "cat", "pad"),
}


def is_given(node: Node) -> bool:
    """Whether the trace takes it from outside. With freezing, parameters are attributes, not arguments."""
    return node.op in ("placeholder", "get_attr")


def is_module_state(node: Node) -> bool:
    """Whether it is a parameter or a buffer."""
    return is_given(node) and (
        isinstance(example(node), torch.nn.Parameter)
        or "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
    )


def is_setting(node: Node) -> bool:
    """A trace with free sizes gets a module's float attributes as tensors, and takes their numbers out."""
    return spelling(node) == "item" and node.all_input_nodes[0].op == "placeholder"


def find_weights(graph: Graph) -> set[Node]:
    weights: set[Node] = set()
    for node in graph.nodes:
        if is_given(node):
            found = is_module_state(node) or any(_is_weight_of(node, user) for user in node.users)
        else:
            sources = [source for source in node.all_input_nodes if not is_setting(source)]
            found = spelling(node) in _PURE and "out" not in node.kwargs and weights.issuperset(sources)
        if found and is_plain_float32(node) and has_fixed_shape(node):
            weights.add(node)
    return weights


def _is_weight_of(node: Node, user: Node) -> bool:
    others: list[Any] = [*user.args[1:], user.kwargs.get("weight"), user.kwargs.get("bias")]
    return spelling(user) in _TAKE_WEIGHTS and node in others

"""Says whether upfold would run a stretch faster than PyTorch, hand-over and watching of weights included."""

from math import prod

from torch.fx import Node

from upfold.frontends.torch.operators import CONVOLUTIONS
from upfold.frontends.torch.traced import has_fixed_shape, operator_name, traced_shape
from upfold.integrations.torch.partition import Stretch

# A hand-over takes some 10 microseconds, in which PyTorch resizes about this much.
_LEAST_RESIZED = 1 << 15
# With fewer pixels, a matrix product waits for its weights, and watching them would double that.
_LEAST_PIXELS = 16


def may_gain(node: Node) -> bool:
    return operator_name(node) in CONVOLUTIONS or operator_name(node) == "interpolate"


def gains(stretch: Stretch) -> bool:
    work = [node for node in stretch.converted if node not in stretch.followers]
    return any(_gains(node, alone=len(work) == 1) for node in work if may_gain(node))


def _gains(node: Node, alone: bool) -> bool:
    shape, fixed = traced_shape(node), has_fixed_shape(node)
    if operator_name(node) == "interpolate":
        return not fixed or prod(shape) >= _LEAST_RESIZED
    weight = node.args[1] if len(node.args) > 1 else node.kwargs["weight"]
    assert isinstance(weight, Node)
    if prod(traced_shape(weight)[2:]) > 1:
        return True
    # PyTorch's plain matrix product is near the peak too, so the gain lies in what is fused with it.
    return not alone and prod(shape) // shape[1] >= _LEAST_PIXELS

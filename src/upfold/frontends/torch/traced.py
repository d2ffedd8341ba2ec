"""What a trace says about its nodes. Nothing here adds a guard on a free size."""

import re
from typing import Any, TypeGuard

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from upfold.ir.ops.base import Permutation
from upfold.support.errors import Unsupported
from upfold.support.types import MAX_RANK, Shape

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

_KNOWN_MODULES = {"torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator", "math"}
_AUGMENTED = re.compile("i(add|sub|mul|truediv|pow)")


def spelling(node: Node) -> str:
    """The name of the method or function, if it is PyTorch's or Python's own. Otherwise it is empty."""
    if node.op == "call_method":
        return str(node.target)
    known = node.op == "call_function" and getattr(node.target, "__module__", None) in _KNOWN_MODULES
    return getattr(node.target, "__name__", "") if known else ""


def operator_name(node: Node) -> str:
    """One name for `a + b`, `a += b`, `torch.add(a, b)` and `a.add_(b)`."""
    name = spelling(node)
    return name[1:] if _AUGMENTED.fullmatch(name) else name.removesuffix("_")


def example(value: Any) -> Any:
    """The tensor without data, or the number, that a node stood for while tracing. Other values pass."""
    return value.meta.get("example_value") if isinstance(value, Node) else value


def is_tensor(value: Any) -> TypeGuard[Node]:
    return isinstance(value, Node) and isinstance(example(value), torch.Tensor)


def is_plain_float32(node: Node) -> bool:
    """Whether it is an ordinary float32 tensor on the CPU that is not empty, and whose data set no size."""
    tensor = example(node)
    return (
        type(tensor) is FakeTensor
        and tensor.dtype == torch.float32
        and tensor.device.type == "cpu"
        and tensor.layout == torch.strided
        and not tensor.is_neg()
        and tensor.ndim <= MAX_RANK
        and all(map(traced_value, tensor.shape))
    )


def traced_value(number: Any) -> Any:
    """What a number was while tracing. None if it depends on a tensor's data."""
    number = example(number)
    return number.node.hint if isinstance(number, SYMBOLS) else number


def traced_shape(node: Node) -> Shape:
    return tuple(map(traced_value, example(node).shape))


def formula(number: Any) -> Any:
    """An integer if it is the same at every call, and otherwise a SymPy expression of the free sizes."""
    number = example(number)
    number = number.node.expr if isinstance(number, SYMBOLS) else number
    return int(number) if getattr(number, "is_Integer", False) else number


def sizes(node: Node) -> list[Any]:
    """The formula of each size."""
    return [formula(size) for size in example(node).shape]


def has_fixed_shape(node: Node) -> bool:
    return all(isinstance(size, int) for size in sizes(node))


def fixed(number: Any) -> int:
    """An integer that is the same at every call."""
    value = formula(number)
    if not isinstance(value, int):
        raise Unsupported("a number that depends on the input's size")
    return value


def stride_order(tensor: torch.Tensor) -> Permutation:
    """Its axes, outermost first. Of two with one stride, the inner has size 1."""
    shape = [traced_value(size) for size in tensor.shape]
    strides = [traced_value(stride) or 0 for stride in tensor.stride()]
    return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))


def memory_order(node: Node, like: torch.Tensor) -> Permutation:
    """That of `like`, but with the node's axes of size 1 where the usual formats have them."""
    own, plain, shape = stride_order(like), tuple(range(like.ndim)), sizes(node)
    for order in (plain, (*plain[:1], *plain[2:], *plain[1:2])):
        if [axis for axis in order if shape[axis] != 1] == [axis for axis in own if shape[axis] != 1]:
            return order
    return own

"""What a trace says about its nodes. Nothing here adds a guard on a free size."""

import re
from typing import Any, TypeGuard

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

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


def per_axis(value: Any, count: int) -> list[int]:
    """An argument that is one integer for all axes, or one for each."""
    values = [fixed(item) for item in (value if isinstance(value, list | tuple) else [value])]
    return values * count if len(values) == 1 else values

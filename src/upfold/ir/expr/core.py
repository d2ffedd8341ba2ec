"""Expression trees over a handful of float32 primitives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

Primitive = Literal[
    "add",
    "sub",
    "mul",
    "div",
    "abs",
    "sqrt",
    "floor",
    "round",  # to the nearest whole number, ties to even
    "settled",  # its argument, rounded to float32 as written: nothing is fused or merged across it
    "where_less",  # (a, b, x, y): x where a < b, else y; so y where a or b is NaN
    "pow2",  # 2 ** n, for a whole n in [-126, 127]
    "exponent",  # floor(log2(x)), for a positive, normal x
]
T = TypeVar("T")


class Expr:
    """A node of an expression. Nodes compare by identity, and a shared node is computed once."""

    def __add__(self, other: Term) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Term) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Term) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return apply("mul", self, other)

    def __truediv__(self, other: Term) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return self * -1.0


Term = Expr | float


@dataclass(frozen=True, eq=False)
class Operand(Expr):
    """The element of the node's input number `index`."""

    index: int


@dataclass(frozen=True, eq=False)
class Scalar(Expr):
    value: float


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """A primitive on its arguments. A back end may fuse a product into the sum that uses it."""

    primitive: Primitive
    arguments: tuple[Expr, ...]


def apply(primitive: Primitive, *arguments: Term) -> Expr:
    return Apply(primitive, tuple([a if isinstance(a, Expr) else Scalar(float(a)) for a in arguments]))


def where_less(a: Term, b: Term, then: Term, otherwise: Term) -> Expr:
    return apply("where_less", a, b, then, otherwise)


def at_least(x: Expr, bound: Term) -> Expr:
    """max(x, bound), passing on a NaN in `x`. One instruction on most targets."""
    bound = bound if isinstance(bound, Expr) else Scalar(float(bound))
    return where_less(x, bound, bound, x)


def at_most(x: Expr, bound: Term) -> Expr:
    """min(x, bound), passing on a NaN in `x`."""
    bound = bound if isinstance(bound, Expr) else Scalar(float(bound))
    return where_less(bound, x, bound, x)


def nodes(root: Expr) -> list[Expr]:
    """Every node once, arguments before their users."""
    ordered: dict[Expr, None] = {}
    pending = [root]
    while pending:
        node = pending[-1]
        missing = [a for a in node.arguments if a not in ordered] if isinstance(node, Apply) else []
        if missing:
            pending.extend(reversed(missing))
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def interpret(
    root: Expr,
    operands: Sequence[T],
    scalar: Callable[[float], T],
    primitive: Callable[[Primitive, list[T]], T],
) -> T:
    """The value of `root`, given a meaning for each kind of node."""
    values: dict[Expr, T] = {}
    for node in nodes(root):
        match node:
            case Operand(index):
                values[node] = operands[index]
            case Scalar(value):
                values[node] = scalar(value)
            case Apply(name, arguments):
                values[node] = primitive(name, [values[a] for a in arguments])
    return values[root]


def substitute(root: Expr, operands: Sequence[Expr]) -> Expr:
    """`root` with `Operand(i)` replaced by `operands[i]`."""
    return interpret(root, operands, Scalar, lambda name, arguments: Apply(name, tuple(arguments)))

"""Typed expression trees over a handful of primitives.

Mixed arguments are promoted as in C, to the last of their types in `ComputeType`. A Python integer counts as
int32 if it fits, and a Python float as float32. Integers wrap around.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, TypeVar, get_args

from upfold.support.types import ComputeType

Primitive = Literal[
    "add",
    "sub",
    "mul",
    "remainder",  # exact, with the dividend's sign. An integer divisor must be neither 0 nor -1.
    "less",
    "equal",
    "where",  # (condition, x, y)
    "where_less",  # (a, b, x, y): x where a < b, else y; so y where a or b is NaN
    "convert",  # a float is cut toward zero, and is arbitrary where it does not fit the integer
    "bits",  # the same bits in another type
    # Of floats:
    "div",
    "abs",
    "sqrt",
    "floor",
    "round",  # to the nearest whole number, ties to even
    "settled",  # its argument, rounded as written: nothing is fused or merged across it
    # Of float32:
    "pow2",  # 2 ** n, for a whole n in [-126, 127]. -127 gives zero, and 128 infinity.
    "sin",
    "cos",
    # Of integers, and the first three of conditions too:
    "and",
    "or",
    "xor",
    "quotient",  # cut toward zero. The divisor must be neither 0 nor -1.
    "shift_left",  # by less than the type's width
    "shift_right",
]
T = TypeVar("T")

_RANKS = {name: rank for rank, name in enumerate(get_args(ComputeType))}
_OF_FLOATS = frozenset(("div", "abs", "sqrt", "floor", "round", "settled", "pow2", "sin", "cos"))
_OF_NUMBERS = frozenset(("add", "sub", "mul", "remainder", "quotient", "shift_left", "shift_right"))


class Expr:
    """A node of an expression. Nodes compare by identity, and a shared node is computed once."""

    type: ComputeType

    @property
    def is_float(self) -> bool:
        return self.type[0] == "f"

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
        return self * -1

    def __lt__(self, other: Term) -> Expr:
        return Apply("less", promoted(self, other), "bool")

    def __gt__(self, other: Term) -> Expr:
        return Apply("less", promoted(other, self), "bool")

    def __le__(self, other: Term) -> Expr:
        return (self < other) | equal(self, other)

    def __ge__(self, other: Term) -> Expr:
        return (self > other) | equal(self, other)

    def __and__(self, other: Expr | int) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Expr | int) -> Expr:
        return apply("or", self, other)

    def __xor__(self, other: Expr | int) -> Expr:
        return apply("xor", self, other)

    def __invert__(self) -> Expr:
        return self ^ (True if self.type == "bool" else -1)

    def __lshift__(self, count: int) -> Expr:
        return apply("shift_left", self, count)

    def __rshift__(self, count: int) -> Expr:
        return apply("shift_right", self, count)


Term = Expr | float


@dataclass(frozen=True, eq=False)
class Operand(Expr):
    """The element of the node's input number `index`, in its own compute type or converted to float32."""

    index: int
    type: ComputeType = "float32"


@dataclass(frozen=True, eq=False)
class Scalar(Expr):
    value: float
    type: ComputeType = "float32"


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """A primitive on its arguments. A back end may fuse a product into the sum that uses it."""

    primitive: Primitive
    arguments: tuple[Expr, ...]
    type: ComputeType = "float32"


def as_expr(term: Term) -> Expr:
    if isinstance(term, Expr):
        return term
    if isinstance(term, bool):
        return Scalar(term, "bool")
    if not isinstance(term, int):
        return Scalar(float(term))
    return Scalar(term, "int32" if -(2**31) <= term < 2**31 else "int64" if term < 2**63 else "uint64")


def width(kind: ComputeType) -> int:
    """In bits."""
    return 1 if kind == "bool" else int(kind[-2:])


def convert(term: Term, to: ComputeType) -> Expr:
    """Any number but zero is true."""
    match x := as_expr(term):
        case Expr(type=own) if own == to:
            return x
        case Scalar(value) if _RANKS[x.type] < _RANKS[to]:
            return Scalar(
                float(value) if to[0] == "f" else int(value) % 2 ** width(to) if to[0] == "u" else int(value),
                to,
            )
        case Operand(index) if to == "float32" and not x.is_float:
            return _operand(index, to)
    return Apply("convert", (x,), to)


def bits_as(x: Expr, to: ComputeType) -> Expr:
    """The types must be equally wide."""
    return x if x.type == to else Apply("bits", (x,), to)


def promoted(*terms: Term, least: ComputeType = "bool") -> tuple[Expr, ...]:
    """All in one type."""
    parts = [as_expr(term) for term in terms]
    common = max([least, *[x.type for x in parts]], key=_RANKS.__getitem__)
    return tuple([x if x.type == common else convert(x, common) for x in parts])


def apply(primitive: Primitive, *terms: Term) -> Expr:
    """For a primitive whose arguments and result have one type."""
    least: ComputeType = (
        "float32" if primitive in _OF_FLOATS else "int32" if primitive in _OF_NUMBERS else "bool"
    )
    arguments = promoted(*terms, least=least)
    return Apply(primitive, arguments, arguments[0].type)


def equal(a: Term, b: Term) -> Expr:
    return Apply("equal", promoted(a, b), "bool")


def where(condition: Expr, then: Term, otherwise: Term) -> Expr:
    choices = promoted(then, otherwise)
    return Apply("where", (convert(condition, "bool"), *choices), choices[0].type)


def where_less(a: Term, b: Term, then: Term, otherwise: Term) -> Expr:
    choices = promoted(then, otherwise)
    return Apply("where_less", (*promoted(a, b), *choices), choices[0].type)


def at_least(x: Expr, bound: Term) -> Expr:
    """max(x, bound), passing on a NaN in `x`. One instruction on most targets."""
    x, bound = promoted(x, bound)
    return where_less(x, bound, bound, x)


def at_most(x: Expr, bound: Term) -> Expr:
    """min(x, bound), passing on a NaN in `x`."""
    x, bound = promoted(x, bound)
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
    operand: Callable[[Operand], T],
    scalar: Callable[[Scalar], T],
    primitive: Callable[[Apply, list[T]], T],
) -> T:
    """The value of `root`, given a meaning for each kind of node."""
    values: dict[Expr, T] = {}
    for node in nodes(root):
        match node:
            case Operand():
                values[node] = operand(node)
            case Scalar():
                values[node] = scalar(node)
            case Apply(_, arguments):
                values[node] = primitive(node, [values[a] for a in arguments])
    return values[root]


class Spellings:
    """Gives equal numbers to expressions that are spelled alike. They themselves compare by identity."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def __call__(self, root: Expr) -> int:
        return interpret(
            root,
            lambda x: self._number("operand", x.index, x.type),
            lambda x: self._number("scalar", repr(x.value), x.type),  # which tells -0.0 from 0.0
            lambda x, arguments: self._number(x.primitive, x.type, *arguments),
        )

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def substitute(root: Expr, operands: Sequence[Expr]) -> Expr:
    """`root` with operand `i` replaced by `operands[i]`, in the type in which `root` reads it."""

    def operand(old: Operand) -> Expr:
        new = operands[old.index]
        return _operand(new.index, old.type) if isinstance(new, Operand) else convert(new, old.type)

    return interpret(root, operand, lambda x: x, lambda old, parts: replace(old, arguments=tuple(parts)))


_operand = cache(Operand)  # so that it is read once

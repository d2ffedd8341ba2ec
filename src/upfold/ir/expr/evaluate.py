"""The meaning of each primitive, in NumPy float32."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from upfold.ir.expr.core import Expr, Primitive, interpret

Floats = NDArray[np.float32]

_PRIMITIVES: dict[Primitive, Callable[..., ArrayLike]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "round": np.rint,
    "settled": np.asarray,
    "floor": np.floor,
    "where_less": lambda a, b, then, otherwise: np.where(a < b, then, otherwise),
    "pow2": lambda n: np.ldexp(np.float32(1), n.astype(np.int32)),
    "exponent": lambda x: np.frexp(x)[1] - 1,
}


def evaluate(expr: Expr, operands: Sequence[ArrayLike]) -> Floats:
    """`expr` on operands that broadcast together, rounding after every primitive."""
    with np.errstate(all="ignore"):
        return interpret(
            expr,
            [_floats(operand) for operand in operands],
            _floats,
            lambda name, arguments: _floats(_PRIMITIVES[name](*arguments)),
        )


def _floats(values: ArrayLike) -> Floats:
    return np.asarray(values, np.float32)

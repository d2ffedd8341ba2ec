"""The primitives of elementwise expressions, on vectors."""

import math
import operator
from collections.abc import Callable
from typing import Any

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.sine import sine
from upfold.backends.cpu.llvm.values import WHOLE, Float, Int, Number

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127

_OPERATORS: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "less": operator.lt,
    "equal": lambda x, y: x.equals(y),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
}


def operate(k: Builder, name: str, *arguments: Any) -> Number:
    """Beside the primitives there are the steps into which `compile_formula` merges some."""
    match name, arguments:
        case "where", (Int() as condition, Int() | Float() as then, otherwise):
            return k.select(condition, then, otherwise)
        case "where_less", (x, y, Int() | Float() as then, otherwise):
            return k.select(x < y, then, otherwise)
        case "quotient", (Int() as x, y):
            return _quotient(x, y)
        case "remainder", (Int() as x, Int() as y):
            return x - _quotient(x, y) * y
    return _OPERATORS[name](*arguments) if name in _OPERATORS else _on_floats(k, name, *arguments)


def _on_floats(k: Builder, name: str, x: Float, *rest: Float) -> Float:
    match name, rest:
        case "div_by_parts", (y, high, low):
            return (x * low).plus_product(x, high) if k.isa.fuses_products else x / y
        case "add_product", (a, b):
            return x.plus_product(a, b)
        case "less_product", (a, b):
            return x.plus_product(-a, b)
        case "product_less", (a, b):
            return (-x).plus_product(a, b)
        case "at_least", (bound,):
            return k.isa.at_least(k, x, bound)
        case "at_most", (bound,):
            return k.isa.at_most(k, x, bound)
        case "remainder", (y,):
            return _remainder(k, x, y)
        case "abs", ():
            return x.apply("fabs")
        case "sqrt", ():
            return x.apply("sqrt")
        case "floor", ():
            return k.isa.floor(k, x)
        case "round", ():
            return k.isa.round(k, x)
        case "settled", ():
            return x
        case "pow2", ():
            return ((x + x.like(WHOLE + _EXPONENT_BIAS)).bits() << _MANTISSA_BITS).as_float()
        case "sin" | "cos", ():
            return sine(k, x, cosine=name == "cos")
    raise NotImplementedError(name)


def _quotient(x: Int, y: Int) -> Int:
    """No set divides integer vectors. LLVM multiplies for a constant, and float64 is exact for 32 bits."""
    if y.is_literal or x.element != "i32":
        return x.quotient(y)
    return x.named((x.to_float("double") / y.to_float("double")).to_int("i32", x.is_signed).ref)


def _remainder(k: Builder, x: Float, y: Float) -> Float:
    """Long division, in which each subtraction is exact. LLVM's own would call the C library."""
    size, divisor = x.apply("fabs"), y.apply("fabs")
    valid = (size < x.like(math.inf)) & (x.like(0) < divisor)
    exponent_mask, rest = x.like(math.inf).bits(), [k.select(valid, size, x.like(math.nan))]
    fraction = divisor.bits() & ~exponent_mask

    def is_left(value: Float) -> Int:
        return (divisor < value) | divisor.equals(value)

    with k.until_done(rest) as again:
        # The divisor, doubled as often as it still fits.
        multiple = (rest[0].bits() & exponent_mask | fraction).as_float()
        multiple = k.select(rest[0] < multiple, multiple * x.like(0.5), multiple)
        rest[0] = k.select(is_left(rest[0]), rest[0] - multiple, rest[0])
        again.append(is_left(rest[0]).any())
    return rest[0].apply("copysign", x)

"""Divisions and shifts that are defined for all arguments. An integer divided by zero gives zero."""

from upfold.ir.expr.core import Expr, Scalar, Term, apply, equal, promoted, where, where_less, width


def quotient(a: Term, b: Term) -> Expr:
    """Integers are cut toward zero. Floats are simply divided."""
    a, b = promoted(a, b, least="int32")
    if a.is_float:
        return a / b
    if (special := _is_special(b)) is None:
        return apply("quotient", a, b)
    return where(special, a * b, apply("quotient", a, where(special, 1, b)))


def fmod(a: Term, b: Term) -> Expr:
    """The remainder with the sign of `a`."""
    a, b = promoted(a, b, least="int32")
    special = None if a.is_float else _is_special(b)
    return apply("remainder", a, b if special is None else where(special, 1, b))


def mod(a: Term, b: Term) -> Expr:
    """The remainder with the sign of `b`."""
    a, b = promoted(a, b, least="int32")
    rest = fmod(a, b)
    if a.type[0] == "u":
        return rest
    result = where(_signs_differ(rest, b), rest + b, rest)
    return where(equal(rest, 0), where_less(b, 0, -0.0, 0.0), result) if a.is_float else result


def floor_divide(a: Term, b: Term) -> Expr:
    """The quotient that goes with `mod`."""
    a, b = promoted(a, b, least="int32")
    if a.is_float:
        rest = fmod(a, b)
        return where(equal(b, 0), a / b, apply("round", (a - rest) / b) - _signs_differ(rest, b))
    cut = quotient(a, b)
    return cut - (_signs_differ(a - cut * b, b) & ~equal(b, 0))


def shift_left(x: Expr, count: Term) -> Expr:
    """A count that is negative, or not below the width, shifts everything out."""
    x, count = promoted(x, count, least="int32")
    last = width(x.type) - 1
    return where(equal(count & ~last, 0), apply("shift_left", x, count & last), 0)


def shift_right(x: Expr, count: Term) -> Expr:
    """As `shift_left`. A signed integer keeps its sign."""
    x, count = promoted(x, count, least="int32")
    last = width(x.type) - 1
    beyond = 0 if x.type[0] == "u" else x >> last
    return where(equal(count & ~last, 0), apply("shift_right", x, count & last), beyond)


def _is_special(divisor: Expr) -> Expr | None:
    """Whether it is 0 or -1, on which a processor may trap. None if it never is."""
    if isinstance(divisor, Scalar) and divisor.value not in (0, -1):
        return None
    return equal(divisor, 0) if divisor.type[0] == "u" else equal(divisor, 0) | equal(divisor, -1)


def _signs_differ(rest: Expr, divisor: Expr) -> Expr:
    return where_less(divisor, 0, rest > 0, rest < 0)

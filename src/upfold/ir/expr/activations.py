"""The values of the public `activation=` keyword."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Literal

from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr, Operand
from upfold.support.errors import Error


@dataclass(frozen=True)
class LeakyRelu:
    """x where it is positive, else `slope * x`."""

    slope: float = 0.01

    def __post_init__(self) -> None:
        if not _is_number(self.slope) or math.isinf(self.slope):
            raise Error(f"slope must be a finite number, got {self.slope!r}")


@dataclass(frozen=True)
class Clamp:
    """x held between `low` and `high`. None leaves that side open."""

    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        for name, bound in (("low", self.low), ("high", self.high)):
            if bound is not None and not _is_number(bound):
                raise Error(f"{name} must be a number or None, got {bound!r}")
        if self.low is not None and self.high is not None and self.low > self.high:
            raise Error(f"low must not be above high, got {self.low} and {self.high}")


ActivationName = Literal["relu", "relu6", "sigmoid", "tanh", "hard_swish", "silu", "gelu"]
Activation = ActivationName | LeakyRelu | Clamp | None

_NAMED: dict[ActivationName, Callable[[Expr], Expr]] = {
    "relu": functions.relu,
    "relu6": lambda x: functions.clamp(x, 0.0, 6.0),
    "sigmoid": functions.sigmoid,
    "tanh": functions.tanh,
    "hard_swish": functions.hard_swish,
    "silu": functions.silu,
    "gelu": functions.gelu,
}


def activation_expr(activation: Activation) -> Expr | None:
    """The activation of `Operand(0)`, or None if there is none."""
    x = Operand(0)
    match activation:
        case None:
            return None
        case LeakyRelu(slope):
            return functions.leaky_relu(x, float(slope))
        case Clamp(low, high):
            return functions.clamp(x, low, high)
        case str() if activation in _NAMED:
            return _NAMED[activation](x)
    raise Error(
        f"activation must be None, {', '.join(map(repr, _NAMED))}, upfold.LeakyRelu(slope) "
        f"or upfold.Clamp(low, high); got {activation!r}"
    )


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not math.isnan(value)

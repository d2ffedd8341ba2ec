"""What exponentials and logarithms need to know of float32 and float64."""

import math
from decimal import Decimal
from typing import NamedTuple

from upfold.support.types import ComputeType

# The high part is so short that its product with an exponent is exact, fused or not.
LN2_HIGH = 355 / 512
LN2_LOW = float(Decimal("0.6931471805599453094172321214581766") - Decimal(LN2_HIGH))


class Precision(NamedTuple):
    bits: ComputeType  # the integer type of the same width
    mantissa_bits: int
    bias: int
    exp: tuple[float, ...]  # exp(r), for r within ln(2) / 2
    expm1: tuple[float, ...]  # expm1(x) / x, for x within 1
    atanh: tuple[float, ...]  # 2 atanh(s) / s in s^2, for s within 1/3

    def logarithm(self, excess: float) -> float:
        """Of 2 ** (bias + excess)."""
        return (self.bias + excess) * math.log(2)

    @property
    def bits_of_sqrt_half(self) -> int:
        return int((self.bias - 2 + math.sqrt(2)) * 2**self.mantissa_bits)


def _inverse_factorials(start: int, stop: int) -> tuple[float, ...]:
    return tuple(1 / math.factorial(n) for n in range(start, stop))


# Taylor's series stop below the last bit. The others are fitted as `functions.py` says.
PRECISIONS: dict[ComputeType, Precision] = {
    "float32": Precision(
        "int32",
        23,
        127,
        exp=(1.0, 0.999999705, 0.499991454, 0.16667641, 0.0418984963, 0.0082902098),  # error 9e-8
        expm1=_inverse_factorials(1, 11),
        atanh=(2.0, 0.666664131, 0.40021699, 0.279991413, 0.28024458),  # error 5e-9
    ),
    "float64": Precision(
        "int64",
        52,
        1023,
        exp=_inverse_factorials(0, 14),
        expm1=_inverse_factorials(1, 19),
        atanh=tuple(2 / n for n in range(1, 34, 2)),
    ),
}

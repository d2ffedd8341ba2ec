"""The sine and cosine of any float32, by a polynomial in its distance from a multiple of pi."""

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.llvm.values import WHOLE, Float, Int

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781640628620899")
# sin(r) / r - 1 in r^2, for r up to 1.585; error 2e-8. It is fitted as `ir/expr/functions.py` says. The last
# digits were then searched for those with which, fused in float32, it is 1 at pi / 2 and nowhere more.
_SINE = (0.0, -0.166666597, 0.00833305344, -0.000198084424, 2.60302522e-06)
_LARGEST_NEAR = 2.0**18  # up to here, float32 finds a multiple that leaves no more than the polynomial takes
_PART_BITS = 29  # so that the product with a float32 is exact in float64
_PARTS = 7  # they reach 75 bits below the point for the largest float32


def sine(k: Builder, x: Float, cosine: bool) -> Float:
    if not k.isa.fuses_products:
        return _of_reduced(_far(k, x, cosine).widened()).narrowed()
    reduced, is_far = [_near(x, cosine)], x.like(_LARGEST_NEAR) < x.apply("fabs")
    with k.when(is_far.any(), reduced):
        reduced[0] = k.select(is_far, _far(k, x, cosine), reduced[0])
    return _of_reduced(reduced[0])


def _of_reduced(angle: Float) -> Float:
    square, total = angle * angle, angle.like(_SINE[-1])
    for coefficient in _SINE[-2::-1]:
        total = angle.like(coefficient).plus_product(total, square)
    return angle.plus_product(angle, total)


def _near(x: Float, cosine: bool) -> Float:
    """The angle within a quarter turn whose sine is the result. Each product must be fused."""
    whole, inverse = x.like(WHOLE), x.like(1 / math.pi)
    shifted = x.like(0.5).plus_product(x, inverse) + whole if cosine else whole.plus_product(x, inverse)
    multiple = shifted - whole - x.like(0.5) if cosine else shifted - whole
    for part in _parts_of_pi():
        x = x.plus_product(multiple, x.like(-part))
    return _negated_if_odd(x, shifted.bits())


def _far(k: Builder, x: Float, cosine: bool) -> Float:
    """The same at any size. Each part of `x / pi` is exact, and drops its whole turns before it is added."""
    wide = x.widened()
    turns = wide.like(0.25 if cosine else -0.0)
    for part in _parts_of_a_turn():
        product = wide * wide.like(part)
        turns += product - k.isa.round(k, product)
    halves = k.isa.round(k, turns + turns)
    angle = _negated_if_odd(((turns + turns - halves) * wide.like(math.pi)).narrowed(), halves.to_int())
    return angle if cosine else k.select(x.apply("fabs") < x.like(1), x, angle)  # -0 keeps its sign


def _negated_if_odd(x: Float, number: Int) -> Float:
    return (x.bits() ^ number << 31).as_float()


def _parts_of_pi() -> Iterator[float]:
    """Each is rounded down, so that a zero keeps its sign."""
    rest = _PI
    for _ in range(3):
        part = np.float32(float(rest))
        part = np.nextafter(part, np.float32(0)) if Fraction(float(part)) > rest else part
        rest -= Fraction(float(part))
        yield float(part)


def _parts_of_a_turn() -> Iterator[float]:
    """Of 1 / (2 pi)."""
    for last in range(_PART_BITS, _PART_BITS * (_PARTS + 1), _PART_BITS):
        yield math.ldexp(2**last // (2 * _PI) % 2**_PART_BITS, -last)

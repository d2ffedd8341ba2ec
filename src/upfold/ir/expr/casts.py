"""Between the types in which tensors are stored, and those in which expressions are computed.

Kernels know nothing of a coded type, such as bfloat16 or int4, but its size. Its bits are an integer to them,
and the expressions here decode and encode it.
"""

import math
from typing import NamedTuple

import numpy as np

from upfold.ir.expr.core import Expr, apply, at_most, bits_as, convert, equal, where, where_less
from upfold.ir.expr.functions import absolute, clamp, is_nan
from upfold.support.types import CODED_TYPES, compute_type

_MANTISSA_BITS, _BIAS = 23, 127  # of float32


class _SmallFloat(NamedTuple):
    """A sign bit, and then a code of the magnitude. Codes above `largest` are not finite."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    largest: int
    nan: int | None  # if it is the sign bit alone, there is no negative zero
    has_infinity: bool = False

    @property
    def sign_bit(self) -> int:
        return 1 << self.exponent_bits + self.mantissa_bits

    @property
    def dropped(self) -> int:
        return _MANTISSA_BITS - self.mantissa_bits

    @property
    def rebias(self) -> int:
        return _BIAS - self.bias << _MANTISSA_BITS

    @property
    def least(self) -> float:
        return 2.0 ** (1 - self.bias - self.mantissa_bits)

    def decoded(self, code: Expr) -> Expr:
        if not self.rebias:
            return bits_as(code << self.dropped, "float32")
        size = code & self.sign_bit - 1
        normal = bits_as((size << self.dropped) + self.rebias, "float32")
        value = where_less(size, 1 << self.mantissa_bits, size * self.least, normal)
        special = where(equal(size, self.largest + 1), math.inf, math.nan) if self.has_infinity else math.nan
        value = where_less(self.largest, size, special, value)
        value = where(equal(code & self.sign_bit, 0), value, -value)
        return where(equal(code, self.nan), math.nan, value) if self.nan == self.sign_bit else value

    def encoded(self, x: Expr) -> Expr:
        """Ties go to even. What is too large becomes infinity, or else NaN, or else the largest."""
        bits = bits_as(x, "int32")
        size = bits & 0x7FFFFFFF
        code = size + ((1 << self.dropped - 1) - 1 - self.rebias) + (size >> self.dropped & 1) >> self.dropped
        if self.rebias:
            small = convert(apply("round", absolute(x) / self.least), "int32")
            code = where_less(absolute(x), 2.0 ** (1 - self.bias), small, code)
        code = at_most(code, self.largest + (self.nan is not None))
        sign = bits >> 31 & self.sign_bit
        signed = where(equal(code, 0), 0, code | sign) if self.nan == self.sign_bit else code | sign
        # A type without NaN takes it for the zero of the other sign, as ONNX does.
        return where(is_nan(x), sign ^ self.sign_bit if self.nan is None else sign | self.nan, signed)


_SMALL_FLOATS = {
    "bfloat16": _SmallFloat(8, 7, 127, 0x7F7F, 0x7FC0, has_infinity=True),
    "float8_e5m2": _SmallFloat(5, 2, 15, 0x7B, 0x7E, has_infinity=True),
    "float8_e5m2fnuz": _SmallFloat(5, 2, 16, 0x7F, 0x80),
    "float8_e4m3fn": _SmallFloat(4, 3, 7, 0x7E, 0x7F),
    "float8_e4m3fnuz": _SmallFloat(4, 3, 8, 0x7F, 0x80),
    "float6_e3m2fn": _SmallFloat(3, 2, 3, 0x1F, None),
    "float6_e2m3fn": _SmallFloat(2, 3, 1, 0x1F, None),
    "float4_e2m1fn": _SmallFloat(2, 1, 1, 0x7, None),
}
POWERS_OF_TWO = "float8_e8m0fnu"  # float32's exponent alone


def largest(dtype: str) -> float:
    """The largest finite value of a float type."""
    if dtype not in _SMALL_FLOATS:
        return 2.0**_BIAS if dtype == POWERS_OF_TWO else float(np.finfo(dtype).max)
    form = _SMALL_FLOATS[dtype]
    exponent, fraction = divmod(form.largest, 1 << form.mantissa_bits)
    return math.ldexp(1 + fraction / 2**form.mantissa_bits, exponent - form.bias)


def saturated(x: Expr, dtype: str) -> Expr:
    """Held within the finite values of a small float type."""
    return clamp(x, -largest(dtype), largest(dtype))


def to_power_of_two(x: Expr, mode: str, saturate: bool) -> Expr:
    """The magnitude, rounded "up", "down" or to the "nearest", for the type that is an exponent alone."""
    bits = bits_as(convert(x, "float32"), "int32") & 0x7FFFFFFF
    one = 1 << _MANTISSA_BITS
    # The least power is subnormal in float32, and so is half as far from the next.
    normal, small = {"up": (one - 1, one // 2 - 1), "nearest": (one // 2, one // 4), "down": (0, 0)}[mode]
    rounded = bits + where_less(bits, one, small, normal)
    rounded = at_most(rounded, 254 * one) if saturate else rounded
    return bits_as(where_less(bits, 255 * one, rounded, bits), "float32")


def decoded(stored: Expr, dtype: str) -> Expr:
    """The number that an element of a tensor stands for."""
    if dtype in _SMALL_FLOATS:
        return _SMALL_FLOATS[dtype].decoded(stored)
    if dtype == POWERS_OF_TWO:
        bits = where(equal(stored, 0), 1 << _MANTISSA_BITS - 1, stored << _MANTISSA_BITS)
        return where(equal(stored, 0xFF), math.nan, bits_as(bits, "float32"))
    return _wrapped(stored, dtype) if dtype in CODED_TYPES else stored


def encoded(x: Expr, dtype: str) -> Expr:
    """What a kernel must store for `x`. For NumPy's integer types, a float must be whole and fit."""
    if dtype in _SMALL_FLOATS:
        return _SMALL_FLOATS[dtype].encoded(convert(x, "float32"))
    if dtype == POWERS_OF_TWO:
        return bits_as(convert(x, "float32"), "int32") >> _MANTISSA_BITS & 0xFF
    if dtype in CODED_TYPES:
        return _wrapped(convert(x, "int32"), "u" + dtype.removeprefix("u"))
    return convert(x, "bool") if dtype == "bool" else x


def cast(x: Expr, dtype: str) -> Expr:
    """`x`, ready for `encoded` whatever its value. A float is cut toward zero for an integer type."""
    if "float" in dtype:
        return convert(x, "float64" if dtype == "float64" else "float32")
    if x.is_float and dtype in CODED_TYPES:  # what does not fit is zero, as in ml_dtypes
        whole = convert(clamp(x, -256.0, 256.0), "int32")
        return where(equal(_wrapped(whole, dtype), whole), whole, 0)
    # Negative floats then wrap around, as they do in NumPy on most machines.
    return convert(convert(x, "int64") if x.is_float and dtype == "uint32" else x, compute_type(dtype))


def as_stored(x: Expr, dtype: str) -> Expr:
    """What is read back after `x` has been stored, but without any rounding to float16."""
    if dtype in CODED_TYPES or (x.is_float and "int" in dtype):
        return x
    x = convert(x, compute_type(dtype))
    return _wrapped(x, dtype) if "int" in dtype else x


def _wrapped(x: Expr, dtype: str) -> Expr:
    """An int32, as the narrower integer type holds it."""
    bits = int(dtype.rpartition("int")[2])
    if bits >= 32:
        return x
    return x & (1 << bits) - 1 if dtype[0] == "u" else x << 32 - bits >> 32 - bits

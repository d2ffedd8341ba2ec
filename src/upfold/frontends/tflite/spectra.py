"""Converters for Fourier transforms and what reads them.

The graph holds a complex64 as the uint64 of the same bytes, which any operator that only moves it can take.
"""

from collections.abc import Callable

from upfold.frontends.tflite.operation import Operation
from upfold.ir.builder import Builder
from upfold.ir.composites.fourier import dft
from upfold.ir.composites.shaping import squeeze, unsqueeze
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr, bits_as, convert, equal, where
from upfold.ir.values import Value
from upfold.support.errors import Error


def rfft_2d(b: Builder, op: Operation) -> Value:
    x, (height, width) = op.value(0), op.integers(1, "lengths", 2)
    if x.dtype != "float32" or x.rank < 2 or min(height, width) < 1:
        raise Error(f"it cannot take {height} by {width} points of {op.tensor(0).dtype} of shape {x.shape}")
    y = dft(b, unsqueeze(b, x, [x.rank]), x.rank - 1, width, onesided=True)
    if (height, x.shape[-2]) != (1, 1):
        y = dft(b, y, x.rank - 2, height)
    parts = (b.slice(y, x.rank, part, 1) for part in (0, 1))
    return squeeze(b, b.map(_joined, *parts, dtype="uint64"), [x.rank])


def of_parts(function: Callable[[Expr, Expr], Expr], b: Builder, op: Operation) -> Value:
    """`function` takes the real and the imaginary part."""
    if not op.tensor(0).is_complex:
        raise Error(f"its input must be complex64, got {op.tensor(0).dtype}")
    return b.map(lambda z: function(_low_half(z), _low_half(z >> 32)), op.value(0), dtype="float32")


def magnitude(real: Expr, imaginary: Expr) -> Expr:
    """The squares are taken relative to the larger part, so that they neither overflow nor vanish."""
    x, y = functions.absolute(real), functions.absolute(imaginary)
    large, small = functions.maximum(x, y), functions.minimum(x, y)
    ratio = where(equal(small, large), 1.0, small / large)
    return large * functions.sqrt(ratio * ratio + 1.0)


def _joined(real: Expr, imaginary: Expr) -> Expr:
    low, high = (convert(bits_as(part, "uint32"), "uint64") for part in (real, imaginary))
    return low | high << 32


def _low_half(z: Expr) -> Expr:
    return bits_as(convert(z, "uint32"), "float32")

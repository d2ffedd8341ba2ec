"""Which inputs an operator's outputs depend on, along one axis. Streams and tiles share this geometry."""

from dataclasses import dataclass
from fractions import Fraction
from math import ceil

from upfold.algorithms.resize_taps import rounding_offset
from upfold.ir.ops.movement import Pad
from upfold.ir.ops.resize import Resize
from upfold.ir.ops.window import TransposedWindow, Window
from upfold.support.types import Shape


@dataclass(frozen=True)
class Reach:
    """Output `o` reads from input `(o * step + first) // divisor` through `(o * step + last) // divisor`.

    What lies outside the input is padding. `n` inputs give `(n * divisor + extra) // step` outputs.
    """

    step: int = 1
    divisor: int = 1
    first: int = 0
    last: int = 0
    extra: int = 0
    least: int = 1  # on fewer inputs, the operator fails or treats its ends differently
    rough_rate: Fraction | None = None  # set if the pattern repeats only over the whole axis

    @property
    def rate(self) -> Fraction:
        """Outputs for each input."""
        return self.rough_rate or Fraction(self.divisor, self.step)

    def start(self, output: int) -> int:
        """The first position that outputs from this one on read."""
        return (output * self.step + self.first) // self.divisor

    def stop(self, outputs: int) -> int:
        """The end of the positions that so many outputs read."""
        return ((outputs - 1) * self.step + self.last) // self.divisor + 1

    def size(self, inputs: int) -> int:
        return (inputs * self.divisor + self.extra) // self.step

    def covered(self, inputs: int) -> int:
        """How many outputs read nothing after the first so many inputs."""
        return -((self.last - inputs * self.divisor) // self.step)

    def determined(self, inputs: int) -> int:
        """How many outputs are settled by so many inputs, whether or not more follow."""
        return max(min(self.covered(inputs), self.size(inputs)), 0) if inputs >= self.least else 0

    def piece_stop(self, outputs: int, size: int) -> int:
        """Where a piece of `size` inputs may end, if the operator is to make so many outputs of it."""
        enough = -((self.extra - outputs * self.step) // self.divisor)
        return min(max(self.stop(outputs), enough, self.least), size)

    def piece_start(self, output: int, stop: int) -> int:
        """Where such a piece may start, if it reaches `stop` and its first wanted output is this one."""
        start = max(min(self.start(output), output * self.step // self.divisor, stop - self.least), 0)
        return start - start % self.rate.denominator


SAME_PLACE = Reach()


def window_reach(window: Window, size: int) -> Reach:
    """`size` matters only to padding that depends on it."""
    (before, after), stride, span = window.pads(size), window.stride, window.span
    if isinstance(window, TransposedWindow):
        earlier = (span - 1) // stride * stride
        return Reach(
            1, stride, before - earlier, before, span + window.output_padding - stride - before - after
        )
    extra = stride - 1 if isinstance(window.padding, str) else before + after - span + stride
    if window.ceil_mode:
        extra = max(extra, min(extra, before) + stride - 1)
    return Reach(stride, 1, -before, span - 1 - before, extra)


def padding_reach(op: Pad, axis: int) -> Reach:
    before, after = op.pads[axis]
    mirrored = max(before, after, 0) if op.mode == "reflect" else 0
    return Reach(1, 1, -before, -before, before + after, 1 + mirrored - min(before, 0) - min(after, 0))


def resize_reach(op: Resize, shape: Shape, axis: int, rough_rate: Fraction | None = None) -> Reach:
    _, step, start, denominator = op.sampling(shape, axis)
    if op.mode == "linear":
        first, last = start, start + denominator - 1
    else:
        first = last = start + rounding_offset(op.rounding, denominator)
    if rough_rate:
        return Reach(step, denominator, first, last, rough_rate=rough_rate)
    scale = Fraction(denominator, step)
    # A lone output, and an axis that keeps its size, have rules of their own.
    least = ceil((2 if op.coordinates == "pytorch_half_pixel" or scale > 1 else 1) / scale)
    if op.copy_same_size and scale > 1:
        least = max(least, ceil(1 / (scale - 1)))
    return Reach(step, denominator, first, last, 0, least)

"""An operator's reach along one axis, in numbers. Streams and tiles share this geometry."""

from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class AxisReach:
    """The fields of a `Reach`, and then how long the result is: see `size`."""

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


IN_PLACE = AxisReach()

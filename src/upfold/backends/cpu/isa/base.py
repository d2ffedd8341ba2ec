"""What kernels may ask of an instruction set. The defaults are the portable set: plain LLVM IR."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from upfold.backends.cpu.codegen.values import Float, Int

if TYPE_CHECKING:
    from upfold.backends.cpu.codegen.builder import Builder


@dataclass(frozen=True)
class Isa:
    name: str
    cpu: str = ""  # LLVM's name for the least processor that has the set
    needs: tuple[str, ...] = ()  # LLVM's names for the features that the processor must report
    extensions: str = ""  # what it has beyond `cpu`, as LLVM spells it
    lanes: int = 4  # float32 values in a vector
    registers: int = 16
    cheap_masks: bool = False  # whether masked stores cost no more than plain ones
    integer_dots: bool = False  # whether `dot_pairs` and `dot_quads` are one instruction each

    def permute(self, vector: Float, indices: Int) -> Float:
        """`vector[indices]`, for 32-bit indices known only at run time."""
        result = vector
        for lane in range(self.lanes):
            result = result.with_lane(lane, vector.lane(indices.lane(lane)))
        return result

    def round(self, k: Builder, x: Float) -> Float:
        # Without a rounding instruction, LLVM's own would call the C library.
        whole = k.constant(2.0**23).apply("copysign", x)
        return k.select(x.apply("fabs") < k.constant(2.0**23), (x + whole - whole).apply("copysign", x), x)

    def floor(self, k: Builder, x: Float) -> Float:
        nearest = self.round(k, x)
        return k.select(x < nearest, nearest - k.constant(1), nearest)

    def dot_pairs(self, total: Int, a: Int, b: Int) -> Int:
        """Adds, in each 32-bit lane, the products of its two int16 values."""
        return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)

    def dot_quads(self, total: Int, a: Int, b: Int) -> Int:
        """Likewise for four uint8 values in `a` and four int8 values in `b`. Needs `integer_dots`."""
        raise NotImplementedError

    def from_half(self, k: Builder, bits: Int) -> Float:
        """The float16 in the low half of each lane. No step makes a subnormal float32: it would be lost."""
        size = bits & 0x7FFF
        normal = (size << 13) + k.select(size < 0x7C00, size.like(112 << 23), size.like(224 << 23))
        magnitude = k.select(size < 0x400, (size.to_float() * k.constant(2.0**-24)).bits(), normal)
        return (magnitude | (bits & 0x8000) << 16).as_float()

    def to_half(self, k: Builder, x: Float) -> Int:
        size = x.bits() & 0x7FFFFFFF
        # Beside one half, the last bit of a float32 is worth the least float16.
        small = (size.as_float() + k.constant(0.5)).bits() - (126 << 23)
        normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1) >> 13).at_most(0x7C00)
        magnitude = k.select(x.is_nan(), size.like(0x7E00), k.select(size < 113 << 23, small, normal))
        return magnitude | x.bits() >> 16 & 0x8000

    def flush_subnormals(self, k: Builder) -> Int:
        """Makes this thread treat subnormals as zero. Returns the mode to restore."""
        return k.integer(0)

    def restore_mode(self, k: Builder, mode: Int) -> None:
        """Undoes `flush_subnormals`."""

    def pause(self, k: Builder) -> None:
        """One turn of a spinning wait."""

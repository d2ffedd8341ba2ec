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
    needs: tuple[str, ...] = ()  # LLVM's names for the features that `cpu` implies
    lanes: int = 4  # float32 values in a vector
    registers: int = 16
    cheap_masks: bool = False  # whether masked stores cost no more than plain ones

    def permute(self, vector: Float, indices: Int) -> Float:
        """`vector[indices]`, for 32-bit indices known only at run time."""
        result = vector
        for lane in range(self.lanes):
            result = result.with_lane(lane, vector.lane(indices.lane(lane)))
        return result

    def floor(self, k: Builder, x: Float) -> Float:
        # Without a rounding instruction, LLVM's own floor would call the C library.
        truncated = x.to_int().to_float()
        rounded = k.select(x < truncated, truncated - k.constant(1), truncated)
        return k.select(x.apply("fabs") < k.constant(2.0**23), rounded, x)

    def flush_subnormals(self, k: Builder) -> Int:
        """Makes this thread treat subnormals as zero. Returns the mode to restore."""
        return k.integer(0)

    def restore_mode(self, k: Builder, mode: Int) -> None:
        """Undoes `flush_subnormals`."""

    def pause(self, k: Builder) -> None:
        """One turn of a spinning wait."""

"""The x86-64 instruction sets."""

from dataclasses import dataclass

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.values import Float, Int
from upfold.backends.cpu.isa.base import Isa

# MXCSR: flush-to-zero and denormals-are-zero, rounding to nearest, all exceptions masked.
_KERNEL_MODE = 0x9FC0


@dataclass(frozen=True)
class X86(Isa):
    def flush_subnormals(self, k: Builder) -> Int:
        slot = k.local(4)
        k.code.intrinsic("llvm.x86.sse.stmxcsr", "void", slot)
        mode = k.read(Int, "i32", slot)
        self.restore_mode(k, k.integer(_KERNEL_MODE, "i32"))
        return mode

    def restore_mode(self, k: Builder, mode: Int) -> None:
        slot = k.local(4)
        k.write(slot, mode)
        k.code.intrinsic("llvm.x86.sse.ldmxcsr", "void", slot)

    def pause(self, k: Builder) -> None:
        k.code.intrinsic("llvm.x86.sse2.pause", "void")


@dataclass(frozen=True)
class Avx(X86):
    def permute(self, vector: Float, indices: Int) -> Float:
        name = {8: "llvm.x86.avx2.permps", 16: "llvm.x86.avx512.permvar.sf.512"}[self.lanes]
        return vector.named(vector.code.intrinsic(name, vector.type, vector, indices))

    def floor(self, k: Builder, x: Float) -> Float:
        return x.apply("floor")


_LEVEL_3 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_LEVEL_4 = (*_LEVEL_3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# Fastest first.
SETS = (
    Avx("avx512", "x86-64-v4", _LEVEL_4, lanes=16, registers=32, cheap_masks=True),
    Avx("avx2", "x86-64-v3", _LEVEL_3, lanes=8),
    X86("portable", "x86-64"),
)

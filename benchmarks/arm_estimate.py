"""Estimates how near NEON's inner loops come to each core's peak, with llvm-mca. Nothing is run or timed.

Usage: python -m benchmarks.arm_estimate [--mca llvm-mca-22] [--markdown]
"""

import re
import shutil
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

import typer

from benchmarks.tables import cell, print_table
from upfold.backends.cpu.codegen.jit import assembly
from upfold.backends.cpu.codegen.listing import inner_loops
from upfold.backends.cpu.isa import arm
from upfold.backends.cpu.isa.base import Isa
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.depthwise import Depthwise
from upfold.backends.cpu.kernels.direct import Direct
from upfold.backends.cpu.kernels.formula import Formula
from upfold.backends.cpu.kernels.indirection import TileShape
from upfold.backends.cpu.kernels.kernel import Kernel, TypedKernel
from upfold.backends.cpu.lowering.tiles import MANY_ROWS, best_tile
from upfold.backends.cpu.target import host_target

TRIPLE = "aarch64-unknown-linux-gnu"
ROUNDS = 100
PRODUCT = re.compile(r"(fmla|smlal2?|s?u?s?dot|u?smmla) ")
SETS = {isa.name: isa for isa in arm.SETS}
# Each core, and the best set that it has.
CORES = {
    "cortex-a53": "neon",
    "cortex-a55": "neondot",
    "cortex-a72": "neon",
    "neoverse-n1": "neondot",
    "neoverse-v1": "neoni8mm",
    "neoverse-v2": "neoni8mm",
}


class Loop(NamedTuple):
    name: str
    isa: Isa
    instructions: list[str]


def main_loop(name: str, isa: Isa, kernel: Kernel, output: str, source: str) -> Loop:
    loops = inner_loops(assembly(isa, TypedKernel(kernel, output, (source,)), TRIPLE))
    return Loop(name, isa, max(loops, key=lambda loop: len(products(loop))))


def products(instructions: list[str]) -> list[str]:
    return [line for line in instructions if PRODUCT.match(line)]


def loops() -> Iterator[Loop]:
    neon = SETS["neon"]
    for isa, arithmetic in [
        (neon, Arithmetic.FLOATS),
        (neon, Arithmetic.PAIRS),
        (SETS["neondot"], Arithmetic.SIGNED_QUADS),
        (SETS["neondot"], Arithmetic.QUADS),
        (SETS["neoni8mm"], Arithmetic.SIGNED_QUADS),
    ]:
        tile = best_tile(arithmetic.words(256), 1, 256, MANY_ROWS, arithmetic, host_target(isa))
        kernel = Direct(tile, Formula())
        yield main_loop(f"matrix tile {tile}", isa, kernel, arithmetic.sum_dtype, arithmetic.input_dtype)
    for dtype, arithmetic in [("float32", Arithmetic.FLOATS), ("int8", Arithmetic.PAIRS)]:
        for taps in (3, 5):
            depthwise = Depthwise(TileShape((4, 4), (taps, taps)), neon.lanes, Formula(), arithmetic)
            yield main_loop(
                f"depthwise {taps}x{taps} of {dtype}", neon, depthwise, arithmetic.sum_dtype, dtype
            )


def cycles(mca: str, core: str, instructions: list[str]) -> int:
    command = [mca, f"-mtriple={TRIPLE}", f"-mcpu={core}", f"-iterations={ROUNDS}", "-instruction-info=false"]
    done = subprocess.run(command, input="\n".join(instructions), capture_output=True, text=True)
    found = re.search(r"Total Cycles:\s+(\d+)", done.stdout)
    if not found or "not a recognized processor" in done.stderr:
        raise SystemExit(f"{mca} cannot model {core}; a newer one may:\n{done.stderr[:500]}")
    return int(found[1])


def share_of_peak(mca: str, core: str, loop: Loop) -> float | None:
    """The peak is the same products with nothing between them, each into a sum of its own."""
    if not set(loop.isa.needs) <= set(SETS[CORES[core]].needs):
        return None
    alone = []
    for index, line in enumerate(products(loop.instructions)):
        registers = iter((8 + index % 24, 0, 1))
        alone.append(re.sub(r"\bv\d+", lambda _, registers=registers: f"v{next(registers)}", line))
    return cycles(mca, core, alone) / cycles(mca, core, loop.instructions)


def main(mca: str = "llvm-mca", markdown: bool = False) -> None:
    """Estimated share of each core's peak, in percent, with all data in the first cache."""
    if not shutil.which(mca):
        raise SystemExit(f"{mca} is not installed: it comes with LLVM")
    rows = [
        [
            loop.name,
            products(loop.instructions)[0].split()[0],
            *(cell(share_of_peak(mca, core, loop), ".0f", 100) for core in CORES),
        ]
        for loop in loops()
    ]
    print_table(["Inner loop", "Product", *CORES], rows, 2, markdown)


if __name__ == "__main__":
    typer.run(main)

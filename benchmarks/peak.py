"""The machine's peak rate of multiplications and additions, measured with upfold's own code generator."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.jit import native_function
from upfold.backends.cpu.isa import select_isa
from upfold.backends.cpu.llvm.values import Int

# More independent sums than any core has in flight, and about 30 ms of work.
SUMS = 12
ROUNDS = 20_000_000


@dataclass(frozen=True)
class MultiplyAdds:
    sums: int
    rounds: int
    argument_count: ClassVar[int] = 0

    def generate(self, k: Builder) -> Int:
        sums = [k.constant(i + 1) for i in range(self.sums)]
        with k.repeat(0, self.rounds, 1, sums):
            sums[:] = [total.plus_product(total, k.constant(1e-7)) for total in sums]
        return sum(sums[1:], sums[0]).is_nan().any().resized("i64")


def measure_peak(threads: int) -> float:
    """GFLOP/s on `threads` threads: the best of several tries."""
    isa = select_isa()
    burn = native_function(isa, MultiplyAdds(SUMS, ROUNDS))
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            start = time.perf_counter()
            list(pool.map(lambda _: burn(), range(threads)))
            times.append(time.perf_counter() - start)
    return threads * ROUNDS * SUMS * isa.lanes * 2 / min(times) / 1e9

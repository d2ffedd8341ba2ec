"""Running extremes, sums and products, for pools and reductions."""

from collections.abc import Callable
from dataclasses import dataclass

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.llvm.values import Float, Int
from upfold.ir.ops.reduce import Statistic, neutral


@dataclass(frozen=True)
class Totals:
    statistic: Statistic
    in_float64: bool  # whether sums are

    def neutral(self, k: Builder) -> Float:
        return k.constant(neutral(self.statistic, "float32"))

    def widened(self, term: Float) -> Float:
        return term.widened() if self.in_float64 else term

    def combine(self, k: Builder, a: Float, b: Float) -> Float:
        match self.statistic:
            case "max":
                return k.isa.larger(k, a, b)
            case "min":
                return k.select(b.is_nan(), b, k.isa.at_most(k, a, b))
        return a * b if self.statistic == "prod" else a + b

    def add(self, k: Builder, totals: list[Float], count: Int, term: Callable[[Int, int], Float]) -> None:
        """Takes `term(index, i)` into `totals[i]`, for each index below `count`."""
        # Widening costs more than adding, so four terms go together. If equal, they still add up exactly.
        grouped = self.in_float64 and self.statistic != "prod"
        in_fours = count // 4 * 4 if grouped else 0
        if grouped:
            with k.loop(0, in_fours, 4, totals) as index:
                for i, total in enumerate(totals):
                    a, b, c, d = (term(index + ahead, i) for ahead in range(4))
                    totals[i] = total + ((a + b) + (c + d)).widened()
        with k.loop(in_fours, count, 1, totals) as index:
            for i, total in enumerate(totals):
                totals[i] = self.combine(k, total, self.widened(term(index, i)))

    def result(self, total: Float, count: Int) -> Float:
        if self.statistic == "mean":
            total /= self.widened(count.to_float().splat(total.lanes))
        return total.narrowed() if self.in_float64 else total

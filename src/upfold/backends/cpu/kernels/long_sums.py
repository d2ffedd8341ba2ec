"""Takes long float sums in blocks. Equal terms round alike, so a sum's error can grow with its length."""

from collections.abc import Iterator
from contextlib import contextmanager

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.llvm.emitter import FLOAT, WORD, Carry
from upfold.backends.cpu.llvm.values import Int

# Each addition errs by up to 6e-8 of the sum, and upfold promises 1e-4.
LONGEST_PLAIN_SUM = 1500
_BLOCK = 512  # terms: few beside the longest plain sum, but many beside the cost of setting them aside


class LongSums:
    """For the first `count` values of a loop's state. Unless they are `long`, it adds no code."""

    def __init__(self, k: Builder, count: int, long: bool) -> None:
        self._k, self._long = k, long
        self._totals = [k.local(k.lanes * FLOAT) for _ in range(count * long)]
        for total in self._totals:
            k.store(total, k.constant(0))
        if long:
            self._pending = k.local(WORD)
            k.write(self._pending, k.integer(0))

    @contextmanager
    def blocks(
        self, start: Int, stop: Int, step: int, state: Carry, terms: int = 1
    ) -> Iterator[tuple[Int, Int]]:
        """Loops over parts of a range, of which each `step` adds so many `terms` to each sum."""
        if not self._long:
            yield start, stop
            return
        k, size = self._k, max(_BLOCK // terms, 1) * step
        with k.loop(start, stop, size, state) as first:
            last = (first + size).at_most(stop)
            yield first, last
            pending = k.load_int(self._pending) + (last - first)
            k.write(self._pending, pending)
            with k.when(pending >= size, state):
                k.write(self._pending, k.integer(0))
                for index, total in enumerate(self._totals):
                    k.store(total, k.load(total) + state[index])
                    state[index] = k.constant(0)

    def finish(self, state: Carry) -> None:
        for index, total in enumerate(self._totals):
            state[index] += self._k.load(total)

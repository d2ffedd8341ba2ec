"""Counting, and running totals. Each line is taken from its start, so boxes never change a result."""

from dataclasses import dataclass
from typing import Any

from upfold.backends.axes import X
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, sweep
from upfold.backends.cpu.kernels.storage import converted, literal
from upfold.backends.cpu.kernels.walks import box_of, in_vectors, walk
from upfold.backends.cpu.llvm.emitter import WORD, Count
from upfold.backends.cpu.llvm.values import Int, Pointer
from upfold.ir.ops.scan import Scan
from upfold.support.types import compute_type


@dataclass(frozen=True)
class Positions(Kernel):
    """Of a list."""

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, first = arguments.output, arguments.output.lo[X]
        target, steps = output.address_at({X: first}), k.integers(range(k.lanes)) + first
        sweep(output, target, output.length(X), lambda i, lanes: k.store(target + i * WORD, steps + i, lanes))


@dataclass(frozen=True)
class RunningTotals(Kernel):
    """`op.axis` is one of the five. Lanes lie `across` another, whose totals are kept in the workspace."""

    op: Scan
    outer: tuple[int, ...]
    across: int | None

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, source, op, axis = arguments.output, arguments.source, self.op, self.op.axis
        length, lo, hi = source.hi[axis], output.lo[axis], output.hi[axis]
        # Counted from where the totals start.
        first, end = (length - hi, length - lo) if op.reverse else (lo, hi)
        steps = (source.stride[axis], output.stride[axis])
        kind = "float64" if "float" in source.dtype else compute_type(source.dtype)
        neutral = literal(k, op.neutral, kind)

        def advance(total: Any, origin: Pointer, target: Pointer, index: Int, lanes: Count) -> Any:
            place = length - 1 - index if op.reverse else index
            loaded = source.load_value(origin + place * steps[0], lanes)
            term = converted(loaded if total.lanes else loaded.lane(0), kind)
            after = total + term if op.operation == "add" else total * term
            with k.when(index >= first):
                result = converted(total if op.exclusive else after, compute_type(output.dtype))
                output.store_value(target + place * steps[1], result.splat(k.lanes), lanes)
            return after

        with walk(box_of(output, self.outer), source, output) as (origin, target):
            if self.across is None:
                total = [neutral.lane(0)]
                with k.loop(0, end, 1, total) as index:
                    total[0] = advance(total[0], origin, target, index, 1)
                return
            start, width = output.lo[self.across], output.length(self.across)
            with k.loop(0, width, k.lanes) as i:
                k.write(arguments.workspace + i * WORD, neutral)

            def advance_vector(i: Int, lanes: Count) -> None:
                kept, column = arguments.workspace + i * WORD, start + i
                total = k.read(type(neutral), neutral.element, kept, k.lanes)
                ends = (origin + column * source.item, target + column * output.item)
                k.write(kept, advance(total, *ends, index, lanes))

            with k.loop(0, end) as index:
                in_vectors(k, width, advance_vector)

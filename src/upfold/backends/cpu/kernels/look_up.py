"""Looks bytes up in a table of 256, held in registers where the instruction set can shuffle bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

from upfold.backends.axes import Order
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, vectors_between
from upfold.backends.cpu.llvm.emitter import FLOAT
from upfold.backends.cpu.llvm.values import Int, Pointer

_ENTRIES = 256


@dataclass(frozen=True)
class LookUpBytes(Kernel):
    """The inputs are the bytes and the table."""

    order: Order

    def emit(self, k: Builder, arguments: Arguments) -> None:
        output, source, table = arguments.output, arguments.source, arguments.inputs[1].base
        *outer, second, inner = self.order
        width, vector_bytes = output.length(inner), k.lanes * FLOAT
        # Where nothing lies between the innermost runs, they make one long run.
        joined = output.is_dense(self.order, width) & source.is_dense(self.order, width)
        step = k.select(joined, output.length(second), k.integer(1))
        count, parts = width * step, _table_parts(k, table)
        # Short runs, such as a few channels of a concatenation, fill only the start of a vector.
        sizes = [vector_bytes, vector_bytes // 2, vector_bytes // 4, 1] if parts else [1]
        for size, larger in zip(sizes, [1 << 62, *sizes], strict=False):
            with k.when(count.within(size, larger)), output.positions(outer) as position:
                position |= {second: output.lo[second], inner: output.lo[inner]}
                rows = [view.address_at(position) for view in (source, output)]
                with k.repeat(0, output.length(second), step, rows):
                    with vectors_between(k, k.integer(0), count, size) as index:
                        k.write(rows[1] + index, _entries(k, table, parts, rows[0] + index, size))
                    rows[:] = rows[0] + source.stride[second], rows[1] + output.stride[second]


def _table_parts(k: Builder, table: Pointer) -> list[Int]:
    size = k.isa.byte_table
    starts = range(0, _ENTRIES, size) if size else ()
    return [k.read(Int, "i8", table + start, size).splat(max(size, k.lanes * FLOAT)) for start in starts]


def _entries(k: Builder, table: Pointer, parts: Sequence[Int], address: Pointer, count: int) -> Int:
    if count == 1:
        return k.read(Int, "i8", table + k.read(Int, "i8", address).resized("i64"))
    lanes: list[int | None] = [*range(count)]
    indices = k.read(Int, "i8", address, count).shuffle(lanes + [None] * (k.lanes * FLOAT - count))
    bit = k.isa.byte_table
    within_part = indices & bit - 1
    results = [k.isa.permute_bytes(part, within_part) for part in parts]
    # Each higher bit of the index chooses between two halves of what is left.
    while len(results) > 1:
        is_low = (indices & bit).equals(0)
        results = [k.select(is_low, *pair) for pair in zip(results[::2], results[1::2], strict=True)]
        bit *= 2
    return results[0].shuffle(lanes)

"""What every kernel is given: views of its tensors, its record, and some memory to work in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import ClassVar

from upfold.backends.cpu.codegen.builder import FLOAT, Builder, Carry
from upfold.backends.cpu.codegen.records import Address, Numbers, Record
from upfold.backends.cpu.codegen.values import Float, Int, Pointer

# Every tensor has these five axes. Missing spatial ones have size 1.
N, Z, Y, X, C = AXES = range(5)
SPATIAL = (Z, Y, X)

# The axes from outermost to innermost in memory. The innermost is always contiguous.
Order = tuple[int, int, int, int, int]
INTERLEAVED: Order = (N, Z, Y, X, C)
PLANAR: Order = (N, C, Z, Y, X)

# A kernel returns this if it met a non-finite value that its method may have spread too far.
NOT_FINITE = 1


class View(Record):
    """The box of a tensor from `lo` up to `hi`: what to write of an output, what exists of an input.

    `base` is where the tensor's first element would be, which may lie outside the box's memory.
    """

    base = Address()
    stride = Numbers(5)  # in bytes; 0 along an axis that broadcasts
    lo = Numbers(5)
    hi = Numbers(5)

    def length(self, axis: int) -> Int:
        return self.hi[axis] - self.lo[axis]

    def holds(self, axis: int, index: Int) -> Int:
        return index.within(self.lo[axis], self.hi[axis])

    def address_at(self, position: dict[int, Int]) -> Pointer:
        """Axes that `position` leaves out are at 0."""
        offset = self.k.integer(0)
        for axis, index in position.items():
            offset = index * self.stride[axis] + offset
        return self.base + offset

    def is_dense(self, order: Order, count: Int) -> Int:
        """Whether runs of `count` elements along the innermost axis follow each other with no gap."""
        return self.stride[order[3]].equals(count * FLOAT)

    @contextmanager
    def positions(self, axes: Sequence[int]) -> Iterator[dict[int, Int]]:
        """Nested loops over the box, which is never empty for an output."""
        with ExitStack() as loops:
            yield {axis: loops.enter_context(self.k.repeat(self.lo[axis], self.hi[axis])) for axis in axes}


class Arguments:
    def __init__(self, k: Builder) -> None:
        self.record, self.scalars, output, self._inputs, self.workspace = k.arguments
        self.output = View(k, output)
        self.source = self.input(0)

    def input(self, index: int) -> View:
        return View.at(self.output.k, self._inputs, index)


@dataclass(frozen=True)
class Kernel:
    """Subclasses' fields are all that their code depends on."""

    argument_count: ClassVar[int] = 5

    def generate(self, k: Builder) -> Int | None:
        return self.emit(k, Arguments(k))

    def emit(self, k: Builder, arguments: Arguments) -> Int | None:
        raise NotImplementedError


def sweep(k: Builder, count: Int | int, body: Callable[[Int, Int | int | None], None]) -> None:
    """Covers `count` floats by calls of `body(byte offset, lanes to touch or None for all)`.

    The last vector overlaps the one before it, so `body` must not read what it writes.
    """
    if isinstance(count, int) and count <= k.lanes:
        body(k.integer(0), count)
        return
    count = k.integer(count)
    with k.when(count >= k.lanes):
        last = (count - k.lanes) * FLOAT
        with k.repeat(0, count * FLOAT, k.lanes * FLOAT) as offset:
            body(offset.at_most(last), None)
    with k.when(count.within(1, k.lanes)):
        body(k.integer(0), count)


def larger(k: Builder, a: Float, b: Float) -> Float:
    """NaN if either is."""
    return k.select(b.is_nan(), b, k.select(a < b, b, a))


def copy_run(k: Builder, target: Pointer, source: Pointer, count: Int | int) -> None:
    sweep(k, count, lambda offset, lanes: k.store(target + offset, k.load(source + offset, lanes), lanes))


@contextmanager
def channel_vectors(k: Builder, lo: Int, hi: Int, width: int, carry: Carry | None = None) -> Iterator[Int]:
    """Loops over channels, `width` at a time, and gives byte offsets. The last overlaps the one before."""
    last = (hi - width) * FLOAT
    with k.repeat(lo * FLOAT, hi * FLOAT, width * FLOAT, carry) as offset:
        yield offset.at_most(last)

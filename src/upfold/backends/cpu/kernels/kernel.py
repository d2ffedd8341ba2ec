"""What every kernel is given: views of its tensors, its record, and some memory to work in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import ClassVar

from upfold.backends.axes import Order
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.records import Address, Numbers, Record
from upfold.backends.cpu.kernels.storage import item_bytes, load_bits, load_value, store_bits, store_value
from upfold.backends.cpu.llvm.emitter import FLOAT, Carry, Count
from upfold.backends.cpu.llvm.values import Float, Int, Number, Pointer
from upfold.support.types import DType

# From this many vectors on, aligning the stores is worth one more.
_LONG_RUN = 12


class View(Record):
    """The box of a tensor from `lo` up to `hi`: what to write of an output, what exists of an input.

    `base` is where the tensor's first element would be, which may lie outside the box's memory.
    """

    base = Address()
    stride = Numbers(5)  # in bytes; 0 along an axis that broadcasts
    lo = Numbers(5)
    hi = Numbers(5)

    def __init__(self, k: Builder, address: Pointer, dtype: DType = "float32", raw: bool = False) -> None:
        """A `raw` view's values are only moved, so they stay the bits that they are stored as."""
        super().__init__(k, address)
        self.dtype, self.item, self._raw = dtype, item_bytes(dtype), raw

    def load(self, address: Pointer, count: Count = None) -> Float:
        """In float32, unless the view is raw."""
        if self._raw:
            return load_bits(self.k, self.dtype, address, count).as_float()
        return self.load_value(address, count).to_float()

    def store(self, address: Pointer, value: Float, count: Count = None) -> None:
        if self._raw:
            store_bits(self.k, self.dtype, address, value.bits(), count)
        else:
            self.store_value(address, value, count)

    def load_value(self, address: Pointer, count: Count = None) -> Number:
        """Exactly, in the tensor's own compute type."""
        return load_value(self.k, self.dtype, address, count)

    def store_value(self, address: Pointer, value: Number, count: Count = None) -> None:
        store_value(self.k, self.dtype, address, value, count)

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
        return self.stride[order[3]].equals(count * self.item)

    @contextmanager
    def positions(self, axes: Sequence[int]) -> Iterator[dict[int, Int]]:
        """Nested loops over the box, which is never empty for an output."""
        with ExitStack() as loops:
            yield {axis: loops.enter_context(self.k.repeat(self.lo[axis], self.hi[axis])) for axis in axes}


def for_moving(source: View, output: View) -> tuple[View, View]:
    """The two views, raw if that changes nothing."""
    raw = source.dtype == output.dtype and source.dtype != "float32"
    return View(source.k, source.address, source.dtype, raw), View(
        output.k, output.address, output.dtype, raw
    )


class Arguments:
    def __init__(self, k: Builder, output: DType, inputs: Sequence[DType]) -> None:
        self.record, self.scalars, output_view, input_views, self.workspace = k.arguments
        self.output = View(k, output_view, output)
        self.inputs = [View(k, input_views + i * View.size, dtype) for i, dtype in enumerate(inputs)]
        self.source = self.inputs[0]


@dataclass(frozen=True)
class Kernel:
    """Subclasses' fields, and the types of their tensors, are all that their code depends on."""

    uses_matrices: ClassVar[bool] = False

    def emit(self, k: Builder, arguments: Arguments) -> Int | None:
        """Only a kernel that may find a `Fault` has a result."""
        raise NotImplementedError


@dataclass(frozen=True)
class TypedKernel:
    kernel: Kernel
    output: DType
    inputs: tuple[DType, ...]
    argument_count: ClassVar[int] = 5

    @property
    def uses_matrices(self) -> bool:
        return self.kernel.uses_matrices

    def generate(self, k: Builder) -> Int | None:
        return self.kernel.emit(k, Arguments(k, self.output, self.inputs))


def sweep(output: View, target: Pointer, count: Int | int, body: Callable[[Int, Count], None]) -> None:
    """Covers `count` elements from `target` on, by calls of `body(first element, lanes to touch)`.

    Vectors overlap at the end, and in a long run also at the start so that the others are aligned. So `body`
    must not read what it writes.
    """
    k = output.k
    if isinstance(count, int) and count <= k.lanes:
        body(k.integer(0), count)
        return
    count = k.integer(count)
    misalignment = target.to_int() // output.item & (k.lanes - 1)
    lead = k.select(count >= _LONG_RUN * k.lanes, misalignment, k.integer(0))
    with k.when(count >= k.lanes), vectors_between(k, -lead, count, k.lanes) as index:
        body(index.at_least(0), None)
    with k.when(count.within(1, k.lanes)):
        body(k.integer(0), count)


@contextmanager
def vectors_between(k: Builder, lo: Int, hi: Int, width: int, carry: Carry | None = None) -> Iterator[Int]:
    """Loops over at least `width` elements, so many at a time. The last vector overlaps the one before."""
    last = hi - width
    with k.repeat(lo, hi, width, carry) as index:
        yield index.at_most(last)


def copy_run(source: View, output: View, origin: Pointer, target: Pointer, count: Int | int) -> None:
    k, (source, output) = source.k, for_moving(source, output)

    def copy(index: Int, lanes: Count) -> None:
        output.store(target + index * output.item, source.load(origin + index * source.item, lanes), lanes)

    if source.dtype != output.dtype or source.item == FLOAT or isinstance(count, int):
        sweep(output, target, count, copy)
        return
    size, vector_bytes = count * source.item, k.lanes * FLOAT
    with k.when(size >= vector_bytes), vectors_between(k, k.integer(0), size, vector_bytes) as offset:
        k.store(target + offset, k.load(origin + offset))
    with k.when(size < vector_bytes):
        sweep(output, target, count, copy)

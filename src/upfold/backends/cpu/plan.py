"""An executable at one exact size. Making one is on the path of every new input size, so it does little."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import ceil, prod
from typing import NamedTuple

from upfold.backends.axes import Box, C, N, X, Y, Z, as_box
from upfold.backends.cpu.codegen.records import Packed, address_of
from upfold.backends.cpu.executable import Buffer, CompiledStep, Placed
from upfold.backends.cpu.execution.buffers import check_room
from upfold.backends.cpu.execution.tables import ARENA, NONE, Launch, PlanHeader
from upfold.backends.cpu.execution.threads import Pool
from upfold.backends.cpu.linking import Linked
from upfold.backends.cpu.llvm.emitter import CACHE_LINE
from upfold.backends.cpu.slices import Work, in_slices
from upfold.backends.derived import Derived
from upfold.ir.dims import Sizes
from upfold.support.integers import ceil_div
from upfold.support.types import Array, Shape

# The first write to a page can cost far more than the step's own work, above all in a virtual machine.
_FRESH_CYCLES_PER_BYTE = 0.5


class _Split(NamedTuple):
    work: Work
    units: list[int]
    boxes: list[int]


class Plan:
    """`result_bytes` is what a run will allocate beside the plan's own needs."""

    def __init__(self, linked: Linked, sizes: Sizes, pool: Pool, result_bytes: int) -> None:
        self.linked, self._executable, self._sizes = linked, linked.executable, sizes
        executable = linked.executable
        self._tables: list[Array] = []
        self._buffer_starts, self.arena_bytes = [], 0
        for tenants in executable.buffers:
            self._buffer_starts.append(self.arena_bytes)
            size = max([prod(sizes.shape(shape)) * item for shape, item in tenants])
            self.arena_bytes += ceil_div(size, CACHE_LINE) * CACHE_LINE
        self.scratch_bytes = executable.scratch_bytes * executable.threads
        # Before the tables, which may be as large.
        check_room(result_bytes + self.arena_bytes)
        self._tensors = Packed([word for tensor in executable.tensors for word in self._entry(tensor)])
        self._splits = [self._split(index, step) for index, step in enumerate(executable.steps)]
        self.table_bytes = sum(table.nbytes for table in self._tables)
        pool.start_workers(executable.threads)
        self._pool_address, self.execute = pool.address, pool.execute
        self._headers: list[Packed] = []
        self.slices = self.slices_for(range(len(executable.steps)))

    def slices_for(self, steps: Iterable[int]) -> list[Array]:
        """The headers that the executor takes, in turn, to run `steps`. They last as long as the plan."""
        slices = in_slices((self._splits[step].work for step in steps), self._executable.threads)
        headers = list(map(self._header, slices))
        self._headers += headers
        return [header.words for header in headers]

    def _header(self, works: Sequence[Work]) -> Packed:
        launches = []
        for step, first_task, tasks, *_ in works:
            _, units, boxes = self._splits[step]
            descriptor = self.linked.descriptors[step].address
            launches += Launch.words(
                descriptor=descriptor, first_task=first_task, tasks=tasks, units=units, boxes=boxes
            )
        return PlanHeader.pack(
            tensors=self._tensors,
            launches=Packed(launches),
            launch_count=len(works),
            pool=self._pool_address,
            threads=self._executable.threads,
            scratch_bytes=self._executable.scratch_bytes,
        )

    def _entry(self, tensor: Placed | Derived[Array]) -> list[int]:
        """The words of a `TensorEntry`."""
        if isinstance(tensor, Derived):
            table = self._array(tensor)
            return [NONE, address_of(table), *_size_words(table.shape, table.strides)]
        memory, item, offset, shape, strides = tensor
        if isinstance(memory, Derived):
            array, start = NONE, address_of(self._array(memory))
        else:
            array, start = (
                (ARENA, self._buffer_starts[memory.number]) if isinstance(memory, Buffer) else (memory, 0)
            )
        sizes = self._sizes
        return [
            array,
            start + sizes[offset] * item,
            *_box_words(sizes.shape(shape), sizes.shape(strides), item),
        ]

    def _array(self, derived: Derived[Array]) -> Array:
        if not derived.depends_on_sizes:
            return self.linked.constant(derived)
        self._tables.append(derived.make(self.linked.weights.known, self._sizes))
        return self._tables[-1]

    def _split(self, index: int, step: CompiledStep) -> _Split:
        """Boxes keep about the volume that the compiler chose."""
        cut, nominal, extent = step.cut, step.nominal, as_box(self._sizes.shape(step.output.shape))
        units = cut.units(extent)
        if 0 in extent:
            return _Split(Work(index, 0, 0, 0), units, units)
        boxes = [ceil_div(n, most) for n, most in zip(units, step.most_units, strict=True)]
        wanted, growth = prod(cut.boxes), prod(extent) / prod(nominal)
        if cut.in_turn:
            boxes[C], boxes[N] = units[C], units[N]
            return _Split(Work(index, 0, prod(boxes), cut.cycles * growth, prod(boxes[Z:C])), units, boxes)
        if extent[C] == nominal[C]:
            boxes[C] = cut.boxes[C]
        if wanted > 1:
            wanted = max(round(wanted * growth), prod(boxes))
            wanted += -wanted % self._executable.threads
            for axis in (N, Z, Y, X):
                if cut.boxes[axis] > 1 or extent[axis] > nominal[axis]:
                    boxes[axis] = min(ceil(wanted * boxes[axis] / prod(boxes)), units[axis])
                    if prod(boxes) >= wanted:
                        break
        faults = prod(extent) * step.output.item * _FRESH_CYCLES_PER_BYTE
        return _Split(Work(index, 0, prod(boxes), cut.cycles * growth + faults), units, boxes)


def _size_words(extent: Box, strides: Sequence[int]) -> list[int]:
    """A stride of 0 lets an axis of one element broadcast."""
    return [*extent, *[stride if n > 1 else 0 for stride, n in zip(strides, extent, strict=True)]]


@lru_cache(maxsize=256)
def _box_words(shape: Shape, strides: Shape, item: int) -> list[int]:
    return _size_words(as_box(shape), [stride * item for stride in as_box(strides)])

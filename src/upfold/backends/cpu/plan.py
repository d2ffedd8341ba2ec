"""A schedule at one exact size. Making one is on the path of every new input size, so it does little."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from math import ceil, prod
from typing import NamedTuple

from upfold.backends.axes import Box, C, N, Order, X, Y, Z, as_box, dense_strides
from upfold.backends.cpu.codegen.builder import CACHE_LINE
from upfold.backends.cpu.codegen.records import Packed, address_of
from upfold.backends.cpu.execution.buffers import check_room
from upfold.backends.cpu.execution.tables import ARENA, FIRST_INPUT, NONE, Launch, PlanHeader
from upfold.backends.cpu.execution.threads import Pool
from upfold.backends.cpu.schedule import Schedule
from upfold.backends.cpu.slices import Work, in_slices
from upfold.backends.cpu.stage import SizedTable
from upfold.support.types import Array, Shape

# The first write to a page can cost far more than the step's own work, above all in a virtual machine.
_FRESH_CYCLES_PER_BYTE = 0.5


class _Split(NamedTuple):
    work: Work
    units: list[int]
    boxes: list[int]


class Plan:
    """`result_bytes` is what a run will allocate beside the plan's own needs."""

    def __init__(
        self, schedule: Schedule, shapes: Mapping[str, Shape], pool: Pool, result_bytes: int
    ) -> None:
        self.schedule, self._shapes = schedule, schedule.layouts.with_twins(shapes)
        recipes = schedule.recipes
        self._tables: list[Array] = []
        self._arrays: dict[str, tuple[int, int]] = {
            name: (index, 0)
            for index, name in enumerate((*schedule.graph.inputs, *schedule.graph.outputs), FIRST_INPUT)
        }
        self._arrays.update({name: (NONE, address_of(array)) for name, array in schedule.constants.items()})
        self.arena_bytes = 0
        for names in schedule.buffers:
            self._arrays.update(dict.fromkeys(names, (ARENA, self.arena_bytes)))
            size = max([prod(self._shapes[name]) * schedule.item_bytes[name] for name in names])
            self.arena_bytes += -(-size // CACHE_LINE) * CACHE_LINE
        self._thread_bytes = schedule.scratch_bytes(self._shapes)
        self.scratch_bytes = self._thread_bytes * schedule.threads
        # Before the tables, which may be as large.
        check_room(result_bytes + self.arena_bytes)
        self._tensors = Packed([word for tensor in schedule.tensors for word in self._entry(tensor)])
        self._splits = [self._split(index) for index in range(len(recipes))]
        self.table_bytes = sum(table.nbytes for table in self._tables)
        pool.start_workers(schedule.threads)
        self._pool_address, self.execute = pool.address, pool.execute
        self._headers: list[Packed] = []
        self.slices = self.slices_for(range(len(recipes)))

    def slices_for(self, steps: Iterable[int]) -> list[Array]:
        """The headers that the executor takes, in turn, to run `steps`. They last as long as the plan."""
        slices = in_slices((self._splits[step].work for step in steps), self.schedule.threads)
        headers = list(map(self._header, slices))
        self._headers += headers
        return [header.words for header in headers]

    def _header(self, works: Sequence[Work]) -> Packed:
        launches = []
        for step, first_task, tasks, _ in works:
            _, units, boxes = self._splits[step]
            recipe = self.schedule.recipes[step].address
            launches += Launch.words(
                recipe=recipe, first_task=first_task, tasks=tasks, units=units, boxes=boxes
            )
        return PlanHeader.pack(
            tensors=self._tensors,
            launches=Packed(launches),
            launch_count=len(works),
            pool=self._pool_address,
            threads=self.schedule.threads,
            scratch_bytes=self._thread_bytes,
        )

    def _entry(self, tensor: str | SizedTable | Array) -> list[int]:
        """The words of a `TensorEntry`."""
        if not isinstance(tensor, str):
            table = tensor.make(self._shapes) if isinstance(tensor, SizedTable) else tensor
            self._tables.append(table)
            return [NONE, address_of(table), *_size_words(table.shape, table.strides)]
        layouts, shape, item = self.schedule.layouts, self._shapes[tensor], self.schedule.item_bytes[tensor]
        if tensor in layouts.inside:
            owner, offset, strides = layouts.place(tensor, self._shapes)
            array, start = self._arrays.get(owner, (NONE, 0))
            return [array, start + offset * item, *_size_words(as_box(shape), [s * item for s in strides])]
        # A tensor that is only ever local has no memory, but its views need its extent.
        words = _dense_words(shape, layouts.orders[tensor], item)
        return [*self._arrays.get(tensor, (NONE, 0)), *words]

    def _split(self, index: int) -> _Split:
        """Boxes keep about the volume that the schedule chose."""
        schedule = self.schedule
        step, nominal = schedule.steps[index], schedule.extents[index]
        cut, extent = step.cut, as_box(self._shapes[step.output])
        units = cut.units(extent)
        if 0 in extent:
            return _Split(Work(index, 0, 0, 0), units, units)
        boxes = [-(-n // most) for n, most in zip(units, schedule.most_units[index], strict=True)]
        boxes[C] = cut.boxes[C]
        wanted, growth = prod(cut.boxes), prod(extent) / prod(nominal)
        if wanted > 1:
            wanted = max(round(wanted * growth), prod(boxes))
            wanted += -wanted % schedule.threads
            for axis in (N, Z, Y, X):
                if cut.boxes[axis] > 1 or extent[axis] > nominal[axis]:
                    boxes[axis] = min(ceil(wanted * boxes[axis] / prod(boxes)), units[axis])
                    if prod(boxes) >= wanted:
                        break
        faults = prod(extent) * schedule.item_bytes[step.output] * _FRESH_CYCLES_PER_BYTE
        return _Split(Work(index, 0, prod(boxes), cut.cycles * growth + faults), units, boxes)


def _size_words(extent: Box, strides: Sequence[int]) -> list[int]:
    """A stride of 0 lets an axis of one element broadcast."""
    return [*extent, *[stride if n > 1 else 0 for stride, n in zip(strides, extent, strict=True)]]


@lru_cache(maxsize=256)
def _dense_words(shape: Shape, order: Order, item: int) -> list[int]:
    return _size_words(as_box(shape), [stride * item for stride in dense_strides(as_box(shape), order)])

"""Runs one task: finds its box, works out what each stage needs of the one before, and calls the kernels."""

from dataclasses import dataclass
from typing import ClassVar

from upfold.backends.axes import AXES, C, N, X, Y, Z
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.records import Address, Record
from upfold.backends.cpu.execution.tables import (
    NONE,
    CallDescriptor,
    Fault,
    Launch,
    PlanHeader,
    StepDescriptor,
    TensorEntry,
    ViewDescriptor,
)
from upfold.backends.cpu.kernels.kernel import View
from upfold.backends.cpu.kernels.resample import Table
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, WORD
from upfold.backends.cpu.llvm.values import Int, Pointer

# Tasks are numbered with channels varying slowest, so that a thread keeps to the same weights.
TASK_ORDER = (C, N, Z, Y, X)


class Job(Record):
    """What the threads need to know of the step under way."""

    plan = Address()
    arrays = Address()  # a Python tuple of NumPy arrays
    launch = Address()
    fault = Address()


def array_data(k: Builder, arrays: Pointer, index: Int | int) -> Pointer:
    """Reads an array's address from its object, which is several times faster than asking Python for it.

    NumPy's binary interface puts the address right after the object's header.
    """
    return k.load_pointer(k.load_pointer(arrays + tuple.__basicsize__ + index * WORD) + object.__basicsize__)


def scratch_for_views(count: int) -> int:
    """What the views take of a task's scratch, beside the local ones' own data."""
    return count * (View.size + CACHE_LINE)


@dataclass(frozen=True)
class TaskRunner:
    """Takes the job, the address of the task's number, and the thread's scratch."""

    argument_count: ClassVar[int] = 3

    def generate(self, k: Builder) -> None:
        job, task, views = Job(k, k.arguments[0]), k.load_int(k.arguments[1]), k.arguments[2]
        launch = Launch(k, job.launch)
        descriptor = StepDescriptor(k, launch.descriptor)
        free = [views + descriptor.view_count * View.size]
        with k.repeat(0, descriptor.view_count, 1, free) as index:
            view, how = View.at(k, views, index), ViewDescriptor.at(k, descriptor.views, index)
            with k.when(how.parent.equals(NONE)):
                _whole_tensor(k, job, view, how.tensor)
                with k.when(index.equals(0)):
                    _own_box(view, launch, descriptor, launch.first_task + task)
            with k.when(how.parent >= 0, free):
                parent = View.at(k, views, how.parent)
                _needed_box(k, job, view, how, parent)
                with k.when(how.in_place.equals(NONE), free):
                    free[0] += _allocate(k, view, how, free[0])
                with k.when(how.in_place >= 0):
                    view.base = parent.base + how.in_place * parent.stride[C]
                    for axis in AXES:
                        view.stride[axis] = parent.stride[axis]
        with k.repeat(0, descriptor.call_count) as index:
            call = CallDescriptor.at(k, descriptor.calls, index)
            output, inputs = View.at(k, views, call.output), View.at(k, views, call.first_input)
            with k.when(_has_elements(output)):
                arguments = (call.record, call.scalars, output.address, inputs.address, free[0])
                with k.when(k.call(call.function, *arguments) > 0):
                    fault = Fault(k, job.fault)
                    with k.when(k.compare_exchange(fault.call, k.integer(0), call.address.to_int())):
                        fault.copy_from(Fault(k, free[0]))


def _tensor(k: Builder, job: Job, index: Int) -> TensorEntry:
    return TensorEntry.at(k, PlanHeader(k, job.plan).tensors, index)


def _tensor_start(k: Builder, job: Job, tensor: TensorEntry) -> Pointer:
    start = [k.null()]
    with k.when(tensor.array >= 0, start):
        start[0] = array_data(k, job.arrays, tensor.array)
    return start[0] + tensor.offset


def _has_elements(view: View) -> Int:
    result = view.length(0) > 0
    for axis in AXES[1:]:
        result &= view.length(axis) > 0
    return result


def _whole_tensor(k: Builder, job: Job, view: View, index: Int) -> None:
    tensor = _tensor(k, job, index)
    view.base = _tensor_start(k, job, tensor)
    for axis in AXES:
        view.stride[axis], view.lo[axis], view.hi[axis] = tensor.stride[axis], 0, tensor.extent[axis]


def _own_box(view: View, launch: Launch, descriptor: StepDescriptor, task: Int) -> None:
    k, rest = view.k, [task]
    for axis in reversed(TASK_ORDER):
        boxes = launch.boxes[axis]
        with k.when(boxes > 1, rest):
            index, rest[0] = rest[0] % boxes, rest[0] // boxes
            lo, hi = (
                i * launch.units[axis] // boxes * descriptor.unit[axis] - descriptor.shift[axis]
                for i in (index, index + 1)
            )
            view.lo[axis] = lo.at_least(0)
            view.hi[axis] = k.select(index + 1 < boxes, hi, view.hi[axis])


def _needed_box(k: Builder, job: Job, view: View, how: ViewDescriptor, parent: View) -> None:
    """Nothing checks the box against the scratch: `boxes.scratch_bytes` must bound whatever this gives."""
    wanted = _has_elements(parent)
    with k.repeat(0, len(AXES)) as axis:
        # The first and the last index needed.
        ends = [parent.lo[axis] + how.shift[axis], parent.hi[axis] + how.shift[axis] - 1]
        with k.when(how.divisor[axis] > 1, ends):
            ends[:] = [end // how.divisor[axis] for end in ends]
        ends = [ends[0] * how.step[axis] + how.before[axis], ends[1] * how.step[axis] + how.after[axis]]
        with k.when(wanted & (how.table[axis] >= 0), ends):
            entry = _tensor(k, job, how.table[axis])
            table = Table(k, _tensor_start(k, job, entry), entry.stride[Y])
            ends[:] = [
                table.read(Table.FIRST, parent.lo[axis]),
                table.read(Table.SECOND, parent.hi[axis] - 1),
            ]
        multiple = how.multiple[axis]
        with k.when(multiple > 1, ends):
            ends[:] = [ends[0] // multiple * multiple, ends[1] // multiple * multiple + multiple - 1]
        with k.when((how.tensor >= 0) & (axis < C), ends):
            ends[:] = [ends[0].at_least(0), ends[1].at_most(_tensor(k, job, how.tensor).extent[axis] - 1)]
        view.lo[axis] = ends[0]
        view.hi[axis] = k.select(wanted, (ends[1] + 1).at_least(ends[0]), ends[0])


def _allocate(k: Builder, view: View, how: ViewDescriptor, start: Pointer) -> Int:
    """Lays the box out densely from `start`, and returns the bytes taken."""
    size, base = how.item, start
    for position in reversed(AXES):
        axis = how.order[position]
        view.stride[axis] = size
        base += view.lo[axis] * size * -1
        size *= view.hi[axis] - view.lo[axis]
    view.base = base
    return (size + CACHE_LINE - 1) & -CACHE_LINE

"""A schedule at one exact size, and what a program keeps on one device."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyopencl as cl

from upfold.backends.gpu.allocation import check_size, new_buffer, upload
from upfold.backends.gpu.building import build_kernels, most_threads
from upfold.backends.gpu.codegen.builder import Binding, Kernel, Shapes
from upfold.backends.gpu.devices import LESS_MEMORY
from upfold.backends.gpu.queues import Queue
from upfold.backends.gpu.schedule import Schedule
from upfold.support.errors import Error
from upfold.support.types import Array

# With fewer under way, the device would idle between steps.
_STEPS_AHEAD = 2


class _Launch(NamedTuple):
    kernel: cl.Kernel
    work: tuple[int]
    threads: tuple[int]
    # A string names one of a run's arrays, and an integer one of the buffers for intermediate tensors.
    arguments: list[Any]
    arrays: list[tuple[int, str]]


class Plan(NamedTuple):
    schedule: Schedule
    launches: list[_Launch | None]  # None for a step with nothing to do
    buffer_sizes: list[int]
    table_bytes: int  # on the device, for this size alone


class Residence:
    """A program's kernels, weights and intermediate tensors on one device of one context."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self._context, self._device = context, device
        self._kernels: dict[Kernel, cl.Kernel] = {}
        # Arrays go by identity, so each entry keeps its array alive.
        self._uploads: dict[int, tuple[Array, cl.Buffer]] = {}
        self._buffers: dict[int, cl.Buffer] = {}
        self._bound: Plan | None = None  # whose arguments the kernels hold
        self._last: tuple[cl.CommandQueue, cl.Event] | None = None

    def build(self, schedule: Schedule) -> int | None:
        """If some kernel cannot have the work-group that it needs, returns the size that it can have."""
        kernels = [kernel for step in schedule.steps for kernel in step.kernels]
        if missing := [kernel for kernel in kernels if kernel not in self._kernels]:
            self._kernels.update(build_kernels(self._context, self._device, missing))
        limits = ((k.threads, most_threads(self._kernels[k], self._device)) for k in kernels if k.cooperative)
        return min((most for threads, most in limits if most < threads), default=None)

    def keep_only(self, schedules: Sequence[Schedule]) -> None:
        kernels = {kernel for schedule in schedules for step in schedule.steps for kernel in step.kernels}
        used = {id(binding) for kernel in kernels for binding in kernel.bindings}
        used |= {id(array) for schedule in schedules for array in schedule.constants.values()}
        self._kernels = {kernel: built for kernel, built in self._kernels.items() if kernel in kernels}
        self._uploads = {key: entry for key, entry in self._uploads.items() if key in used}

    def free_intermediates(self) -> None:
        """Some drivers grant a buffer that they cannot back, and then fail every run that uses it."""
        self._bound, self._buffers = None, {}

    def plan(self, schedule: Schedule, shapes: Shapes, arrays: Sequence[str]) -> Plan:
        shapes = schedule.layouts.with_twins(shapes)
        sizes = [max([schedule.size(name, shapes) for name in names]) for names in schedule.buffers]
        self._check_room([*sizes, *(schedule.size(name, shapes) for name in arrays)])
        places = {name: index for index, names in enumerate(schedule.buffers) for name in names}
        tables: list[cl.Buffer] = []

        def argument(binding: Binding) -> Any:
            if isinstance(binding, str) and binding not in schedule.constants:
                return places.get(binding, binding)
            if callable(binding):
                tables.append(upload(self._context, self._device, binding(shapes)))
                return tables[-1]
            array = schedule.constants[binding] if isinstance(binding, str) else binding
            if id(array) not in self._uploads:
                self._uploads[id(array)] = array, upload(self._context, self._device, array)
            return self._uploads[id(array)][1]

        launches: list[_Launch | None] = []
        for step in schedule.steps:
            if 0 in shapes[step.node.output]:
                launches.append(None)
                continue
            kernel, sized = step.at(shapes, schedule.target)
            built, arguments = self._kernels[kernel], [*map(argument, kernel.bindings), *sized.numbers]
            threads = min(kernel.threads, most_threads(built, self._device))
            named = [(index, name) for index, name in enumerate(arguments) if isinstance(name, str)]
            launches.append(
                _Launch(built, (-(-sized.work_items // threads) * threads,), (threads,), arguments, named)
            )
        return Plan(schedule, launches, sizes, sum(table.size for table in tables))

    def run(
        self, queue: Queue, plan: Plan, arrays: Mapping[str, Any], after: list[cl.Event], paced: bool
    ) -> list[cl.Event]:
        """Enqueues the steps, and returns an event for each that has work.

        Nothing takes a step back, so a `paced` run stays just ahead of the device. Ctrl-C then cuts it short.
        """
        if plan is not self._bound:
            self._bind(plan)
        ordered = queue.ordered
        events: list[cl.Event] = []
        if plan.buffer_sizes and self._last and not (ordered and self._last[0] is queue.raw):
            # The last run may still be using the intermediate tensors.
            self._last[0].flush()
            after = [*after, self._last[1]]
        try:
            for launch in filter(None, plan.launches):
                if paced and len(events) >= _STEPS_AHEAD:
                    queue.wait(events[-_STEPS_AHEAD])
                for index, name in launch.arrays:
                    launch.kernel.set_arg(index, arrays[name])
                events.append(
                    cl.enqueue_nd_range_kernel(
                        queue.raw, launch.kernel, launch.work, launch.threads, None, after
                    )
                )
                after = [] if ordered else events[-1:]
        except BaseException:
            # An interruption may have come between a step and the record of its event.
            cl.enqueue_barrier(queue.raw, wait_for=after)
            events.append(cl.enqueue_marker(queue.raw))
            raise
        finally:
            if events:
                queue.last = events[-1]
                if plan.buffer_sizes:
                    self._last = queue.raw, events[-1]
        return events

    def _bind(self, plan: Plan) -> None:
        self._bound = None
        for index, size in enumerate(plan.buffer_sizes):
            if index not in self._buffers or self._buffers[index].size < size:
                self._buffers.pop(index, None)
                self._buffers[index] = new_buffer(self._context, self._device, size)
        for launch in filter(None, plan.launches):
            for index, value in enumerate(launch.arguments):
                if not isinstance(value, str):
                    launch.kernel.set_arg(index, self._buffers[value] if isinstance(value, int) else value)
        self._bound = plan

    def _check_room(self, sizes: Sequence[int]) -> None:
        """Some drivers grant more than they have, and fail only while a kernel runs."""
        device = self._device
        check_size(device, max(sizes))
        if sum(sizes) > device.global_mem_size:
            raise Error(
                f"this run needs {sum(sizes) / 2**20:.0f} MiB of memory, but the OpenCL device "
                f"{device.name.strip()} has {device.global_mem_size / 2**20:.0f} MiB: {LESS_MEMORY}"
            )

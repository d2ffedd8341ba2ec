"""A graph made runnable on an OpenCL device, at any input size."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from math import inf
from statistics import median
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray

from upfold.backends.gpu import arrays as device_arrays
from upfold.backends.gpu.call import Call
from upfold.backends.gpu.codegen.builder import Shapes
from upfold.backends.gpu.devices import MOST_CONTEXTS, explained, find_device, target_of
from upfold.backends.gpu.lowering.nodes import Lowering
from upfold.backends.gpu.lowering.problem import Method, Problem
from upfold.backends.gpu.plan import Plan, Residence
from upfold.backends.gpu.process import check_process, keep_in_forks, using_driver
from upfold.backends.gpu.queues import Queue
from upfold.backends.gpu.schedule import Schedule, schedule_key
from upfold.backends.gpu.target import Target
from upfold.backends.gpu.tuned import best_methods
from upfold.backends.report import StepReport
from upfold.backends.shapes import infer_shapes, with_own_operators
from upfold.ir.graph import Graph
from upfold.ir.passes.split_by_axis import split_by_axis
from upfold.ir.passes.widen_float16 import widen_float16
from upfold.support.errors import Error
from upfold.support.native_threads import Lock, gets_signals
from upfold.support.types import Layout, Shape, from_channels_first
from upfold.support.types import Method as MethodName

_MOST_PLANS, _MOST_TABLE_BYTES = 64, 64 << 20
_MOST_SCHEDULES = 8
# The driver's own wait ends soonest, but is deaf to Ctrl-C. It is for runs that last took less than this.
_QUICK_SECONDS = 0.1


@dataclass(slots=True)
class _Ready:
    plan: Plan
    shapes: list[Shape]  # of the output arrays
    seconds: float = inf  # that the last run on NumPy arrays took


class _Site:
    """All that belongs to one device of one context."""

    def __init__(self, queue: Queue) -> None:
        self.residence, self.target = Residence(queue.context, queue.device), target_of(queue.device)
        self.plans: dict[Hashable, _Ready] = {}
        keep_in_forks(self)

    def add(self, key: Hashable, ready: _Ready) -> None:
        plans = _with_newest(self.plans, key, ready, _MOST_PLANS)
        while len(plans) > 1 and sum(each.plan.table_bytes for each in plans.values()) > _MOST_TABLE_BYTES:
            del plans[next(iter(plans))]
        self.plans = plans


class Program:
    """NumPy arrays run on device number `index`, and device arrays on their own queue.

    `choose` stands in for the cost model, so that tuning and tests can force any method.
    """

    def __init__(
        self,
        graph: Graph,
        layout: Layout = "channels_first",
        method: MethodName = "auto",
        index: int = 0,
        choose: Callable[[Problem], Method] | None = None,
    ) -> None:
        self._arguments = (graph, layout, method, index, choose)
        self._graph, self._layout = (
            with_own_operators(split_by_axis(widen_float16(graph, narrow_products=True))),
            layout,
        )
        self._device, self._where = find_device(index), f"opencl:{index}"
        self._lowering = Lowering(self._graph, layout, method == "direct", choose or best_methods())
        self._dtypes = [np.dtype(graph.dtype(name)) for name in graph.outputs]
        self._schedules: dict[Hashable, Schedule] = {}
        self._sites: dict[tuple[cl.Context, cl.Device], _Site] = {}
        # Kernels hold their arguments, and all runs share the intermediate tensors.
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, self._arguments

    def run(self, arrays: tuple[Any, ...], out: Any = None) -> tuple[Any, ...]:
        """Arrays must have the graph's types, and NumPy's be C-contiguous. `out` is for a lone output.

        The results stay on the device if any input is there.
        """
        with using_driver:
            call = None
            try:
                call = Call(self._device, arrays, out)
                if not call.other_queues:
                    return self._run(call, arrays, out)
                call.queue.follow(call.other_queues)
                try:
                    return self._run(call, arrays, out)
                finally:
                    call.queue.lead(call.other_queues)
            except cl.Error as error:
                raise self._failure(error, call) from error

    def explain(self, shapes: Sequence[Shape]) -> list[StepReport]:
        all_shapes = infer_shapes(self._graph, shapes, self._layout)
        return self._usual_schedule(all_shapes).reports(all_shapes, self._where)

    def profile(self, arrays: tuple[Any, ...], repeats: int) -> list[tuple[StepReport, float]]:
        """The median time of each step by the device's own clock, over whole runs."""
        with using_driver:
            call = None
            try:
                call = Call(self._device, arrays, None)
                times = iter(self._step_seconds(call, arrays, repeats))
            except cl.Error as error:
                raise self._failure(error, call) from error
        reports = self.explain([array.shape for array in arrays])
        return [(report, 0.0 if 0 in report.shape else next(times)) for report in reports]

    def choosing(self, choose: Callable[[Problem], Method]) -> "Program":
        """The same program with other methods."""
        return type(self)(*self._arguments[:-1], choose)

    def problems(self, arrays: tuple[Any, ...]) -> list[Problem | None]:
        """For each step, the convolution that it computes."""
        shapes = infer_shapes(self._graph, [array.shape for array in arrays], self._layout)
        schedule = self._usual_schedule(shapes)
        return [self._lowering.problem(schedule.setting, step.node) for step in schedule.steps]

    def _run(self, call: Call, arrays: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
        queue, start = call.queue, time.perf_counter()
        stays = bool(call.resident) and not isinstance(out, np.ndarray)
        with self._lock:
            site, ready = self._ready(queue, arrays)
            if out is not None and out.shape != ready.shapes[0]:
                raise Error(f"out must have shape {ready.shapes[0]}, got {out.shape}")
            paced = not stays and bool(call.resident or ready.seconds > _QUICK_SECONDS) and gets_signals()
            results, events = self._enqueue(call, site, ready, arrays, out, paced)
        if paced and events:
            queue.wait(events[-1])
        if not stays:
            copies = [np.empty(each.shape, each.dtype) for each in results] if out is None else [out]
            for result, copy in zip(results, copies, strict=True):
                device_arrays.copy(queue, result, copy)
            ready.seconds = time.perf_counter() - start
            return tuple(copies)
        if out is not None and results[0] is not out:
            device_arrays.copy(queue, results[0], out)
            results = [out]
        if call.host_memory:
            queue.finish()
        return tuple(results)

    def _step_seconds(self, call: Call, arrays: tuple[Any, ...], repeats: int) -> list[float]:
        usual = call.queue
        usual.follow(call.other_queues)
        arrays = tuple([call.on_device(array) for array in arrays])
        usual.finish()
        timed = cl.CommandQueue(usual.context, usual.device, cl.command_queue_properties.PROFILING_ENABLE)
        call.queue = queue = Queue(timed)
        call.allocator, runs = queue.pool, []
        try:
            for _ in range(repeats + 1):
                with self._lock:
                    runs.append(self._enqueue(call, *self._ready(queue, arrays), arrays, None, False)[1])
                # One run ahead keeps the device busy.
                queue.wait(runs[-2][-1] if len(runs) > 1 and runs[-2] else None)
            queue.finish()
        finally:
            usual.follow([timed])
        return [
            median(event.profile.end - event.profile.start for event in step[1:]) * 1e-9
            for step in zip(*runs, strict=True)
        ]

    def _enqueue(
        self, call: Call, site: _Site, ready: _Ready, arrays: tuple[Any, ...], out: Any, paced: bool
    ) -> tuple[list[DeviceArray], list[cl.Event]]:
        graph, queue = self._graph, call.queue
        inputs = [call.on_device(array) for array in arrays]
        if out is not None and call.can_write(out, inputs[0]):
            results = [out]
        else:
            # A result that is only copied to `out` is dropped in flight, which the queue's pool allows.
            allocator = call.allocator if out is None else queue.pool
            pairs = zip(ready.shapes, self._dtypes, strict=True)
            results = [device_arrays.empty(queue, shape, dtype, allocator) for shape, dtype in pairs]
        used = [*inputs, *results]
        memory = dict(zip((*graph.inputs, *graph.outputs), [array.base_data for array in used], strict=True))
        after = [event for array in used for event in array.events]
        events = site.residence.run(queue, ready.plan, memory, after, paced)
        if events:
            # The last step waited for all that came before. Without the queue's order, nothing else would
            # keep a later call from writing over an input that is still to be read.
            for array in results if queue.ordered else used:
                array.events[:] = events[-1:]
        return results, events

    def _failure(self, error: cl.Error, call: Call | None) -> Error:
        """Frees what can be made again, so that a smaller run finds room."""
        if call is None:
            return explained(error, self._device)
        call.queue.pool.free_idle()
        with self._lock:
            for site in self._sites.values():
                site.residence.free_intermediates()
        return explained(error, call.queue.device)

    def _ready(self, queue: Queue, arrays: tuple[Any, ...]) -> tuple[_Site, _Ready]:
        place, key = (queue.context, queue.device), tuple([array.shape for array in arrays])
        if (site := self._sites.get(place)) is None:
            site = _Site(queue)
            self._sites = _with_newest(self._sites, place, site, MOST_CONTEXTS)
        return site, site.plans.get(key) or self._prepare(site, key)

    def _prepare(self, site: _Site, key: tuple[Shape, ...]) -> _Ready:
        graph, shapes = self._graph, infer_shapes(self._graph, key, self._layout)
        while (threads := site.residence.build(schedule := self._schedule(shapes, site.target))) is not None:
            site.target = replace(site.target, most_threads=threads)
        plan = site.residence.plan(schedule, shapes, (*graph.inputs, *graph.outputs))
        ready = _Ready(plan, [from_channels_first(shapes[name], self._layout) for name in graph.outputs])
        site.add(key, ready)
        if len(self._schedules) == _MOST_SCHEDULES:
            site.residence.keep_only(list(self._schedules.values()))
        return ready

    def _usual_schedule(self, shapes: Shapes) -> Schedule:
        check_process()  # the lock may have been held at the fork
        with self._lock:
            return self._schedule(shapes, target_of(self._device))

    def _schedule(self, shapes: Shapes, target: Target) -> Schedule:
        key = (target, schedule_key(self._graph, shapes))
        if key not in self._schedules:
            schedule = Schedule(self._graph, shapes, self._layout, self._lowering, target)
            self._schedules = _with_newest(self._schedules, key, schedule, _MOST_SCHEDULES)
        return self._schedules[key]


def _with_newest(table: dict[Any, Any], key: Hashable, value: Any, most: int) -> dict[Any, Any]:
    return dict([*table.items(), (key, value)][-most:])

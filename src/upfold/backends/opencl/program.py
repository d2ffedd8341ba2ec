"""A graph made runnable on an OpenCL device, at any input size."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray

from upfold.backends.opencl import arrays as device_arrays
from upfold.backends.opencl.codegen.builder import Shapes
from upfold.backends.opencl.devices import check_process, explaining_errors, find_device, own_queue, target_of
from upfold.backends.opencl.lowering.nodes import Lowering
from upfold.backends.opencl.lowering.problem import Method, Problem
from upfold.backends.opencl.plan import Plan, Residence
from upfold.backends.opencl.schedule import Schedule, schedule_key
from upfold.backends.opencl.target import Target
from upfold.backends.opencl.tuned import best_method
from upfold.backends.report import StepReport
from upfold.backends.shapes import infer_shapes, with_own_operators
from upfold.errors import Error
from upfold.graph.graph import Graph
from upfold.graph.passes.split_by_axis import split_by_axis
from upfold.ops.base import Layout, Shape, from_channels_first
from upfold.ops.base import Method as MethodName

_MOST_PLANS = 64
_MOST_SCHEDULES = 8
_MOST_CONTEXTS = 8


class _Ready(NamedTuple):
    plan: Plan
    shapes: list[Shape]  # of the output arrays


class _Site:
    """All that belongs to one device of one context."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.residence, self.target = Residence(queue.context, queue.device), target_of(queue.device)
        self.plans: dict[Hashable, _Ready] = {}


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
        choose: Callable[[Problem], Method] = best_method,
    ) -> None:
        self._arguments = (graph, layout, method, index, choose)
        self._graph, self._layout = with_own_operators(split_by_axis(graph)), layout
        self._device, self._where = find_device(index), f"opencl:{index}"
        self._lowering = Lowering(self._graph, layout, method == "direct", choose)
        self._dtypes = [np.dtype(graph.dtype(name)) for name in graph.outputs]
        self._schedules: dict[Hashable, Schedule] = {}
        self._sites: dict[tuple[cl.Context, cl.Device], _Site] = {}
        # Kernels hold their arguments, and all runs share the intermediate tensors.
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, self._arguments

    def run(self, arrays: tuple[Any, ...], out: Any = None) -> tuple[Any, ...]:
        """Arrays must have the graph's types, and NumPy's be C-contiguous. `out` is for a lone output.

        The results stay on the device if any input is there.
        """
        check_process()
        resident = [array for array in (*arrays, out) if isinstance(array, DeviceArray)]
        queue = self._queue(resident)
        with explaining_errors(queue.device):
            results, _ = self._enqueue(queue, arrays, out, resident[0].allocator if resident else None)
            if out is not None:
                if results[0] is not out:
                    device_arrays.copy(queue, results[0], out)
                return (out,)
            if resident:
                return tuple(results)
            copies = tuple([np.empty(result.shape, result.dtype) for result in results])
            for result, copy in zip(results, copies, strict=True):
                device_arrays.copy(queue, result, copy)
            return copies

    def explain(self, shapes: Sequence[Shape]) -> list[StepReport]:
        all_shapes = infer_shapes(self._graph, shapes, self._layout)
        with self._lock:
            return self._schedule(all_shapes, target_of(self._device)).reports(all_shapes, self._where)

    def profile(self, arrays: tuple[Any, ...], repeats: int) -> list[tuple[StepReport, float]]:
        """The median time of each step by the device's own clock, over whole runs."""
        check_process()
        usual = self._queue([array for array in arrays if isinstance(array, DeviceArray)])
        with explaining_errors(usual.device):
            queue = cl.CommandQueue(usual.context, usual.device, cl.command_queue_properties.PROFILING_ENABLE)
            arrays = tuple([device_arrays.on_device(usual, array) for array in arrays])
            usual.finish()
            runs = [self._enqueue(queue, arrays, None, None)[1] for _ in range(repeats + 1)]
            queue.finish()
            times = (
                median(e.profile.end - e.profile.start for e in step[1:]) for step in zip(*runs, strict=True)
            )
            reports = self.explain([array.shape for array in arrays])
            return [(report, 0.0 if 0 in report.shape else next(times) * 1e-9) for report in reports]

    def choosing(self, choose: Callable[[Problem], Method]) -> "Program":
        """The same program with other methods."""
        return type(self)(*self._arguments[:-1], choose)

    def problems(self, arrays: tuple[Any, ...]) -> list[Problem | None]:
        """For each step, the convolution that it computes."""
        shapes = infer_shapes(self._graph, [array.shape for array in arrays], self._layout)
        with self._lock:
            schedule = self._schedule(shapes, target_of(self._device))
        return [self._lowering.problem(schedule.setting, step.node) for step in schedule.steps]

    def _queue(self, resident: list[DeviceArray]) -> cl.CommandQueue:
        if not resident:
            with explaining_errors(self._device):
                return own_queue(self._device)
        queue = next((array.queue for array in resident if array.queue is not None), None)
        if queue is None:
            raise Error("a device array must have a queue to run on: pass array.with_queue(queue)")
        if len(resident) > 1 and any(array.context != queue.context for array in resident):
            raise Error("all device arrays of one call, out included, must belong to the same OpenCL context")
        return queue

    def _enqueue(
        self, queue: cl.CommandQueue, arrays: tuple[Any, ...], out: Any, allocator: Any
    ) -> tuple[list[DeviceArray], list[cl.Event]]:
        graph = self._graph
        with self._lock:
            site = self._site(queue)
            key = tuple([array.shape for array in arrays])
            ready = site.plans.get(key) or self._prepare(queue, site, key)
            if out is not None and out.shape != ready.shapes[0]:
                raise Error(f"out must have shape {ready.shapes[0]}, got {out.shape}")
            inputs = [device_arrays.on_device(queue, array) for array in arrays]
            if isinstance(out, DeviceArray) and device_arrays.is_apart(out, inputs[0]):
                results = [out]
            else:
                pairs = zip(ready.shapes, self._dtypes, strict=True)
                results = [device_arrays.empty(queue, shape, dtype, allocator) for shape, dtype in pairs]
            used = [*inputs, *results]
            memory = dict(
                zip((*graph.inputs, *graph.outputs), [array.base_data for array in used], strict=True)
            )
            events = site.residence.run(
                queue, ready.plan, memory, [e for array in used for e in array.events]
            )
        for result in results if events else ():
            # The last step waited for all that came before.
            result.events[:] = events[-1:]
        return results, events

    def _site(self, queue: cl.CommandQueue) -> _Site:
        key = (queue.context, queue.device)
        if key not in self._sites:
            self._sites = _with_newest(self._sites, key, _Site(queue), _MOST_CONTEXTS)
        return self._sites[key]

    def _prepare(self, queue: cl.CommandQueue, site: _Site, key: tuple[Shape, ...]) -> _Ready:
        graph, shapes = self._graph, infer_shapes(self._graph, key, self._layout)
        while (threads := site.residence.build(schedule := self._schedule(shapes, site.target))) is not None:
            site.target = replace(site.target, most_threads=threads)
        plan = site.residence.plan(queue, schedule, shapes, (*graph.inputs, *graph.outputs))
        ready = _Ready(plan, [from_channels_first(shapes[name], self._layout) for name in graph.outputs])
        site.plans = _with_newest(site.plans, key, ready, _MOST_PLANS)
        if len(self._schedules) == _MOST_SCHEDULES:
            site.residence.keep_only(list(self._schedules.values()))
        return ready

    def _schedule(self, shapes: Shapes, target: Target) -> Schedule:
        key = (target, schedule_key(self._graph, shapes))
        if key not in self._schedules:
            schedule = Schedule(self._graph, shapes, self._layout, self._lowering, target)
            self._schedules = _with_newest(self._schedules, key, schedule, _MOST_SCHEDULES)
        return self._schedules[key]


def _with_newest(table: dict[Any, Any], key: Hashable, value: Any, most: int) -> dict[Any, Any]:
    return dict([*table.items(), (key, value)][-most:])

"""A graph made runnable on the CPU, at any input size."""

import time
from collections.abc import Callable, Hashable, Sequence
from statistics import median
from typing import Any

import numpy as np

from upfold.backends.axes import Box, C, as_box
from upfold.backends.checkpoints import checkpoint
from upfold.backends.cpu.execution.buffers import Arenas, Outputs, Scratch
from upfold.backends.cpu.execution.threads import Pool, Settings, get_num_threads, get_pool
from upfold.backends.cpu.isa import select_isa
from upfold.backends.cpu.lowering.methods import Geometry, best_method
from upfold.backends.cpu.lowering.nodes import Lowering
from upfold.backends.cpu.lowering.problem import Method
from upfold.backends.cpu.plan import Plan
from upfold.backends.cpu.schedule import Schedule
from upfold.backends.cpu.target import Target, host_target
from upfold.backends.report import StepReport
from upfold.backends.shapes import infer_shapes, with_own_operators
from upfold.ir.graph import Graph
from upfold.ir.passes.split_by_axis import split_by_axis
from upfold.ir.passes.widen_float16 import widen_float16
from upfold.support.errors import Error, OutOfMemory
from upfold.support.native_threads import awaited_by_forks
from upfold.support.types import Array, DType, Layout, Shape, from_channels_first
from upfold.support.types import Method as MethodName

_MOST_PLANS = 64
_MOST_PLAN_BYTES = 16 << 20
_MOST_SCHEDULES = 8

_scratch = Scratch()
_planning = awaited_by_forks()


class _Ready:
    """A plan, with what a call needs at hand."""

    __slots__ = ("epoch", "makers", "plan", "shapes")

    def __init__(self, plan: Plan, shapes: list[Shape], outputs: list[Outputs]) -> None:
        self.plan, self.shapes, self.epoch = plan, shapes, Settings.epoch
        self.makers = [pool.maker(shape) for pool, shape in zip(outputs, shapes, strict=True)]


class Program:
    """`layout` is that of every input and output array.

    `varied_sizes` says that inputs will come in many sizes: methods and schedules then serve a wide range of
    them. `choose` stands in for the cost model, so that tests and benchmarks can force any method.
    `threads` overrules the process's setting.
    `typical` are input shapes whose methods and schedule serve all others, as far as they can.
    `outputs` supplies the memory of each result.
    """

    def __init__(
        self,
        graph: Graph,
        layout: Layout = "channels_first",
        method: MethodName = "auto",
        varied_sizes: bool = False,
        choose: Callable[[Geometry, Box, Target, bool], Method] = best_method,
        threads: int | None = None,
        typical: Sequence[Shape] | None = None,
        pool: Pool | None = None,
        outputs: Callable[[DType], Outputs] = Outputs,
    ) -> None:
        self._arguments = (graph, layout, method, varied_sizes, choose, threads, typical)
        self._threads = threads
        graph = split_by_axis(widen_float16(graph, narrow_products=False))
        self._graph, self._layout = with_own_operators(graph), layout
        self._target = target = host_target(select_isa()).running(graph)
        self._lowering = Lowering(
            self._graph,
            layout,
            target,
            lambda geometry, size: choose(
                geometry, size, target, method == "direct" or not geometry.numbers.finite
            ),
            varied_sizes,
        )
        self._pool = pool  # in place of upfold's own
        self._typical = typical and infer_shapes(self._graph, typical, layout)
        self._tolerance = 3.0 if varied_sizes else 1.25
        self._schedules: list[tuple[object, Schedule]] = []
        self._plans: dict[Hashable, _Ready] = {}
        self._arenas, self._outputs = Arenas(), [outputs(graph.dtype(name)) for name in graph.outputs]

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, self._arguments

    def run(self, arrays: tuple[Array, ...], out: Array | None = None) -> tuple[Array, ...]:
        """Arrays must be C-contiguous, aligned, and of the graph's types. `out` is for a lone output.

        A tiny layer takes less time than a few Python calls, so this makes as few as it can.
        """
        try:
            key = arrays[0].shape if len(arrays) == 1 else tuple([array.shape for array in arrays])
            ready = self._plans.get(key)
            if ready is None or ready.epoch != Settings.epoch:
                ready = self._prepare(key, arrays, out is None)
            if out is None:
                makers = ready.makers
                results = (makers[0](),) if len(makers) == 1 else tuple([make() for make in makers])
            elif out.shape != ready.shapes[0]:
                raise Error(f"out must have shape {ready.shapes[0]}, got {out.shape}")
            elif (
                out.base is not None or arrays[0].base is not None or out is arrays[0]
            ) and np.may_share_memory(out, arrays[0]):
                out[...] = self.run(arrays)[0]
                return (out,)
            else:
                results = (out,)
            plan, scratch = ready.plan, _scratch.memory
            if len(scratch) < plan.scratch_bytes:
                scratch = _scratch.grow(plan.scratch_bytes)
            arena = self._arenas.take(plan.arena_bytes) if plan.arena_bytes else None
        except MemoryError as error:
            raise OutOfMemory.on([array.shape for array in arrays], error) from None

        for header in plan.slices:
            if len(plan.slices) > 1:
                checkpoint()
            plan.execute((header, scratch, arena) + arrays + results)  # noqa: RUF005
        if arena is not None:
            self._arenas.give_back(arena)
        return results

    def release_memory(self) -> None:
        self._arenas = Arenas()
        for outputs in self._outputs:
            outputs.release()

    def explain(self, shapes: Sequence[Shape]) -> list[StepReport]:
        all_shapes = infer_shapes(self._graph, shapes, self._layout)
        with _planning:
            return self._schedule(all_shapes).reports(all_shapes)

    def profile(self, arrays: tuple[Array, ...], repeats: int) -> list[tuple[StepReport, float]]:
        """The median time of each step, over whole runs, so that each finds the caches as it would in use."""
        shapes = infer_shapes(self._graph, [array.shape for array in arrays], self._layout)
        plan = self._plan(shapes)
        arena = self._arenas.take(plan.arena_bytes)
        memory = (_scratch.grow(plan.scratch_bytes), arena, *arrays, *self.run(arrays))
        steps = [plan.slices_for([index]) for index in range(len(plan.schedule.steps))]
        times: list[list[float]] = [[] for _ in steps]
        for _ in range(repeats + 1):
            for slices, record in zip(steps, times, strict=True):
                start = time.perf_counter()
                for header in slices:
                    plan.execute((header, *memory))
                record.append(time.perf_counter() - start)
        self._arenas.give_back(arena)
        return list(zip(plan.schedule.reports(shapes), (median(record[1:]) for record in times), strict=True))

    def _prepare(self, key: Hashable, arrays: tuple[Array, ...], allocates: bool) -> _Ready:
        shapes = infer_shapes(self._graph, [array.shape for array in arrays], self._layout)
        outputs = [from_channels_first(shapes[name], self._layout) for name in self._graph.outputs]
        result_bytes = sum(map(Outputs.bytes_for, self._outputs, outputs)) if allocates else 0
        with _planning:
            ready = _Ready(self._plan(shapes, result_bytes), outputs, self._outputs)
            # The oldest plans go, and so do those that alone keep a schedule and its weights alive.
            kept, room = {key: ready}, _MOST_PLAN_BYTES
            schedules = [schedule for _, schedule in self._schedules]
            for old_key, old in [*self._plans.items()][: _MOST_PLANS - 1]:
                room -= old.plan.table_bytes
                if room >= 0 and old.plan.schedule in schedules:
                    kept.setdefault(old_key, old)
            self._plans = kept
        return ready

    def _plan(self, shapes: dict[str, Shape], result_bytes: int = 0) -> Plan:
        # Packing may overflow or underflow as kernels do, whatever the caller wants of its own arithmetic.
        with _planning, np.errstate(all="ignore"):
            return Plan(self._schedule(shapes), shapes, self._pool or get_pool(), result_bytes)

    def _schedule(self, shapes: dict[str, Shape]) -> Schedule:
        """Which of the schedules with the right variants runs affects only speed, never results."""
        graph, threads, typical = self._graph, self._threads or get_num_threads(), self._typical
        if typical and all(self._lowering.suits(node, typical, shapes) for node in graph.nodes):
            shapes = typical
        inputs = [shapes[name] for name in graph.inputs]
        variants = [self._lowering.variant(node, shapes) for node in graph.nodes]
        key = (threads, [as_box(shape)[C] for shape in inputs], variants)
        for known, schedule in self._schedules:
            if known == key and all(
                1 / self._tolerance <= max(new, 1) / max(old, 1) <= self._tolerance
                for shape, seen in zip(inputs, schedule.input_shapes, strict=True)
                for new, old in zip(shape, seen, strict=True)
            ):
                return schedule
        schedule = Schedule(graph, shapes, self._layout, self._lowering, self._target, threads)
        self._schedules = [(key, schedule), *self._schedules[: _MOST_SCHEDULES - 1]]
        return schedule

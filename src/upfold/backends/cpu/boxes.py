"""Chooses how to cut a step into boxes: small enough for the cache and the threads, large enough to pay."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import lcm, prod
from typing import NamedTuple

from upfold.backends.axes import AXES, Box, C, Y
from upfold.backends.cpu import target as rates
from upfold.backends.cpu.execution.task import TASK_ORDER
from upfold.backends.cpu.kernels.storage import item_bytes
from upfold.backends.cpu.stage import SAME, Footprint, Stage, Tensor, along, dtype_of
from upfold.backends.cpu.target import Target
from upfold.ir.values import Value
from upfold.support.integers import ceil_div

# Rough rates for x86. They only rank box sizes, so an error costs time and never a result.
_STAGE_CYCLES = 250  # to set up a stage's views and call it
_HANDOVER_CYCLES = 3000  # to deal a step out to the threads and wait for them
_RUN_CYCLES = 150  # for the prefetcher to pick up a new run of memory
_CONTENDED_CYCLES_PER_BYTE = 0.12  # where two threads write neighbouring runs
_MOST_CONTENDED_CYCLES = 1500  # in one run
_EXPOSED = 0.8  # the share of the time for fetching weights that arithmetic does not hide
_UNHIDDEN = 0.25  # of the shorter one, where a stage streams its weights beside its arithmetic
_SAFE_SHARE = 0.5  # of the second-level cache, that data can fill without any being pushed out
_LAG = 0.1  # by this share of a task, the last thread finishes late
_MOST_SCRATCH = 6 << 20  # for each thread; above it, saving memory may cost time
_MOST_TASK_CYCLES = 50_000_000  # because Ctrl-C waits for a task to end


@dataclass(frozen=True)
class Cut:
    unit: Box
    shift: Box
    # Along these, a short last unit joins the one before it, because kernels need a whole vector.
    vector_axes: frozenset[int]
    boxes: Box = (1, 1, 1, 1, 1)  # how many along each axis
    cycles: float = 0
    # Whether each unit along C and then N waits for the one before, as the time steps of a recurrence do.
    in_turn: bool = False

    def units(self, extent: Box) -> list[int]:
        units = [
            ceil_div(n + ahead, unit) for n, unit, ahead in zip(extent, self.unit, self.shift, strict=True)
        ]
        for axis in self.vector_axes:
            units[axis] = max(extent[axis] // self.unit[axis], 1)
        return units


def scratch_bytes(stage: Stage, box: Box, extents: Mapping[Value | None, Box]) -> tuple[int, int]:
    """Upper bounds for the local views under `stage`, and for the largest workspace.

    `extents` may give the exact sizes of tensors. No box reaches past those.
    """
    whole = extents.get(stage.edges)
    local, workspace = 0, stage.workspace(box, whole is not None and box[Y:C] == whole[Y:C])
    for source, reach, in_place in stage.inputs:
        if isinstance(source, Stage) and reach:
            sizes = (r.size(n, aligned=False) for r, n in zip(reach, box, strict=True))
            needed = tuple(n + 2 * (multiple - 1) for n, multiple in zip(sizes, source.multiple, strict=True))
            if limits := extents.get(source.edges):
                needed = (*map(min, needed[:C], limits), needed[C])
            below = scratch_bytes(source, needed, extents)
            local, workspace = (
                local + (in_place is None) * prod(needed) * item_bytes(dtype_of(source)) + below[0],
                max(workspace, below[1]),
            )
    return local, workspace


class _Priced(NamedTuple):
    cycles: float
    scratch: int
    boxes: Box
    task_cycles: float


def whole_cycles(stage: Stage, extent: Box, tensors: Mapping[Value, Tensor], target: Target) -> float:
    """A quick first estimate: the whole step as one task, if its scratch stayed in cache."""
    return _Estimate(stage, extent, tensors, target).in_cache(extent)


def cold_cycles(stage: Stage, extent: Box, tensors: Mapping[Value, Tensor], target: Target) -> float:
    """What all threads together wait longer if the step's weights first have to come from memory."""
    if not target.cold_weights:
        return 0
    weights = _Estimate(stage, extent, tensors, target).weight_bytes(extent)
    return _EXPOSED * weights * (1 / target.far.memory - 1 / target.far.l3)


def best_cut(stage: Stage, extent: Box, tensors: Mapping[Value, Tensor], target: Target, threads: int) -> Cut:
    """Halves the box again and again, each time along the axis where that costs least."""
    if stage.own_cut:
        return stage.own_cut(extent, threads)
    unit, shift = _alignment(stage)
    cut = Cut(unit, shift, frozenset((C, stage.order[-1])))
    units, estimate = cut.units(extent), _Estimate(stage, extent, tensors, target)

    def price(boxes: Box) -> _Priced:
        most = [ceil_div(n, count) for n, count in zip(units, boxes, strict=True)]
        sizes = zip(most, unit, extent, boxes, strict=True)
        cycles, scratch = estimate.task(tuple([min(n * u, e) if b > 1 else e for n, u, e, b in sizes]))
        tasks = prod(boxes)
        rounds = prod(units) / prod(most) / threads if tasks > 2 * threads else ceil_div(tasks, threads)
        if threads > 1 and tasks > 1:
            sharing = _HANDOVER_CYCLES + _contention(boxes, estimate.output, threads)
            return _Priced(cycles * (max(rounds, 1) + _LAG) + sharing, scratch, boxes, cycles)
        return _Priced(cycles * rounds, scratch, boxes, cycles)

    best = current = price((1,) * len(AXES))
    while options := [
        price((*current.boxes[:axis], _halved(count, units[axis]), *current.boxes[axis + 1 :]))
        for axis, count in enumerate(current.boxes)
        if count < units[axis]
    ]:
        current = min(options)
        # A wide halo takes its scratch in the smallest box too, so the saving must outweigh the time.
        frugal = current.cycles * current.scratch < best.cycles * best.scratch
        needlessly_long = best.task_cycles > _MOST_TASK_CYCLES and current.cycles < 1.25 * best.cycles
        if current.cycles < best.cycles or (frugal and best.scratch > _MOST_SCRATCH) or needlessly_long:
            best = current
        elif current.cycles > 1.1 * best.cycles and current.scratch < target.l2_bytes / 2:
            break
    if stage.streams_weights:
        # Halving never gets here if its first steps are cheaper along pixels.
        by_channels = price(along(C, min(threads, units[C])))
        if (
            by_channels.cycles < best.cycles
            and by_channels.scratch <= target.l2_bytes
            and by_channels.task_cycles <= _MOST_TASK_CYCLES
        ):
            best = by_channels
    return replace(cut, boxes=best.boxes, cycles=best.cycles)


def _halved(boxes: int, units: int) -> int:
    """About twice as many boxes, nearly all of one size."""
    return ceil_div(units, ceil_div(units, 2 * boxes))


def _alignment(stage: Stage) -> tuple[Box, Box]:
    """The unit and shift that suit all the stages whose boxes are the output's, axis by axis."""
    unit, shift = list(stage.unit), list(stage.shift)
    for source, reach, _ in stage.inputs:
        if isinstance(source, Stage) and reach:
            for axis, (wanted, ahead) in enumerate(zip(*_alignment(source), strict=True)):
                if reach[axis] == SAME and axis == C:
                    unit[axis] = lcm(unit[axis], wanted)
                elif reach[axis] == SAME and wanted > unit[axis]:
                    unit[axis], shift[axis] = wanted, ahead
    return tuple(unit), tuple(shift)


class _Estimate:
    """The cycles and scratch of one task."""

    def __init__(self, stage: Stage, extent: Box, tensors: Mapping[Value, Tensor], target: Target) -> None:
        self._root, self.output, self._tensors = (
            stage,
            Tensor(extent, stage.order, dtype_of(stage)),
            tensors,
        )
        self._l2_bytes, self._far = target.l2_bytes, target.far
        self._weight_rate = target.far.memory if target.cold_weights else target.far.l3

    def in_cache(self, box: Box) -> float:
        self._cycles = self._streamed = self._local = self._workspace = self._weights = 0.0
        self._stream(box, self.output)
        self._add(self._root, box)
        return self._cycles + self._weights / self._far.l3

    def weight_bytes(self, box: Box) -> float:
        self.in_cache(box)
        return self._weights

    def task(self, box: Box) -> tuple[float, int]:
        self.in_cache(box)
        scratch = self._local + self._workspace
        # What passes through the cache between two uses pushes some of the reused data out.
        spilled = min(
            max((scratch + self._weights + self._streamed / 2) / self._l2_bytes - _SAFE_SHARE, 0), 1
        )
        far = self._far.of(self._weights)
        # A kernel streams through its own workspace between products, which hide about half of that time.
        exposed = self._local + self._workspace / 2
        cycles = self._cycles + spilled * (
            _EXPOSED * self._weights / far + exposed / self._far.l3 + exposed / self._far.l3_writes
        )
        if scratch > rates.L1_BYTES:
            cycles += self._local / rates.L2_BYTES_PER_CYCLE
        return cycles, int(scratch)

    def _add(self, stage: Stage, box: Box) -> None:
        cycles, weights = stage.cycles(box), stage.weight_bytes * box[C]
        if stage.streams_weights:
            fetching = weights / self._weight_rate
            cycles = max(cycles, fetching) + _UNHIDDEN * min(cycles, fetching)
            self._streamed += min(weights, _SAFE_SHARE * self._l2_bytes)
        else:
            self._weights += weights
        self._cycles += cycles + _STAGE_CYCLES
        self._workspace = max(self._workspace, stage.workspace(box, True))
        for source, reach, in_place in stage.inputs:
            if reach is None:
                continue
            if isinstance(source, Value):
                self._stream(_needed(reach, box, self._tensors[source]), self._tensors[source])
            elif isinstance(source, Stage):
                needed = _needed(reach, box, self._tensors[source.output] if source.output else None)
                self._local += (in_place is None) * prod(needed) * item_bytes(dtype_of(source))
                self._add(source, needed)

    def _stream(self, box: Box, tensor: Tensor) -> None:
        size, item = prod(box), item_bytes(tensor.dtype)
        self._streamed += size * item
        self._cycles += size * item / self._far.of(prod(tensor.extent) * item)
        self._cycles += size / _run_length(box, tensor) * _RUN_CYCLES


def _run_length(box: Box, tensor: Tensor) -> int:
    """How many of the box's elements lie together in memory."""
    run = 1
    for axis in reversed(tensor.order):
        run *= box[axis]
        if box[axis] < tensor.extent[axis]:
            break
    return max(run, 1)  # the source of a Pad may be empty


def _contention(boxes: Box, output: Tensor, threads: int) -> float:
    """Where two threads write near each other, each one's prefetcher takes lines away from the other."""
    region = list(output.extent)
    for axis in TASK_ORDER:
        parts = min(boxes[axis], threads)
        region[axis], threads = ceil_div(region[axis], parts), ceil_div(threads, parts)
    run = _run_length(tuple(region), output)
    return (
        prod(region)
        / run
        * min(run * item_bytes(output.dtype) * _CONTENDED_CYCLES_PER_BYTE, _MOST_CONTENDED_CYCLES)
    )


def _needed(reach: tuple[Footprint, ...], box: Box, tensor: Tensor | None) -> Box:
    if tensor is None:
        return tuple([n if r is SAME else r.size(n, True) for r, n in zip(reach, box, strict=True)])
    sizes = zip(reach, box, tensor.extent, strict=True)
    return tuple([min(n if r is SAME else r.size(n, True), most) for r, n, most in sizes])

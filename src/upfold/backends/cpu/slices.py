"""Cuts a long run into several native calls, between which Python handles Ctrl-C and other signals."""

from collections.abc import Iterable
from typing import NamedTuple

# Under a tenth of a second, so the estimate may be far out. The threads wait for each other once more.
_SLICE_CYCLES = 200_000_000


class Work(NamedTuple):
    """Some of a step's tasks."""

    step: int
    first_task: int
    tasks: int
    cycles: float  # until all threads are done
    turn: int = 0  # if its tasks take turns, how many run together


def in_slices(steps: Iterable[Work], threads: int) -> list[list[Work]]:
    slices: list[list[Work]] = [[]]
    filled = 0.0
    for step in steps:
        for work in _parts(step, threads) if step.cycles > _SLICE_CYCLES else (step,):
            if filled and filled + work.cycles > _SLICE_CYCLES:
                slices.append([])
                filled = 0
            slices[-1].append(work)
            filled += work.cycles
    return slices


def _parts(step: Work, threads: int) -> Iterable[Work]:
    """Each has as many tasks for every thread, or whole turns."""
    group = step.turn or threads
    each = max(int(step.tasks * _SLICE_CYCLES / step.cycles) // group, 1) * group
    for first in range(0, step.tasks, each):
        tasks = min(each, step.tasks - first)
        yield Work(step.step, first, tasks, step.cycles * tasks / step.tasks, step.turn)

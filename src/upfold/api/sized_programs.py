"""Runs a model whose graph depends on its inputs' sizes."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from upfold.backends.report import Runnable, StepReport
from upfold.ir.graph import Graph
from upfold.ir.passes import optimize
from upfold.runtime.devices import make_program
from upfold.support.types import Array, Layout, Method, Shape

_KEPT = 4  # each program holds its own packed weights


class SizedPrograms:
    """Stands in for a program, and makes one for each set of input shapes."""

    def __init__(
        self,
        graph_for: Callable[[tuple[Shape, ...]], Graph],
        layout: Layout,
        method: Method,
        device: str,
        varied: bool,
    ) -> None:
        self._arguments = (graph_for, layout, method, device, varied)

        @lru_cache(_KEPT)
        def program_for(*shapes: Shape) -> Runnable:
            return make_program(optimize(graph_for(shapes)), layout, method, device, varied)

        self.program_for = program_for

    def __reduce__(self) -> tuple[Any, ...]:
        return SizedPrograms, self._arguments

    def run(self, arrays: tuple[Array, ...], out: Array | None = None) -> tuple[Array, ...]:
        return self.program_for(*(array.shape for array in arrays)).run(arrays, out)

    def explain(self, shapes: Sequence[Shape]) -> list[StepReport]:
        return self.program_for(*shapes).explain(shapes)

    def profile(self, arrays: tuple[Array, ...], repeats: int) -> list[tuple[StepReport, float]]:
        return self.program_for(*(array.shape for array in arrays)).profile(arrays, repeats)

"""Names for new tensors."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count

from upfold.ir.graph import Graph

_LONGEST_HINT = 200  # or one long name in a file would be copied for every new tensor


class FreshNames:
    """Called with a hint, gives a name that is not `taken` and was not given before."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._numbers = count(1)

    @staticmethod
    def for_graph(graph: Graph) -> FreshNames:
        return FreshNames([*graph.inputs, *graph.constants, *(node.output for node in graph.nodes)])

    def __call__(self, hint: str) -> str:
        while (name := f"{hint[:_LONGEST_HINT]}#{next(self._numbers)}") in self._taken:
            pass
        return name

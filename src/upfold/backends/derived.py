"""How to make what an executable does not hold: packed weights, and tables that depend on the sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from upfold.ir.dims import Sizes, is_symbolic
from upfold.ir.graph import Graph
from upfold.ir.values import Value

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Known:
    """Stands for one of the graph's `known_values`."""

    index: int
    is_constant: bool


@dataclass(frozen=True)
class Derived(Generic[T]):
    """What a module's function makes of `arguments`, once sizes are numbers and known values are arrays."""

    function: Callable[..., T]
    arguments: tuple[Any, ...]

    @property
    def depends_on_sizes(self) -> bool:
        return is_symbolic(self.arguments) or any(
            isinstance(a, Known) and not a.is_constant for a in self.arguments
        )

    def make(self, known: Sequence[Value], sizes: Sizes) -> T:
        arguments = (
            known[a.index].at(sizes) if isinstance(a, Known) else sizes.bind(a) for a in self.arguments
        )
        return self.function(*arguments)


def known_values(graph: Graph) -> list[Value]:
    """Weights, other constants, and what follows from the sizes, in an order that the graph settles."""
    values = [*(x for node in graph.nodes for x in node.reads), *graph.outputs]
    return [value for value in dict.fromkeys(values) if value.is_known]


class Detacher:
    """Takes the weights out of a `Derived`."""

    def __init__(self, known: Sequence[Value]) -> None:
        # By their data, which a value shares with its twins in other orders.
        self._known = {id(value.data): Known(index, value.is_constant) for index, value in enumerate(known)}

    def __call__(self, derived: Derived[T]) -> Derived[T]:
        arguments = (self._known[id(a.data)] if isinstance(a, Value) else a for a in derived.arguments)
        return Derived(derived.function, tuple(arguments))

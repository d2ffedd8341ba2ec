"""What streams and tiles need of a model, and what they prepare once for it."""

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from upfold.backends.report import Runnable
from upfold.backends.shapes import infer_shapes
from upfold.ir.graph import Graph
from upfold.ir.ops.movement import Part
from upfold.ir.passes import optimize
from upfold.pieces.any_size import for_any_size
from upfold.runtime.devices import make_program
from upfold.runtime.signature import Imported
from upfold.support.native_threads import RLock
from upfold.support.types import Array, Method, Shape, from_channels_first, to_channels_first

T = TypeVar("T")


class Recent(Generic[T]):
    """Keeps the values that were last used. Threads share them, and a pickled copy starts empty."""

    def __init__(self, most: int) -> None:
        self._most = most
        # By process, because a fork may catch another thread holding it.
        self._locks: dict[int, RLock] = {}
        self._values: dict[Hashable, T] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._most,)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._locks.setdefault(os.getpid(), RLock()):
            value = self._values[key] = self._values.pop(key) if key in self._values else make()
            if len(self._values) > self._most:
                del self._values[next(iter(self._values))]
            return value


@dataclass(frozen=True, eq=False)
class Network:
    """The graph of `imported` is already optimized."""

    imported: Imported
    method: Method
    device: str

    def declared_shapes(self) -> tuple[Shape, ...] | None:
        """The inputs' shapes, if the file fixes all but their batch."""
        shapes = [info.shape for info in self.imported.inputs]
        if not all(isinstance(size, int) for shape in shapes for size in shape[1:]):
            return None
        return tuple(tuple(size if isinstance(size, int) else 1 for size in shape) for shape in shapes)

    def graph_for(self, shapes: tuple[Shape, ...], tiled: bool = False) -> Graph:
        """One that runs on pieces of inputs of these shapes. A file of fixed sizes keeps its proportions."""
        imported, own = self.imported, self.declared_shapes() or shapes
        graph = optimize(imported.graph_for(own)) if imported.graph_for else imported.graph
        return for_any_size(graph, self.infer_shapes(graph, own), keep_resizes=tiled and own == shapes)

    def infer_shapes(self, graph: Graph, shapes: Sequence[Shape]) -> dict[str, Shape]:
        return infer_shapes(graph, shapes, self.imported.layout)

    def program(self, graph: Graph, typical: Sequence[Shape]) -> Runnable:
        return make_program(graph, self.imported.layout, self.method, self.device, typical=typical)

    def bounds(self, start: int, count: int) -> Array:
        return Part.bounds(start, count, self.imported.layout)

    def array_shape(self, shape: Shape) -> Shape:
        """A graph's shape in the file's axis order."""
        return from_channels_first(shape, self.imported.layout)

    def graph_axes(self, rank: int) -> Shape:
        """For each of an array's axes, the graph's."""
        return self.array_shape(tuple(range(rank)))

    def array_axes(self, rank: int) -> Shape:
        """For each of the graph's axes, an array's."""
        return to_channels_first(tuple(range(rank)), self.imported.layout)


def with_size(shape: Sequence[T], axis: int, size: T) -> tuple[T, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])

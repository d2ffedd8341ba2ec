"""What every importer returns."""

from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from upfold.ir.graph import Graph
from upfold.ir.quantization import Quantization
from upfold.support.errors import Error
from upfold.support.types import Array, Layout, Shape

EXACT_INTEGERS = 2**24  # a float32 below this cannot have been rounded from another integer


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model, with its shape in the file's axis order.

    A free axis has the file's name for its size, or None. `quantization` says what integers stand for.
    A TFLite file also stores a number for each free size, and `stored_shape` is the shape with those.
    """

    name: str
    shape: tuple[int | str | None, ...]
    dtype: np.dtype[Any]
    quantization: Quantization | None = None
    has_shape: bool = True  # False if the file does not even give the rank, and for sequences and maps
    stored_shape: Shape | None = field(default=None, repr=False)

    def fits(self, shape: Shape) -> bool:
        if len(shape) != len(self.shape):
            return not self.has_shape
        return all(
            wanted == size for wanted, size in zip(self.shape, shape, strict=True) if type(wanted) is int
        )


@dataclass(frozen=True)
class Imported:
    """`inputs` and `outputs` match the graph's by position; the graph's own names may differ.

    The graph may rely on the sizes that `inputs` fix, so whoever runs it must check them. `layout` says where
    the file's pictures have their channels.
    """

    graph: Graph
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    layout: Layout = "channels_first"
    # Integer tensors that go through float32, by name. The graph has them after `outputs`, to be checked.
    watched: tuple[str, ...] = ()

    def checked(self, results: tuple[Array, ...]) -> tuple[Array, ...]:
        """The model's outputs among the graph's, if the watched ones are exact."""
        if not self.watched:
            return results
        for name, result in zip(self.watched, cast(Any, results[len(self.outputs) :]), strict=True):
            values = result if isinstance(result, np.ndarray) else result.get()  # from a device
            if not -EXACT_INTEGERS < values.min(initial=0) <= values.max(initial=0) < EXACT_INTEGERS:
                raise Error(
                    f"the tensor {name!r} holds an integer at or past 2^24, which upfold cannot keep exact"
                )
        return results[: len(self.outputs)]

"""A network as a list of nodes in running order."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from upfold.ir.expr.core import Expr
from upfold.support.errors import Error
from upfold.support.types import Array, DType, Op, Shape

_MOST_ELEMENTS = 2**48  # beyond any memory; planning for such a tensor would hang or overflow
_MOST_LABELS = 100


def check_fits_memory(shape: Shape) -> None:
    """An empty axis counts as 1, since the other axes are planned for all the same."""
    if (math.prod(shape) or math.prod(filter(None, shape))) > _MOST_ELEMENTS:
        raise Error(f"a result of shape {shape} does not fit in any memory")


def joined_labels(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    """Those of two merged nodes. Very many lose their middle, or a chain would take quadratic time."""
    labels = first + second
    return labels if len(labels) <= _MOST_LABELS else (*labels[: _MOST_LABELS - 2], "...", labels[-1])


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[str, ...]
    output: str
    labels: tuple[str, ...] = ()  # the file's nodes that this one stands for
    # Applied to the result, which is its operand 0; operand i is `inputs[i]`.
    epilogue: Expr | None = None


@dataclass(frozen=True)
class Graph:
    """Tensors go by name. A rewrite returns a new graph and keeps its outputs' names.

    A node whose output has an integer type must make whole numbers that fit it. So a type says how values are
    stored, and changes none, but for rounding to float16. A rewrite may skip that rounding.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    constants: dict[str, Array] = field(default_factory=dict)
    dtypes: dict[str, DType] = field(default_factory=dict)  # float32 if left out; constants have their own
    # Inputs and outputs that only pass from one run to the next. Whatever their arrays' shapes say, they lie
    # in memory as convolutions want them.
    states: frozenset[str] = frozenset()

    def dtype(self, name: str) -> DType:
        if name in self.constants:
            return cast(DType, self.constants[name].dtype.name)
        return self.dtypes.get(name, "float32")

    def is_integer(self, name: str) -> bool:
        return "int" in self.dtype(name)

    def producers(self) -> dict[str, Node]:
        return {node.output: node for node in self.nodes}

    def use_counts(self) -> Counter[str]:
        """How many nodes read each tensor. Being an output counts as one more."""
        return Counter([*(name for node in self.nodes for name in set(node.inputs)), *self.outputs])

    def infer_shapes(self, input_shapes: Sequence[Shape]) -> dict[str, Shape]:
        shapes = {name: array.shape for name, array in self.constants.items()}
        shapes.update(zip(self.inputs, input_shapes, strict=True))
        for node in self.nodes:
            try:
                shape = shapes[node.output] = node.op.output_shape(*[shapes[name] for name in node.inputs])
                check_fits_memory(shape)
                if node.epilogue and shapes[node.inputs[1]] != shape:
                    raise Error(f"its inputs differ in size: {shape} and {shapes[node.inputs[1]]}")
            except Error as error:
                if not node.labels:
                    raise
                raise Error(f"at node {node.labels[0]!r}: {error}") from None
        return shapes

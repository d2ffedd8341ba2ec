"""Operators that find or follow positions."""

from dataclasses import dataclass

from upfold.support.errors import Error
from upfold.support.types import Shape


@dataclass(frozen=True)
class ArgMax:
    """The position of the first largest value along `axis`, which keeps size 1."""

    axis: int

    def output_shape(self, *shapes: Shape) -> Shape:
        shape = shapes[0]
        if shape[self.axis] == 0:
            raise Error(f"axis {self.axis} of shape {shape} is empty, and has no largest value")
        return (*shape[: self.axis], 1, *shape[self.axis + 1 :])


@dataclass(frozen=True)
class Take:
    """`table[positions]`. The inputs are the positions, then a table of one axis.

    Positions of the types uint8 and int8 count from their type's least value. Any outside the table is moved
    to its nearer end.
    """

    def output_shape(self, *shapes: Shape) -> Shape:
        if len(shapes[1]) != 1 or shapes[1] == (0,):
            raise Error(f"a table must have one axis and not be empty, got shape {shapes[1]}")
        return shapes[0]

"""An expression applied to every element."""

from dataclasses import dataclass

from upfold.ir.expr.core import Expr
from upfold.support.errors import Error
from upfold.support.types import Shape


@dataclass(frozen=True)
class Elementwise:
    """All inputs have the same rank, and axes of size 1 broadcast."""

    expr: Expr

    def output_shape(self, *shapes: Shape) -> Shape:
        result = shapes[0]
        for shape in shapes[1:]:
            if shape == result:
                continue
            merged = []
            for a, b in zip(result, shape, strict=True):
                if a != b and a != 1 and b != 1:
                    raise Error(f"shapes {result} and {shape} cannot be broadcast together")
                merged.append(b if a == 1 else a)
            result = tuple(merged)
        return result

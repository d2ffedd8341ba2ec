"""Greedy non-maximum suppression."""

from dataclasses import dataclass

import numpy as np

from upfold.ir.access import Access, Whole, broadcasting, in_place
from upfold.ir.conditions import Requirements
from upfold.ir.dims import Dims, Size
from upfold.ir.expr.core import Expr, Operand, apply, at_least, at_most
from upfold.ir.expr.evaluate import evaluate
from upfold.ir.ops.base import Op
from upfold.ir.values import Type, Value
from upfold.support.types import Array

CORNERS = 4


@dataclass(frozen=True)
class Suppress(Op):
    """In each list of boxes, the positions of the first `most` that overlap no earlier one that was kept.

    The inputs are the boxes as (lists, boxes, corners) with the two least coordinates first, how many of each
    list take part as (lists, 1), and the overlap that is allowed as (1, 1). Places that are left hold -1.
    """

    most: Size
    converts = False

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        return [Type("int64", (inputs[0].shape[0], self.most))]

    def access(self, *shapes: Dims) -> list[Access]:
        whole = Whole("it compares all boxes")
        return [in_place(3, {1: whole, 2: whole}), broadcasting(shapes[1]), broadcasting(shapes[2])]

    def evaluate(self, *arrays: Array) -> list[Array]:
        lists, counts, allowed = arrays
        result, test = np.full((len(lists), int(self.most)), -1), overlaps()  # type: ignore[arg-type]
        for boxes, count, row in zip(lists, counts[:, 0], result, strict=True):
            kept: list[int] = []
            for index, box in enumerate(boxes[:count]):
                if len(kept) < len(row) and not evaluate(test, [*box, *boxes[kept].T, allowed]).any():
                    kept.append(index)
            row[: len(kept)] = kept
        return [result]


def overlaps() -> Expr:
    """Of two boxes' corners and the allowed ratio: whether intersection over union exceeds that."""
    *corners, allowed = map(Operand, range(2 * CORNERS + 1))
    a, b = corners[:CORNERS], corners[CORNERS:]
    shared = [at_least(a[0], b[0]), at_least(a[1], b[1]), at_most(a[2], b[2]), at_most(a[3], b[3])]
    first, second, both = (
        apply("settled", at_least(bottom - top, 0) * at_least(right - left, 0))
        for top, left, bottom, right in (a, b, shared)
    )
    return both / (first + second - both) > allowed

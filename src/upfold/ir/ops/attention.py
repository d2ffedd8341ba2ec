"""Attention as one operator. No front end makes it: a back end asks `fuse_attention` for it."""

from dataclasses import dataclass

import numpy as np

from upfold.ir.access import Access, Follows, Whole, broadcasting
from upfold.ir.conditions import Requirements
from upfold.ir.dims import Dims, Size
from upfold.ir.expr.core import Expr
from upfold.ir.expr.evaluate import evaluate
from upfold.ir.ops.base import Op, with_item
from upfold.ir.ops.map import broadcast_shapes
from upfold.ir.values import Type, Value
from upfold.support.types import Array


@dataclass(frozen=True)
class Attention(Op):
    """The inputs are queries, keys and values, which follow each other along `axis` and lie along the last.

    Further inputs, such as masks, have the queries along `axis` and the keys along the last. The other axes
    are the batch, and broadcast.
    """

    axis: int
    scale: float  # of the queries
    score: Expr  # of a query's product with a key, and then of the further inputs
    quotient: Expr  # of the weighted sum of the values, and the sum of the weights, at any common scale

    def infer(self, require: Requirements, *inputs: Value) -> list[Type]:
        queries, _, values, *_ = inputs
        batch = broadcast_shapes(require, [with_item(x.shape[:-1], self.axis, 1) for x in inputs])
        return [
            Type(queries.dtype, (*with_item(batch, self.axis, queries.shape[self.axis]), values.shape[-1]))
        ]

    def access(self, *shapes: Dims) -> list[Access]:
        whole = Whole("every query attends to the whole axis")
        return [
            (
                *with_item(broadcasting(shape[:-1]), self.axis, whole if i in (1, 2) else Follows(self.axis)),
                whole,
            )
            for i, shape in enumerate(shapes)
        ]

    def evaluate(self, *arrays: Array) -> list[Array]:
        queries, keys, values, *operands = (np.moveaxis(array, self.axis, -2) for array in arrays)
        products = np.matmul(queries * self.scale, keys.swapaxes(-1, -2), dtype=np.float64)
        scores = evaluate(self.score, [products.astype(np.float32), *operands]).astype(np.float64)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(np.float32).min))
        sums = [(weights @ values).astype(np.float32), weights.sum(-1, keepdims=True).astype(np.float32)]
        return [np.moveaxis(evaluate(self.quotient, sums), -2, self.axis)]

    def terms(self, *shapes: Dims) -> Size:
        return 2 * shapes[1][self.axis]

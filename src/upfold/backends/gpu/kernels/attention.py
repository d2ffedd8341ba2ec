"""Attention on tensor cores. Keys pass by in blocks under a running softmax, so scores stay in registers."""

import math
from collections.abc import Callable, Sequence
from itertools import product

from upfold.backends.axes import X
from upfold.backends.gpu.codegen.builder import Builder
from upfold.backends.gpu.codegen.formula import compute
from upfold.backends.gpu.codegen.values import (
    Term,
    Value,
    as_value,
    at_most,
    call,
    multiply_add,
    number,
    select,
    within,
)
from upfold.backends.gpu.kernels.attention_products import Blocks, Heads, WarpgroupProducts, WarpProducts
from upfold.backends.gpu.kernels.half_tiles import DEPTH
from upfold.backends.gpu.kernels.microkernels import MMA_ROWS, WARP, WARPGROUP, WARPGROUP_ROWS, lane_places
from upfold.backends.gpu.kernels.tensors import Finish, Tensor, moved
from upfold.ir.expr.core import Expr, Operand
from upfold.ir.ops.attention import Attention
from upfold.support.integers import ceil_div
from upfold.support.types import LARGEST_FLOAT32

WIDEST_HEAD = 192  # a query and its result stay in registers
# Up to these widths there are registers for twice the sums, and local memory for the usual count of keys.
_NARROW_HEAD, _USUAL_HEAD = 64, 128
_KEYS = 64


def attention(op: Attention, finish: Finish, dtype: str, *tensors: Tensor) -> str:
    """`dtype` is that of the products' operands."""
    (queries, keys, values, *masks), output, k = tensors, finish.output, finish.output.k
    axis = output.axes[op.axis]
    depth, width = (output.setting.specializer.assume(x.shape[-1]) for x in (queries, values))
    heads = Heads(dtype, axis, depth, ceil_div(width, DEPTH) * DEPTH)
    blocks, batch = _blocks(op, heads, output, tensors[:3]), [a for a in output.axes[:-1] if a != axis]
    grid = [*(output.extent[a] for a in batch), k.blocks(output.extent[axis], blocks.queries)]
    (*place, tile), thread = k.work_groups(grid, WARPGROUP)
    corner = moved([0] * 5, dict(zip(batch, place, strict=True)))
    lane, length = k.let(thread % WARP), as_value(keys.extent[axis])
    own = k.let(tile * blocks.queries + thread // WARP * (blocks.slabs * MMA_ROWS))
    products = (WarpgroupProducts if blocks.by_warpgroups else WarpProducts)(
        heads, blocks, tensors[:3], thread
    )
    is_plain = isinstance(op.score, Operand)
    softmax = _Softmax(
        k, blocks.slabs, math.log2(math.e) * (op.scale if is_plain else 1), dtype, keys.extent[axis]
    )

    def start(key: Term) -> None:
        for each in (products.keys, products.values):
            each.start(moved(corner, {axis: key}), key // blocks.keys % 2)
        k.run("end_copy_group")

    def arrive() -> None:
        k.run("await_copy_groups", 0)
        if blocks.by_warpgroups:
            k.run("publish_local_memory")
        k.barrier()

    def places(slabs: list[list[Value]]) -> list[tuple[Term, Term, Value]]:
        """The query and the column of each sum."""
        return [
            (own + (row + slab * MMA_ROWS), column, total)
            for slab, sums in enumerate(slabs)
            for row, column, total in lane_places(lane, sums)
        ]

    products.queries.start(moved(corner, {axis: tile * blocks.queries}))
    start(0)
    arrive()
    products.begin()
    with k.loop(0, length, blocks.keys) as key:
        with k.when(length > key + blocks.keys):
            start(key + blocks.keys)
        stage = k.keep(key // blocks.keys % 2)
        scores = products.scores(stage)
        for query, column, score in () if is_plain else places(scores):
            at = {axis: at_most(query, output.extent[axis] - 1), X: at_most(key + column, length - 1)}
            operands = [score * number(op.scale), *(x.read(moved(corner, at))[0] for x in masks)]
            k.set(score, compute(k, op.score, list(map(as_value, operands))).to("float"))
        with k.when(length < key + blocks.keys):
            for _, column, score in places(scores):
                k.set(score, select(length > key + column, score, number(-math.inf)))
        softmax.weigh(scores, products.results)
        products.add(scores, stage)
        arrive()

    results = places(softmax.quotients(op.quotient, products.results))
    for (query, column, even), (*_, odd) in zip(results[::2], results[1::2], strict=True):
        with k.when(within(query, output.extent[axis])):
            output.write_pair(moved(corner, {axis: query, X: column}), [even, odd])
    return f"attention on tensor cores, {blocks.queries} queries by {blocks.keys} keys"


def _blocks(op: Attention, heads: Heads, output: Tensor, inputs: Sequence[Tensor]) -> Blocks:
    target, sizes, widest = output.k.target, output.setting.specializer.sizes, max(heads.depth, heads.width)
    if target.dialect.warpgroup_product and all(x.stride[X] == 1 for x in inputs):
        is_long = sizes[inputs[1].shape[op.axis]] > 2 * _KEYS and _NARROW_HEAD // 2 < widest <= _NARROW_HEAD
        return Blocks(1, _KEYS * (1 + is_long), True)
    # More queries share the keys' loads, if that still leaves a few work-groups for each compute unit.
    is_large = math.prod(sizes.shape(output.shape[:-1])) >= 4 * WARPGROUP_ROWS * target.compute_units
    return Blocks(1 + (is_large and widest <= _NARROW_HEAD), _KEYS // (1 + (widest > _USUAL_HEAD)), False)


class _Softmax:
    """Each lane has a part of two rows in each slab, and its three neighbours have the rest."""

    def __init__(self, k: Builder, slabs: int, factor: float, dtype: str, length: Term) -> None:
        self._k, self._factor = k, number(factor)
        # Weights that add up to less than 1 keep sums of huge values finite. Float16 has no such values.
        self._exponent = as_value(0 if dtype == "float16" else k.derived(_top_exponent, length)).to("float")
        rows = list(product(range(slabs), (0, 1)))
        self._tops = {row: k.variable(number(-LARGEST_FLOAT32)) for row in rows}
        # The sum over no keys is zero, not zero by zero.
        self._totals = {row: k.variable(as_value(length).equals(0).to("float")) for row in rows}

    def weigh(self, scores: list[list[Value]], results: list[list[Value]]) -> None:
        """Turns scores into weights, and scales the results so far to suit them."""
        k = self._k
        for (slab, half), top in self._tops.items():
            own, sums = (_row(each[slab], half) for each in (scores, results))
            largest = k.variable(_paired(_larger, [*own, top]))
            for bits in (1, 2):
                k.set(largest, _larger(largest, k.let(call("of_other_lane", "float", largest, bits))))
            shrink = k.let(self._power(top - largest, number(0)))
            k.set(top, largest)
            for score in own:
                k.set(score, self._power(score - largest, self._exponent))
            for total in sums:
                k.set(total, total * shrink)
            total = self._totals[slab, half]
            k.set(total, _paired(Value.__add__, [*own, as_value(total * shrink)]))

    def quotients(self, quotient: Expr, results: list[list[Value]]) -> list[list[Value]]:
        k = self._k
        for (slab, half), total in self._totals.items():
            for bits in (1, 2):
                k.set(total, total + k.let(call("of_other_lane", "float", total, bits)))
            for result in _row(results[slab], half):
                k.set(result, compute(k, quotient, [result, total], rough=True))
        return results

    def _power(self, difference: Value, exponent: Value) -> Value:
        return call("rough_exp2", "float", multiply_add(difference, self._factor, exponent))


def _top_exponent(length: int) -> int:
    """Of the largest weight."""
    return -length.bit_length() - 1


def _larger(a: Value, b: Value) -> Value:
    """It passes over a NaN, whose weight is NaN in any case."""
    return call("fmax", "float", a, b)


def _row(sums: list[Value], half: int) -> list[Value]:
    """A lane's part of one of its two rows."""
    return [total for index, total in enumerate(sums) if index // 2 % 2 == half]


def _paired(combine: Callable[[Value, Value], Value], values: list[Value]) -> Value:
    """As a tree, whose steps do not wait for each other."""
    half = len(values) // 2
    return combine(_paired(combine, values[:half]), _paired(combine, values[half:])) if half else values[0]

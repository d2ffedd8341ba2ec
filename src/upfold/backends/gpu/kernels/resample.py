"""Resamples through a table for each axis: resizing, and padding that repeats the input."""

from collections.abc import Callable, Mapping
from functools import cache

from upfold.algorithms.resize_taps import Taps
from upfold.backends.axes import C
from upfold.backends.gpu.codegen.builder import Builder, Shapes
from upfold.backends.gpu.codegen.memory import Memory
from upfold.backends.gpu.codegen.values import Term, Value, as_value, multiply_add, number
from upfold.backends.gpu.kernels.elements import each_element
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.support.types import Array


class _Table:
    def __init__(self, k: Builder, taps: Callable[[Shapes], Taps], linear: bool) -> None:
        def sums(shapes: Shapes) -> Array:
            first, second, _ = taps(shapes)
            return (first + second).astype(k.index_dtype)

        table = Memory.bound(k, sums, k.index_dtype)
        # The two indices differ by one at most, so their sum gives both.
        self.both: Callable[[Term], Value] = cache(table.load_index)
        if linear:
            weights = Memory.bound(k, lambda shapes: taps(shapes).weight, "float32")
            self.weight: Callable[[Term], Value] = cache(lambda index: weights.load(index)[0])


def resample(
    source: Tensor, finish: Finish, taps: Mapping[int, Callable[[Shapes], Taps]], linear: bool
) -> None:
    """`taps` go by axis, from the first of the shape to the last."""
    k = source.k
    tables = {axis: _Table(k, make, linear) for axis, make in taps.items()}

    def blend(a: Value, b: Value, weight: Value) -> Value:
        # Not a + w * (b - a): that difference can overflow, and turns one infinity into NaN.
        a, rest, second = a.to("float"), number(1) - weight, as_value(b.to("float") * weight)
        # The 8-bit formula rounds each product.
        return k.let(multiply_add(a, rest, second) if source.dtype.startswith("float") else a * rest + second)

    def sample(position: Position, count: int, axes: list[int]) -> list[Value]:
        if not axes:
            return source.read(position, count)
        axis, *inner = axes
        both = tables[axis].both(position[axis])
        first = k.let(both >> 1)
        values = sample(moved(position, {axis: first}), count, inner)
        if not linear:
            return values
        weight = tables[axis].weight(position[axis])
        pairs = zip(values, sample(moved(position, {axis: both - first}), count, inner), strict=True)
        return [blend(a, b, weight) for a, b in pairs]

    rows = {"rows": 2} if linear and len(taps) > 2 else {}
    each_element(finish, lambda at, count: sample(at, count, list(taps)), by_channels=C not in taps, **rows)

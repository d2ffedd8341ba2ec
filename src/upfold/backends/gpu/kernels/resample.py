"""Resamples through a table for each axis: resizing, and padding that repeats the input."""

from collections.abc import Mapping
from functools import cache

from upfold.backends.axes import C
from upfold.backends.derived import Derived
from upfold.backends.gpu.codegen.memory import Memory
from upfold.backends.gpu.codegen.values import Term, Value, as_value, multiply_add, number
from upfold.backends.gpu.executable import Tables
from upfold.backends.gpu.kernels.elements import ROWS, each_element
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.resize import Resize
from upfold.support.types import Array, Shape


def resize(op: Resize, finish: Finish, source: Tensor) -> str:
    axes, dtype = source.setting.specializer.fact(_changed_axes, op, source.shape), source.k.index_dtype
    tables = {source.axes[axis]: Derived(_resize_table, (op, source.shape, axis, dtype)) for axis in axes}
    _resample(source, finish, tables, op.mode == "linear")
    return f"{op.mode} resize of axes {list(axes)}"


def repeat_padding(op: Pad, finish: Finish, source: Tensor) -> str:
    (axis,) = op.axes
    table = Derived(_padding_table, (op, source.shape[axis], axis, source.k.index_dtype))
    _resample(source, finish, {source.axes[axis]: table}, linear=False)
    return f"{op.mode} padding of axes {op.axes}"


def _changed_axes(op: Resize, shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, _ in op.changed_axes(shape))


def _resize_table(op: Resize, shape: Shape, axis: int, dtype: str) -> dict[str, Array]:
    """The two indices differ by one at most, so their sum gives both."""
    first, second, weight = op.taps(shape, axis)
    return {"sums": (first + second).astype(dtype)} | ({"weights": weight} if op.mode == "linear" else {})


def _padding_table(op: Pad, size: int, axis: int, dtype: str) -> dict[str, Array]:
    return {"sums": (2 * op.taps(size, axis).first).astype(dtype)}


def _resample(source: Tensor, finish: Finish, tables: Mapping[int, Tables], linear: bool) -> None:
    """`tables` go by axis, from the first of the shape to the last."""
    k = source.k

    @cache
    def index_sum(axis: int, index: Term) -> Value:
        return Memory.bound(k, (tables[axis], "sums"), k.index_dtype).load_index(index)

    @cache
    def weight_at(axis: int, index: Term) -> Value:
        return Memory.bound(k, (tables[axis], "weights"), "float32").load(index)[0]

    def blend(a: Value, b: Value, weight: Value) -> Value:
        # Not a + w * (b - a): that difference can overflow, and turns one infinity into NaN.
        a, rest, second = a.to("float"), number(1) - weight, as_value(b.to("float") * weight)
        # The 8-bit formula rounds each product.
        return k.let(multiply_add(a, rest, second) if source.dtype.startswith("float") else a * rest + second)

    def sample(position: Position, count: int, axes: list[int]) -> list[Value]:
        if not axes:
            return source.read(position, count)
        axis, *inner = axes
        both = index_sum(axis, position[axis])
        first = k.let(both >> 1)
        values = sample(moved(position, {axis: first}), count, inner)
        if not linear:
            return values
        weight = weight_at(axis, position[axis])
        pairs = zip(values, sample(moved(position, {axis: both - first}), count, inner), strict=True)
        return [blend(a, b, weight) for a, b in pairs]

    rows = 2 if linear and len(tables) > 2 else ROWS  # each blend of three axes takes eight loads
    each_element(finish, lambda at, count: sample(at, count, list(tables)), rows, C not in tables)

"""The operators of StableHLO that PyTorch's converter leaves in a file, in the forms that it writes."""

from math import inf, prod

from upfold.frontends.tflite.calls import callee
from upfold.frontends.tflite.operation import Operation, Subgraph
from upfold.ir.builder import Builder
from upfold.ir.composites import indexing
from upfold.ir.composites.shaping import unstack
from upfold.ir.dims import product
from upfold.ir.ops.base import inverse
from upfold.ir.ops.indexing import Reduction
from upfold.ir.ops.pool import Pool
from upfold.ir.ops.window import Window
from upfold.ir.values import Value
from upfold.support.errors import Error, Unsupported

_REDUCTIONS: dict[str, Reduction] = {
    "ADD": "add",
    "MUL": "multiply",
    "MAXIMUM": "maximum",
    "MINIMUM": "minimum",
}


def reduce_window(b: Builder, op: Operation) -> Value:
    """A pool along up to three axes, which may be any."""
    x, reduction = op.real(0), _reduction(callee(op, 5))
    if (reduction, op.reals(1, "a start").ravel().tolist()) not in (("add", [0]), ("maximum", [-inf])):
        raise Unsupported("another reduction than a plain sum or maximum")
    sizes, strides, spreads, dilations = (_numbers(op, field) or [1] * x.rank for field in range(4))
    pads = _numbers(op, 4) or [0] * 2 * x.rank
    if {*map(len, (sizes, strides, spreads, dilations)), len(pads) / 2} != {x.rank}:
        raise Error(f"its window does not suit shape {x.shape}")
    if set(spreads) - {1} or min(pads, default=0) < 0:
        raise Unsupported("base dilations or negative padding")
    windows = list(map(Window, sizes, strides, dilations, zip(pads[::2], pads[1::2], strict=True)))
    moving = [axis for axis, window in enumerate(windows) if window != Window(1)]
    if not 1 <= len(moving) <= 3:
        raise Unsupported(f"a window along {len(moving)} axes")
    order = (*(axis for axis in range(x.rank) if axis not in moving), *moving)
    x = b.transpose(x, order)
    still, spatial = x.shape[: -len(moving)], x.shape[-len(moving) :]
    pool = Pool(
        "mean" if reduction == "add" else "max", tuple(windows[axis] for axis in moving), reduction == "add"
    )
    y = b.add(pool, b.reshape(x, (product(still[:-1]), product(still[-1:]), *spatial)))
    if reduction == "add":
        y = b.map(lambda mean: mean * float(prod(sizes)), y)
    return b.transpose(b.reshape(y, (*still, *y.shape[2:])), inverse(order))


def scatter(b: Builder, op: Operation) -> Value:
    """The indices run along neighbouring axes, and the updates are whole along the others."""
    x, indices, updates = op.stored(0), op.positions(1), op.stored(2)
    window_axes, indexed, in_order = (_numbers(op, field) for field in (1, 2, 3))
    first, last = min(indexed, default=-1), indices.rank - 1
    if updates.dtype != x.dtype or x.dtype == "bool":
        raise Unsupported(f"{updates.dtype} updates of {x.dtype}")
    shape = (*x.shape[:first], *indices.shape[:-1], *x.shape[first + len(indexed) :])
    if not (
        0 <= first <= x.rank - len(indexed)
        and indexed == in_order == list(range(first, first + len(indexed)))
        and (op.options.integer(4, "q"), indices.shape[-1:], updates.shape) == (last, (len(indexed),), shape)
        and window_axes == [*range(first), *range(first + last, updates.rank)]
    ):
        raise Unsupported("another layout of indices and updates than NumPy's")
    coordinates = unstack(b, indices, last, len(indexed))
    return indexing.put_at(b, x, coordinates, updates, first, _reduction(callee(op, 6)), from_end=False)


def _numbers(op: Operation, field: int) -> list[int]:
    return list(op.options.integers(field, "q"))


def _reduction(body: Subgraph) -> Reduction:
    """How a subgraph combines an old value with a new one."""
    if len(body.inputs) == 2 and body.outputs == body.inputs[1:]:
        return "replace"
    if len(body.operators) == 1 and (only := body.operators[0]).name in _REDUCTIONS:
        plain = sorted(only.inputs) == sorted(body.inputs) and not only.options.integer(0, "b")
        if plain and len(body.inputs) == 2 and only.outputs == body.outputs:
            return _REDUCTIONS[only.name]
    raise Unsupported("a body that is not one sum, product, maximum or minimum")

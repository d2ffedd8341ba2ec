"""Converters for the operators that read and write by index."""

from collections.abc import Callable

from upfold.frontends.axes import check_size, positive_axes, positive_axis
from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.composites import indexing, sampling
from upfold.ir.composites.positions import iota
from upfold.ir.dims import product
from upfold.ir.expr import arithmetic
from upfold.ir.expr.core import where
from upfold.ir.ops.base import with_item
from upfold.ir.ops.indexing import Gather, Reduction
from upfold.ir.ops.window import Window
from upfold.ir.values import Value, constant

_REDUCTIONS: dict[str, Reduction] = {
    "none": "replace",
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}


def gather(b: Builder, node: Call) -> Value:
    return indexing.take(b, node.value(), _indices(node), _axis(node))


def gather_elements(b: Builder, node: Call) -> Value:
    return indexing.take_along(b, node.value(), _indices(node), _axis(node))


def gather_nd(b: Builder, node: Call) -> Value:
    batch_dims = node.integer("batch_dims", 0)
    return indexing.take_nd(b, node.value(), _indices(node), batch_dims)


def scatter_elements(b: Builder, node: Call) -> Value:
    axis, indices, shape = _axis(node), _indices(node), node.value(2).shape
    b.require.same_shape(shape, indices.shape, "updates must have shape {}, got {}", indices.shape, shape)
    return _scatter(b, node, lambda x, updates, how: indexing.put_along(b, x, indices, updates, axis, how))


def scatter_nd(b: Builder, node: Call) -> Value:
    return _scatter(b, node, lambda x, updates, how: indexing.put_nd(b, x, _indices(node), updates, how))


def _scatter(b: Builder, node: Call, put: Callable[[Value, Value, Reduction], Value]) -> Value:
    reduction, x = node.choice("reduction", "none", (*_REDUCTIONS, "mean")), node.value()
    updates = _like_first(node, 2)
    if reduction != "mean":
        return put(x, updates, _REDUCTIONS[reduction])
    wide = x.dtype if x.dtype in ("uint64", "float64") else "int64" if x.is_integer else "float32"
    total = put(b.cast(x, wide), b.cast(updates, wide), "add")
    one = constant(1, "int32")
    count = put(b.broadcast(one, x.shape), b.broadcast(one, updates.shape), "add")
    divide = arithmetic.floor_divide if x.is_integer else lambda total, count: total / count
    return b.map(divide, total, count, dtype=x.dtype)


def tensor_scatter(b: Builder, node: Call) -> Value:
    mode, axis = node.choice("mode", "linear", ("linear", "circular")), _axis(node, -2)
    x, updates = node.value(), _like_first(node, 1)
    if not axis or updates.rank != x.rank:
        raise Malformed(f"cannot write shape {updates.shape} into axis {axis} of shape {x.shape}")
    wanted = with_item(x.shape, axis, count := updates.shape[axis])
    b.require.same_shape(
        updates.shape, wanted, "the update must have shape {}, got {}", wanted, updates.shape
    )
    places = iota(b, count, axis, x.rank)
    if node.has_input(2):
        places = b.map(lambda i, start: i + start, places, _for_each(b, _indices(node, 2), x, 0))
    if mode == "circular":
        places = b.map(arithmetic.mod, places, constant(x.shape[axis], "int64"))
    return indexing.put_along(b, x, places, updates, axis, from_end=False)


def reverse_sequence(b: Builder, node: Call) -> Value:
    x = node.value()
    batch, time = positive_axes([node.integer("batch_axis", 1), node.integer("time_axis", 0)], x.rank)
    lengths = indexing.checked(b, _for_each(b, _indices(node), x, batch), x.shape[time] + 1, from_end=False)
    places = b.map(lambda t, n: where(t < n, n - 1 - t, t), iota(b, x.shape[time], time, x.rank), lengths)
    return b.add(Gather(time), x, places)


def max_unpool(b: Builder, node: Call) -> Value:
    kernel, x, indices = node.integers("kernel_shape"), node.value(), _indices(node)
    if x.rank != (rank := len(kernel)) + 2:
        raise Malformed(f"a kernel with {rank} axes does not fit an input with {x.rank}")
    strides, pads = node.integers("strides", [1] * rank), node.integers("pads", [0] * 2 * rank)
    geometry = zip(x.shape[2:], kernel, strides, pads[:rank], pads[rank:], strict=True)
    shape = (*x.shape[:2], *((n - 1) * step + k - ahead - behind for n, k, step, ahead, behind in geometry))
    shape = tuple(node.sizes(2, "output_shape")) if node.has_input(2) else shape
    check_size(b, len(shape), x.rank, "output_shape must have {} values, got {}", x.rank, shape)
    b.require.same_shape(indices.shape, x.shape, "indices must have shape {}, got {}", x.shape, indices.shape)
    zeros = b.broadcast(constant(0, x.dtype), [product(shape)])
    return b.reshape(indexing.put_at(b, zeros, [indices], x, from_end=False), shape)


def col2im(b: Builder, node: Call) -> Value:
    x, sizes, block = node.value(), node.sizes(1, "image_shape"), node.indices(2, "block_shape") or []
    rank = len(block)
    dilations, strides = (node.integers(name, [1] * rank) for name in ("dilations", "strides"))
    pads = node.integers("pads", [0] * 2 * rank)
    if x.rank != 3 or len(sizes) != rank or not rank:
        raise Malformed(f"blocks of {block} from shape {x.shape} do not make an image of {sizes}")
    paddings = zip(pads[:rank], pads[rank:], strict=True)
    return sampling.fold(b, x, sizes, list(map(Window, block, strides, dilations, paddings)))


def _axis(node: Call, default: int = 0) -> int:
    return positive_axis(node.integer("axis", default), node.value().rank)


def _indices(node: Call, index: int = 1) -> Value:
    if (indices := node.value(index)).dtype not in ("int32", "int64"):
        raise Malformed(f"indices must be signed integers, got {indices.dtype}")
    return indices


def _like_first(node: Call, index: int) -> Value:
    if (updates := node.value(index)).dtype != node.value().dtype:
        raise Malformed(f"updates must have the type {node.value().dtype}, got {updates.dtype}")
    return updates


def _for_each(b: Builder, numbers: Value, x: Value, axis: int) -> Value:
    """One number for each position along an axis of `x`, in the rank of `x`."""
    wanted = (x.shape[axis],)
    b.require.same_shape(
        numbers.shape, wanted, "expected an input of shape {}, got {}", wanted, numbers.shape
    )
    return b.reshape(numbers, with_item((1,) * x.rank, axis, x.shape[axis]))


OPERATORS = {
    "Col2Im": Operator(col2im, ("dilations", "pads", "strides"), 3),
    "Gather": Operator(gather, ("axis",), 2),
    "GatherElements": Operator(gather_elements, ("axis",), 2),
    "GatherND": Operator(gather_nd, ("batch_dims",), 2),
    "MaxUnpool": Operator(max_unpool, ("kernel_shape", "pads", "strides"), 3),
    "ReverseSequence": Operator(reverse_sequence, ("batch_axis", "time_axis"), 2),
    "Scatter": Operator(scatter_elements, ("axis",), 3),
    "ScatterElements": Operator(scatter_elements, ("axis", "reduction"), 3),
    "ScatterND": Operator(scatter_nd, ("reduction",), 3),
    "TensorScatter": Operator(tensor_scatter, ("axis", "mode"), 3),
}

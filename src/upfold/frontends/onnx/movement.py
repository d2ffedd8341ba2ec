"""Converters for the operators that only move values."""

from dataclasses import replace

from upfold.frontends.axes import check_size, positive_axes, positive_axis
from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.composites import shaping
from upfold.ir.dims import Dim, equal, is_natural, less, maximum, minimum, product
from upfold.ir.expr.core import where
from upfold.ir.ops.depth_to_space import DepthToSpace
from upfold.ir.ops.map import broadcast_shapes
from upfold.ir.ops.pad import Pad, PadMode
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported

_PAD_MODES: tuple[PadMode, ...] = ("constant", "edge", "reflect", "wrap")


def identity(b: Builder, node: Call) -> Value:
    return node.value()


def dropout(b: Builder, node: Call) -> list[Value]:
    if node.has_input(2) and node.constant(2, "training_mode").any():
        raise Unsupported("training_mode=1")
    x = node.value()
    if not node.wants(1) or node.file.opset < 12:  # until then, runtimes disagree on the mask
        return [x]
    return [x, b.broadcast(constant(True), x.shape)]


def concat(b: Builder, node: Call) -> Value:
    parts = node.alike()
    if len(set(ranks := [part.rank for part in parts])) > 1:
        raise Malformed(f"its inputs must have the same number of axes, got {ranks}")
    return b.concat(parts, positive_axis(node.integer("axis"), ranks[0]))


def pad(b: Builder, node: Call) -> Value:
    mode, value = node.choice("mode", _PAD_MODES[0], _PAD_MODES), node.number("value", 0.0)
    amounts, x = node.sizes(1, "pads"), node.value()
    fill = node.value(2) if node.has_input(2) and product(node.value(2).shape) != 0 else None
    if fill:
        if fill.dtype != x.dtype:
            raise Malformed(f"its value must have its input's type, got {fill.dtype}")
        check_size(b, product(fill.shape), 1, "its value must be one number, got shape {}", fill.shape)
        value = fill.array.item() if fill.is_constant else 0
    elif value and "float" not in x.dtype:
        raise Malformed("before opset 11 it only pads floats")
    axes = node.indices(3, "axes")
    axes = list(range(x.rank)) if axes is None else positive_axes(axes, x.rank)
    if len(amounts) != 2 * len(axes):
        raise Malformed(f"pads must have {2 * len(axes)} values, got {amounts}")
    pairs = {axis: (amounts[i], amounts[i + len(axes)]) for i, axis in enumerate(axes)}
    op = Pad(tuple(pairs.get(axis, (0, 0)) for axis in range(x.rank)), mode, value)
    if mode != "constant":
        return b.add(op, x)
    if not fill or fill.is_constant:
        return _pad_with_constant(b, op, x)
    inside = b.broadcast(constant(True), [n if axis in op.axes else 1 for axis, n in enumerate(x.shape)])
    return b.map(
        where, *(_pad_with_constant(b, op, y) for y in (inside, x)), b.reshape(fill, ()), dtype=x.dtype
    )


def _pad_with_constant(b: Builder, op: Pad, x: Value) -> Value:
    """A crop at one end may reach into the other end's padding. Where it might, it comes last."""
    pads, crops = list(op.pads), []
    for axis, (size, (before, after)) in enumerate(zip(x.shape, op.pads, strict=True)):
        may_differ = before != 0 and after != 0 and not (is_natural(-before) and is_natural(-after))
        if may_differ and not is_natural(size + minimum(before, 0) + minimum(after, 0)):
            pads[axis] = maximum(before, 0), maximum(after, 0)
            crops.append((axis, maximum(-before, 0), size + before + after))
    y = b.add(replace(op, pads=tuple(pads)), x)
    for crop in crops:
        y = b.slice(y, *crop)
    return y


def depth_to_space(b: Builder, node: Call) -> Value:
    return b.add(DepthToSpace(*_blocks(node)), node.value())


def space_to_depth(b: Builder, node: Call) -> Value:
    return shaping.space_to_depth(b, node.value(), *_blocks(node))


def _blocks(node: Call) -> tuple[int, bool]:
    """Their size, and whether the channel is the outer index."""
    channel_major = node.choice("mode", "DCR", ("DCR", "CRD")) == "CRD"
    block, x = node.integer("blocksize"), node.value()
    if block < 1 or x.rank != 4:
        raise Malformed(f"it needs a positive blocksize and an input with 4 axes, got {block} and {x.rank}")
    return block, channel_major


def squeeze(b: Builder, node: Call) -> Value:
    """An empty input of axes drops none. ONNX Runtime takes it for one that is left out."""
    x, axes = node.value(), node.indices(1, "axes") or []
    if not axes and (not node.has_input(1) or node.file.like_onnxruntime):
        axes = [a for a, n in enumerate(x.shape) if node.decided(equal(n, 1), "axes")]
    return shaping.squeeze(b, x, [positive_axis(axis, x.rank) for axis in axes])


def unsqueeze(b: Builder, node: Call) -> Value:
    if (axes := node.indices(1, "axes")) is None:
        raise Malformed("it needs axes")
    return shaping.unsqueeze(b, node.value(), positive_axes(axes, node.value().rank + len(axes)))


def reshape(b: Builder, node: Call) -> Value:
    copies, x, wanted = not node.flag("allowzero"), node.value(), node.sizes(1, "a shape")
    shape = list(wanted)
    for axis, new in enumerate(wanted):
        old = x.shape[axis] if copies and axis < x.rank else 0
        if new == 0:
            shape[axis] = old
        elif isinstance(new, Dim) and new != old:  # allowing for these would hide every later size
            message = "a computed 0 or -1 in {} cannot stand for another size"
            b.require.limit(new, less(0, old), message, tuple(wanted))
    if wanted.count(-1) > 1 or (copies and 0 in wanted[x.rank :]):
        raise Malformed(f"cannot reshape {x.shape} to {wanted}")
    if -1 in wanted:
        if (rest := -product(shape)) == 0:
            raise Malformed(f"beside an empty axis, the -1 in {wanted} could be any size")
        shape[wanted.index(-1)] = product(x.shape) // rest
    return b.reshape(x, shape)


def flatten(b: Builder, node: Call) -> Value:
    x, axis = node.value(), node.integer("axis", 1)
    return shaping.flatten(b, x, axis if axis == x.rank else positive_axis(axis, x.rank))


def transpose(b: Builder, node: Call) -> Value:
    x = node.value()
    return b.transpose(x, node.integers("perm", list(reversed(range(x.rank)))))


def expand(b: Builder, node: Call) -> Value:
    wanted = node.sizes(1, "a shape")
    x = b.raise_rank(node.value(), len(wanted))
    return b.broadcast(x, broadcast_shapes(b.require, [x.shape, (*[1] * (x.rank - len(wanted)), *wanted)]))


def tile(b: Builder, node: Call) -> Value:
    x, repeats = node.value(), node.sizes(1, "repeats")
    if len(repeats) != x.rank:
        raise Malformed(f"repeats must have {x.rank} values, got {repeats}")
    return shaping.tile(b, x, repeats)


OPERATORS = {
    "Concat": Operator(concat, ("axis",), None),
    "DepthToSpace": Operator(depth_to_space, ("blocksize", "mode")),
    "Dropout": Operator(dropout, ("ratio", "seed"), 3),
    "Expand": Operator(expand, (), 2),
    "Flatten": Operator(flatten, ("axis",)),
    "Identity": Operator(identity),
    "Pad": Operator(pad, ("mode", "pads", "value"), 4),
    "Reshape": Operator(reshape, ("allowzero",), 2),
    "SpaceToDepth": Operator(space_to_depth, ("blocksize", "mode")),
    "Squeeze": Operator(squeeze, ("axes",), 2),
    "Tile": Operator(tile, (), 2),
    "Transpose": Operator(transpose, ("perm",)),
    "Unsqueeze": Operator(unsqueeze, ("axes",), 2),
}

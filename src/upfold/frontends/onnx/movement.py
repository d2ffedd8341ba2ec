"""Converters for the operators that only move values."""

from upfold.frontends.axes import positive_axes, positive_axis
from upfold.frontends.onnx.call import FLOATS, Call
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.composites import shaping
from upfold.ir.dims import Dim, equal, less, product
from upfold.ir.ops.depth_to_space import DepthToSpace
from upfold.ir.ops.map import broadcast_shapes
from upfold.ir.ops.pad import Pad, PadMode
from upfold.ir.values import Value
from upfold.support.errors import Unsupported

_PAD_MODES: tuple[PadMode, ...] = ("constant", "edge", "reflect", "wrap")


def identity(b: Builder, node: Call) -> Value:
    return node.value()


def dropout(b: Builder, node: Call) -> Value:
    if node.has_input(2) and node.constant(2, "training_mode").any():
        raise Unsupported("training_mode=1")
    return node.value()


def concat(b: Builder, node: Call) -> Value:
    parts = node.alike()
    if len(set(ranks := [part.rank for part in parts])) > 1:
        raise Malformed(f"its inputs must have the same number of axes, got {ranks}")
    return b.concat(parts, positive_axis(node.integer("axis"), ranks[0]))


def pad(b: Builder, node: Call) -> Value:
    mode, value = node.choice("mode", _PAD_MODES[0], _PAD_MODES), node.number("value", 0.0)
    amounts, x = node.sizes(1, "pads"), node.value()
    if node.has_input(2) and (given := node.constant(2, "a value")).size:
        if node.value(2).dtype != x.dtype:
            raise Malformed(f"its value must have its input's type, got {given.dtype}")
        if given.size > 1:
            raise Malformed(f"its value must be one number, got shape {given.shape}")
        value = given.item()
    elif value and x.dtype not in FLOATS:
        raise Malformed("before opset 11 it only pads floats")
    axes = node.indices(3, "axes")
    axes = list(range(x.rank)) if axes is None else positive_axes(axes, x.rank)
    if len(amounts) != 2 * len(axes):
        raise Malformed(f"pads must have {2 * len(axes)} values, got {amounts}")
    pairs = {axis: (amounts[i], amounts[i + len(axes)]) for i, axis in enumerate(axes)}
    return b.add(Pad(tuple(pairs.get(axis, (0, 0)) for axis in range(x.rank)), mode, value), x)


def depth_to_space(b: Builder, node: Call) -> Value:
    channel_major = node.choice("mode", "DCR", ("DCR", "CRD")) == "CRD"
    block, x = node.integer("blocksize"), node.value()
    if block < 1 or x.rank != 4:
        raise Malformed(f"it needs a positive blocksize and an input with 4 axes, got {block} and {x.rank}")
    return b.add(DepthToSpace(block, channel_major), x)


def squeeze(b: Builder, node: Call) -> Value:
    x, axes = node.value(), node.indices(1, "axes")
    if not axes and any(isinstance(equal(size, 1), Dim) for size in x.shape):
        raise Unsupported("no axes named, and a free size that may be 1")
    axes = axes or [axis for axis, size in enumerate(x.shape) if size == 1]
    return shaping.squeeze(b, x, positive_axes(axes, x.rank))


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
    "Squeeze": Operator(squeeze, ("axes",), 2),
    "Tile": Operator(tile, (), 2),
    "Transpose": Operator(transpose, ("perm",)),
    "Unsqueeze": Operator(unsqueeze, ("axes",), 2),
}

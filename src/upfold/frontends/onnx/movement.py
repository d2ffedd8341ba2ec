"""Converters for the operators that only move values."""

from typing import Literal

from upfold.frontends.axes import positive_axes
from upfold.frontends.onnx.builder import FLOATS, SIGNED_OFFSET, Builder
from upfold.frontends.onnx.file import TENSOR_TYPES
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.refusals import Malformed
from upfold.support.errors import Unsupported
from upfold.ir.expr.core import Operand
from upfold.ir.expr.functions import nearest_float16
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.ops.movement import Concat, DepthToSpace, Pad, UnitAxes

_PAD_MODES: tuple[Literal["constant", "edge", "reflect", "wrap"], ...] = (
    "constant",
    "edge",
    "reflect",
    "wrap",
)


def identity(builder: Builder, node: SourceNode) -> None:
    builder.alias(node.output, node.input(0))


def dropout(builder: Builder, node: SourceNode) -> None:
    if node.has_input(2) and builder.constant(node, 2, "training_mode").any():
        raise Unsupported("training_mode=1")
    identity(builder, node)


def cast(builder: Builder, node: SourceNode) -> None:
    x, to = node.input(0), TENSOR_TYPES.get(node.integer("to"))
    if to is None or (to not in FLOATS and to != builder.type_of(x)):
        raise Unsupported("a type other than float32 and float16")
    if to == builder.type_of(x):
        identity(builder, node)
    else:
        value = Operand(0) - SIGNED_OFFSET if builder.type_of(x) == "int8" else Operand(0)
        if builder.tensor(x) in builder.cast_to_float16:  # there and back: the rounding is the purpose
            value = nearest_float16(value)
        elif to == "float16":
            builder.cast_to_float16.add(node.output)
        builder.regions.append(Elementwise(value), [builder.tensor(x)], to, node.output)


def concat(builder: Builder, node: SourceNode) -> None:
    ranks = [builder.rank(name) for name in node.all_inputs()]
    if len(set(ranks)) > 1:
        raise Malformed(f"its inputs must have the same number of axes, got {ranks}")
    builder.check_one_type(node.inputs)
    (axis,) = positive_axes([node.integer("axis")], ranks[0])
    builder.emit(node, Concat(axis), node.inputs)


def pad(builder: Builder, node: SourceNode) -> None:
    mode = node.choice("mode", _PAD_MODES[0], _PAD_MODES)
    amounts = builder.required_integers(node, 1, "pads")
    value = node.number("value", 0.0)
    if node.has_input(2) and (given := builder.constant(node, 2, "a value")).size:
        if given.dtype.name != builder.type_of(node.input(0)):
            raise Malformed(f"its value must have its input's type, got {given.dtype}")
        if given.size > 1:
            raise Malformed(f"its value must be one number, got shape {given.shape}")
        value = float(given.flat[0])
    elif value and builder.type_of(node.input(0)) not in FLOATS:
        raise Malformed("before opset 11 it only pads floats")
    if builder.type_of(node.input(0)) == "int8":
        value += SIGNED_OFFSET
    rank = builder.rank(node.input(0))
    axes = builder.integers(node, 3, "axes")
    axes = list(range(rank)) if axes is None else positive_axes(axes, rank)
    if len(amounts) != 2 * len(axes):
        raise Malformed(f"pads must have {2 * len(axes)} values, got {amounts}")
    pairs = {axis: (amounts[i], amounts[i + len(axes)]) for i, axis in enumerate(axes)}
    builder.emit(node, Pad(tuple(pairs.get(a, (0, 0)) for a in range(rank)), mode, value), [node.input(0)])


def depth_to_space(builder: Builder, node: SourceNode) -> None:
    channel_major = node.choice("mode", "DCR", ("DCR", "CRD")) == "CRD"
    block, rank = node.integer("blocksize"), builder.rank(node.input(0))
    if block < 1 or rank != 4:
        raise Malformed(f"it needs a positive blocksize and an input with 4 axes, got {block} and {rank}")
    builder.emit(node, DepthToSpace(block, channel_major), [node.input(0)])


def squeeze(builder: Builder, node: SourceNode) -> None:
    axes = builder.integers(node, 1, "axes")
    if not axes:
        raise Unsupported("no axes named")
    rank = builder.rank(node.input(0))
    dropped = positive_axes(axes, rank)
    builder.emit(node, UnitAxes(tuple(a for a in range(rank) if a not in dropped)), [node.input(0)])


def unsqueeze(builder: Builder, node: SourceNode) -> None:
    axes = builder.required_integers(node, 1, "axes")
    sources: list[int | None] = list(range(builder.rank(node.input(0))))
    for axis in sorted(positive_axes(axes, len(sources) + len(axes))):
        sources.insert(axis, None)
    builder.emit(node, UnitAxes(tuple(sources)), [node.input(0)])

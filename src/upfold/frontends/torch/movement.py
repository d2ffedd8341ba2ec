"""Converters for the operators that only move values."""

from typing import Any, Literal

from torch.fx import Node

from upfold.frontends.axes import positive_axes
from upfold.support.errors import Unsupported
from upfold.frontends.torch.builder import Builder
from upfold.frontends.torch.traced import example, fixed, sizes
from upfold.ir.ops.movement import Concat, DepthToSpace, Pad, UnitAxes

_PAD_MODES: dict[str, Literal["constant", "edge", "reflect", "wrap"]] = {
    "constant": "constant",
    "replicate": "edge",
    "reflect": "reflect",
    "circular": "wrap",
}


def same_values(builder: Builder, node: Node, input: Node, *arguments: Any, **keywords: Any) -> str:
    """For views, copies and casts: the shapes and types in the trace say all that their arguments do."""
    x, before, after = builder.tensor(input), sizes(input), sizes(node)
    if before == after:
        return x
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        raise Unsupported("more than adding and dropping axes of size 1")
    kept = (axis for axis, size in enumerate(before) if size != 1)
    return builder.append(UnitAxes(tuple(None if size == 1 else next(kept) for size in after)), [x])


def dropout(
    builder: Builder, node: Node, input: Node, p: Any = 0.5, training: bool = True, inplace: bool = False
) -> str:
    if training:
        raise Unsupported("training=True")
    return builder.tensor(input)


def concatenate(builder: Builder, node: Node, tensors: Any, dim: Any = 0, *, axis: Any = None) -> str:
    (along,) = positive_axes([fixed(dim if axis is None else axis)], example(node).ndim)
    return builder.append(Concat(along), [builder.tensor(part) for part in tensors])


def pad(
    builder: Builder, node: Node, input: Node, pad: Any, mode: str = "constant", value: Any = None
) -> str:
    amounts = [fixed(amount) for amount in pad]
    if mode != "constant" and min(amounts) < 0:
        raise Unsupported(f"cropping in mode {mode!r}")
    pairs = [*zip(amounts[::2], amounts[1::2], strict=True)][::-1]
    pads = (*[(0, 0)] * (example(input).ndim - len(pairs)), *pairs)
    return _padded(
        builder, input, Pad(pads, _PAD_MODES[mode], 0.0 if value is None else builder.number(value))
    )


def index(builder: Builder, node: Node, input: Node, key: Any) -> str:
    items = list(key) if isinstance(key, tuple) else [key]
    slices = [item for item in items if isinstance(item, slice)]
    if any(item is not None and item is not ... and not isinstance(item, slice) for item in items):
        raise Unsupported("an index that is not a slice")
    if any(item.step not in (None, 1) for item in slices):
        raise Unsupported("a step")
    if None in items:
        return same_values(builder, node, input)
    ahead = items.index(...) if ... in items else len(items)
    starts = [0 if item.start is None else item.start for item in slices]
    starts[ahead:ahead] = [0] * (example(input).ndim - len(slices))
    return _cropped(builder, node, input, starts)


def narrow(builder: Builder, node: Node, input: Node, dim: Any, start: Any, length: Any) -> str:
    starts = [0] * example(input).ndim
    starts[fixed(dim)] = start
    return _cropped(builder, node, input, starts)


def pixel_shuffle(builder: Builder, node: Node, input: Node, upscale_factor: Any) -> str:
    if example(input).ndim != 4:
        raise Unsupported("other than four axes")
    return builder.append(DepthToSpace(fixed(upscale_factor), channel_major=True), [builder.tensor(input)])


def _cropped(builder: Builder, node: Node, input: Node, starts: list[Any]) -> str:
    pads = []
    for start, old, new in zip(map(fixed, starts), sizes(input), sizes(node), strict=True):
        before = start if start >= 0 else max(fixed(old) + start, 0)
        pads.append((-before, before - fixed(old - new)))
    return _padded(builder, input, Pad(tuple(pads)))


def _padded(builder: Builder, input: Node, op: Pad) -> str:
    x = builder.tensor(input)
    return builder.append(op, [x]) if any(map(any, op.pads)) else x

"""The converter for Scan. It unrolls a short one."""

from upfold.frontends.axes import positive_axis
from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.composites.shaping import flip, squeeze, stack
from upfold.ir.ops.base import with_item
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported

_MOST_UNROLLED_NODES = 4096  # about as many as a large network has


def scan(b: Builder, node: Call) -> list[Value]:
    if node.file.opset < 9:
        raise Unsupported("the batch axis of opset 8")
    graph, count = node.graph("body"), node.integer("num_scan_inputs")
    carried = len(node.proto.input) - count
    made = len(graph.output) - carried
    if count < 1 or min(carried, made) < 0:
        raise Malformed("its body does not fit its inputs")
    inputs = [node.value(index) for index in range(carried + count)]
    states = inputs[:carried]
    sequences, length = _by_step(b, node, inputs[carried:], _MOST_UNROLLED_NODES // max(len(graph.node), 1))
    steps = []
    # Without any step, one on zeros still tells the outputs' shapes.
    for step in range(max(length, 1)):
        given = [squeeze(b, b.slice(x, axis, step, 1), [axis]) for x, axis in sequences]
        results = node.inline(graph, states + given)
        states = results[:carried] if length else states
        steps.append(results[carried:])
    for items, (axis, backwards) in zip(zip(*steps, strict=True), _ways(node, "output", made), strict=True):
        if len({(y.dtype, y.rank) for y in items}) > 1:
            raise Malformed("its body's outputs must keep their types and ranks")
        axis = positive_axis(axis, items[0].rank + 1)
        whole = stack(b, items[::-1] if backwards else items, axis)
        states.append(b.slice(whole, axis, 0, length))
    return states


def _by_step(b: Builder, node: Call, inputs: list[Value], most: int) -> tuple[list[tuple[Value, int]], int]:
    """Each input in the order of the steps, with its axis, and the count of steps."""
    ways = _ways(node, "input", len(inputs))
    axes = [positive_axis(axis, x.rank) for x, (axis, _) in zip(inputs, ways, strict=True)]
    length, sequences = inputs[0].shape[axes[0]], []
    if not isinstance(length, int) or length > most:
        raise Unsupported(f"a length that is free, or more than {most}")
    for x, axis, (_, backwards) in zip(inputs, axes, ways, strict=True):
        b.require.equal(x.shape[axis], length, "its inputs have the lengths {} and {}", length, x.shape[axis])
        if not length:
            x = b.broadcast(constant(0, x.dtype), with_item(x.shape, axis, 1))
        elif backwards:
            x = flip(b, x, [axis])
        sequences.append((x, axis))
    return sequences, length


def _ways(node: Call, side: str, count: int) -> list[tuple[int, int]]:
    """The axis and direction of each input or output."""
    axes, directions = (node.integers(f"scan_{side}_{what}", [0] * count) for what in ("axes", "directions"))
    return list(zip(axes, directions, strict=True))


_WAYS = tuple(f"scan_{side}_{what}" for side in ("input", "output") for what in ("axes", "directions"))

OPERATORS = {"Scan": Operator(scan, ("body", "num_scan_inputs", *_WAYS), None)}

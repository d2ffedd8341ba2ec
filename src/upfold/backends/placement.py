"""Where each tensor lies in memory, once a graph has been laid out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from upfold.backends.axes import NHWC, Order
from upfold.backends.memory import share_buffers
from upfold.ir.dims import Dims, Size
from upfold.ir.graph import Node
from upfold.ir.ops.base import Op
from upfold.ir.ops.conv import Conv
from upfold.ir.ops.view import Strided, View
from upfold.ir.values import Value


@dataclass(frozen=True)
class Copy(Op):
    """Into other memory, and perhaps another order or type. It exists only in a graph that is laid out."""


class Inside(NamedTuple):
    """Where a tensor lies that has no memory of its own: it is a view of `parent`."""

    parent: Value
    view: View


@dataclass(frozen=True)
class Layouts:
    """`nodes` lack the operators that `inside` replaces.

    A tensor's order says which of its axes is contiguous; the others may have any strides. A view that is in
    neither order has None, and is read only by a copy, or by a node that asked for no order.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    nodes: list[Node] = field(default_factory=list)
    orders: dict[Value, Order | None] = field(default_factory=dict)
    inside: dict[Value, Inside] = field(default_factory=dict)

    def order(self, value: Value) -> Order:
        order = self.orders[value]
        assert order
        return order

    def owner(self, value: Value) -> Value:
        """The tensor whose memory it is in."""
        while inside := self.inside.get(value):
            value = inside.parent
        return value

    def place(self, value: Value) -> Strided:
        """Within its owner."""
        views = []
        while inside := self.inside.get(value):
            views.append(inside)
            value = inside.parent
        place = dense(value.shape, self.order(value))
        for parent, view in reversed(views):
            viewed = view.strided(parent.shape, place)
            assert viewed
            place = viewed
        return place

    def has_dense_pixels(self, value: Value) -> bool:
        """Whether nothing lies between the channels of neighbouring pixels."""
        return value not in self.inside or self.place(value).strides[-1] == value.shape[1]

    def shared_buffers(
        self, steps: Iterable[Iterable[Value]], sizes: Mapping[Value, int]
    ) -> list[list[Value]]:
        """Groups of intermediate tensors that can share memory, given those that each step uses."""
        lifetimes: dict[Value, tuple[int, int]] = {}
        external = {*self.inputs, *self.outputs}
        for index, values in enumerate(steps):
            for value in map(self.owner, values):
                if value not in external and not value.is_known:
                    lifetimes[value] = (lifetimes.get(value, (index,))[0], index)
        return share_buffers(lifetimes, sizes)


def tensors_of(node: Node) -> tuple[Value, ...]:
    """What a node's kernel reads as tensors: all but a convolution's weights, which are packed."""
    inputs = node.inputs[:1] if isinstance(node.op, Conv) else node.inputs
    return inputs + node.epilogue.operands if node.epilogue else inputs


@lru_cache(maxsize=256)
def dense(shape: Dims, order: Order) -> Strided:
    rank = len(shape)
    strides: list[Size] = [0] * rank
    stride: Size = 1
    for axis in reversed((0, *range(2, rank), 1) if order == NHWC else range(rank)):
        strides[axis], stride = stride, stride * shape[axis]
    return Strided(0, tuple(strides))

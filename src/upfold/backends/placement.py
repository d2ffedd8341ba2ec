"""Where each tensor lies in memory, once a graph has been laid out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upfold.backends.axes import INTERLEAVED, Order, as_box, dense_strides, tensor_axes
from upfold.backends.memory import share_buffers
from upfold.ir.graph import Node
from upfold.ir.ops.movement import Part
from upfold.support.types import Array, DType, Shape


@dataclass(frozen=True)
class Inside:
    """A tensor that has no memory of its own.

    It is the part of `whole` that follows `earlier` along `axis`; with no axis, all of it, in another shape.
    With `bounds`, the second input of a `Part` or `Embed`, it starts where that says.
    """

    whole: str
    axis: int | None = None
    earlier: tuple[str, ...] = ()
    bounds: str | None = None


class Place(NamedTuple):
    """Where a tensor lies, counted in elements."""

    owner: str  # the tensor whose memory it is in
    offset: int
    strides: list[int]


@dataclass(frozen=True)
class Layouts:
    """`nodes` lack the operators that `inside` replaces. A Copy between two orders converts."""

    external: frozenset[str]  # the graph's inputs and outputs
    dtypes: dict[str, DType]
    constants: dict[str, Array]
    nodes: list[Node] = field(default_factory=list)
    orders: dict[str, Order] = field(default_factory=dict)
    inside: dict[str, Inside] = field(default_factory=dict)
    twins: dict[str, str] = field(default_factory=dict)  # for each added tensor, the graph's of its shape

    def with_twins(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {**shapes, **{twin: shapes[name] for twin, name in self.twins.items()}}

    def owner(self, name: str) -> str:
        return self._outwards(name)[-1]

    def place(self, name: str, shapes: Mapping[str, Shape]) -> Place:
        """`shapes` must hold the twins too."""
        *parts, owner = self._outwards(name)
        offset, strides = 0, dense_strides(as_box(shapes[owner]), self.orders[owner])
        for part in reversed(parts):
            inside = self.inside[part]
            if inside.axis is None:
                strides = dense_strides(as_box(shapes[part]), self.orders[part])
                continue
            start = sum(shapes[earlier][inside.axis] for earlier in inside.earlier)
            start += Part.start(shapes[inside.bounds]) if inside.bounds else 0
            offset += start * strides[tensor_axes(len(shapes[part]))[inside.axis]]
        return Place(owner, offset, strides)

    def shared_buffers(self, steps: Iterable[Iterable[str]], sizes: Mapping[str, int]) -> list[list[str]]:
        """Groups of intermediate tensors that can share memory, given those that each step uses."""
        lifetimes: dict[str, tuple[int, int]] = {}
        for index, names in enumerate(steps):
            for name in map(self.owner, names):
                if name not in self.external and name not in self.constants:
                    lifetimes[name] = (lifetimes.get(name, (index,))[0], index)
        return share_buffers(lifetimes, sizes)

    def constant_in_order(self, name: str) -> Array:
        """A view of a constant, with its axes as they must lie in memory."""
        array = self.constants[name]
        return np.moveaxis(array, 1, -1) if self.orders[name] == INTERLEAVED else array

    def _outwards(self, name: str) -> list[str]:
        """The tensor, the one that it is inside, and so on."""
        names = [name]
        while inside := self.inside.get(names[-1]):
            names.append(inside.whole)
        return names

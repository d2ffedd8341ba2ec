"""A graph's tensors as a kernel reads and writes them, in either order."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

from upfold.backends.axes import AXES, INTERLEAVED, C, X, as_box, tensor_axes
from upfold.backends.gpu.codegen.builder import Builder, Shapes
from upfold.backends.gpu.codegen.formula import compute
from upfold.backends.gpu.codegen.memory import ACCESS_BYTES, Memory
from upfold.backends.gpu.codegen.values import Condition, Term, Value, all_hold, within
from upfold.backends.gpu.target import Target
from upfold.backends.placement import Layouts
from upfold.ir.expr.core import Expr
from upfold.ir.graph import Node

# An index along each of the five axes.
Position = Sequence[Term]


@dataclass(frozen=True)
class Setting:
    """What kernels are generated for. Of `shapes`, their code takes only ranks and channel counts."""

    target: Target
    layouts: Layouts
    shapes: Shapes
    wide: bool

    def builder(self) -> Builder:
        return Builder(self.target, self.wide)

    def alignment(self, name: str) -> int:
        """How many neighbouring channels of a pixel one access can take."""
        if self.layouts.orders[name] != INTERLEAVED:
            return 1
        _, offset, strides = self.layouts.place(name, self.shapes)
        return gcd(as_box(self.shapes[name])[C], strides[X], offset % max(strides[X], 1), ACCESS_BYTES)


class Tensor:
    """With `broadcasts`, an axis of size 1 may be read at any index."""

    def __init__(
        self, k: Builder, setting: Setting, name: str, writes: bool = False, broadcasts: bool = False
    ) -> None:
        layouts, shape = setting.layouts, setting.shapes[name]
        self.k, self.name, self.order, self.dtype = k, name, layouts.orders[name], layouts.dtypes[name]
        self.axes, self.channels = tensor_axes(len(shape)), as_box(shape)[C]

        def sizes(shapes: Shapes) -> list[int]:
            box, (_, offset, strides) = as_box(shapes[name]), layouts.place(name, shapes)
            return [
                *box,
                *[0 if broadcasts and n == 1 else s for n, s in zip(box, strides, strict=True)],
                offset,
            ]

        known = sizes(setting.shapes)
        constant = name in layouts.constants
        numbers: list[Term] = [*known] if constant else [*k.sizes(len(known), sizes)]
        self.extent, self.stride = numbers[:5], numbers[5:10]
        for axis in set(AXES) - set(self.axes):
            self.extent[axis], self.stride[axis] = 1, 0
        if self.order == INTERLEAVED:
            self.extent[C], self.stride[C] = known[C], known[5 + C]
        if not broadcasts:
            self.stride[X] = known[5 + X]
        self.memory = Memory.bound(k, layouts.owner(name), self.dtype, writes)
        self.start = numbers[-1] if name in layouts.inside else 0
        self.alignment = gcd(setting.alignment(name), ACCESS_BYTES // self.memory.item)

    def offset(self, position: Position) -> Term:
        return self.distance(position) + self.start

    def distance(self, steps: Position) -> Term:
        total: Term = 0
        for axis in self.order:
            total += steps[axis] * self.stride[axis]
        return total

    def holds(self, position: Position, axes: Sequence[int]) -> Condition:
        return all_hold(*(within(position[axis], self.extent[axis]) for axis in axes if axis in self.axes))

    def read(
        self, position: Position, count: int = 1, exists: Condition = True, fill: float = 0
    ) -> list[Value]:
        """`count` channels, from a multiple of `count` on."""
        return self.read_from(self.memory.at(self.offset(position)), 0, count, exists, fill)

    def read_from(
        self, memory: Memory, offset: Term, count: int, exists: Condition = True, fill: float = 0
    ) -> list[Value]:
        piece = gcd(count, self.alignment)
        starts = (offset + channel * self.stride[C] for channel in range(0, count, piece))
        return [value for start in starts for value in memory.load(start, piece, exists, fill)]

    def write(self, position: Position, values: Sequence[Value]) -> None:
        memory, piece = self.memory.at(self.offset(position)), gcd(len(values), self.alignment)
        for channel in range(0, len(values), piece):
            memory.store(channel * self.stride[C], values[channel : channel + piece])


class Finish:
    """A node's output, and the expression that its values pass through on their way there."""

    def __init__(self, k: Builder, setting: Setting, node: Node) -> None:
        self.output = Tensor(k, setting, node.output, writes=True)
        self.expr: Expr | None = node.epilogue
        others = node.inputs[1:] if node.epilogue else ()
        self._operands = [Tensor(k, setting, name, broadcasts=True) for name in others]

    def apply(self, position: Position, values: Sequence[Value]) -> Sequence[Value]:
        if self.expr is None:
            return values
        others = [operand.read(position, len(values)) for operand in self._operands]
        return [compute(self.output.k, self.expr, operands) for operands in zip(values, *others, strict=True)]

    def store(self, position: Position, values: Sequence[Value]) -> None:
        self.output.write(position, self.apply(position, values))


def moved(position: Position, changes: dict[int, Term]) -> Position:
    return [changes.get(axis, index) for axis, index in enumerate(position)]

"""Follows one axis of the inputs through a graph, and refuses what cannot be split along it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from math import lcm

from upfold.ir.graph import Graph, Node
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.ops.indexing import ArgMax, Take
from upfold.ir.ops.movement import Concat, Copy, DepthToSpace, Pad, UnitAxes
from upfold.ir.ops.pooling import Pool, Reduce
from upfold.ir.ops.resize import Resize
from upfold.ir.ops.window import TransposedWindow, Window
from upfold.pieces.reach import SAME_PLACE, Reach, padding_reach, resize_reach, window_reach
from upfold.support.errors import Error
from upfold.support.types import Shape

# Stands in for an unknown length: more than any kernel spans.
LONG = 1 << 24
_LONGEST_PERIOD = 1000  # of a resize, in inputs


class SplitAxis:
    """`inputs` says which axis it is in each input that has it.

    `shapes` are those of all tensors. Without them, what depends on the axis's length is refused.
    `tiled` says that each piece knows where it lies, which lets any resize be split.
    """

    def __init__(
        self, graph: Graph, inputs: Mapping[str, int], shapes: Mapping[str, Shape] | None, tiled: bool = False
    ) -> None:
        self.places = dict(inputs)  # which axis it is, in each tensor that has it
        self.rates = dict.fromkeys(inputs, Fraction(1))  # positions for each one of the first input
        self.nodes = []  # those whose output has it
        self._reaches: dict[Node, Reach] = {}
        self._shapes, self._tiled = shapes, tiled
        # The tensors whose rates are tied to each other. Inputs of different rates meet only later.
        self._tied = {name: {name} for name in inputs}
        for node in graph.nodes:
            if any(name in self.places for name in node.inputs):
                with refusing(node):
                    self._add(node, graph)
                self.nodes.append(node)
        unit = self.rates[next(iter(inputs))]
        self.rates = {name: rate / unit for name, rate in self.rates.items()}
        # Moving the inputs by this much moves every tensor by a whole number of positions.
        self.period = lcm(*(rate.denominator for rate in self.rates.values()))
        self._reads = {
            node: [
                (index, name, SAME_PLACE if index else self._reaches[node])
                for index, name in enumerate(node.inputs)
                if name in self.places
            ]
            for node in self.nodes
        }

    def reach(self, node: Node) -> Reach:
        """Into the node's first input."""
        return self._reaches[node]

    def reads(self, node: Node) -> list[tuple[int, str, Reach]]:
        """The node's inputs that have the axis: their number, name and reach."""
        return self._reads[node]

    def scaled(self, name: str, positions: int) -> int:
        """So many positions of the first input, in those of this tensor, rounded down."""
        rate = self.rates[name]
        return positions * rate.numerator // rate.denominator

    def _add(self, node: Node, graph: Graph) -> None:
        split = [name for name in node.inputs if name in self.places]
        place, reach = self._follow(node, self.places[split[0]])
        self._reaches[node], self.places[node.output] = reach, place
        self.rates[node.output] = self.rates[split[0]] * reach.rate
        self._tied[node.output] = self._tied[split[0]]
        self._tied[node.output].add(node.output)
        for name in split[1:]:
            if self.places[name] != place:
                raise Error("it joins different axes of its inputs")
            self._tie(name, node.output)
        for name in () if isinstance(node.op, Take) else set(node.inputs) - set(split):
            shape = graph.constants[name].shape if name in graph.constants else (self._shapes or {}).get(name)
            if isinstance(node.op, Concat) or (shape and shape[place] != 1):
                raise Error(f"its input {name!r} has a length of its own along the axis")

    def _tie(self, name: str, output: str) -> None:
        factor, group = self.rates[output] / self.rates[name], self._tied[name]
        if group is not self._tied[output]:
            for member in group:
                self.rates[member] *= factor
                self._tied[member] = self._tied[output]
            self._tied[output].update(group)
        elif factor != 1 or (
            self._shapes
            and self._shapes[name][self.places[name]] != self._shapes[output][self.places[output]]
        ):
            raise Error("its inputs do not keep step with each other along the axis")

    def _follow(self, node: Node, place: int) -> tuple[int, Reach]:
        shape = self._shapes[node.inputs[0]] if self._shapes else None
        match node.op:
            case Convolution() | Pool() as op if place >= 2:
                window = op.windows[place - 2]
                if not shape and _depends_on_length(window):
                    raise Error("its padding depends on the whole length, so pass length= to stream()")
                return place, window_reach(window, shape[place] if shape else LONG)
            case Convolution() | DepthToSpace() if place == 1:
                raise Error("it takes the axis as its channels")
            case DepthToSpace(block) if place >= 2:
                return place, Reach(divisor=block)
            case Reduce(_, axes) if place in axes:
                raise Error(f"it takes the {node.op.statistic} over the whole axis")
            case ArgMax(axis) if axis == place:
                raise Error("it searches the whole axis")
            case Concat(axis) if axis == place:
                raise Error("it joins tensors along the axis")
            case Pad(pads, mode) if any(pads[place]):
                if mode == "wrap" and max(pads[place]) > 0:
                    raise Error("it pads each end with the other")
                return place, padding_reach(node.op, place)
            case Resize() as op if op.axes[place]:
                return place, _resize_reach(op, shape, place, self._tiled)
            case UnitAxes(sources):
                if place not in sources:
                    raise Error("it drops the axis")
                return sources.index(place), SAME_PLACE
            case Convolution() | Pool() | DepthToSpace() | Reduce() | ArgMax() | Concat() | Pad() | Resize():
                return place, SAME_PLACE
            case Elementwise() | Copy() | Take():
                return place, SAME_PLACE
        raise Error("it mixes the axis with others")


@contextmanager
def refusing(node: Node) -> Iterator[None]:
    """Names `node` in the reason why it cannot be split."""
    try:
        yield
    except Error as reason:
        name = node.labels[0] if node.labels else node.output
        raise Error(f"the model cannot be split exactly at node {name!r}: {reason}") from None


def _depends_on_length(window: Window) -> bool:
    if isinstance(window, TransposedWindow):
        return window.wanted_size is not None
    return len({window.pads(LONG + more)[0] for more in range(window.stride)}) > 1


def _resize_reach(op: Resize, shape: Shape | None, place: int, tiled: bool) -> Reach:
    wanted = op.axes[place]
    assert wanted
    if wanted.scale is None and op.aspect_policy != "stretch":
        raise Error("it keeps the aspect ratio of the whole input")
    scale = wanted.scale and Fraction(wanted.scale).limit_denominator(_LONGEST_PERIOD)
    if tiled and shape and (op.coordinates == "align_corners" or not scale or scale != wanted.scale):
        exact = scale if scale == wanted.scale else None
        return resize_reach(
            op, shape, place, exact or _rough_rate(shape[place], op.output_shape(shape)[place])
        )
    if wanted.scale is None:
        raise Error("it resizes the axis to a given size, not by a scale")
    if op.coordinates == "align_corners":
        raise Error("with align_corners, every position depends on the whole length")
    if op.coordinates == "half_pixel_symmetric" and wanted.scale % 1 and not shape:
        raise Error("its positions depend on the whole length, so pass length= to stream()")
    period = Fraction(wanted.scale).denominator
    if period > _LONGEST_PERIOD and not shape:
        raise Error(f"its scale {wanted.scale} is no simple fraction")
    # A short axis has rules of its own. Whole periods more change nothing else.
    return resize_reach(op, ((shape[place] if shape else 0) + LONG * period,) * len(op.axes), place)


def _rough_rate(inputs: int, outputs: int) -> Fraction:
    """A simple fraction that is off by about one position over the whole axis, as 2 is for 13 and 27."""
    few, many = sorted((inputs, outputs))
    ratios = (Fraction(many, few).limit_denominator(1 << bits) for bits in range(few.bit_length() + 1))
    ratio = next(ratio for ratio in ratios if abs(many - few * ratio) <= ratio)
    return ratio if inputs <= outputs else 1 / ratio

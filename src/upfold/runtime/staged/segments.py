"""A graph cut into consecutive ones, wherever a computed integer is used as a size.

Each segment is an ordinary graph, which takes such a size as a parameter. A node runs as late as it can,
so that it stays beside its readers, with which it may fuse.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from upfold.ir.conditions import Condition, Limit
from upfold.ir.dims import Dim, Sizes
from upfold.ir.free_sizes import SymbolFinder
from upfold.ir.graph import Graph, Node, Signature
from upfold.ir.values import Value
from upfold.runtime.signature import TensorInfo
from upfold.support.types import Array, Layout, Shape


class Element(NamedTuple):
    """Of a computed tensor, counted in row-major order."""

    tensor: Value
    position: int


class Segment(NamedTuple):
    graph: Graph  # without outputs, if it only reads sizes from the model's inputs
    conditions: tuple[Condition, ...]  # those that its parameters are the first to settle
    measures: dict[Dim, Element]  # the sizes that are known once it has run


@dataclass(frozen=True, eq=False)
class Segmented:
    inputs: tuple[Value, ...]
    drawn: Mapping[Value, "Draw"]  # further inputs, which are random
    segments: tuple[Segment, ...]
    outputs: tuple[Value, ...]


class Draw(NamedTuple):
    """Random float32 numbers: standard normal ones, or uniform ones in [0, 1)."""

    number: int  # a question and the variant after it see the same draws
    normal: bool
    seed: int | None


# Gives the one output of a part of the network, for the call that is under way.
Ask = Callable[[Segmented], Array]
# Imports the network anew. If the flag is set, computed sizes are asked for too, and leave no parameter.
Specialize = Callable[[Ask, bool], Segmented]


class Refused(Limit):
    """The values of a call lead to something that upfold does not run."""


@dataclass(frozen=True)
class Staged:
    """What an importer returns for a network that is not one graph."""

    first: Segmented | None  # the whole network, unless the importer has questions
    specialize: Specialize | None  # None if `first` serves every call
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    cause: str
    layout: Layout = "channels_first"


@dataclass(frozen=True)
class _Parametric(Signature):
    """Every free size is a parameter, so an input's shape may be any formula of them."""

    def bind(self, shapes: Sequence[Shape], parameters: Sequence[int] = ()) -> Sizes:
        return Sizes(dict(zip(self.parameters, parameters, strict=True)))


def cut_into_segments(
    whole: Graph, outputs: Sequence[Value], measures: Mapping[Dim, Element], drawn: Mapping[Value, Draw]
) -> Segmented:
    """`whole` computes `outputs` and the measured tensors. What `outputs` do not depend on is left out."""
    cutter = _Cutter(whole, measures)
    needed = cutter.needed_measures(outputs)
    levels = sorted({cutter.level(element.tensor) for element in needed.values()})
    inputs = tuple(x for x in whole.inputs if x not in drawn)
    bound = {size for x in inputs for size in x.shape if isinstance(size, Dim)}
    waiting = {condition: cutter.find(condition.margin, condition.details) for condition in cutter.conditions}
    work: list[tuple[list[Node], tuple[Condition, ...], dict[Dim, Element]]] = []
    for level in (*levels, None):
        now = {size: element for size, element in needed.items() if cutter.level(element.tensor) == level}
        settled = tuple(condition for condition, symbols in waiting.items() if symbols <= bound)
        for condition in settled:
            del waiting[condition]
        work.append((cutter.take([tensor for tensor, _ in now.values()] or outputs), settled, now))
        bound.update(now)

    segments: list[Segment] = []
    later = set[Value]()
    for nodes, conditions, now in reversed(work):
        later.update(tensor for tensor, _ in now.values())
        results = [y for node in nodes for y in node.outputs if y in later] if segments else outputs
        segments.append(Segment(cutter.graph(nodes, results, conditions), conditions, now))
        later.update(segments[-1].graph.inputs)
    return Segmented(inputs, drawn, tuple(reversed(segments)), tuple(outputs))


class _Cutter:
    """A tensor's level is how many rounds of measuring must come before it."""

    def __init__(self, whole: Graph, measures: Mapping[Dim, Element]) -> None:
        self.find, self.conditions = SymbolFinder(), whole.signature.conditions
        self._measures, self._producers = measures, whole.producers()
        self._places = {node: place for place, node in enumerate(whole.nodes)}
        self._levels: dict[Value, int] = {}
        self._symbols: dict[Node, frozenset[Dim]] = {}
        self._taken: set[Node] = set()
        for node in whole.nodes:
            symbols = self._symbols[node] = self.find(node.op) | self._symbols_in(node.reads + node.outputs)
            level = max([self._after(symbols), *(self._levels.get(x, 0) for x in node.reads)])
            self._levels |= dict.fromkeys(node.outputs, level)

    def level(self, tensor: Value) -> int:
        return self._levels[tensor] if tensor in self._levels else self._after(self._symbols_in([tensor]))

    def needed_measures(self, outputs: Sequence[Value]) -> dict[Dim, Element]:
        seen, symbols, pending = set(outputs), set[Dim](), list(outputs)
        for value in pending:
            node = self._producers.get(value)
            found = (self._symbols[node] if node else self._symbols_in([value])) - symbols
            symbols |= found
            sources = (self._measures[size].tensor for size in found if size in self._measures)
            pending += (new := {*sources, *(node.reads if node else ())} - seen)
            seen |= new
        return {size: element for size, element in self._measures.items() if size in symbols}

    def take(self, wanted: Sequence[Value]) -> list[Node]:
        """The nodes that these depend on, but for those that were taken before."""
        nodes, pending = [], list(wanted)
        for value in pending:
            if (node := self._producers.get(value)) and node not in self._taken:
                self._taken.add(node)
                nodes.append(node)
                pending += node.reads
        return sorted(nodes, key=self._places.__getitem__)

    def graph(self, nodes: list[Node], outputs: Sequence[Value], conditions: Sequence[Condition]) -> Graph:
        made = {y for node in nodes for y in node.outputs}
        read = dict.fromkeys(chain(*(node.reads for node in nodes), outputs))
        inputs = tuple(x for x in read if x not in made and not x.is_known)
        checked = self.find(*((condition.margin, condition.details) for condition in conditions))
        symbols = checked.union(self._symbols_in(outputs), *(self._symbols[node] for node in nodes))
        signature = _Parametric(tuple(x.shape for x in inputs), tuple(sorted(symbols, key=repr)))
        return Graph(inputs, tuple(outputs), tuple(nodes), signature)

    def _after(self, symbols: Iterable[Dim]) -> int:
        measured = (self._measures[size].tensor for size in symbols if size in self._measures)
        return max((self.level(tensor) + 1 for tensor in measured), default=0)

    def _symbols_in(self, values: Sequence[Value]) -> frozenset[Dim]:
        elements = (tuple(x.array.flat) for x in values if x.is_known and not x.is_constant)
        return self.find(*(x.shape for x in values), *elements)

"""Convolve before enlarging instead of after.

Repeating pixels and then convolving is one transposed convolution: nearest 2x and a 3x3 kernel take 16
products for each input pixel, not 36. A pointwise convolution just changes places with any enlargement. A
convolution over a concatenation splits into the enlarged parts and the rest.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

import numpy as np

from upfold.ir.expr.core import Operand
from upfold.ir.graph import Graph, Node
from upfold.ir.known_sizes import is_pointwise, known_sizes
from upfold.ir.names import FreshNames
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.movement import Concat
from upfold.ir.ops.resize import Resize, ResizeAxis
from upfold.ir.reweight import absorb_repeats

# With fewer enlarged channels, the second pass over the output costs more than the split saves.
_FEWEST_SPLIT_CHANNELS = 16


def fold_resizes(graph: Graph) -> Graph:
    folder = _Folder(graph)
    nodes = tuple(new for node in graph.nodes for new in folder.fold(node) or [node])
    return replace(graph, nodes=nodes, dtypes=folder.dtypes)


class _Folder:
    def __init__(self, graph: Graph) -> None:
        uses = graph.use_counts()
        self._single = {name: node for name, node in graph.producers().items() if uses[name] == 1}
        self._sizes, self._fresh = known_sizes(graph), FreshNames.for_graph(graph)
        self.dtypes = dict(graph.dtypes)

    def fold(self, node: Node) -> list[Node] | None:
        op, before = node.op, self._single.get(node.inputs[0])
        if not before or not isinstance(op, Convolution) or op.transposed or op.integer or not op.finite:
            return None
        if isinstance(before.op, Resize) and is_pointwise(op) and _is_cheaper_first(op, before.op):
            small = replace(node, inputs=before.inputs, output=self._fresh_like(node.output))
            return [small, replace(before, inputs=(small.output,), output=node.output)]
        if (factors := self._repeats(before.output)) and (folded := absorb_repeats(op, factors)):
            return [Node(folded, before.inputs, node.output, before.labels + node.labels)]
        if before.op == Concat(1) and op.groups == 1 and not is_pointwise(op):
            return self._split(node, op, before)
        return None

    def _fresh_like(self, name: str) -> str:
        fresh = self._fresh(name)
        if name in self.dtypes:
            self.dtypes[fresh] = self.dtypes[name]
        return fresh

    def _repeats(self, name: str) -> tuple[int, ...] | None:
        node = self._single.get(name)
        return node.op.repeats() if node and isinstance(node.op, Resize) else None

    def _split(self, node: Node, op: Convolution, concat: Node) -> list[Node] | None:
        counts = [self._sizes[name].get(1, -1) for name in concat.inputs]
        repeats = [self._repeats(name) for name in concat.inputs]
        enlarged = {i: factors for i, factors in enumerate(repeats) if factors}
        if min(counts) < 1 or sum(counts) != op.in_channels:
            return None
        if sum(counts[i] for i in enlarged) < _FEWEST_SPLIT_CHANNELS:
            return None
        weights = np.split(op.weight, np.cumsum(counts)[:-1], axis=1)
        plain = [i for i in range(len(counts)) if i not in enlarged]
        common = tuple(gcd(*factors) for factors in zip(*enlarged.values(), strict=True))
        folded = absorb_repeats(replace(op, weight=np.hstack([weights[i] for i in enlarged])), common)
        if not folded:
            return None

        nodes: list[Node] = []
        parts = []
        for index, factors in enlarged.items():
            resize = self._single[concat.inputs[index]]
            parts.append(resize.inputs[0])
            if factors != common:
                axes = (ResizeAxis(scale=f // c) for f, c in zip(factors, common, strict=True))
                rest = Resize("nearest", (None, None, *axes), "asymmetric", "floor")
                nodes.append(Node(rest, resize.inputs, self._fresh_like(resize.output), resize.labels))
                parts[-1] = nodes[-1].output
        output = self._fresh(node.output) if plain else node.output  # a partial sum stays float32
        nodes.append(Node(folded, (self._join(parts, concat, nodes),), output, node.labels))
        if plain:
            others = replace(op, weight=np.hstack([weights[i] for i in plain]), bias=None)
            source = self._join([concat.inputs[i] for i in plain], concat, nodes)
            nodes.append(Node(others, (source, output), node.output, node.labels, Operand(0) + Operand(1)))
        return nodes

    def _join(self, names: Sequence[str], concat: Node, nodes: list[Node]) -> str:
        if len(names) == 1:
            return names[0]
        nodes.append(replace(concat, inputs=tuple(names), output=self._fresh_like(concat.output)))
        return nodes[-1].output


def _is_cheaper_first(op: Convolution, resize: Resize) -> bool:
    """Whether `resize` only enlarges pictures, and would not get many more channels to enlarge."""
    enlarges = all(axis is None or (axis.scale or 0) >= 1 for axis in resize.axes[2:])
    return enlarges and resize.spatial_only and op.out_channels <= 2 * op.in_channels

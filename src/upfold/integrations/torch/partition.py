"""Splits a trace into stretches that upfold can run, and nodes that stay in PyTorch.

A stretch ends at the first node that upfold lacks, so nothing moves past an operator of unknown effects.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from upfold.importers.fx import Builder, convert
from upfold.importers.fx.traced import SYMBOLS, example, is_tensor, spelling
from upfold.importers.refusals import Unsupported
from upfold.integrations.torch.effects import Effects, overwritten
from upfold.integrations.torch.weights import is_setting

log = logging.getLogger("upfold.torch")


@dataclass
class Stretch:
    nodes: list[Node] = field(default_factory=list)  # all of them, in order
    converted: dict[Node, None] = field(default_factory=dict)
    # Views and sizes of converted tensors. Where others read them, PyTorch makes them again afterwards.
    followers: set[Node] = field(default_factory=set)

    def holds(self, node: Node) -> bool:
        """False also for the weights, numbers and views among `nodes` that can be made beforehand."""
        return node in self.converted or node in self.followers


def partition(graph: Graph, weights: set[Node]) -> Iterator[Stretch | Node]:
    effects, stretch = Effects(graph), Stretch()
    for node in graph.nodes:
        follows = any(map(stretch.holds, node.all_input_nodes))
        if node.op == "placeholder":
            yield node
            continue
        if _is_number(node):
            if follows:
                stretch.followers.add(node)
        elif not follows and (node in weights or (effects.is_view(node) and _trial(node, weights))):
            pass
        elif not effects.writes_visibly(node) and (trial := _trial(node, weights)):
            if any(stretch.holds(read) and not is_tensor(read) for read in (*trial.inputs, *trial.built_in)):
                yield stretch
                stretch = Stretch()
            stretch.converted[node] = None
            if effects.is_view(node):
                stretch.followers.add(node)
        else:
            yield from (stretch, node)
            stretch = Stretch()
            continue
        stretch.nodes.append(node)


def _is_number(node: Node) -> bool:
    """Whether the node only works out sizes or settings."""
    values, name = tree_leaves(example(node)), spelling(node)
    if not name or not all(isinstance(value, (int, float, *SYMBOLS)) for value in values):
        return False
    tensors = list(filter(is_tensor, node.all_input_nodes))
    return not tensors or name in ("size", "numel") or is_setting(node)


def _trial(node: Node, weights: set[Node]) -> Builder | None:
    """The node converted by itself, or None if it cannot be."""
    if not node.op.startswith("call") or overwritten(node) in weights:
        return None
    builder = Builder(weights)
    try:
        convert(builder, node)
    except Unsupported as reason:
        log.debug("%s stays in PyTorch: %s", node.name, reason)
        return None
    return builder

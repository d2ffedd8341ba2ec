"""What a pass is, and the walk that most passes share."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from upfold.ir.builder import Builder
from upfold.ir.graph import Epilogue, Graph, Node, joined_labels, needed_nodes
from upfold.ir.ops.conv import Conv, Filter
from upfold.ir.values import Value
from upfold.ir.verifier import InvalidGraph, verify

Property = Callable[[Graph], bool]


def has_no_dead_nodes(graph: Graph) -> bool:
    """A dead node would count as a reader."""
    return len(needed_nodes(graph.nodes, graph.outputs)) == len(graph.nodes)


def has_no_epilogues(graph: Graph) -> bool:
    return not any(node.epilogue for node in graph.nodes)


@dataclass(frozen=True)
class Pass:
    rewrite: Callable[[Graph], Graph]
    needs: tuple[Property, ...]
    ensures: tuple[Property, ...]
    # The tests set it. The checks would take as long as the passes.
    checked: ClassVar[bool] = False

    def __call__(self, graph: Graph) -> Graph:
        self._check(graph, "needs", self.needs)
        result = self.rewrite(graph)
        self._check(result, "ensures", self.ensures)
        return result

    def _check(self, graph: Graph, verb: str, properties: tuple[Property, ...]) -> None:
        if Pass.checked:
            verify(graph)
            if broken := [holds.__name__ for holds in properties if not holds(graph)]:
                raise InvalidGraph(f"{self.rewrite.__name__} {verb} that the graph {broken[0]}")


def graph_pass(
    needs: tuple[Property, ...] = (has_no_dead_nodes, has_no_epilogues), ensures: tuple[Property, ...] = ()
) -> Callable[[Callable[[Graph], Graph]], Pass]:
    return lambda rewrite: Pass(rewrite, needs, (has_no_dead_nodes, *ensures))


def run_passes(graph: Graph, passes: Iterable[Pass]) -> Graph:
    with np.errstate(all="ignore"):  # folds check their results, and step back from any that are not finite
        for one in passes:
            graph = one(graph)
    return graph


class Rewriter(Builder):
    """Builds a graph anew, node by node. A result that is built otherwise keeps its `Value`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph, self.uses = graph, graph.use_counts()

    def run(self, rule: Callable[[Node], Value | None]) -> Graph:
        """`rule` builds what is to replace a node's result, or returns None to keep the node."""
        aliases: dict[Value, Value] = {}
        for original in self._graph.nodes:
            node = substituted(original, aliases)
            self.labels, first_new = node.labels, len(self._nodes)
            if (result := rule(node)) is None:
                self._append(node)
            elif len(self._nodes) > first_new and self._nodes[-1].outputs == (result,):
                self._append(replace(self._nodes.pop(), outputs=node.outputs))
            else:
                aliases[node.output] = result
                self.uses[result] += self.uses[node.output]
        return self.finish([aliases.get(output, output) for output in self._graph.outputs])

    def finish(self, outputs: list[Value]) -> Graph:
        """The new nodes ask nothing of the sizes that the old ones did not."""
        return replace(self._graph, outputs=tuple(outputs), nodes=needed_nodes(self._nodes, outputs))

    def keep(self, node: Node) -> None:
        self._append(node)

    def feeder(self, value: Value) -> Node | None:
        """The node that makes a value, if just one other reads it."""
        return self.producer(value) if self.uses[value] == 1 else None

    def merge_labels(self, earlier: tuple[str, ...]) -> None:
        self.labels = joined_labels(earlier, self.labels)


def filter_of(node: Node | None) -> Filter | None:
    """None for any node but a convolution."""
    return Filter(node.op, *node.inputs[1:]) if node and isinstance(node.op, Conv) else None


def tied_to(values: Iterable[Value], nodes: Iterable[Node]) -> set[Value]:
    """These values, and all that the `nodes` link to them, forward or backward."""
    pending, found, tied = list(values), set(), defaultdict[Value, list[Value]](list)
    for node in nodes:
        for x in node.inputs:
            tied[x].append(node.output)
            tied[node.output].append(x)
    while pending:
        found.add(value := pending.pop())
        pending += tied.pop(value, ())
    return found


def substituted(node: Node, new: Mapping[Value, Value]) -> Node:
    if not new or new.keys().isdisjoint(node.reads + node.outputs):
        return node

    def swapped(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple([new.get(value, value) for value in values])

    epilogue = node.epilogue and Epilogue(node.epilogue.expr, swapped(node.epilogue.operands))
    return Node(node.op, swapped(node.inputs), swapped(node.outputs), node.labels, epilogue)

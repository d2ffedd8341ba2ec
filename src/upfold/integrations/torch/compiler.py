"""Rewrites a trace so that it calls upfold for the stretches that gain from it."""

from collections.abc import Callable, Mapping, Sequence
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from upfold.arguments import check_target
from upfold.errors import Error
from upfold.integrations.torch.effects import changes_metadata
from upfold.integrations.torch.gain import gains, may_gain
from upfold.integrations.torch.partition import Stretch, log, partition
from upfold.integrations.torch.region import Region
from upfold.integrations.torch.tidy import tidy
from upfold.integrations.torch.weights import find_weights
from upfold.ops.base import Method


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` may hold `method`. A `mode` tunes only PyTorch's own compiler."""
    method = _method(options or {})
    if not _can_gain(module.graph, example_inputs):
        return module.forward
    traced = Graph()
    traced.output(traced.graph_copy(module.graph, {}))
    tidy(traced)
    weights, host = find_weights(traced), _Host()
    for part in partition(traced, weights):
        if isinstance(part, Node):
            host.keep(part)
        elif gains(part) and (outputs := _outputs(part)):
            host.call(part, Region(part, outputs, weights, method))
        else:
            host.keep(*part.nodes)
    calls = sum(node.op.startswith("call") for node in traced.nodes)
    log.info("upfold runs %d of %d nodes, in %d regions", host.converted, calls, host.regions)
    return GraphModule(module, host.finish()).forward if host.regions else module.forward


class _Host:
    """The graph that PyTorch runs."""

    def __init__(self) -> None:
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._if_read: list[Node] = []
        self.regions = self.converted = 0

    def keep(self, *nodes: Node) -> None:
        for node in nodes:
            self._copies[node] = self._graph.node_copy(node, self._copies.__getitem__)

    def call(self, stretch: Stretch, region: Region) -> None:
        self._keep_if_read([node for node in stretch.nodes if not stretch.holds(node)])
        results = self._graph.call_function(region.run, tuple(self._copies[n] for n in region.arguments))
        for index, node in enumerate(region.outputs):
            self._copies[node] = self._graph.call_function(getitem, (results, index))
        self._keep_if_read(_followers_read_later(stretch))
        self.regions += 1
        self.converted += len(stretch.converted)

    def finish(self) -> Graph:
        for node in reversed(self._if_read):
            if not node.users:
                self._graph.erase_node(node)
        return self._graph

    def _keep_if_read(self, nodes: list[Node]) -> None:
        self.keep(*nodes)
        self._if_read += map(self._copies.__getitem__, nodes)


def _method(options: Mapping[str, Any]) -> Method:
    if unknown := options.keys() - {"method"}:
        raise Error(f"the only option of the upfold back end is 'method', got {sorted(unknown)}")
    method: Method = options.get("method", "auto")
    check_target("channels_first", method, "cpu")
    return method


def _can_gain(graph: Graph, inputs: Sequence[Any]) -> bool:
    """A subclass of tensor may give any operator another meaning."""
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    return (
        any(map(may_gain, graph.nodes))
        and all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors)
        and not any(map(changes_metadata, graph.nodes))
    )


def _followers_read_later(stretch: Stretch) -> list[Node]:
    needed: dict[Node, None] = {}
    for node in reversed(stretch.nodes):
        if node in stretch.followers and any(
            user in needed or not stretch.holds(user) for user in node.users
        ):
            needed[node] = None
    return list(reversed(needed))


def _outputs(stretch: Stretch) -> list[Node]:
    followers = set(_followers_read_later(stretch))
    return [
        node
        for node in stretch.converted
        if node not in stretch.followers
        and any(user in followers or not stretch.holds(user) for user in node.users)
    ]

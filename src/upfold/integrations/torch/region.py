"""A stretch of a trace as one call, which runs it in upfold with the weights as they are now."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from upfold.arrays import tensor_to_numpy
from upfold.backends.cpu import Program
from upfold.backends.cpu.runtime.fingerprint import Fingerprint
from upfold.errors import Error
from upfold.graph.passes import optimize
from upfold.importers.fx import Builder, convert
from upfold.importers.fx.traced import example, is_tensor, sizes, traced_shape, traced_value
from upfold.importers.refusals import Unsupported
from upfold.integrations.torch.partition import Stretch, log
from upfold.integrations.torch.prepared import PreparedPrograms
from upfold.integrations.torch.tensors import Input, Output, cheaper_layout
from upfold.integrations.torch.threads import Team, current_team
from upfold.integrations.torch.weights import is_module_state
from upfold.lazy import cached_property
from upfold.ops.base import Method

_address_of = torch.Tensor.data_ptr


class Region:
    """Takes the values of `arguments`, and returns those of `outputs`."""

    def __init__(self, stretch: Stretch, outputs: Sequence[Node], weights: set[Node], method: Method) -> None:
        self._stretch, self.outputs, self._weights, self._method = stretch, outputs, weights, method
        trial = self._converted(Builder(weights))
        # Weights that the stretch derives are worked out only when what they come from has changed.
        derived = weights.intersection(stretch.nodes)
        sources = _sources(trial.built_in, derived)
        watched = [node for node in sources if is_tensor(node)]
        settings = [node for node in sources if not is_tensor(node)]
        self._steps = [node for node in stretch.nodes if stretch.holds(node)]
        read = [
            source for node in self._steps for source in node.all_input_nodes if not stretch.holds(source)
        ]
        # An input comes once as such, and again if it is watched too.
        self.arguments = [*trial.inputs, *watched, *settings]
        self.arguments += [node for node in _sources(read, derived) if node not in self.arguments]
        self._watched = slice(len(trial.inputs), len(trial.inputs) + len(watched))
        self._settings = slice(self._watched.stop, self._watched.stop + len(settings))
        self._state = [is_module_state(node) for node in watched]
        # Guards fix the strides of what a trace is given. Those of a computed tensor are only predicted.
        self._computed = [index for index, node in enumerate(watched) if node.op != "placeholder"]
        self._watched_bytes = [_watched_bytes(node) for node in watched]
        self._layout = cheaper_layout([*trial.inputs, *outputs])
        self._inputs = [Input(node, self._layout) for node in trial.inputs]
        self._results = [Output(node, self._layout) for node in outputs]
        spatial = [size for node in trial.inputs if is_tensor(node) for size in sizes(node)[2:]]
        self._varied = not all(isinstance(size, int) for size in spatial)
        self._prepared = PreparedPrograms()

    def run(self, *values: Any) -> Sequence[torch.Tensor]:
        program = self._program(values) if forward_ad._current_level < 0 else None
        if program is not None:
            arrays = tuple([to_array(value) for to_array, value in zip(self._inputs, values, strict=False)])
            try:
                results = program.run(arrays)
            except Error as error:
                log.debug("this call stays in PyTorch: %s", error)
            else:
                return [to_tensor(array) for to_tensor, array in zip(self._results, results, strict=True)]
        return self._in_pytorch(*values)  # type: ignore[no-any-return]

    def _program(self, values: Sequence[Any]) -> Program | None:
        team, tensors = current_team(), list(values[self._watched])
        for index in self._computed:
            tensors[index] = tensors[index].contiguous()
        addresses = list(map(_address_of, tensors))
        contents = self._fingerprint(addresses, team.pool)
        key = (contents, values[self._settings], team.threads)
        owners = (
            tensor.untyped_storage() for tensor, lasts in zip(tensors, self._state, strict=True) if lasts
        )
        entry = self._prepared.use(key, addresses, owners)
        if entry.is_due():
            program = self._build(values, team)
            if self._fingerprint(addresses, team.pool) != contents:  # another thread is changing them
                return program
            entry.program, entry.refused = program, program is None
        return entry.program

    def _build(self, values: Sequence[Any], team: Team) -> Program | None:
        known = dict(zip(self.arguments, values, strict=True))

        def value_of(node: Node) -> Any:
            if node not in known:
                known[node] = _call(node, *map_arg((node.args, node.kwargs), value_of))
            return known[node]

        def copy_of(node: Node) -> Any:
            return np.array(tensor_to_numpy(value_of(node)), order="C") if is_tensor(node) else value_of(node)

        try:
            graph = optimize(self._converted(Builder(self._weights, copy_of)).finish(self.outputs))
        except Unsupported as reason:
            log.debug("these weights stay in PyTorch: %s", reason)
            return None
        return Program(graph, self._layout, self._method, self._varied, threads=team.threads, pool=team.pool)

    def _converted(self, builder: Builder) -> Builder:
        for node in self._stretch.converted:
            convert(builder, node)
        return builder

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(self._watched_bytes)

    @cached_property
    def _in_pytorch(self) -> Any:
        graph = Graph()
        copies = {node: graph.placeholder(f"argument_{index}") for index, node in enumerate(self.arguments)}

        def copy_of(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy_of)
            return copies[node]

        for node in self._steps:
            copy_of(node)
        graph.output([copies[node] for node in self.outputs])
        return GraphModule({}, graph).forward


def _sources(nodes: Iterable[Node], derived: set[Node]) -> list[Node]:
    """`nodes`, with those among `derived` replaced by what they come from."""
    found: dict[Node, None] = {}
    for node in nodes:
        found.update(dict.fromkeys(_sources(node.all_input_nodes, derived) if node in derived else [node]))
    return list(found)


def _call(node: Node, arguments: Any, keywords: Any) -> Any:
    if isinstance(node.target, str):
        return getattr(arguments[0], node.target)(*arguments[1:], **keywords)
    return node.target(*arguments, **keywords)


def _watched_bytes(node: Node) -> int:
    """From the first element to the last."""
    tensor, shape = example(node), traced_shape(node)
    if node.op != "placeholder":
        return int(np.prod(shape)) * int(tensor.itemsize)
    last = sum((size - 1) * traced_value(stride) for size, stride in zip(shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.itemsize)

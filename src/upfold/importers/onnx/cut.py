"""The part of the file's graph that lies between the inputs and outputs wanted."""

from collections.abc import Sequence
from dataclasses import dataclass

from upfold.errors import Error
from upfold.importers.onnx.schema import GraphProto, TensorProto
from upfold.importers.onnx.source_node import SourceNode


@dataclass(frozen=True)
class Cut:
    inputs: list[str]
    outputs: list[str]
    nodes: list[SourceNode]  # in running order
    initializers: list[TensorProto]
    used: set[str]  # every tensor that is read or returned


def cut_graph(graph: GraphProto, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> Cut:
    nodes = [SourceNode(proto) for proto in graph.node]
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    # Old files list their weights among the inputs as well.
    file_inputs = [value.name for value in graph.input if value.name not in initializers]
    producers: dict[str, SourceNode] = {}
    defined = {*initializers, *file_inputs}
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in defined:
                raise Error(f"the model defines tensor {name!r} twice")
            defined.add(name)
            producers[name] = node

    starts = file_inputs if inputs is None else _checked_names("inputs", inputs, defined)
    ends = [v.name for v in graph.output] if outputs is None else _checked_names("outputs", outputs, defined)
    if len(set(starts)) < len(starts):
        raise Error(f"inputs must be distinct, got {starts}")
    for name in starts:
        producers.pop(name, None)
        initializers.pop(name, None)

    ordered = _running_order(nodes, producers, ends)
    used = {*ends, *(name for node in ordered for name in node.inputs if name)}
    if missing := sorted(used.difference(producers, initializers, starts), key=str):
        if defined.issuperset(missing):
            raise Error(f"the outputs also depend on {missing}: add to inputs, which has {starts}")
        raise Error(f"the model uses tensors that it does not define: {missing}")
    if inputs is None and outputs is not None:
        starts = [name for name in starts if name in used]
    return Cut(starts, ends, ordered, [t for name, t in initializers.items() if name in used], used)


def _checked_names(argument: str, names: Sequence[str], defined: set[str]) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Sequence) or not names:
        raise Error(f"{argument} must be a list of tensor names, got {names!r}")
    if unknown := [name for name in names if not isinstance(name, str) or name not in defined]:
        raise Error(f"{argument} must name tensors of the model, which has none called {unknown}")
    return list(names)


def _running_order(
    nodes: list[SourceNode], producers: dict[str, SourceNode], ends: list[str]
) -> list[SourceNode]:
    """The nodes that `ends` depend on, in the file's order wherever that is a running order."""
    needed: set[SourceNode] = set()
    names = list(ends)
    while names:
        node = producers.get(names.pop())
        if node is not None and node not in needed:
            needed.add(node)
            names += node.inputs

    ordered: dict[SourceNode, None] = {}
    waiting: set[SourceNode] = set()
    pending = [node for node in reversed(nodes) if node in needed]
    while pending:
        node = pending[-1]
        missing = [producers[n] for n in node.inputs if n in producers and producers[n] not in ordered]
        if not missing:
            ordered[pending.pop()] = None
        elif node in waiting:
            raise Error(f"the model's graph has a cycle through node {node.label!r}")
        else:
            waiting.add(node)
            pending += missing
    return list(ordered)

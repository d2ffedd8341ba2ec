"""The part of a file's graph that lies between the inputs and outputs wanted."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from upfold.support.errors import Error
from upfold.support.limits import MOST_CONNECTIONS, check_limit


class FileNode(Protocol):
    """An empty name stands for an input or output that is left out."""

    inputs: list[str]
    outputs: list[str]

    @property
    def label(self) -> str: ...


N = TypeVar("N", bound=FileNode)


@dataclass(frozen=True)
class Cut(Generic[N]):
    inputs: list[str]
    outputs: list[str]
    nodes: list[N]  # in running order
    used: set[str]  # every tensor that is read or returned


def cut_nodes(
    nodes: list[N],
    constants: Iterable[str],
    file_ends: tuple[list[str], list[str]],
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
) -> Cut[N]:
    """`file_ends` holds the file's own inputs and outputs, which serve where the others are None."""
    file_inputs, file_outputs = file_ends
    connections = sum([len(node.inputs) + len(node.outputs) for node in nodes])
    check_limit("inputs and outputs of nodes", connections, MOST_CONNECTIONS)
    stored = set(constants)
    producers: dict[str, N] = {}
    defined = {*stored, *file_inputs}
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in defined:
                raise Error(f"the model defines tensor {name!r} twice")
            defined.add(name)
            producers[name] = node

    starts = file_inputs if inputs is None else _checked_names("inputs", inputs, defined, nodes)
    ends = file_outputs if outputs is None else _checked_names("outputs", outputs, defined, nodes)
    if len(set(starts)) < len(starts):
        raise Error(f"inputs must be distinct, got {starts}")
    for name in starts:
        producers.pop(name, None)

    ordered = _running_order(nodes, producers, ends)
    used = {*ends, *(name for node in ordered for name in node.inputs if name)}
    if missing := sorted(used.difference(producers, stored, starts), key=str):
        if defined.issuperset(missing):
            raise Error(f"the outputs also depend on {missing}: add to inputs, which has {starts}")
        raise Error(f"the model uses tensors that it does not define: {missing}")
    if inputs is None and outputs is not None:
        starts = [name for name in starts if name in used]
    return Cut(starts, ends, ordered, used)


def _checked_names(argument: str, names: Sequence[str], defined: set[str], nodes: list[N]) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Sequence) or not names:
        raise Error(f"{argument} must be a list of tensor names, got {names!r}")
    if unknown := [name for name in names if not isinstance(name, str) or name not in defined]:
        hints = [
            f". {node.label!r} is a node, which reads {list(filter(None, node.inputs))} "
            f"and makes {list(filter(None, node.outputs))}"
            for node in nodes
            if node.label in [name for name in unknown if isinstance(name, str)]
        ]
        raise Error(
            f"{argument} must name tensors of the model, which has none called {unknown}{''.join(hints)}"
        )
    return list(names)


def _running_order(nodes: list[N], producers: dict[str, N], ends: list[str]) -> list[N]:
    """The nodes that `ends` depend on, in the file's order wherever that is a running order."""
    needed: set[N] = set()
    names = list(ends)
    while names:
        node = producers.get(names.pop())
        if node is not None and node not in needed:
            needed.add(node)
            names += node.inputs

    ordered: dict[N, None] = {}
    waiting: set[N] = set()
    pending = [node for node in reversed(nodes) if node in needed]
    while pending:
        node = pending[-1]
        unsure = () if node in ordered else node.inputs  # it is pending once for each reader
        missing = [producers[n] for n in unsure if n in producers and producers[n] not in ordered]
        if not missing:
            ordered[pending.pop()] = None
        elif node in waiting:
            raise Error(f"the model's graph has a cycle through node {node.label!r}")
        else:
            waiting.add(node)
            pending += missing
    return list(ordered)

"""Which nodes of a trace share memory, and which write to it."""

from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node

from upfold.frontends.torch.operators import CASTS, DROPOUTS, RESHAPES, overwritten
from upfold.frontends.torch.traced import (
    example,
    first_input,
    formula,
    is_item,
    is_tensor,
    operator_name,
    results,
    spelling,
    storage,
    traced_shape,
    traced_value,
)

# Whether these copy depends on strides, or is traced differently from how it runs.
_MAYBE_VIEWS = RESHAPES | CASTS | DROPOUTS


def changes_metadata(node: Node) -> bool:
    """After `x.unsqueeze_(0)`, the trace no longer shows the shape that `x` had before."""
    # Assigning to `x.data` is traced as a call of `Tensor.set_`, which has no module to be known by.
    name = spelling(node) or getattr(node.target, "__name__", "").partition(".")[0]
    packet: Any = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    # A name such as `__eq__` finds a method of the namespace itself.
    return hasattr(packet, "overloads") and any(
        torch.Tag.inplace_view in getattr(packet, overload).tags for overload in packet.overloads()
    )


class Effects:
    """Also makes later readers of an overwritten tensor read the node that overwrote it."""

    def __init__(self, graph: Graph) -> None:
        self._position = position = {node: index for index, node in enumerate(graph.nodes)}
        self._sharing: dict[Node, list[Node]] = {}  # the nodes that may have the same memory, in order
        self._origins: dict[Node, Node] = {}  # the first tensor in the same storage
        by_storage: dict[int, list[Node]] = {}
        first_tensors: dict[int, Node] = {}
        for node in graph.nodes:
            if target := overwritten(node):
                for reader in [reader for reader in target.users if position[reader] > position[node]]:
                    reader.replace_input_with(target, node)
            source = target or _maybe_viewed(node)
            storages = [storage(x) for x in results(node) if isinstance(x, torch.Tensor)]
            if is_tensor(node) and storages:
                self._origins[node] = first_tensors.setdefault(storages[0], node)
            group = self._sharing[source] if source else next(filter(None, map(by_storage.get, storages)), [])
            group.append(node)
            self._sharing[node] = group
            # Several results may each be a view of another tensor, whose memory they must not claim.
            by_storage.update({s: group for s in storages if is_tensor(node) or s not in by_storage})

    def is_view(self, node: Node) -> bool:
        if is_item(node):
            return self.is_view(node.all_input_nodes[0])
        return self._sharing[node][0] is not node and not overwritten(node)

    def writes_through_view(self, node: Node) -> bool:
        """Whether its result has the strides or the offset of a view, which a new tensor would lack."""
        if not overwritten(node):
            return False
        tensor = example(node)
        has_gaps = prod(traced_shape(node)) * tensor.itemsize != traced_value(
            tensor.untyped_storage().nbytes()
        )
        return has_gaps or _placement(node) != _placement(self._origins[node])

    def writes_visibly(self, node: Node) -> bool:
        """Whether anyone could tell if the node made a new tensor instead of overwriting its input."""
        if not overwritten(node):
            return False
        here = self._position[node]
        return any(
            not other.op.startswith("call") or any(self._position[user] > here for user in other.users)
            for other in self._sharing[node]
            if self._position[other] < here
        )

    def is_changed(self, node: Node) -> bool:
        """Whether some node writes to its memory, so that others can tell."""
        return any(self.writes_visibly(other) or "out" in other.kwargs for other in self._sharing[node])


def _maybe_viewed(node: Node) -> Node | None:
    source = first_input(node) if operator_name(node) in _MAYBE_VIEWS and is_tensor(node) else None
    return source if source and example(source).dtype == example(node).dtype else None


def _placement(node: Node) -> list[Any]:
    tensor = example(node)
    return list(map(formula, (*tensor.shape, *tensor.stride(), tensor.storage_offset())))

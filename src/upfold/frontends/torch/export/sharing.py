"""`contiguous` and `reshape` share their input's memory at some sizes, and copy it at others.

A trace shows only one of the two. That matters where one side is written to, and the other is read later.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch.fx import Node

from upfold.frontends.torch.strides import is_dense, is_viewable
from upfold.frontends.torch.traced import example, has_fixed_shape
from upfold.ir.dims import Size, size_formula
from upfold.support.errors import Unsupported

_RESHAPES = {"reshape", "reshape_as", "flatten", "ravel"}


class Sharing:
    """A *link* is such a call. `noticed` are those for which the result depends on whether they share."""

    def __init__(self) -> None:
        self.noticed: dict[Node, bool] = {}  # with whether they shared in the trace
        self._origins: dict[Node, Node] = {}
        self._paths: dict[Node, set[Node]] = defaultdict(set)  # the links from a tensor's origin to it
        self._links: dict[Node, dict[Node, bool]] = defaultdict(dict)  # by origin, as in `noticed`
        self._writes: set[tuple[Node, bool]] = set()  # a link, and whether the write was to its result

    def add(self, node: Node, name: str, source: Node, shares: bool) -> None:
        """For a node of that operator, whose first argument is `source`."""
        is_link = _may_share(node, name) and not has_fixed_shape(source)
        if shares or is_link:
            origin = self._origins[node] = self._origins.get(source, source)
            self._paths[node] = self._paths[source] | ({node} if is_link else set())
            self._links[origin] |= {node: shares} if is_link else {}

    def write(self, tensor: Node) -> None:
        self._writes.update((link, link in self._paths[tensor]) for link in self._links_of(tensor))

    def read(self, tensor: Node) -> None:
        for link, shares in self._links_of(tensor).items():
            if (link, link not in self._paths[tensor]) in self._writes:
                self.noticed[link] = shares

    def _links_of(self, tensor: Node) -> dict[Node, bool]:
        return self._links[self._origins.get(tensor, tensor)]


def would_share(link: Node, name: str, size: Callable[[int], Size]) -> Size:
    """1 at the sizes where it does in eager mode, and else 0. `size` converts the trace's numbers."""
    source = example(link.args[0])
    shape, strides = tuple(map(size, source.shape)), tuple(map(size, source.stride()))
    if name == "to":
        raise Unsupported("a write through `to(memory_format=...)`, which copies only at some sizes")
    if name in ("contiguous", "ravel"):
        last = link.kwargs.get("memory_format", torch.contiguous_format) != torch.contiguous_format
        return size_formula(is_dense, shape, strides, last)
    return size_formula(is_viewable, shape, strides, tuple(map(size, example(link).shape)))


def _may_share(node: Node, name: str) -> bool:
    if name == "to":
        keeps = node.kwargs.get("memory_format") in (None, torch.preserve_format)
        return not keeps and example(node).dtype == example(node.args[0]).dtype
    return name == "contiguous" or name in _RESHAPES

"""Copies an exported graph so that every node makes a new tensor.

An in-place operator stays, but stands for its result. What it wrote through a view is put back into the
view's source, and views of that are taken anew. PyTorch's own rewrite traces the module a second time, and
takes the norms apart.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from upfold.frontends.torch.export.sharing import Sharing
from upfold.frontends.torch.operators import CASTS, DROPOUTS, RESHAPES
from upfold.frontends.torch.traced import SYMBOLS, example, setitem_, sizes, storage
from upfold.ir.ops.base import inverse
from upfold.support.errors import Unsupported

_aten = torch.ops.aten
_KEEP_ORDER = RESHAPES | CASTS | DROPOUTS
_SPLITS = {"split", "split_with_sizes", "chunk", "tensor_split", "unsafe_split", "unsafe_chunk"}


def aten_name(node: Node) -> str:
    packet = getattr(node.target, "overloadpacket", None)
    return packet.__name__ if packet else ""


def writes(node: Node) -> bool:
    """Whether it overwrites its first argument."""
    schema = getattr(node.target, "_schema", None)
    return node.target is setitem_ or bool(schema and schema.is_mutable)


class Functional:
    """`graph` starts with a node for each of `inputs`. `changed` are those that the module writes to."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.changed: set[Node] = set()
        self.sharing = Sharing()
        self._sources: dict[Node, dict[Node, Node]] = {}  # of each view, by the arguments that stand for them
        self._latest: dict[Node, Node] = {}  # what a tensor holds now
        self._taken_from: dict[Node, dict[Node, Node]] = {}  # what its sources held when that was worked out

    def run(self, module: GraphModule, inputs: Sequence[Node]) -> list[Node]:
        """Gives the outputs, which stand for tensors that may yet change: see `read`."""
        copies: dict[Any, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.target is operator.getitem and isinstance(copies[node.args[0]], list):
                copies[node] = copies[node.args[0]][node.args[1]]
            elif body := _body(module, node):
                given = [copies[x] for x in node.all_input_nodes if x.op != "get_attr"]
                copies[node] = self.run(body, given)
            elif node.op == "get_attr":
                copies[node] = self._like(node, node.target, (), {})
            elif node.op == "call_function":
                copies[node] = self._add(node, copies)
        return list(map_arg(module.graph.output_node().args[0], copies.__getitem__))  # type: ignore[arg-type]

    def read(self, node: Node) -> Node:
        self.sharing.read(node)
        return self.latest(node)

    def latest(self, node: Node) -> Node:
        if node in self._sources and (now := self._held(node)) != self._taken_from[node]:
            arguments = map_arg((node.args, node.kwargs), lambda x: now.get(x, x))
            self._latest[node], self._taken_from[node] = self._like(node, node.target, *arguments), now
        return self._latest.get(node, node)

    def _held(self, view: Node) -> dict[Node, Node]:
        return {argument: self.latest(source) for argument, source in self._sources[view].items()}

    def _source(self, view: Node) -> Node | None:
        return next(iter(self._sources.get(view, {}).values()), None)

    def _add(self, node: Node, copies: Mapping[Node, Node]) -> Node:
        node.meta["example_value"] = node.meta.get("val")
        take = self.latest if isinstance(example(node), SYMBOLS) else self.read
        arguments = map_arg((node.args, node.kwargs), lambda x: take(copies[x]))
        copy = self._like(node, node.target, *arguments)
        first = copies.get(node.args[0]) if node.args and isinstance(node.args[0], Node) else None
        if writes(node):
            if not first or "out" in node.kwargs or torch.Tag.inplace_view in node.target.tags:  # type: ignore[union-attr]
                if aten_name(node) != "detach_":
                    raise Unsupported(f"{node.target}, which changes a shape or another argument in place")
                assert first
                return first
            if 0 not in sizes(first):
                self._assign(first, copy)
                self.sharing.write(first)
            return first
        sources = [copies[x] for x in node.all_input_nodes if _storages(copies[x]) & _storages(copy)]
        # One of several new tensors is no view, and `channel_shuffle` is one only in a trace.
        if (node.target is operator.getitem and first not in self._sources) or (
            aten_name(node) == "channel_shuffle"
        ):
            return copy
        if sources:
            self._sources[copy] = {self.latest(source): source for source in sources}
            self._taken_from[copy] = self._held(copy)
        if source := self._source(copy) or first:
            self.sharing.add(copy, aten_name(node), source, bool(sources))
        return copy

    def _assign(self, tensor: Node, value: Node) -> None:
        if not (source := self._source(tensor)):
            self._latest[tensor] = value
            self.changed.add(tensor)
            return
        name = aten_name(tensor)
        arguments: Any = tensor.args[1:]
        if tensor.target is operator.getitem:  # one of the parts of a split
            self._assign_part(tensor, source, value)
        elif name in _KEEP_ORDER:
            same = example(value).shape == example(source).shape if name in CASTS else False
            self._assign(
                source, value if same else self._like(source, _aten.view_as.default, (value, source), {})
            )
        elif name in ("transpose", "swapaxes", "swapdims", "t", "mT", "numpy_T"):  # their own inverses
            self._assign(source, self._like(source, tensor.target, (value, *arguments), {}))
        elif name == "permute":
            order = inverse(tuple([axis % example(value).ndim for axis in arguments[0]]))
            self._assign(source, self._like(source, tensor.target, (value, list(order)), {}))
        elif name == "select":
            self._assign_range(source, arguments[0], arguments[1], value)
        elif name == "slice":
            axis, start, stop, step = arguments + (0, None, None, 1)[len(arguments) :]
            self._assign_range(source, axis, slice(start, stop, step), value)
        else:
            self._assign_alone(tensor, tensor, value)

    def _assign_alone(self, view: Node, call: Node, value: Node) -> None:
        """The write is not put back into the sources of `call`, so the module is refused if it reads them."""
        reason = f"a write through the result of {call.target}"
        repeats = any(isinstance(stride, int) and not stride for stride in example(view).stride())
        if repeats or aten_name(call) in ("unfold", "as_strided"):  # it may show elsewhere in the view too
            raise Unsupported(reason)
        for source in self._sources[call].values():
            self._assign(source, self._like(source, _refuse, (reason,), {}))
        self._latest[view], self._taken_from[view] = value, self._held(view)

    def _assign_part(self, part: Node, split: Node, value: Node) -> None:
        number: Any = part.args[1]
        source, parts, axis = self._source(split), example(split), _split_axis(split)
        if axis is None or source is None:
            self._assign_alone(part, split, value)
        elif aten_name(split) == "unbind":
            self._assign_range(source, axis, number, value)
        else:
            start = sum(earlier.shape[axis] for earlier in parts[:number])
            ends = (self._number(n) for n in (start, start + parts[number].shape[axis]))
            self._assign_range(source, axis, slice(*ends), value)

    def _assign_range(self, source: Node, axis: Any, item: Any, value: Node) -> None:
        key = (*[slice(None)] * (axis % example(source).ndim), item)
        self._assign(source, self._like(source, setitem_, (self.latest(source), key, value), {}))

    def _number(self, number: Any) -> Any:
        if isinstance(number, int):
            return number
        node = self.graph.call_function(int)
        node.meta["example_value"] = number
        return node

    def _like(self, node: Node, target: Any, arguments: Any, keywords: Any) -> Node:
        """A new node whose result has the shape of `node`'s."""
        op = "get_attr" if isinstance(target, str) else "call_function"
        new = self.graph.create_node(op, target, tuple(arguments), dict(keywords), node.name)
        new.meta["example_value"], new.meta["place"] = example(node), node.meta.get("place") or _place(node)
        return new


def _refuse(reason: str) -> None:
    """As a node, it has no inputs. So it is called while converting, if a result needs it."""
    raise Unsupported(reason)


def _split_axis(node: Node) -> Any:
    """None unless its results are consecutive parts of its input."""
    name = aten_name(node)
    if name in _SPLITS or name == "unbind":
        return node.kwargs.get("dim", (*node.args, 0)[1 if name == "unbind" else 2])
    return {"vsplit": 0, "hsplit": int(example(node)[0].ndim > 1), "dsplit": 2}.get(name)


def _place(node: Node) -> str:
    """The path of the submodule that calls it."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].removeprefix("module").lstrip(".") if paths else ""


def _body(module: GraphModule, node: Node) -> GraphModule | None:
    """Of a block that only turns gradients on or off, or autocast off."""
    name = getattr(node.target, "__name__", "")
    if name == "wrap_with_set_grad_enabled" or (name == "wrap_with_autocast" and not node.args[2]):
        return module.get_submodule(node.all_input_nodes[0].target)  # type: ignore[return-value,arg-type]
    return None


def _storages(node: Node) -> set[int]:
    results = example(node) if isinstance(example(node), list | tuple) else [example(node)]
    return {storage(x) for x in results if isinstance(x, torch.Tensor)}

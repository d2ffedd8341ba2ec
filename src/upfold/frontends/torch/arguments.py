"""Reads a call's arguments. A converter's annotations say what it wants to get for each."""

from collections.abc import Callable, Sequence
from functools import cache
from inspect import signature
from typing import Any

from torch.fx import Node

from upfold.frontends.torch.traced import example, fixed
from upfold.frontends.torch.translation import Translation
from upfold.ir.dims import Dims, Size
from upfold.ir.values import Value
from upfold.support.errors import Unsupported
from upfold.support.types import Array

Term = Value | float
Ints = Sequence[int]  # one for all axes, or one for each
Index = Sequence[Any]  # slices of sizes, None and the ellipsis

signature_of = cache(signature)


def call_converter(converter: Callable[..., Value], translation: Translation, node: Node) -> Value:
    """It gets the builder, the call's own arguments, and if it asks, the `node` and its `result`'s shape."""
    parameters = signature_of(converter).parameters
    extras = {"node": node, "result": example(node).shape}
    asked = {name: extra for name, extra in extras.items() if name in parameters}
    try:
        call = signature_of(converter).bind(translation.builder, *node.args, **node.kwargs, **asked)
    except TypeError as error:
        raise Unsupported(f"other arguments: {error}") from None
    for name, value in call.arguments.items():
        if value is not None and (read := _READERS.get(parameters[name].annotation)):
            call.arguments[name] = read(translation, value, node)
    return converter(*call.args, **call.kwargs)


def per_axis(values: Ints, count: int) -> Ints:
    return [*values] * count if len(values) == 1 else values


def _listed(value: Any) -> Sequence[Any]:
    """A trace may hold a whole shape as one node."""
    items = example(value) if isinstance(example(value), tuple) else value
    return items if isinstance(items, list | tuple) else [value]


def _index(translation: Translation, key: Any, node: Node) -> Index:
    def read(item: Any) -> Any:
        if item is None or item is ...:
            return item
        if not isinstance(item, slice):
            raise Unsupported("an index that is not a slice")
        start, stop = (
            None if end is None else translation.size(end, node) for end in (item.start, item.stop)
        )
        return slice(start, stop, fixed(item.step or 1))

    return [read(item) for item in (key if isinstance(key, tuple) else [key])]


_READERS: dict[object, Callable[[Translation, Any, Node], Any]] = {
    Value: lambda t, value, _: t.tensor(value),
    Sequence[Value]: lambda t, values, _: [t.tensor(value) for value in _listed(values)],
    Term: lambda t, value, node: t.term(value, example(node).ndim),
    **dict.fromkeys((Array, Array | None), lambda t, value, _: t.weight(value)),
    **dict.fromkeys((float, float | None), lambda t, value, _: t.setting(value)),
    Sequence[float] | None: lambda t, values, _: [t.setting(value) for value in _listed(values)],
    **dict.fromkeys((int, int | None), lambda t, value, _: fixed(value)),
    Ints: lambda t, values, _: [fixed(value) for value in _listed(values)],
    Ints | str: lambda t, values, _: values if isinstance(values, str) else list(map(fixed, _listed(values))),
    Size: Translation.size,
    Dims: lambda t, values, node: tuple(t.size(value, node) for value in _listed(values)),
    Index: _index,
}

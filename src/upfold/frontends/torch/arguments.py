"""Reads a call's arguments. A converter's annotations say what it wants to get for each."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from inspect import BoundArguments, signature
from types import NoneType
from typing import Annotated, Any, get_args

import torch
from torch.fx import Node

from upfold.frontends.torch.traced import DTYPES, HALVES, example, fixed, is_tensor, results, traced_value
from upfold.frontends.torch.translation import Results, Translation
from upfold.ir.dims import Dims, Size
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.types import Array, DType

Converter = Callable[..., Results]

Term = Value | float  # in the result's type
Promoted = Annotated[Value, "in that type, and a tensor even if it was a number"]
Compared = Annotated[Value, "in the type in which PyTorch compares two operands"]
Numbers = Annotated[Sequence[Value], "those of nested lists, in order and in the result's type"]
Table = Annotated[Value, "read where it lies, even if it is a weight"]
Ints = Sequence[int]  # one for all axes, or one for each
Index = Sequence[Any]  # sizes, slices of sizes, None and the ellipsis

_OPERANDS = {"input", "other", "boundaries", "sorted_sequence"}  # of the converters that compare

signature_of = cache(signature)


class Mismatch(Unsupported):
    """Arguments of another form than the converter's."""


def bind(converter: Converter, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> BoundArguments:
    """Leaves None for what `call_converter` adds."""
    extras = dict.fromkeys(_EXTRAS.keys() & signature_of(converter).parameters.keys())
    try:
        return signature_of(converter).bind(None, *arguments, **keywords, **extras)
    except TypeError as error:
        raise Mismatch(f"other arguments: {error}") from None


def call_converter(converter: Converter, translation: Translation, node: Node) -> Results:
    """It gets the builder, the call's own arguments, and those of `_EXTRAS` that it names."""
    parameters, call = signature_of(converter).parameters, bind(converter, node.args, node.kwargs)
    for name, value in call.arguments.items():
        value = call.arguments[name] = _EXTRAS[name](node) if name in _EXTRAS else value
        wanted = parameters[name].annotation
        if wanted in _READERS and not (value is None and NoneType in get_args(wanted)):
            call.arguments[name] = _READERS[wanted](translation, value, node)
    return converter(translation.builder, *call.args[1:], **call.kwargs)


def per_axis(values: Ints, count: int) -> Ints:
    return [*values] * count if len(values) == 1 else values


def _listed(value: Any) -> Sequence[Any]:
    """A trace may hold a whole shape as one node."""
    items = example(value) if isinstance(example(value), tuple) else value
    return items if isinstance(items, list | tuple) else [value]


def _integer(value: Any) -> Any:
    if type(traced_value(value)) is not int:
        raise Mismatch("something else in place of an integer")
    return value


def _integers(values: Any) -> Ints:
    return [fixed(_integer(value)) for value in _listed(values)]


def _index(translation: Translation, key: Any, node: Node) -> Index:
    def read(item: Any) -> Any:
        if item is None or item is ...:
            return item
        if not isinstance(item, slice):
            return translation.size(_integer(item))
        step = 1 if item.step is None else fixed(_integer(item.step))
        return slice(read(item.start), read(item.stop), step)

    return [read(item) for item in (key if isinstance(key, tuple) else [key])]


def _result_type(node: Node) -> DType:
    return DTYPES[results(node)[0].dtype]


def _as_tensor(translation: Translation, value: Any, dtype: DType) -> Value:
    term = translation.term(value, dtype)
    return term if isinstance(term, Value) else constant(term, dtype)


def _promoted(translation: Translation, value: Any, node: Node) -> Value:
    return _as_tensor(translation, value, _result_type(node))


def _compared(translation: Translation, value: Any, node: Node) -> Value:
    operands = [*node.args, *(x for name, x in node.kwargs.items() if name in _OPERANDS)][:2]
    dtype = torch.result_type(*(example(x) if is_tensor(x) else traced_value(x) for x in operands))
    if dtype not in DTYPES:
        raise Unsupported(f"a comparison in {dtype}")
    operand = _as_tensor(translation, value, DTYPES[dtype])
    return translation.rounded(operand, dtype) if dtype in HALVES else operand


def _numbers(translation: Translation, value: Any, node: Node) -> Sequence[Value]:
    if not isinstance(example(value), list | tuple):
        return [_promoted(translation, value, node)]
    return [number for item in _listed(value) for number in _numbers(translation, item, node)]


_EXTRAS: dict[str, Callable[[Node], Any]] = {
    "node": lambda node: node,
    "result": lambda node: results(node)[0].shape,
    "parts": lambda node: [part.shape for part in results(node)],
    "result_type": _result_type,
}


_READERS: dict[object, Callable[[Translation, Any, Node], Any]] = {
    **dict.fromkeys((Value, Value | None), lambda t, value, _: t.tensor(value)),
    Table: lambda t, value, _: t.tensor(value, as_input=True),
    Sequence[Value]: lambda t, values, _: [t.tensor(value) for value in _listed(values)],
    Sequence[Value | None]: lambda t, values, _: [value and t.tensor(value) for value in values],
    **dict.fromkeys((Term, Term | None), lambda t, value, node: t.term(value, _result_type(node))),
    Promoted: _promoted,
    Compared: _compared,
    Numbers: _numbers,
    **dict.fromkeys((Array, Array | None), lambda t, value, _: t.weight(value)),
    Sequence[Array]: lambda t, values, _: [t.weight(value) for value in _listed(values)],
    **dict.fromkeys((float, float | None), lambda t, value, _: t.setting(value)),
    Sequence[float] | None: lambda t, values, _: [t.setting(value) for value in _listed(values)],
    **dict.fromkeys((int, int | None), lambda t, value, _: fixed(_integer(value))),
    **dict.fromkeys((Ints, Ints | None), lambda t, values, _: _integers(values)),
    Ints | str: lambda t, values, _: values if isinstance(values, str) else _integers(values),
    **dict.fromkeys((Size, Size | None), lambda t, value, _: t.size(_integer(value))),
    Dims: lambda t, values, _: tuple(map(t.size, _listed(values))),
    Sequence[Dims]: lambda t, shapes, _: [tuple(map(t.size, shape)) for shape in shapes],
    Index: _index,
}

"""Converters for constants and sizes. They are exact in any type, and leave no node."""

from functools import reduce
from typing import Any

import numpy as np

from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.file import numpy_type
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.dims import product
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.types import Array

_STRING: Any = "string"


def from_file(array: Array) -> Value:
    """Strings lose their elements, so that whatever reads them is refused."""
    return Value(_STRING, array.shape) if array.dtype.kind in "OSU" else constant(array)


def literal(b: Builder, node: Call) -> Value:
    match list(node.attributes):
        case ["value"]:
            return from_file(node.file.arrays([node.tensor("value")], b.budget)[0])
        case ["value_float"]:
            return constant(node.number("value_float", 0.0), "float32")
        case ["value_floats"]:
            return constant(node.numbers("value_floats"), "float32")
        case ["value_int"]:
            return constant(node.integer("value_int"), "int64")
        case ["value_ints"]:
            return constant(node.integers("value_ints"), "int64")
    raise Unsupported(f"attributes {list(node.attributes)}")


def shape(b: Builder, node: Call) -> Value:
    sizes = node.value().shape
    return constant(sizes[node.integer("start", 0) : node.integer("end", len(sizes))], "int64")


def size(b: Builder, node: Call) -> Value:
    return constant(product(node.value().shape), "int64")


def constant_of_shape(b: Builder, node: Call) -> Value:
    value = literal(b, node) if node.attributes else constant(0, "float32")
    if product(value.shape) != 1:
        raise Malformed(f"its value must be one number, got shape {value.shape}")
    return b.broadcast(b.reshape(value, ()), node.sizes(0, "a shape"))


def exact(name: str, b: Builder, node: Call, count: int = 0, dtype: str | None = None) -> Value:
    """NumPy's function `name` of `count` inputs, or of all in turn."""
    values = node.alike(count)
    if count == 1:
        return b.compute(name, *values)
    return reduce(lambda x, y: b.compute(name, x, y, dtype=dtype), values)


def modulo(b: Builder, node: Call) -> Value:
    return exact("fmod" if node.flag("fmod") else "mod", b, node, 2)


def power(b: Builder, node: Call) -> Value:
    return b.compute("power", node.value(0), node.value(1), dtype=node.value(0).dtype)


def where(b: Builder, node: Call) -> Value:
    if str(node.value(0).dtype) != "bool" or node.value(1).dtype != node.value(2).dtype:
        raise Malformed("it needs a condition of type bool, and two inputs of one type")
    return b.compute("where", *map(node.value, range(3)))


def clip(b: Builder, node: Call) -> Value:
    x = node.value()
    for index, name, function, sign in ((1, "min", "maximum", -1), (2, "max", "minimum", 1)):
        if node.has_input(index):
            x = b.compute(function, x, node.value(index), dtype=x.dtype)
        elif x.dtype.startswith("float"):
            x = b.compute(function, x, constant(node.number(name, sign * np.finfo(x.dtype).max), x.dtype))
    return x


def cast(b: Builder, node: Call) -> Value:
    x = node.value()
    to = node.value(1).dtype if node.op_type == "CastLike" else numpy_type(node.integer("to")).name
    if to in ("object", "string", "float8_e8m0fnu"):
        raise Unsupported(f"type {to}")
    if to.startswith("float8") and node.flag("saturate", True):
        every = np.arange(256, dtype=np.uint8).view(to).astype(np.float64)
        largest = every[np.isfinite(every)].max()
        x = b.compute("clip", x, constant(-largest), constant(largest))
    return x if x.dtype == to else b.compute("cast", x, dtype=to)


_VALUES = ("value", "value_float", "value_floats", "value_int", "value_ints")

OPERATORS = {
    "Constant": Operator(literal, _VALUES, 0),
    "ConstantOfShape": Operator(constant_of_shape, ("value",)),
    "Shape": Operator(shape, ("start", "end")),
    "Size": Operator(size),
}

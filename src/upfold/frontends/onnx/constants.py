"""Converters for constants and sizes. They are exact in any type, and leave no node."""

from typing import Any

from upfold.frontends.onnx.call import Call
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


_VALUES = ("value", "value_float", "value_floats", "value_int", "value_ints")

OPERATORS = {
    "Constant": Operator(literal, _VALUES, 0),
    "ConstantOfShape": Operator(constant_of_shape, ("value",)),
    "Shape": Operator(shape, ("start", "end")),
    "Size": Operator(size),
}

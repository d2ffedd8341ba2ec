"""Converters for constants and sizes. They are exact in any type, and leave no node."""

from typing import Any

from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.file import byte_count
from upfold.frontends.onnx.schema import TensorProto
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.composites.indexing import put_nd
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
        case ["sparse_value"]:
            return _dense(b, node, node.sparse_tensor("sparse_value"))
        case ["value_float"]:
            return constant(node.number("value_float", 0.0), "float32")
        case ["value_floats"]:
            return constant(node.numbers("value_floats"), "float32")
        case ["value_int"]:
            return constant(node.integer("value_int"), "int64")
        case ["value_ints"]:
            return constant(node.integers("value_ints"), "int64")
    raise Unsupported(f"attributes {list(node.attributes)}")


def _dense(b: Builder, node: Call, sparse: Any) -> Value:
    """Each value has a row of coordinates, or its place in row-major order."""
    b.budget.compute(byte_count(TensorProto(data_type=sparse.values.data_type, dims=sparse.dims)))
    values, indices = map(from_file, node.file.arrays([sparse.values, sparse.indices], b.budget))
    if not values.is_constant:
        raise Unsupported("type string")
    sizes = sparse.dims[:] if indices.rank == 2 else [product(sparse.dims)]
    wanted = (*values.shape, len(sizes))[: max(indices.rank, 1)]
    if values.rank != 1 or indices.shape != wanted or not indices.is_integer:
        raise Malformed(
            f"sparse values of shape {values.shape} cannot have {indices.dtype} {indices.shape} indices"
        )
    zeros = b.broadcast(constant(0, values.dtype), sizes)
    rows = b.reshape(b.cast(indices, "int64"), (*values.shape, len(sizes)))
    return b.reshape(put_nd(b, zeros, rows, values, "replace", from_end=False), sparse.dims[:])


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


_VALUES = ("sparse_value", "value", "value_float", "value_floats", "value_int", "value_ints")

OPERATORS = {
    "Constant": Operator(literal, _VALUES, 0),
    "ConstantOfShape": Operator(constant_of_shape, ("value",)),
    "Shape": Operator(shape, ("start", "end")),
    "Size": Operator(size),
}

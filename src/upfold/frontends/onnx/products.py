"""Converters for matrix products."""

import operator

from upfold.frontends.axes import check_broadcasts
from upfold.frontends.onnx import integer_layers
from upfold.frontends.onnx.call import FLOATS, Call
from upfold.frontends.onnx.regions import Regions
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.frontends.staging import Allowed
from upfold.ir.builder import Builder
from upfold.ir.composites import products
from upfold.ir.composites.einsum import einsum as sum_of_products
from upfold.ir.dims import product
from upfold.ir.values import Value, constant
from upfold.support.errors import Unsupported
from upfold.support.recipes import as_type

# In elements, where ONNX Runtime may stand in on the CPU. Its tiled kernels are several times faster.
_LARGEST_FLOAT64_FACTOR = 1 << 12


def matmul(b: Regions, node: Call) -> Value:
    x, y = _factors(b, node, 2)
    return integer_layers.matmul(b, x, y) or products.matmul(b, x, y)


def gemm(b: Regions, node: Call) -> Value:
    alpha, beta = node.number("alpha", 1.0), node.number("beta", 1.0)
    x, y, *biases = _factors(b, node, 3 if node.has_input(2) and beta else 2)
    if y.rank != 2 or not x.rank or (x.rank != 2 and node.file.opset < 29):
        raise Malformed(f"it multiplies matrices, got shapes {x.shape} and {y.shape}")
    if node.integer("transA", 0) and x.rank > 1:
        x = products.transpose_matrices(b, x)
    y = b.transpose(y, (1, 0)) if node.integer("transB", 0) else y
    by_column = biases and biases[0].is_constant and biases[0].shape == y.shape[1:]
    if by_column and alpha == beta == 1 and not x.is_known and x.dtype in FLOATS:
        result = integer_layers.matmul(b, x, y, biases[0])
        return result or products.matmul(b, x, y, as_type(biases[0].array, "float32"))
    result = _scaled(b, integer_layers.matmul(b, x, y) or products.matmul(b, x, y), alpha)
    for bias in biases:
        check_broadcasts(b, bias, result.shape)
        terms = (result, _scaled(b, bias, beta))
        result = (
            b.compute("add", *terms) if result.is_known and bias.is_known else b.map(operator.add, *terms)
        )
    return result


def einsum(b: Builder, node: Call) -> Value:
    return sum_of_products(b, node.text("equation"), _factors(b, node, len(node.inputs)))


def _factors(b: Builder, node: Call, count: int) -> list[Value]:
    """Constants may have any type."""
    values = node.alike(count)
    if all(x.is_constant for x in values):
        return values
    if values[0].dtype == "float64" and node.staging.allowed == Allowed.SIZES:
        for x in values:
            b.require.limit(
                _LARGEST_FLOAT64_FACTOR, product(x.shape), "ONNX Runtime is faster at products of float64"
            )
    if values[0].dtype in products.WIDE_TYPES:
        return values
    return list(map(node.real, range(len(values))))


def _scaled(b: Builder, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if x.is_integer and factor % 1:
        raise Unsupported("integers and a factor that is none")
    if x.is_constant:
        return b.compute("multiply", x, constant(factor), dtype=x.dtype)
    return b.map(operator.mul, x, int(factor) if x.is_integer else factor)


OPERATORS = {
    "Einsum": Operator(einsum, ("equation",), None),
    "MatMul": Operator(matmul, (), 2),
    "Gemm": Operator(gemm, ("alpha", "beta", "transA", "transB"), 3),
}

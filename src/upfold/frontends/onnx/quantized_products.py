"""Converters for matrix products of 8-bit tensors. Their scales and zero points may be computed."""

import operator

from upfold.frontends.axes import check_broadcasts, check_size
from upfold.frontends.onnx.call import BYTES, Call
from upfold.frontends.onnx.quantization import byte_input, held_bytes, single, zero_point_of
from upfold.frontends.onnx.regions import Regions
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir import quantized
from upfold.ir.composites.products import transpose_matrices
from upfold.ir.composites.shaping import squeeze
from upfold.ir.dims import product
from upfold.ir.encoding import without_nan
from upfold.ir.expr.core import Expr
from upfold.ir.quantization import settled, to_steps
from upfold.ir.values import Value
from upfold.support.errors import Error, Unsupported

_ROWS, _COLUMNS = -2, -1


def matmul_integer(b: Regions, node: Call) -> Value:
    return _sums(b, held_bytes(b, node, 0, 2), _second_factor(node, 1, 3))


def q_linear_matmul(b: Regions, node: Call) -> Value:
    x, y = held_bytes(b, node, 0, 2), _second_factor(node, 3, 5)
    scale = _scale(b, x[0], _scale_input(node, 1), y[0], _scale_input(node, 4))
    return _requantized(b, node, _sums(b, x, y), scale, 6)


def q_gemm(b: Regions, node: Call) -> Value:
    """Its bias counts in the unit of the sums, and its result is float32 unless it has a scale."""
    alpha, turns_x, turns_y = node.number("alpha", 1.0), node.flag("transA"), node.flag("transB")
    (x, x_zero), (y, y_zero) = held_bytes(b, node, 0, 2), _second_factor(node, 3, 5)
    if (x.rank, y.rank) != (2, 2):
        raise Malformed(f"it multiplies matrices, got shapes {x.shape} and {y.shape}")
    x = transpose_matrices(b, x) if turns_x else x
    y = transpose_matrices(b, y) if turns_y else y
    sums = _sums(b, (x, x_zero), (y, y_zero))
    if node.has_input(6):
        if (bias := node.value(6)).dtype != "int32":
            raise Malformed(f"its bias must have the type int32, got {bias.dtype}")
        check_broadcasts(b, bias, sums.shape)
        sums = b.map(operator.add, sums, bias)
    scale = _scale(b, x, b.map(operator.mul, node.real(1), alpha), y, node.real(4))
    return _requantized(b, node, sums, scale, 7) if node.has_input(7) else _real(b, node, sums, scale)


def matmul_integer_to_float(b: Regions, node: Call) -> Value:
    x, y = held_bytes(b, node, 0, 4), _second_factor(node, 1, 5)
    return _real(b, node, _sums(b, x, y), _scale(b, x[0], node.real(2), y[0], node.real(3)), 6)


def dynamic_quantize_matmul(b: Regions, node: Call) -> Value:
    (x, scale, zero), y = quantized.quantize_by_range(b, node.real()), _second_factor(node, 1, 3)
    return _real(b, node, _sums(b, (x, zero), y), _scale(b, x, scale, y[0], node.real(2)), 4)


def _second_factor(node: Call, index: int, zero_index: int) -> tuple[Value, Value]:
    y = byte_input(node, index)
    return y, zero_point_of(node, zero_index, y.dtype)


def _sums(b: Regions, first: tuple[Value, Value], second: tuple[Value, Value]) -> Value:
    """Each is a tensor and its zero point."""
    (x, x_zero), (y, y_zero) = first, second
    return quantized.sum_matrix_products(b, x, _along(b, x_zero, x, _ROWS), y, _along(b, y_zero, y, _COLUMNS))


def _scale_input(node: Call, index: int) -> Value:
    return scale if (scale := node.value(index)).dtype == "bfloat16" else node.real(index)


def _scale(b: Regions, x: Value, x_scale: Value, y: Value, y_scale: Value) -> Value:
    """Of the sums."""
    scales = _along(b, x_scale, x, _ROWS), _along(b, y_scale, y, _COLUMNS)
    scale = b.map(operator.mul, *scales, dtype="float32")
    # The product with a vector has one axis less.
    lacking = [scale.rank + axis for axis, factor in ((_ROWS, x), (_COLUMNS, y)) if factor.rank == 1]
    return squeeze(b, scale, lacking) if scale.rank > 1 else scale


def _along(b: Regions, parameter: Value, factor: Value, axis: int) -> Value:
    """A scale or a zero point for a whole factor, or for each row or column, shaped to broadcast."""
    if product(parameter.shape) == 1 or factor.rank < 2:
        return single(b, parameter)
    if parameter.rank == 1:
        parameter = b.reshape(parameter, (*parameter.shape, 1) if axis == _ROWS else (1, *parameter.shape))
    depth = parameter.shape[_ROWS + _COLUMNS - axis]
    check_size(b, depth, 1, "a scale or zero point of shape {} varies within a sum", parameter.shape)
    check_broadcasts(b, parameter, factor.shape)
    return parameter


def _requantized(b: Regions, node: Call, sums: Value, scale: Value, index: int) -> Value:
    """`index` is that of the result's scale, which its zero point follows."""
    zero = single(b, node.value(index + 1))
    if zero.dtype not in BYTES:
        raise Unsupported(f"type {zero.dtype}")
    factor = b.map(operator.truediv, scale, single(b, _scale_input(node, index)), dtype="float32")
    if factor.is_constant and not factor.is_finite:
        raise Error("input scale * weight scale / output scale must be finite in float32")

    def stored(sums: Expr, times: Expr, zero: Expr) -> Expr:
        return to_steps(sums * times if factor.is_constant else without_nan(sums * times), zero, "uint8")

    return b.stored_as(zero.dtype, b.map(stored, sums, factor, b.unsigned(zero), dtype="uint8"))


def _real(b: Regions, node: Call, sums: Value, scale: Value, bias_index: int | None = None) -> Value:
    y = b.map(lambda sums, scale: settled(sums * scale), sums, scale)
    if bias_index and node.has_input(bias_index):
        check_broadcasts(b, bias := node.real(bias_index), y.shape)
        y = b.map(operator.add, y, bias)
    return y


OPERATORS = {
    "MatMulInteger": Operator(matmul_integer, (), 4),
    "QLinearMatMul": Operator(q_linear_matmul, (), 8),
    "com.microsoft.QGemm": Operator(q_gemm, ("alpha", "transA", "transB"), 9),
    "com.microsoft.MatMulIntegerToFloat": Operator(matmul_integer_to_float, (), 7),
    "com.microsoft.DynamicQuantizeMatMul": Operator(dynamic_quantize_matmul, (), 5),
}

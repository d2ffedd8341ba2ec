"""Every TFLite operator that upfold converts, by name."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from upfold.frontends.tflite import convolution, elementwise, indexing, movement, pooling, schema
from upfold.frontends.tflite.elementwise import binary, clamp, unary
from upfold.frontends.tflite.operation import Operation, Operator
from upfold.ir.builder import Builder
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr, apply
from upfold.ir.values import Value
from upfold.support.errors import Error, Unsupported


class Kind(NamedTuple):
    """The numbers are the schema's."""

    code: int
    convert: Callable[[Builder, Operation], Value | list[Value]]
    inputs: int | None = 1  # the most that it takes
    options_type: int = 0  # none, for an operator that has nothing to read there
    fields: int = 0  # of the options, as far as upfold knows them

    def check(self, operator: Operator) -> None:
        if self.inputs and len(operator.inputs) > self.inputs:
            raise Error(f"it has {len(operator.inputs)} inputs, but takes at most {self.inputs}")
        if self.options_type and operator.options_type not in (0, self.options_type):
            raise Error("it has the options of another operator")
        if operator.options.has_fields_from(self.fields):
            raise Unsupported("options that upfold does not know")


OPERATORS = {
    "ABS": Kind(101, partial(unary, functions.absolute)),
    "ADD": Kind(0, partial(binary, Expr.__add__), inputs=2, options_type=11, fields=2),
    "ARG_MAX": Kind(56, indexing.arg_max, inputs=2, options_type=40, fields=1),
    "AVERAGE_POOL_2D": Kind(1, partial(pooling.pool, "mean"), options_type=5, fields=6),
    "BATCH_MATMUL": Kind(126, convolution.batch_matmul, inputs=2, options_type=101, fields=3),
    "CAST": Kind(53, elementwise.cast),
    "CEIL": Kind(104, partial(unary, functions.ceil)),
    "CONCATENATION": Kind(2, movement.concatenation, inputs=None, options_type=10, fields=2),
    "CONV_2D": Kind(3, convolution.convolution, inputs=3, options_type=1, fields=7),
    "DENSIFY": Kind(124, lambda b, op: op.operand(0)),  # a sparse constant is filled in when it is read
    "DEPTH_TO_SPACE": Kind(5, movement.depth_to_space, options_type=94, fields=1),
    "DEPTHWISE_CONV_2D": Kind(4, convolution.depthwise, inputs=3, options_type=2, fields=7),
    "DEQUANTIZE": Kind(6, elementwise.dequantize),
    "DIV": Kind(42, partial(binary, Expr.__truediv__), inputs=2, options_type=29, fields=1),
    "ELU": Kind(111, partial(unary, functions.elu)),
    "EXP": Kind(47, partial(unary, functions.exp)),
    "EXPAND_DIMS": Kind(70, movement.expand_dims, inputs=2),
    "FLOOR": Kind(8, partial(unary, functions.floor)),
    "FLOOR_DIV": Kind(90, partial(binary, lambda x, y: functions.floor(x / y)), inputs=2),
    "FULLY_CONNECTED": Kind(9, convolution.fully_connected, inputs=3, options_type=8, fields=5),
    "GATHER": Kind(36, indexing.gather, inputs=2, options_type=23, fields=2),
    "GATHER_ND": Kind(107, indexing.gather_nd, inputs=2),
    "GELU": Kind(150, elementwise.gelu, options_type=116, fields=1),
    "HARD_SWISH": Kind(117, partial(unary, functions.hard_swish)),
    "LEAKY_RELU": Kind(98, elementwise.leaky_relu, options_type=75, fields=1),
    "LOG": Kind(73, partial(unary, functions.log)),
    "LOGISTIC": Kind(14, partial(unary, functions.sigmoid)),
    "MAX_POOL_2D": Kind(17, partial(pooling.pool, "max"), options_type=5, fields=6),
    "MAXIMUM": Kind(55, partial(binary, functions.maximum), inputs=2),
    "MEAN": Kind(40, partial(pooling.reduction, "mean"), inputs=2, options_type=27, fields=1),
    "MINIMUM": Kind(57, partial(binary, functions.minimum), inputs=2),
    "MIRROR_PAD": Kind(100, movement.mirror_pad, inputs=2, options_type=77, fields=1),
    "MUL": Kind(18, partial(binary, Expr.__mul__), inputs=2, options_type=21, fields=1),
    "NEG": Kind(59, partial(unary, Expr.__neg__)),
    "PACK": Kind(83, movement.pack, inputs=None, options_type=59, fields=2),
    "PAD": Kind(34, movement.pad, inputs=3),
    "PADV2": Kind(60, movement.pad, inputs=3),
    "PRELU": Kind(54, partial(binary, functions.leaky_relu), inputs=2),
    "QUANTIZE": Kind(114, elementwise.quantize),
    "REDUCE_MAX": Kind(82, partial(pooling.reduction, "max"), inputs=2, options_type=27, fields=1),
    "RELU": Kind(19, partial(clamp, (0.0, None))),
    "RELU6": Kind(21, partial(clamp, (0.0, 6.0))),
    "RELU_N1_TO_1": Kind(20, partial(clamp, (-1.0, 1.0))),
    "RESHAPE": Kind(22, movement.reshape, inputs=2, options_type=17, fields=1),
    "RESIZE_BILINEAR": Kind(23, partial(pooling.resize, "linear"), inputs=2, options_type=15, fields=4),
    "RESIZE_NEAREST_NEIGHBOR": Kind(
        97, partial(pooling.resize, "nearest"), inputs=2, options_type=74, fields=2
    ),
    "ROUND": Kind(116, partial(unary, partial(apply, "round"))),
    "RSQRT": Kind(76, partial(unary, lambda x: 1.0 / functions.sqrt(x))),
    "SHAPE": Kind(77, movement.shape_of, options_type=55, fields=1),
    "SLICE": Kind(65, movement.slice_by_size, inputs=3),
    "SOFTMAX": Kind(25, pooling.softmax, options_type=9, fields=1),
    "SPLIT": Kind(49, movement.split, inputs=2, options_type=35, fields=1),
    "SQRT": Kind(75, partial(unary, functions.sqrt)),
    "SQUARE": Kind(92, partial(unary, lambda x: x * x)),
    "SQUARED_DIFFERENCE": Kind(99, partial(binary, lambda x, y: (gap := x - y) * gap), inputs=2),
    "SQUEEZE": Kind(43, movement.squeeze, options_type=30, fields=1),
    "STRIDED_SLICE": Kind(45, movement.strided_slice, inputs=4, options_type=32, fields=6),
    "SUB": Kind(41, partial(binary, Expr.__sub__), inputs=2, options_type=28, fields=2),
    "SUM": Kind(74, partial(pooling.reduction, "sum"), inputs=2, options_type=27, fields=1),
    "TANH": Kind(28, partial(unary, functions.tanh)),
    "TRANSPOSE": Kind(39, movement.transpose, inputs=2),
    "TRANSPOSE_CONV": Kind(67, convolution.transposed, inputs=4, options_type=49, fields=5),
    "UNPACK": Kind(88, movement.unpack, options_type=64, fields=2),
    "Convolution2DTransposeBias": Kind(schema.CUSTOM, convolution.transposed_with_bias, inputs=3),
}
_BUILTIN_NAMES = {kind.code: name for name, kind in OPERATORS.items() if kind.code != schema.CUSTOM}


def operator_name(code: int) -> str:
    name = _BUILTIN_NAMES.get(code) or schema.name_in_schema("BuiltinOperator", code)
    return name or f"operator number {code}"


def custom_operator_name(text: str) -> str:
    """One that is named like a built-in operator is not that operator."""
    return f"custom operator {text!r}" if not text or text in _BUILTIN_NAMES.values() else text

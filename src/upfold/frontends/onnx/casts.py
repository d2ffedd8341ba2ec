"""Converters for changes of type."""

from math import nan
from typing import cast, get_args

import numpy as np

from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.file import numpy_type
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.expr import casts
from upfold.ir.expr.core import Operand, bits_as, convert, where
from upfold.ir.expr.functions import is_inf
from upfold.ir.ops.map import Map
from upfold.ir.values import Value
from upfold.support.errors import Unsupported
from upfold.support.types import DType, compute_type


def change_type(b: Builder, node: Call) -> Value:
    saturate, mode = node.flag("saturate", True), node.choice("round_mode", "up", ("up", "down", "nearest"))
    to, x = target_type(node), node.value()
    if to == x.dtype:
        return x
    if to == casts.POWERS_OF_TWO:
        return b.map(lambda x: casts.to_power_of_two(x, mode, saturate), x, dtype=to)
    # Until opset 24 the types without a negative zero take an infinity for NaN.
    if saturate and to.endswith("fnuz") and node.file.opset < 24 and "float" in x.dtype:
        return b.map(lambda x: where(is_inf(x), nan, casts.saturated(x, to)), x, dtype=to)
    if saturate and to.startswith("float8"):
        return b.map(lambda x: casts.saturated(x, to), x, dtype=to)
    return b.cast(x, to)


def reinterpret(b: Builder, node: Call) -> Value:
    to, x = target_type(node), node.value()
    if to == x.dtype:
        return x
    if (size := np.dtype(to).itemsize) != np.dtype(x.dtype).itemsize:
        raise Malformed(f"{x.dtype} and {to} are not equally wide")
    if "float16" in (to, x.dtype):  # kernels convert it as they load and store
        raise Unsupported("type float16")
    stored, kind = Operand(0, compute_type(x.dtype)), compute_type(to)
    return b.add(
        Map(bits_as(stored, kind) if size > 2 else convert(stored & 256**size - 1, kind)), x, dtype=to
    )


def target_type(node: Call) -> DType:
    to = node.value(1).dtype if node.op_type == "CastLike" else numpy_type(node.integer("to")).name
    if to not in get_args(DType):
        raise Unsupported(f"type {'string' if to == 'object' else to}")
    return cast(DType, to)


_ROUNDING = ("saturate", "round_mode")

OPERATORS = {
    "BitCast": Operator(reinterpret, ("to",)),
    "Cast": Operator(change_type, ("to", *_ROUNDING)),
    "CastLike": Operator(change_type, _ROUNDING, 2),
}

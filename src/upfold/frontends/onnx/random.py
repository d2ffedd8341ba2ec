"""Converters for the operators that draw random numbers."""

from functools import partial
from typing import cast

import numpy as np

from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.file import numpy_type
from upfold.frontends.onnx.schema import TensorProto
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.dims import Dims
from upfold.ir.values import Value
from upfold.support.types import DType


def sample(normal: bool, b: Builder, node: Call) -> Value:
    if normal:
        offset, scale = node.number("mean", 0.0), node.number("scale", 1.0)
    else:
        offset = node.number("low", 0.0)
        scale = node.number("high", 1.0) - offset
    if node.op_type.endswith("Like"):
        shape, dtype = node.value().shape, _result_type(node, node.value().dtype)
    else:
        shape, dtype = tuple(node.integers("shape")), _result_type(node, "float32")
    if "float" not in dtype:
        raise Malformed(f"it can only draw floats, got {dtype}")
    return b.cast(b.map(lambda x: x * scale + offset, _draw(node, normal, shape)), dtype)


def bernoulli(b: Builder, node: Call) -> Value:
    chance = node.value()
    hits = b.map(lambda uniform, chance: uniform < chance, _draw(node, False, chance.shape), chance)
    return b.cast(hits, _result_type(node, chance.dtype))


def _result_type(node: Call, default: DType) -> DType:
    code = node.integer("dtype", TensorProto.UNDEFINED)
    return cast(DType, numpy_type(code).name) if code else default


def _draw(node: Call, normal: bool, shape: Dims) -> Value:
    """A seed is a float, whose bits serve."""
    seed = int(np.float32(node.number("seed", 0.0)).view(np.uint32)) if "seed" in node.attributes else None
    return node.staging.draw(shape, normal, seed)


_NORMAL, _UNIFORM = ("dtype", "seed", "mean", "scale"), ("dtype", "seed", "low", "high")

OPERATORS = {
    "Bernoulli": Operator(bernoulli, ("dtype", "seed")),
    "RandomNormal": Operator(partial(sample, True), (*_NORMAL, "shape"), 0),
    "RandomNormalLike": Operator(partial(sample, True), _NORMAL),
    "RandomUniform": Operator(partial(sample, False), (*_UNIFORM, "shape"), 0),
    "RandomUniformLike": Operator(partial(sample, False), _UNIFORM),
}

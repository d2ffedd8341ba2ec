"""A layer as a graph, for each type of input that it takes."""

from dataclasses import dataclass

import numpy as np

from upfold.ir import quantized
from upfold.ir.builder import Builder
from upfold.ir.encoding import UNBOUNDED, Bounds, Encoding, Quantized
from upfold.ir.expr.activations import Activation, Clamp, activation_expr
from upfold.ir.graph import Graph
from upfold.ir.ops.conv import Filter
from upfold.ir.ops.map import Map
from upfold.ir.ops.resize import Resize
from upfold.ir.quantization import Quantization
from upfold.ir.values import Value
from upfold.support.errors import Error
from upfold.support.types import DType, Layout

LayerOp = Filter | Resize

FLOATS: tuple[DType, ...] = ("float32", "float16")
BYTES: tuple[DType, ...] = ("uint8", "int8")

_AS_STORED = Quantization(1.0)


@dataclass(frozen=True)
class LayerQuantization:
    """The quantization keywords of an 8-bit layer. The default takes values as they are stored."""

    input: Quantization = _AS_STORED
    weight: Quantization = _AS_STORED
    output: Quantization = _AS_STORED

    @staticmethod
    def from_keywords(**keywords: Quantization | None) -> "LayerQuantization | None":
        """None if no keyword is given. Otherwise all must be."""
        missing = [name for name, value in keywords.items() if value is None]
        if len(missing) == len(keywords):
            return None
        given = {}
        for name, value in keywords.items():
            if value is None:
                raise Error(f"an 8-bit layer needs {', '.join(keywords)}; missing: {', '.join(missing)}")
            if not isinstance(value, Quantization):
                raise Error(f"{name} must be an upfold.Quantization, got {value!r}")
            given[name.removesuffix("_quant")] = value
        return LayerQuantization(**given)

    def usual_dtype(self) -> DType:
        """The type to assume until an input comes: uint8, unless a zero point rules it out."""
        return "int8" if min(np.min(self.input.zero_point), np.min(self.output.zero_point)) < 0 else "uint8"


def layer_graph(
    op: LayerOp, layout: Layout, dtype: DType, activation: Activation, quantization: LayerQuantization | None
) -> Graph:
    """A graph whose one input and one output have the type `dtype`, and lie in `layout`."""
    b, last = Builder(), layout == "channels_last"
    x = b.input("x", dtype, [None] * (op.weight.ndim if isinstance(op, Filter) else len(op.axes)))
    x = b.to_channels_first(x) if last else x
    if dtype in FLOATS:
        y = _in_floats(b, x, op, activation)
    elif quantization is None and activation is not None:
        raise Error(f"an activation on {dtype} input needs input_quant, to know what its values stand for")
    else:
        y = _in_bytes(b, x, op, activation, quantization or LayerQuantization())
    return b.graph([b.to_channels_last(y) if last else y])


def _in_floats(b: Builder, x: Value, op: LayerOp, activation: Activation) -> Value:
    function = activation_expr(activation)
    # A sum reaches its activation unrounded.
    dtype = x.dtype if function is None or (isinstance(op, Resize) and op.picks) else "float32"
    y = b.conv(x, op, dtype) if isinstance(op, Filter) else b.add(op, x, dtype=dtype)
    return y if function is None else b.add(Map(function), y, dtype=x.dtype)


def _in_bytes(
    b: Builder, stored: Value, op: LayerOp, activation: Activation, quantization: LayerQuantization
) -> Value:
    dtype = stored.dtype
    x = Quantized(stored, _encoding("input_quant", dtype, quantization.input))
    to = _encoding("output_quant", dtype, quantization.output)
    clamp = _clamp_bounds(activation)
    bounds = clamp or UNBOUNDED
    if isinstance(op, Filter):
        y = quantized.convolve(b, x, op, quantization.weight.scale, to, bounds)
    elif op.picks:
        y = quantized.move(b, op, [x], to, bounds)
    else:
        y = quantized.blend(b, op, x, to, bounds)
    if clamp is None and (function := activation_expr(activation)) is not None:
        y = quantized.activate(b, y, function, to)
    return y.value


def _encoding(name: str, dtype: DType, quantization: Quantization) -> Encoding:
    try:
        return Encoding.of(dtype, quantization)
    except Error as error:
        raise Error(f"{name}: {error}") from None


def _clamp_bounds(activation: Activation) -> Bounds | None:
    """None unless the activation does nothing but clamp."""
    match activation:
        case "relu":
            return 0.0, None
        case "relu6":
            return 0.0, 6.0
        case Clamp(low, high):
            return low, high
    return None

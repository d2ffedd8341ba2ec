"""A layer as a graph, for each type of input that it takes."""

from dataclasses import dataclass

import numpy as np

from upfold.ir import quantized
from upfold.ir.draft import Draft
from upfold.ir.encoding import UNBOUNDED, Bounds, Encoding, Quantized
from upfold.ir.expr.activations import Activation, Clamp, activation_expr
from upfold.ir.graph import Graph
from upfold.ir.names import FreshNames
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.ops.resize import Resize
from upfold.ir.quantization import Quantization
from upfold.support.errors import Error
from upfold.support.types import DType

LayerOp = Convolution | Resize

FLOATS: tuple[DType, ...] = ("float32", "float16")
BYTES: tuple[DType, ...] = ("uint8", "int8")

_INPUT = "input"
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
    op: LayerOp, dtype: DType, activation: Activation, quantization: LayerQuantization | None
) -> Graph:
    """A graph whose one input and one output have the type `dtype`."""
    draft = Draft(FreshNames([_INPUT]))
    draft.dtypes[_INPUT] = dtype
    if dtype in FLOATS:
        output = _in_floats(draft, op, dtype, activation)
    elif quantization is None and activation is not None:
        raise Error(f"an activation on {dtype} input needs input_quant, to know what its values stand for")
    else:
        output = _in_bytes(draft, op, dtype, activation, quantization or LayerQuantization())
    return draft.graph([_INPUT], [output])


def _in_floats(draft: Draft, op: LayerOp, dtype: DType, activation: Activation) -> str:
    function = activation_expr(activation)
    # A sum reaches its activation unrounded.
    result = draft.append(op, [_INPUT], dtype if function is None or quantized.only_picks(op) else "float32")
    return result if function is None else draft.append(Elementwise(function), [result], dtype)


def _in_bytes(
    draft: Draft, op: LayerOp, dtype: DType, activation: Activation, quantization: LayerQuantization
) -> str:
    x = Quantized(_INPUT, _encoding("input_quant", dtype, quantization.input))
    to = _encoding("output_quant", dtype, quantization.output)
    clamp = _clamp_bounds(activation)
    bounds = clamp or UNBOUNDED
    if isinstance(op, Convolution):
        y = quantized.convolve(draft, x, op, quantization.weight.scale, to, bounds)
    elif quantized.only_picks(op):
        y = quantized.move(draft, op, [x], to, bounds)
    else:
        y = quantized.blend(draft, op, x, to, bounds)
    if clamp is None and (function := activation_expr(activation)) is not None:
        y = quantized.activate(draft, y, function, to)
    return y.name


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

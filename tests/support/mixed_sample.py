"""A model whose loading imports all that any does: ONNX's evaluator for a constant, and ONNX Runtime."""

from onnx import parser
from small_models import HEADER


def mixed_model():
    """For ones of shape (1, 2, n), it gives channels of 2 and of 4."""
    text = f"""{HEADER} g (float[1, 2, n] x) => (float[1, 2, n] y)
    <float[2, 2, 1] zeros = {{0, 0, 0, 0}}, int64 axis = {{1}}>
    {{ w = Cosh(zeros)  s = Conv(x, w)  y = CumSum(s, axis) }}"""
    return parser.parse_model(text).SerializeToString()

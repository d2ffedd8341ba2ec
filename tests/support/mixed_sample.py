"""A model whose loading imports all that any does: ONNX's inference, and ONNX Runtime."""

from onnx import parser
from small_models import HEADER


def mixed_model():
    """For ones of shape (1, 2, n), it gives channels of 2 and of 4."""
    text = f"""{HEADER} g (float[1, 2, n] x) => (float[1, 2, n] y)
    <float[2, 2, 1] w = {{1, 1, 2, 2}}, int64[2] axes = {{3, 4}}>
    {{ s = Conv(x, w)  matrices = Unsqueeze(s, axes)  y = Det(matrices) }}"""
    return parser.parse_model(text).SerializeToString()

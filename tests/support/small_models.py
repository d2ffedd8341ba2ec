"""ONNX models small enough to work out in one's head."""

from onnx import parser

HEADER = '<ir_version: 8, opset_import: ["" : 17]>'


def double(channels=3):
    """y = x + x, for pictures of any size."""
    return parser.parse_model(
        f"{HEADER} g (float[n, {channels}, h, w] x) => (float[n, {channels}, h, w] y) {{ y = Add(x, x) }}"
    )


def sum_and_difference():
    return parser.parse_model(
        f"""{HEADER} g (float[1, 2, 3] a, float[1, 2, 3] b) => (float[1, 2, 3] sum, float[1, 2, 3] difference)
        {{ sum = Add(a, b) difference = Sub(a, b) }}"""
    )


def blur():
    """Each of two outputs sums two neighbours in both channels."""
    return parser.parse_model(
        f"""{HEADER} g (float[n, 2, w] x) => (float[n, 2, v] y)
        <float[2, 2, 2] k = {{1, 1, 1, 1, 1, 1, 1, 1}}> {{ y = Conv(x, k) }}"""
    )


def masked():
    return parser.parse_model(
        f"""{HEADER} g (float[n, 3, h, w] x, float[n, 1, h, w] mask) => (float[n, 3, h, w] y)
        {{ y = Mul(x, mask) }}"""
    )

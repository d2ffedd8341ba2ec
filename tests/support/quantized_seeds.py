"""Seeds for the fuzzer, with the operators of each quantized form."""

import numpy as np
from onnx import helper

u8, i8 = np.uint8, np.int8
MICROSOFT = {"domain": "com.microsoft"}
# The scales and zero points of inputs and of results.
SOURCE, RESULT = (0.0213, u8(121)), (0.0371, u8(98))


def _dynamic(s, x):
    s.nodes.append(helper.make_node("DynamicQuantizeLinear", [x], ["q", "scale", "zero"]))
    matrix = s.bytes(i8, 6, 3)
    return [
        s.node("MatMulInteger", "q", matrix, "zero", i8([1, 0, -2])),
        s.node("ConvInteger", "q", s.bytes(u8, 2, 4, 2, 2), "zero", u8(130), pads=[1, 0, 0, 1]),
        s.node("MatMulIntegerToFloat", "q", matrix, "scale", 0.01, "zero", i8(0), s.normal(3), **MICROSOFT),
        s.node("DynamicQuantizeMatMul", x, matrix, [0.01, 0.02, 0.03], **MICROSOFT),
    ]


def _products(s, x):
    rows, columns, matrix = s.input(5, 6, dtype=u8), s.input(2, 6, 3, dtype=u8), s.bytes(i8, 3, 6)
    weight = s.node("DequantizeLinear", matrix, [0.002, 0.003, 0.001], axis=0)
    bias = np.int32([5, -900, 70])
    return [
        s.node("QLinearMatMul", rows, *SOURCE, columns, 0.0051, u8(130), *RESULT),
        s.node("QGemm", rows, *SOURCE, matrix, 0.004, i8(0), bias, *RESULT, transB=1, **MICROSOFT),
        s.qdq(s.node("Gemm", s.node("DequantizeLinear", rows, *SOURCE), weight, transB=1), u8(90)),
    ]


def _operators(s, x):
    x = (s.node("QuantizeLinear", x, *SOURCE, **MICROSOFT), *SOURCE)
    return [
        s.node("QLinearAdd", *x, s.bytes(u8, 6), *RESULT, *RESULT, **MICROSOFT),
        s.node("QLinearMul", *x, *x, *RESULT, **MICROSOFT),
        s.node("QLinearSigmoid", *x, 0.0041, u8(0), **MICROSOFT),
        s.node("QLinearLeakyRelu", *x, *RESULT, alpha=0.2, **MICROSOFT),
        s.node("QLinearWhere", np.arange(6) < 3, *x, x[0], *RESULT, *RESULT, **MICROSOFT),
        s.node("QLinearSoftmax", *x, 1 / 256, u8(0), axis=-1, opset=13, **MICROSOFT),
        s.node("QLinearGlobalAveragePool", *x, *RESULT, channels_last=0, **MICROSOFT),
        s.node("QLinearAveragePool", *x, *RESULT, kernel_shape=[3, 3], **MICROSOFT),
        s.node("QLinearConcat", *RESULT, *x, x[0], *RESULT, axis=1, **MICROSOFT),
        s.node("DequantizeLinear", *x, **MICROSOFT),
    ]


def _blocks_and_weights(s, x):
    blocks = (s.rng.uniform(0.001, 0.002, (1, 4, 2, 6)), np.zeros((1, 4, 2, 6), np.int16))
    wide = s.node("QuantizeLinear", x, *blocks, axis=2, block_size=3)
    packed = {"K": 6, "N": 3, "bits": 4, "block_size": 16, **MICROSOFT}
    # ONNX Runtime quantizes the inputs too. The large bias keeps what that costs within the comparison.
    weights = s.bytes(i8, 1, 6, 8), s.bytes(i8, 1, 2, 8), np.ones((1, 16)), "", "", "", ""
    steps = [[0.001], i8([0])] * 2
    return [
        s.node("DequantizeLinear", wide, *blocks, axis=2, block_size=3),
        s.node("MatMulNBits", x, s.bytes(u8, 3, 1, 8), [0.1, 0.2, 0.3], s.bytes(u8, 3), **packed),
        s.node("DynamicQuantizeLSTM", s.input(3, 2, 6), *weights, *steps, hidden_size=2, **MICROSOFT),
    ]


QUANTIZED = [_dynamic, _products, _operators, _blocks_and_weights]

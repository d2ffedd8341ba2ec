"""Small networks in each form that ONNX Runtime's tools write, and its own 8-bit operators."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_sketch import Sketch, run_onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from quantized_sketch import MICROSOFT, TypedSketch, f32, integer_convolutions, run_checked

import upfold

PICTURE = (1, 3, 16, 16)
SX, SY = f32(0.031), f32(0.043)


def hybrid():
    """Convolutions with a gate and a residual, and then attention over the pixels."""
    s = Sketch(opset=21)
    x = s.node("Relu", s.conv(s.input(*PICTURE), 3, 16, (3, 3), pads=[1] * 4, strides=[2, 2]))
    y = s.node("LeakyRelu", s.conv(x, 16, 16, (3, 3), group=16, pads=[1] * 4), alpha=0.1)
    gate = s.node("Sigmoid", s.conv(s.node("GlobalAveragePool", y), 16, 16))
    y = s.node("Add", s.node("Mul", y, gate), x)
    # A mean of four would often be a tie, which ONNX Runtime's rounding errors decide.
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    pools = [s.node("MaxPool", y, **window), s.node("AveragePool", y, count_include_pad=1, **window)]
    tokens = s.node(
        "Transpose", s.node("Reshape", s.node("Concat", *pools, axis=1), [1, 32, 16]), perm=[0, 2, 1]
    )
    q, k, v = (s.node("MatMul", tokens, s.normal(32, 32) / 8) for _ in range(3))
    weights = s.node("Softmax", s.node("MatMul", q, s.node("Transpose", k, perm=[0, 2, 1])))
    mixed = s.node("Flatten", s.node("Add", s.node("MatMul", weights, v), s.normal(32)))
    return s.model(s.node("Gemm", mixed, s.normal(64, 512) / 20, s.normal(64), transB=1))


class Pictures(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = list(np.random.default_rng(1).standard_normal((4, *PICTURE), f32))

    def get_next(self):
        return {"x0": self.left.pop()} if self.left else None


def static(**options):
    return lambda source, target: quantization.quantize_static(source, target, Pictures(), **options)


def dynamic(**options):
    return lambda source, target: quantization.quantize_dynamic(source, target, **options)


UNSIGNED = {"activation_type": QuantType.QUInt8}
CONTRIB = {"extra_options": {"UseQDQContribOps": True}}
# How each is made, and whether its layers sum in integers.
FORMS = {
    "QDQ": (static(), True),
    "QDQ by channel": (static(per_channel=True, **UNSIGNED), True),
    "QDQ with uint8 weights": (static(weight_type=QuantType.QUInt8, **UNSIGNED), True),
    "QDQ in 16 bits": (static(activation_type=QuantType.QUInt16, weight_type=QuantType.QInt16), False),
    "QDQ of its own domain": (static(activation_type=QuantType.QInt16, **CONTRIB), False),
    "QDQ with 4-bit weights": (static(weight_type=QuantType.QInt4, per_channel=True, **UNSIGNED), True),
    "operators": (static(quant_format=QuantFormat.QOperator, per_channel=True, **UNSIGNED), True),
    "signed operators": (static(quant_format=QuantFormat.QOperator), True),
    "dynamic": (dynamic(weight_type=QuantType.QUInt8), True),
    "dynamic by channel": (dynamic(per_channel=True), True),
}


def quantized(model, quantize, folder):
    (folder / "float.onnx").write_bytes(model)
    quantize(folder / "float.onnx", folder / "quantized.onnx")
    return (folder / "quantized.onnx").read_bytes()


def distance(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.also_on_opencl(every=8)
def test_a_network_in_each_form(form, tmp_path):
    (quantize, in_integers), x = FORMS[form], Pictures().get_next()["x0"]
    model = quantized(hybrid(), quantize, tmp_path)
    assert integer_convolutions(model) == [in_integers] * 7
    (expected,), (unquantized,) = run_onnxruntime(model, x), run_onnxruntime(hybrid(), x)
    # Ties round differently now and then, which must stay well below what quantizing itself costs.
    assert distance(upfold.load(model, fallback=False)(x), expected) <= distance(unquantized, expected) / 2


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamic_lstm_runs_on_its_dequantized_weights(per_channel, tmp_path):
    s = Sketch()
    weights = s.normal(2, 32, 12) / 3, s.normal(2, 32, 8) / 3, s.normal(2, 64)
    lstm = s.model(s.node("LSTM", s.input(5, 3, 12), *weights, hidden_size=8, direction="bidirectional"))
    model, x = quantized(lstm, dynamic(per_channel=per_channel), tmp_path), s.normal(5, 3, 12)
    assert [node.op_type for node in onnx.load_from_string(model).graph.node] == ["DynamicQuantizeLSTM"]
    got, (theirs,), (exact,) = (
        upfold.load(model, fallback=False)(x),
        run_onnxruntime(model, x),
        run_onnxruntime(lstm, x),
    )
    assert distance(got, exact) <= distance(theirs, exact) < 0.02


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("op_type", "count", "attributes"),
    [
        ("QLinearAdd", 2, {}),
        ("QLinearMul", 2, {}),
        ("QLinearSigmoid", 1, {}),
        ("QLinearLeakyRelu", 1, {"alpha": 0.2}),
        ("QLinearWhere", 2, {}),
        ("QLinearConcat", 3, {"axis": -2}),
        ("QLinearSoftmax", 1, {"axis": 1, "opset": 13}),
        ("QLinearSoftmax", 1, {"axis": 3, "opset": 11}),
        ("QLinearGlobalAveragePool", 1, {}),
        ("QLinearGlobalAveragePool", 1, {"channels_last": 1}),
        ("QLinearAveragePool", 1, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "count_include_pad": 1}),
        ("QLinearAveragePool", 1, {"kernel_shape": [2, 2], "strides": [2, 2], "channels_last": 1}),
    ],
    ids=str,
)
def test_onnxruntimes_own_operators(op_type, count, attributes, dtype):
    s = TypedSketch()
    arrays, least = [s.bytes(dtype, 2, 6, 4, 5) for _ in range(count)], np.iinfo(dtype).min
    zeros = np.array([least + 101, least + 140, least + 30, least + 90], dtype)
    tensors = [part for i, x in enumerate(arrays) for part in (s.typed_input(x), SX * f32(i + 1), zeros[i])]
    result = [f32(1 / 256), np.array(least, dtype)] if "Softmax" in op_type else [SY, zeros[3]]
    inputs = result + tensors if "Concat" in op_type else tensors + result
    if "Where" in op_type:
        inputs.insert(0, s.rng.random((4, 5)) < 0.5)
    run_checked(s.model(s.node(op_type, *inputs, domain=MICROSOFT, **attributes)), None, *arrays)


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize(("axis", "block"), [(0, 0), (-1, 0), (1, 4), (2, 5), (2, 16)])
@pytest.mark.parametrize("dtype", ["int8", "uint16"])
@pytest.mark.also_on_opencl(every=7)
def test_scales_along_any_axis_and_in_blocks(dtype, axis, block, computed):
    s = TypedSketch(opset=21)
    x = s.normal(3, 10, 15) * 4
    shape = (
        [(n + block - 1) // block if i == axis else n for i, n in enumerate(x.shape)]
        if block
        else [x.shape[axis]]
    )
    parameters = f32(s.rng.uniform(0.02, 0.05, shape)), s.bytes(dtype, *shape)
    names = [s.typed_input(x), *(s.typed_input(p) if computed else s.constant(p) for p in parameters)]
    q = s.node("QuantizeLinear", *names, axis=axis, block_size=block)
    model = s.model(q, s.node("DequantizeLinear", q, *names[1:], axis=axis, block_size=block))
    arrays = [x, *parameters * computed]
    for got, expected in zip(
        upfold.load(model, fallback=False)(*arrays), run_onnxruntime(model, *arrays), strict=True
    ):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_4_bit_weights_in_blocks():
    s = TypedSketch(opset=21)
    steps = s.rng.integers(-8, 8, (40, 6)).astype(helper.tensor_dtype_to_np_dtype(TensorProto.INT4))
    scales, x = f32(s.rng.uniform(0.1, 0.2, (3, 6))), s.normal(5, 40)
    weight = s.node("DequantizeLinear", steps, scales, axis=0, block_size=16)
    got = upfold.load(s.model(s.node("MatMul", s.typed_input(x), weight)), fallback=False)(x)
    assert distance(got, x @ (steps.astype(f32) * scales.repeat(16, axis=0)[:40])) < 1e-6

"""Nodes that upfold can run, but at which ONNX Runtime is faster or has its own answer."""

import numpy as np
import onnx
import pytest
from onnx_sketch import Sketch, assert_close, run_onnxruntime

import upfold


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> g {text}').SerializeToString()


def test_large_products_of_float64():
    source = parsed("(double[n, 8] x, double[8, 8] w) => (double[n, 8] y) { y = MatMul(x, w) }")
    model, alone = upfold.load(source), upfold.load(source, fallback=False)
    for rows, left in ((4, False), (1000, True)):
        feed = {"x": np.arange(rows * 8.0).reshape(rows, 8), "w": np.eye(8)[::-1]}
        assert ("mixed model" in model.explain(feed)) == left
        for each in (model, alone):
            np.testing.assert_array_equal(each.run(feed)["y"], feed["x"][:, ::-1])


def test_attention_whose_mask_is_the_lowest_float_for_all_keys():
    source = parsed("""(float[1, 32, 64, 64] x, float[64, 64] mask) => (float[1, 32, 64, 64] y)
    <int64[4] shape = {32, 32, 5, 5}>
    {
        w = ConstantOfShape<value = float[1] {0.001}>(shape)
        c = Conv<pads = [2, 2, 2, 2]>(x, w)
        y = Attention(c, c, c, mask)
    }""")
    x, mask = np.random.default_rng(0).random((1, 32, 64, 64), np.float32), np.zeros((64, 64), np.float32)
    mask[1] = np.finfo(np.float32).min
    session = upfold.InferenceSession(source)
    assert session.is_accelerated
    assert_close(session.run(None, {"x": x, "mask": mask})[0], run_onnxruntime(source, x, mask)[0])


def recurrent(op_type, gates, activations):
    def build(s, x):
        weights = s.normal(1, gates * 2, 64) / 8, s.normal(1, gates * 2, 2) / 8
        steps = s.node("Reshape", x, [2, -1, 64])
        return s.node(op_type, steps, *weights, hidden_size=2, activations=activations)

    return build


def one_hot(s, x):
    signs = s.node("Cast", s.node("Sign", x), to=onnx.TensorProto.INT64)
    return s.node("OneHot", signs, 3, [0.0, 1.0])


def quantized_in_float16(s, x):
    narrow = (s.node("Cast", y, to=onnx.TensorProto.FLOAT16) for y in (x, 0.0007))
    steps = s.node("QuantizeLinear", *narrow, output_dtype=onnx.TensorProto.INT16)
    return s.node("Cast", steps, to=onnx.TensorProto.FLOAT)


OWN_READINGS = [
    (13, lambda s, x: s.node("Squeeze", x, np.int64([]))),
    (9, one_hot),
    (14, recurrent("RNN", 1, ["ThresholdedRelu"])),
    (14, recurrent("GRU", 3, ["Sigmoid", "Affine"])),
]


def after_a_convolution(s, build):
    """Rounding gives every runtime the same whole numbers."""
    weight, x = np.rint(s.normal(32, 32, 5, 5) / 3), np.rint(s.normal(1, 32, 64, 64) / 3)
    halves = s.node("Conv", s.input(*x.shape), weight, [0.5] * 32, pads=[2] * 4)
    return build(s, s.node("Floor", halves)), x


def assert_session_matches(source, x):
    session = upfold.InferenceSession(source)
    assert session.is_accelerated
    assert_close(session.run(None, {"x0": x})[0], run_onnxruntime(source, x)[0])


@pytest.mark.parametrize(
    ("opset", "build"),
    [
        *OWN_READINGS,
        (14, recurrent("LSTM", 4, ["Sigmoid", "Tanh", "ScaledTanh"])),
        (23, lambda s, x: s.node("Attention", *[s.node("Tanh", x)] * 3, softcap=-1.0)),
        (23, quantized_in_float16),
        (13, lambda s, x: s.node("Cast", s.node("Shape", s.node("NonZero", 1.0)), to=onnx.TensorProto.FLOAT)),
    ],
)
def test_a_session_has_onnx_runtime_s_reading(opset, build):
    y, x = after_a_convolution(s := Sketch(opset), build)
    assert_session_matches(s.model(y, "t0"), x)


@pytest.mark.parametrize(("opset", "build"), OWN_READINGS)
@pytest.mark.usefixtures("lacking_operators")
def test_a_mixed_model_has_the_specification_s_reading(opset, build):
    s = Sketch(opset)
    y, x = build(s, s.input(1, 2, 4, 64)), s.normal(1, 2, 4, 64)
    expected = upfold.load(s.model(y), fallback=False)(x)
    assert_close(upfold.load(s.model(y, s.node("Sin", "x0")))(x)[0], expected)


def test_of_two_opsets_a_session_takes_the_last_and_a_model_the_highest():
    y, x = after_a_convolution(s := Sketch(13), lambda s, x: s.node("Softmax", x, axis=2))
    model = onnx.load_from_string(source := s.model(y, s.node("Det", s.node("Reshape", "x0", [-1, 1, 1]))))
    model.opset_import.add(domain="ai.onnx", version=11)
    assert_session_matches(model.SerializeToString(), x)
    assert_close(upfold.load(model.SerializeToString())(x)[0], run_onnxruntime(source, x)[0])

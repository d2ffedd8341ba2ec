"""Nodes that upfold can run, but at which ONNX Runtime is faster or has its own answer."""

import numpy as np
import onnx
from onnx_sketch import assert_close, run_onnxruntime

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

"""Cuts, constants, odd outputs, old opsets and other matters of the file as a whole."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx_sketch import Sketch, assert_matches_onnxruntime, optimized, steps

import upfold


def test_cuts_leave_out_what_is_unsupported():
    s = Sketch()
    start = s.node("Cast", s.input("n", 3, "t", kind=TensorProto.INT64), to=TensorProto.FLOAT)
    end = s.node("Relu", start)
    model = upfold.load(s.model(s.node("LogSoftmax", end)), inputs=[start], outputs=[end])
    assert [(i.name, i.shape, i.dtype) for i in model.inputs] == [(start, ("n", 3, "t"), np.float32)]
    x = s.normal(2, 3, 5)
    np.testing.assert_array_equal(model.run({start: x})[end], np.maximum(x, 0))


def test_an_input_s_rank_is_taken_from_the_convolution_that_reads_it():
    s = Sketch()
    start = s.node("Reshape", s.input("n"), s.input("rank", kind=TensorProto.INT64))
    model = upfold.load(s.model(s.conv(s.node("Relu", start), 3, 4, (3,))), inputs=[start])
    assert model.inputs[0].shape == (None, None, None)


def test_outputs_may_be_inputs_constants_or_repeated():
    s = Sketch()
    x = s.input(2, 3)
    y = s.node("Neg", x)
    model = upfold.load(s.model(x, s.constant([1.0, 2.0]), y, s.node("Identity", y), y))
    values = s.normal(2, 3)
    results = model(values)
    for got, expected in zip(results, [values, [1, 2], -values, -values, -values], strict=True):
        np.testing.assert_array_equal(got, expected)
    assert not np.shares_memory(results[0], values)
    assert not np.shares_memory(results[2], results[4])


def test_constant_subgraphs_are_folded():
    s = Sketch()
    x = s.input(1, 4, 5, 6)
    weight = s.node("Transpose", s.node("Tanh", s.normal(3, 3, 4, 2)), perm=[3, 2, 0, 1])
    bias = s.node("Unsqueeze", s.node("Cast", [1, 2], to=TensorProto.FLOAT), [1, 2])
    y = s.node("Add", s.node("Conv", x, weight), s.node("Reshape", bias, [1, -1, 1, 1]))
    sizes = s.node(
        "Concat", s.node("Slice", s.node("Shape", y), [0], [2]), s.node("Constant", value_ints=[6, 8]), axis=0
    )
    model = s.model(s.node("Resize", y, "", "", sizes))
    assert steps(optimized(model)) == ["Conv", "Resize"]
    assert_matches_onnxruntime(model, [(1, 4, 5, 6)])


def test_broadcasting_across_ranks():
    s = Sketch()
    y = s.node("Mul", s.node("Add", s.input(3, 1, 5), s.input(4, 1)), s.input())
    y = s.node("Sub", y, np.ones((1, 1, 1, 1)))
    assert_matches_onnxruntime(s.model(y), [(3, 1, 5), (4, 1), np.array(2, np.float32)])


@pytest.mark.parametrize("axes", [[1], [0, 2], [-1], [2, 3]])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_means_over_any_axes(axes, keepdims):
    s = Sketch(opset=13)
    shape = (2, 3, 4) if 0 in axes else (2, 3, 4, 5)
    assert_matches_onnxruntime(
        s.model(s.node("ReduceMean", s.input(*shape), axes=axes, keepdims=keepdims)), [shape]
    )


def test_powers():
    s = Sketch()
    x = s.input(50)
    model = s.model(*(s.node("Pow", x, float(exponent)) for exponent in (-1, -0.5, 0.5, 1, 2, 3, 4)))
    assert_matches_onnxruntime(model, [(50,)])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 7), ("Upsample", 9), ("Resize", 10)])
def test_operators_of_old_opsets(op_type, opset, mode):
    s = Sketch(opset)
    x = s.node("Clip", s.input(1, 2, 3, 4), min=-0.5)
    x = s.node("Pad", x, pads=[0, 0, 1, 0, 0, 0, 0, 2], value=1.5)
    scales = [1.0, 1.0, 2.0, 2.5]
    y = s.node(op_type, x, scales=scales, mode=mode) if opset == 7 else s.node(op_type, x, scales, mode=mode)
    assert_matches_onnxruntime(s.model(y), [(1, 2, 3, 4)])


def test_a_scale_is_read_as_the_fraction_that_was_meant():
    s = Sketch()
    model = s.model(s.node("Resize", s.input(1, 1, 10, 10), "", [1, 1, 0.7, 1.3], mode="linear"))
    assert optimized(model).nodes[0].output.shape == (1, 1, 7, 13)
    assert_matches_onnxruntime(model, [(1, 1, 10, 10)])


def test_nodes_may_come_in_any_order():
    s = Sketch()
    y = s.node("Neg", s.node("Relu", s.input(2)))
    s.nodes.reverse()
    np.testing.assert_array_equal(upfold.load(s.model(y))(np.array([-1, 2], np.float32)), [0, -2])


def test_external_data(tmp_path):
    s = Sketch()
    data = s.model(s.conv(s.input(1, 4, 3, 3), 4, 4))
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(data), path, save_as_external_data=True, size_threshold=0)
    x = s.normal(1, 4, 3, 3)
    np.testing.assert_array_equal(upfold.load(path)(x), upfold.load(data)(x))
    with pytest.raises(upfold.Error, match="load the model from its path"):
        upfold.load(path.read_bytes())

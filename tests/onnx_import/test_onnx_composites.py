"""What ONNX's node tests leave out of attention, norms, pools, padding and Scan: free sizes, above all."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_sketch import Sketch, assert_matches_onnxruntime, optimized, run_onnxruntime, steps

import upfold

pytestmark = pytest.mark.also_on_opencl(every=3)

FREE, SHAPES = ("n", 6, "h", "w"), ([(1, 6, 4, 5)], [(3, 6, 7, 8)])


def more_outputs(s, *names):
    """Of the last node."""
    s.nodes[-1].output.extend(names)
    return names


def assert_native_and_right(data, *runs):
    upfold.load(data, fallback=False)
    assert_matches_onnxruntime(data, *runs)


@pytest.mark.parametrize(
    ("op_type", "constants", "attributes"),
    [
        ("LogSoftmax", [], {"axis": 1}),
        ("LpNormalization", [], {"axis": 1, "p": 1}),
        ("RMSNormalization", [np.arange(6.0)[:, None, None]], {"axis": 1}),
        ("MeanVarianceNormalization", [], {}),
        ("LRN", [], {"size": 3, "alpha": 0.5}),
        ("LpPool", [], {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 0, 1], "p": 3}),
        ("ReduceMin", [[0, 2]], {}),
        ("ReduceL2", [[1, 3]], {"keepdims": 0}),
        ("ReduceLogSumExp", [[-1]], {}),
        ("ReduceProd", [[1]], {}),
        ("Einsum", [np.arange(18.0).reshape(3, 6)], {"equation": "nchw,kc->nwkh"}),
        ("Tile", [[2, 1, 3, 2]], {}),
        ("CenterCropPad", [[5, 6]], {"axes": [2, 3]}),
        ("Pad", [[0, 0, 2, -1, 0, 0, 1, 2]], {}),
    ],
)
def test_at_free_sizes(op_type, constants, attributes):
    s = Sketch(23)
    assert_native_and_right(s.model(s.node(op_type, s.input(*FREE), *constants, **attributes)), *SHAPES)


def test_causal_attention_with_a_past_of_any_length():
    s = Sketch(23)
    new = [s.input("n", "t", 4 * heads) for heads in (6, 2, 2)]
    past = [s.input("n", 2, "past", 4) for _ in range(2)]
    y = s.node("Attention", *new, "", *past, is_causal=1, q_num_heads=6, kv_num_heads=2)
    data = s.model(y, *more_outputs(s, "keys", "values"))
    runs = ([(n, t, 24), *[(n, t, 8)] * 2, *[(n, 2, p, 4)] * 2] for n, t, p in ((1, 5, 3), (2, 1, 40)))
    assert_native_and_right(data, *runs)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embeddings_check_their_positions(interleaved):
    s = Sketch(23)
    x, positions = s.input("n", 2, "t", 8), s.input("n", "t", kind=TensorProto.INT64)
    tables = s.normal(2, 9, 3)
    data = s.model(
        s.node("RotaryEmbedding", x, *tables, positions, interleaved=interleaved, rotary_embedding_dim=6)
    )
    assert_native_and_right(data, [(1, 2, 3, 8), np.array([[8, 0, 3]])])
    with pytest.raises(upfold.Error, match="out of range"):
        upfold.load(data)(s.normal(1, 2, 1, 8), np.array([[9]]))


@pytest.mark.parametrize("storage_order", [0, 1])
def test_the_positions_of_maxima_are_the_first_and_never_in_the_padding(storage_order):
    s = Sketch()
    window = {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 1, 0, 1], "ceil_mode": 1}
    y = s.node("MaxPool", s.input(*FREE), **window, storage_order=storage_order)
    graph = helper.make_graph(s.nodes, "pool", s.inputs, [])
    graph.node[0].output.append("positions")
    graph.output.extend(map(helper.make_empty_tensor_value_info, (y, "positions")))
    data = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9
    ).SerializeToString()
    x = np.floor(s.normal(2, 6, 6, 8))
    for got, wanted in zip(upfold.load(data, fallback=False)(x), run_onnxruntime(data, x), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_lp_pooling_adds_nothing_for_what_overhangs():
    s = Sketch()
    data = s.model(s.node("LpPool", s.input(1, 1, "w"), kernel_shape=[2], strides=[2], ceil_mode=1))
    np.testing.assert_allclose(upfold.load(data)(np.float32([[[3, 4, -7]]])), [[[5, 7]]], rtol=1e-6)


def test_computed_parameters_take_no_new_program():
    s = Sketch()
    x, value, mean = s.input(*FREE), s.input(), s.input(6)
    y = s.node(
        "BatchNormalization", s.node("Pad", x, [0, 0, 1, 0, 0, 0, 0, 2], value), mean, mean, mean, np.ones(6)
    )
    data = s.model(y)
    assert "Pad" in steps(optimized(data))
    assert_native_and_right(data, *([*run, (), (6,)] for run in SHAPES))


def spelled_out_group_norm(s, x):
    grouped = s.node("InstanceNormalization", s.node("Reshape", x, [0, 2, -1]), [1.0, 2], [0.0, -1])
    y = s.node("Reshape", grouped, s.node("Shape", x))
    return s.node("Add", s.node("Mul", y, s.normal(6, 1, 1)), s.normal(6, 1, 1))


def test_a_group_norm_that_is_spelled_out_never_reshapes_its_input():
    s = Sketch()
    data = s.model(spelled_out_group_norm(s, s.input(*FREE)))
    graph = optimized(data)
    readers = {type(node.op).__name__ for node in graph.nodes if graph.inputs[0] in node.inputs}
    assert readers == {"Reduce", "Map"}
    assert_native_and_right(data, *SHAPES)


@pytest.mark.parametrize(
    ("kind", "dtype", "mean"), [(TensorProto.FLOAT, "f", 5000), (TensorProto.FLOAT16, "e", 0)]
)
def test_a_layer_norm_that_is_spelled_out_is_stable(kind, dtype, mean):
    """Beside a large mean, and where a square would overflow float16."""
    s = Sketch()
    x = s.input("n", 16, kind=kind)
    centred = s.node("Sub", x, s.node("ReduceMean", x, [-1]))
    deviation = s.node("Sqrt", s.node("ReduceMean", s.node("Pow", centred, 2.0), [-1]))
    values = (np.floor(s.normal(3, 16) * (4 if mean else 1000)) + mean).astype(dtype)
    exact = values - values.mean(1, float, keepdims=True)
    got = upfold.load(s.model(s.node("Div", centred, deviation)), fallback=False)(values)
    np.testing.assert_allclose(got, exact / exact.std(1, keepdims=True), rtol=4 * np.finfo(dtype).eps)


def running_sum(length, **attributes):
    s = Sketch()
    nodes = [helper.make_node("Add", ["a", "b"], ["sum"]), helper.make_node("Neg", ["sum"], ["item"])]
    names = (
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in ns]
        for ns in ("ab", ("sum", "item"))
    )
    body = helper.make_graph(nodes, "body", *names)
    total = s.node(
        "Scan",
        s.input("n"),
        s.input("n", length),
        body=body,
        num_scan_inputs=1,
        scan_input_axes=[1],
        **attributes,
    )
    return s.model(total, *more_outputs(s, "items"))


@pytest.mark.parametrize(
    "attributes",
    [{}, {"scan_input_directions": [1]}, {"scan_output_directions": [1], "scan_output_axes": [-1]}],
)
def test_a_short_scan_is_unrolled(attributes):
    assert_native_and_right(running_sum(5, **attributes), [(3,), (3, 5)])


@pytest.mark.parametrize("length", ["t", 5000])
def test_other_scans_are_refused(length):
    with pytest.raises(upfold.Error, match="Scan with a length that is free, or more than 2048"):
        upfold.load(running_sum(length), fallback=False)


def test_a_node_is_checked_before_its_function_is_built():
    s = Sketch()
    with pytest.raises(upfold.Error, match="does not follow the specification"):
        upfold.load(s.model(s.node("CenterCropPad", s.input(3, 4), [2.0, 3.0])), fallback=False)


@pytest.mark.parametrize("op_type", ["InstanceNormalization", "LayerNormalization"])
def test_norms_in_float64(op_type):
    s = Sketch()
    x, gain, offset = (s.input(*shape, kind=TensorProto.DOUBLE) for shape in (("n", 4, 4), (4,), (4,)))
    model = upfold.load(s.model(s.node(op_type, x, gain, offset, epsilon=0.0)), fallback=False)
    values = 1 + s.rng.standard_normal((2, 4, 4)) * 2.0**-20
    wanted = (values - values.mean(2, keepdims=True)) / values.std(2, keepdims=True)
    np.testing.assert_allclose(model(values, np.ones(4), np.zeros(4)), wanted, rtol=0, atol=1e-8, strict=True)

"""The importer's tables beside ONNX's own schemas, and the corners of the specification."""

from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, defs, helper, numpy_helper
from onnx_sketch import Sketch, assert_close, assert_matches_onnxruntime, run_onnxruntime
from quantized_sketch import TypedSketch

import upfold
from upfold.frontends.onnx import elementwise, opsets
from upfold.frontends.onnx.operators import OPERATORS
from upfold.frontends.onnx.schema import NodeProto
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.refusals import Malformed

f32, u8 = np.float32, np.uint8
KNOWN = range(opsets.OLDEST_OPSET, min(opsets.NEWEST_OPSET, defs.onnx_opset_version()) + 1)
REFUSED = {"value_string", "value_strings", "directions"}  # Constant's, and the first Scan's


def schemas(name):
    return [(opset, defs.get_schema(name, opset)) for opset in KNOWN if defs.has(name, opset)]


def test_each_version_s_inputs_and_attributes_are_known():
    for name, operator in OPERATORS.items():
        for opset, schema in schemas(name):
            assert set(schema.attributes) - REFUSED <= set(operator.attributes), (name, opset)
            inputs = ["x"] * min(schema.max_input, 99)
            node = NodeProto(op_type=name, input=inputs, attribute=[{"name": a} for a in schema.attributes])
            opsets.check_form(SourceNode(node), opset, operator.most_inputs)
        if schemas(name) and operator.most_inputs:
            assert operator.most_inputs == schemas(name)[-1][1].max_input, name


def test_the_defaults_of_activations():
    s = Sketch(KNOWN[-1])
    x, pairs = s.input(64), []
    for name in OPERATORS:
        for _, schema in schemas(name)[-1:]:
            defaults = {key: a.default_value.f for key, a in schema.attributes.items() if a.default_value.f}
            if defaults and schema.max_input == 1 and name in elementwise.OPERATORS:
                pairs += [s.node(name, x), s.node(name, x, **defaults)]
    results = upfold.load(s.model(*pairs))(s.normal(64) * 2)
    assert len(results) >= 12
    np.testing.assert_array_equal(results[::2], results[1::2])


@pytest.mark.parametrize(
    ("opset", "op_type", "constants", "attributes", "message"),
    [
        (13, "Clip", [], {"min": 0.0}, "has no attributes"),
        (10, "Clip", [0.0], {}, "takes at most 1 inputs"),
        (13, "Pad", [[0] * 8], {"value": 1.0}, "has no attributes"),
        (18, "ReduceMean", [[2]], {"axes": [3]}, "has no attributes"),
        (13, "ReduceMax", [[2]], {}, "takes at most 1 inputs"),
        (10, "Resize", [[1.0, 1, 2, 2]], {"coordinate_transformation_mode": "half_pixel"}, "no attributes"),
        (19, "Add", [1.0, 2.0], {}, "takes at most 2 inputs"),
        (19, "Add", [np.float16(1)], {}, "must have one type"),
        (19, "Slice", [], {}, "input 1 is missing"),
        (19, "Unsqueeze", [], {}, "needs axes"),
        (19, "Pad", [[0] * 8, [1.0, 2.0]], {}, "must be one number"),
        (19, "Split", [], {"num_outputs": 2}, "num_outputs must be"),
        (19, "BatchNormalization", [[1.0]] * 4, {}, "do not fit axis 1"),
        (19, "QuantizeLinear", [[1.0, 2.0], u8([0, 0])], {"axis": 0}, "do not fit axis 0"),
        (19, "QuantizeLinear", [[[1.0], [2.0]]], {}, "must be a vector"),
        (21, "QuantizeLinear", [1.0, u8(0)], {"output_dtype": TensorProto.INT8}, "does not fit int8"),
    ],
)
def test_what_the_specification_forbids(opset, op_type, constants, attributes, message):
    s = TypedSketch(opset)
    with pytest.raises(Malformed, match=message):
        upfold.load(s.model(s.node(op_type, s.input(1, 2, 4, 4), *constants, **attributes)))


@pytest.mark.parametrize(
    ("opset", "op_type", "constants", "attributes", "message"),
    [
        (6, "Relu", [], {}, "Relu with opset 6"),
        (1000, "Relu", [], {}, "Relu with opset 1000"),
        (0, "Relu", [], {}, "no opset declared"),
        (19, "Clip", [[0.0] * 4], {}, "not a scalar"),
        (19, "ReduceMean", [], {"keepdims": 2}, "keepdims=2"),
        (19, "MaxPool", [], {"kernel_shape": [2, 2], "pads": [1] * 4, "auto_pad": "VALID"}, "both pads and"),
    ],
)
def test_what_has_no_sure_meaning(opset, op_type, constants, attributes, message):
    s = Sketch(opset)
    with pytest.raises(upfold.Error, match=f"does not support: .*{message}"):
        upfold.load(s.model(s.node(op_type, s.input(1, 2, 4, 4), *constants, **attributes)))


def test_a_newer_opset_is_read_where_it_changed_nothing():
    s = Sketch(22)
    x = s.input(2)
    with mock.patch.object(opsets, "NEWEST_OPSET", 21), pytest.raises(upfold.Error) as caught:
        upfold.load(s.model(s.node("Relu", x), s.node("Elu", x)))
    opsets._is_unchanged.cache_clear()
    assert str(caught.value).endswith("support: Elu with opset 22, where the newest known is 21")


def test_old_batch_normalization_with_more_outputs_is_training():
    s = Sketch(9)
    y = s.batch_norm(s.input(2, 2), 2)
    s.nodes[-1].output.extend("abcd")
    with pytest.raises(upfold.Error, match="more than one output"):
        upfold.load(s.model(y))


def test_an_uneven_split_must_be_asked_for():
    s = Sketch(13)
    s.nodes.append(helper.make_node("Split", [s.input(5)], ["a", "b"]))
    with pytest.raises(Malformed, match="equal parts"):
        upfold.load(s.model("a", "b"))


@pytest.mark.parametrize(("opset", "dtype"), [(10, f32), (13, f32), (13, np.float16)])
def test_clip_s_default_bounds_are_finite(opset, dtype):
    s, x = TypedSketch(opset), dtype([-np.inf, 1, np.inf])
    largest = np.finfo(dtype).max
    assert upfold.load(s.model(s.node("Clip", s.typed_input(x))))(x).tolist() == [-largest, 1, largest]


def run_node(opset, op_type, x, *constants, **attributes):
    s = TypedSketch(opset)
    names = [s.typed_input(x), *constants]
    return upfold.load(s.model(s.node(op_type, *names, **attributes)), fallback=False)(x)


def test_old_attributes_on_float64():
    assert run_node(10, "Clip", np.float64([1e300])).tolist() == [float(np.finfo(f32).max)]
    assert run_node(10, "Pad", np.zeros(1), pads=[1, 0], value=1.5).tolist() == [1.5, 0]


@pytest.mark.parametrize(("axes", "shape"), [([], (1, 2, 1)), ([0, -3], (2, 1))])
def test_squeeze_drops_only_the_axes_that_it_is_given(axes, shape):
    assert run_node(13, "Squeeze", np.ones((1, 2, 1), f32), np.int64(axes)).shape == shape


@pytest.mark.parametrize(("opset", "last"), [(9, 0), (11, 1)])
def test_one_hot_counts_from_the_end_since_opset_11(opset, last):
    assert run_node(opset, "OneHot", np.int64([-1, 0]), 2, [0.0, 1.0]).tolist() == [[0, last], [1, 0]]


@pytest.mark.parametrize(("opset", "infinity"), [(23, np.nan), (24, 240)])
def test_infinity_saturates_in_a_type_without_negative_zero_since_opset_24(opset, infinity):
    y = run_node(opset, "Cast", f32([np.inf, -np.inf, 1e9]), to=TensorProto.FLOAT8E4M3FNUZ)
    np.testing.assert_array_equal(y.astype(f32), [infinity, -infinity, 240])


def test_gemm_transposes_for_any_number_but_zero():
    x = f32([[1, 2], [3, 4]])
    assert run_node(13, "Gemm", x, x, transA=-1, transB=2).tolist() == (x.T @ x.T).tolist()


@pytest.mark.parametrize("stored", [np.int8, np.int16])
@pytest.mark.parametrize(
    ("opset", "given", "attributes", "precision"),
    [
        (21, np.float16, {}, f32),
        (23, np.float16, {}, np.float16),
        (23, np.float16, {"precision": TensorProto.FLOAT}, f32),
        (23, f32, {"precision": TensorProto.FLOAT16}, np.float16),
        (23, ml_dtypes.bfloat16, {}, ml_dtypes.bfloat16),
    ],
)
def test_the_precision_of_a_quantizer_s_division(opset, given, attributes, precision, stored):
    limits, scale = np.iinfo(stored), np.array(0.07, given)
    x = (np.linspace(-0.08, 0.08, 2001) * limits.max).astype(given)
    steps = (x.astype(precision) / scale.astype(precision)).astype(f32)
    y = run_node(opset, "QuantizeLinear", x, scale, stored(3), **attributes)
    np.testing.assert_array_equal(y, np.clip(np.rint(steps) + 3, limits.min, limits.max))


@pytest.mark.parametrize(
    ("opset", "mask", "added"),
    [
        (23, f32([[1], [2]]), [[1], [2]]),
        (23, np.bool_([[1], [1]]), 0),
        (24, f32([[1], [2]]), [0, -np.inf, -np.inf]),
        (23, np.int32([[0, 1, -2]]), [0, 1, -2]),
    ],
)
def test_attention_s_mask_broadcasts_until_opset_24_pads_it(opset, mask, added):
    query, key, value = (Sketch(seed=seed).normal(1, 1, n, 4) for seed, n in enumerate((2, 3, 3)))
    powers = np.exp(query @ key.swapaxes(2, 3) / 2 + f32(added))
    y = run_node(opset, "Attention", query, key, value, mask)
    assert_close(y, powers / powers.sum(-1, keepdims=True) @ value)


def with_sparse_term(values, indices):
    s = Sketch()
    model = onnx.load_from_string(s.model(s.node("Add", s.input(2, 3), "w")))
    parts = numpy_helper.from_array(f32(values), "w"), numpy_helper.from_array(np.int64(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    return upfold.load(model.SerializeToString(), fallback=False)


@pytest.mark.parametrize(("values", "indices"), [([5, 7], [1, 3]), ([5, 7], [[0, 1], [1, 0]]), ([], [])])
def test_a_sparse_initializer(values, indices):
    expected = [[1, 6, 1], [8, 1, 1]] if values else [[1] * 3] * 2
    assert with_sparse_term(values, indices)(np.ones((2, 3), f32)).tolist() == expected


@pytest.mark.parametrize(
    ("indices", "message"), [([6], "out of range"), ([[0, -1]], "out of range"), ([1, 2], "cannot have")]
)
def test_sparse_indices_must_fit(indices, message):
    with pytest.raises(upfold.Error, match=message):
        with_sparse_term([5], indices)


def test_a_reduction_may_name_an_axis_twice():
    s = Sketch()
    assert_matches_onnxruntime(s.model(s.node("ReduceMean", s.input(1, 2, 3), [2, -1])), [(1, 2, 3)])


def test_a_weight_that_is_also_an_input_is_a_constant():
    s = Sketch()
    model = onnx.load_from_string(s.model(s.node("Add", s.input(2), [1.0, 2.0])))
    model.graph.input.append(helper.make_tensor_value_info("c0", TensorProto.FLOAT, [2]))
    data, x = model.SerializeToString(), f32([5, 6])
    np.testing.assert_array_equal(upfold.load(data)(x), run_onnxruntime(data, x)[0])
    assert upfold.load(data, inputs=["x0", "c0"])(x, x).tolist() == [10, 12]


def test_a_sequence_is_not_taken_for_a_tensor():
    s = Sketch()
    s.inputs.append(helper.make_tensor_sequence_value_info("x", TensorProto.FLOAT, [1, 1, 4]))
    with pytest.raises(upfold.Error, match="input 'x' with type object"):
        upfold.load(s.model(s.node("MaxPool", "x", kernel_shape=[2])))


def test_a_folded_node_s_attributes_are_checked_too():
    s = Sketch()
    with pytest.raises(upfold.Error, match=r"Add with attributes \['broadcast"):
        upfold.load(s.model(s.node("Add", [1.0], [2.0], broadcast=1)))

"""How a loaded model is called."""

import pickle

import numpy as np
import pytest
from small_models import blur, double, sum_and_difference

import upfold

A = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
B = np.ones((1, 2, 3), np.float32)


@pytest.fixture
def model():
    return upfold.load(sum_and_difference().SerializeToString())


def test_inputs_and_outputs_are_described():
    model = upfold.load(double().SerializeToString())
    assert [(i.name, i.shape, i.dtype) for i in model.inputs] == [("x", ("n", 3, "h", "w"), np.float32)]
    assert [output.name for output in model.outputs] == ["y"]


def test_run_goes_by_name(model):
    results = model.run({"b": B.astype(np.float64), "a": A.tolist()})
    model.run({"a": B, "b": A})
    assert list(results) == ["sum", "difference"]
    np.testing.assert_array_equal(results["sum"], A + B, strict=True)
    np.testing.assert_array_equal(results["difference"], A - B, strict=True)


def test_a_call_goes_by_position(model):
    np.testing.assert_array_equal(model(A, B), (A + B, A - B))


def test_a_single_output_comes_back_bare():
    model = upfold.load(sum_and_difference().SerializeToString(), outputs=["difference"])
    np.testing.assert_array_equal(model(A, B), A - B, strict=True)


def test_models_survive_pickling(model):
    before = model(A, B)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(A, B), before)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"a": A}, r"takes the inputs \['a', 'b'\], got \['a'\]"),
        ({"a": A, "b": B, "c": B}, r"got \['a', 'b', 'c'\]"),
        ([A, B], "expected a dict"),
        ({"a": A, "b": B[0]}, r"'b' must have shape \(1, 2, 3\), got \(2, 3\)"),
        ({"a": A, "b": B[:, :1]}, r"'b' must have shape \(1, 2, 3\), got \(1, 1, 3\)"),
        ({"a": A.astype(np.int32), "b": B}, "'a' must be a float32.*int32"),
    ],
)
def test_bad_inputs_are_refused(model, inputs, message):
    with pytest.raises(upfold.Error, match=message):
        model.run(inputs)


def test_an_error_deep_in_a_model_names_the_input_s_shape():
    with pytest.raises(upfold.Error, match=r"at node 'Conv y': .* does not take input of shape \(1, 2, 1\)"):
        upfold.load(blur().SerializeToString())(np.ones((1, 2, 1), np.float32))


def test_the_number_of_arrays_is_checked(model):
    with pytest.raises(upfold.Error, match="got 1 arrays"):
        model(A)


def test_explain_checks_shapes(model):
    with pytest.raises(upfold.Error, match="'b' must have shape"):
        model.explain({"a": (1, 2, 3), "b": (1, 2, 4)})


@pytest.mark.parametrize("option", [{"device": "gpu"}, {"method": "fast"}], ids=str)
def test_bad_options_are_refused(option):
    with pytest.raises(upfold.Error, match=f"{next(iter(option))} must be"):
        upfold.load(double().SerializeToString(), **option)

"""Sizes that a model allows, at which upfold's graph or ONNX Runtime alone would fail it."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_sketch import Sketch, assert_close, run_onnxruntime

import upfold

pytestmark = pytest.mark.usefixtures("lacking_operators")


def test_a_mixed_model_resizes_a_constant_as_specified():
    s = Sketch()
    resized = s.node("Resize", np.arange(10.0), "", [0.75], nearest_mode="floor")
    shorter = s.node("Resize", np.arange(10.0), "", [0.7], nearest_mode="floor")
    x = s.input(1)
    native = upfold.load(s.model(s.node("Add", x, resized), s.node("Add", x, shorter)), fallback=False)
    sine = s.node("Sin", x)
    mixed = upfold.load(s.model(s.node("Add", sine, resized), s.node("Add", sine, shorter)))
    for got, expected in zip(mixed([0.0]), native([0.0]), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def reshaped_by_two_less(s, x):
    return s.node("Reshape", x, s.node("Concat", s.node("Sub", s.node("Shape", x, end=1), 2), [2], axis=0))


@pytest.mark.parametrize(
    ("build", "at_limit", "usual"),
    [
        (lambda s, x: s.node("InstanceNormalization", x, *s.normal(2, 3)), (2, 3, 0), (2, 3, 4)),
        (lambda s, x: s.node("Slice", x, [2], [-2], [2]), (2, 3, 3), (2, 3, 9)),
        (reshaped_by_two_less, (2, 1, 2), (4, 1, 1)),
        (reshaped_by_two_less, (1, 3, 2), (4, 1, 1)),
    ],
)
def test_sizes_at_a_limit_go_to_onnx_runtime(build, at_limit, usual, caplog):
    s = Sketch()
    data = s.model(build(s, s.input("n", "c", "t")))
    model = pickle.loads(pickle.dumps(upfold.load(data)))
    for shape in (usual, at_limit, usual):
        caplog.clear()
        with caplog.at_level("INFO", "upfold.onnxruntime"):
            assert_close(model(x := s.normal(*shape)), run_onnxruntime(data, x)[0])
        assert bool(caplog.records) == ("ONNX Runtime" in model.explain({"x0": shape})) == (shape == at_limit)
    with pytest.raises(upfold.Error, match="does not take input of shape"):
        upfold.load(data, fallback=False)(s.normal(*at_limit))


@pytest.mark.parametrize(("op_type", "constant"), [("Reshape", [-1, 1, 4, 4]), ("Expand", [1, 1, 1, 1])])
def test_an_input_of_unknown_rank_need_not_have_its_convolutions(op_type, constant):
    s = Sketch()
    s.inputs.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, None))
    data, x = s.model(s.conv(s.node(op_type, "x", constant), 1, 2, (3, 3))), s.normal(4, 4)
    assert_close(upfold.load(data)(x), run_onnxruntime(data, x)[0])


def test_an_unrolled_recurrence_is_not_past_the_limit_on_constants():
    s = Sketch()
    state, weight = s.input(1, 1024), s.constant(s.normal(1024, 1024) / 64)
    first = state
    for _ in range(300):
        state = s.node("Add", s.node("MatMul", state, weight), first)
    data, x = s.model(state), s.normal(1, 1024)
    assert_close(upfold.load(data)(x), run_onnxruntime(data, x)[0])
    with pytest.raises(upfold.Error, match="many products share"):
        upfold.load(data, fallback=False)

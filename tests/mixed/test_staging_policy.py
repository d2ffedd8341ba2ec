"""Which values that only a call can tell are left to ONNX Runtime, where that is allowed."""

import numpy as np
import pytest
from mixed_models import WIDTH, block, branching, picture
from onnx import TensorProto, helper
from onnx_sketch import Sketch, assert_close, run_onnxruntime

import upfold


def explained(source, *arrays, device="cpu"):
    model = upfold.load(source, device=device)
    assert_close(model(*arrays), run_onnxruntime(source, *arrays)[0])
    return model.explain({f"x{number}": x for number, x in enumerate(arrays)})


def modulated(s, x):
    weight = s.node("Mul", s.normal(WIDTH, WIDTH, 1, 1) / 10, s.input(WIDTH, 1, 1))
    return s.node("Conv", block(s, x), weight)


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_weights_that_change_are_left(device):
    s = Sketch()
    source = s.model(modulated(s, s.input(1, WIDTH, 40, 48)))
    text = explained(source, picture(), s.normal(WIDTH, 1, 1), device=device)
    assert "upfold does not run Conv with weights computed at run time" in text


def test_weights_behind_a_branch_are_left_too():
    s = Sketch()
    x, flag = s.input(1, WIDTH, 40, 48), s.input(kind=TensorProto.BOOL)
    result = helper.make_tensor_value_info("inner", TensorProto.FLOAT, None)
    body = helper.make_graph([helper.make_node("Neg", [x], ["inner"])], "body", [], [result])
    chosen = s.node("If", flag, then_branch=body, else_branch=body)
    source = s.model(s.node("Conv", block(s, chosen), s.node("Slice", chosen, [0, 0], [9, 9], [2, 3])))
    assert "Conv with weights computed at run time" in explained(source, picture(), np.array(True))


@pytest.mark.parametrize(("device", "left"), [("cpu", True), ("opencl", False)])
def test_settings_are_left_on_the_cpu(device, left):
    s = Sketch()
    source = s.model(s.node("Resize", s.input(1, 2, 3, 3), "", s.input(4)))
    text = explained(source, s.normal(1, 2, 3, 3), np.float32([1, 1, 2, 2]), device=device)
    assert ("ONNX Runtime" in text) == left


def test_sizes_and_given_conditions_are_kept():
    s = Sketch()
    source = s.model(s.node("Tile", s.input(2, 3), s.input(2, kind=TensorProto.INT64)))
    assert "ONNX Runtime" not in explained(source, s.normal(2, 3), np.array([2, 3]))
    assert "ONNX Runtime" not in explained(branching(), picture(), np.array(True))

"""What `explain` and errors say is so."""

import re
from unittest import mock

import numpy as np
import onnx
import pytest
from mixed_models import WIDTH, block, picture, sandwich
from onnx import helper
from onnx_sketch import Sketch

import upfold
from upfold.backends.cpu.isa import ALL_SETS

pytestmark = pytest.mark.usefixtures("lacking_operators")

PIXELS = 40 * 48
IN_A_BLOCK = 2 * 9 * WIDTH * WIDTH * PIXELS


def share(model, x):
    return float(re.search(r"upfold runs (.*)% of", upfold.load(model).explain({"x0": x}))[1]) / 100


def in_doubles(s, op_type, y, weight, **attributes):
    """upfold leaves those to ONNX Runtime."""
    doubles = (s.node("Cast", it, to=onnx.TensorProto.DOUBLE) for it in (y, weight))
    return s.node("Cast", s.node(op_type, *doubles, **attributes), to=onnx.TensorProto.FLOAT)


def in_a_branch(s, y):
    weight = s.constant(s.normal(48, 900))
    result = helper.make_tensor_value_info("inner", onnx.TensorProto.FLOAT, None)
    body = helper.make_graph([helper.make_node("MatMul", [y, weight], ["inner"])], "body", [], [result])
    return s.node(
        "If", s.node("Less", s.node("ReduceSum", y, keepdims=0), np.inf), then_branch=body, else_branch=body
    )


def recurrent(s, y):
    steps = s.node("Reshape", y, [PIXELS, 1, WIDTH])
    return s.node("LSTM", steps, s.normal(1, 256, WIDTH), s.normal(1, 256, 64), hidden_size=64)


@pytest.mark.parametrize(
    ("foreign", "work"),
    [
        (lambda s, y: in_doubles(s, "MatMul", y, s.normal(48, 900)), WIDTH * PIXELS * 900),
        (
            lambda s, y: in_doubles(s, "Gemm", s.node("Reshape", y, [48, -1]), s.normal(48, 900), transA=1),
            WIDTH * PIXELS * 900,
        ),
        (lambda s, y: s.node("Einsum", y, s.normal(48, 900), equation="...w,wv->...v"), WIDTH * PIXELS * 900),
        (in_a_branch, WIDTH * PIXELS * 900),
        (recurrent, PIXELS * 256 * (WIDTH + 64)),
    ],
)
def test_shares_count_all_products(foreign, work):
    s = Sketch()
    model = s.model(foreign(s, block(s, s.input(1, WIDTH, "h", "w"))))
    assert share(model, picture()) == pytest.approx(IN_A_BLOCK / (IN_A_BLOCK + work), abs=1e-3)


def test_shares_where_onnx_cannot_infer_the_sizes():
    s = Sketch()
    pads = s.node("Reshape", s.node("Transpose", np.zeros((4, 2), int)), [-1])
    y = block(s, s.node("Pad", s.conv(s.input(1, WIDTH, "h", "w"), WIDTH, WIDTH), pads))
    ours, theirs = IN_A_BLOCK + WIDTH * WIDTH * PIXELS, WIDTH * PIXELS * 900
    model = s.model(in_doubles(s, "MatMul", y, s.normal(48, 900)))
    assert share(model, picture()) == pytest.approx(ours / (ours + theirs), abs=1e-3)


def test_inputs_that_run_wholly_in_onnxruntime_give_upfold_no_share():
    assert (share(sandwich(), picture(2, 2)), share(sandwich(), picture())) == (0, 1)


def test_a_regions_matrix_products_count():
    s = Sketch()
    y = block(s, s.node("MatMul", block(s, s.input(1, WIDTH, "h", 48)), s.normal(48, 48)))
    ours, theirs = 2 * IN_A_BLOCK + WIDTH * PIXELS * 48, WIDTH * PIXELS * 900
    model = s.model(in_doubles(s, "MatMul", y, s.normal(48, 900)))
    assert share(model, picture()) == pytest.approx(ours / (ours + theirs), abs=1e-3)


@pytest.mark.parametrize("length", [8, "n"])
def test_sizes_behind_a_refused_node_are_not_blamed(length):
    s = Sketch()
    x = s.input(1, 2, length)
    size = s.node("Cast", s.node("Gather", s.node("Shape", s.node("Sin", x)), 2), to=onnx.TensorProto.FLOAT)
    with pytest.raises(upfold.Error, match=r"support: Sin$"):
        upfold.load(s.model(s.node("Div", x, size)), fallback=False)


def test_errors_about_cuts_name_tensors():
    with pytest.raises(upfold.Error, match=r"outputs=\['x0'\] to end before .* inputs=\['t0'\]"):
        upfold.load(sandwich()).stream()
    with pytest.raises(
        upfold.Error, match=r"'LpNormalization t4' is a node, which reads \['t3'\] and makes \['t4'\]"
    ):
        upfold.load(sandwich(), outputs=["LpNormalization t4"])


def test_amx_is_named_only_for_steps_that_use_it():
    with mock.patch(
        "upfold.backends.cpu.program.select_isa", return_value=next(i for i in ALL_SETS if i.matrix_unit)
    ):
        s = Sketch()
        floats = upfold.load(s.model(block(s, s.input(1, WIDTH, 40, 48))), method="direct")
        s = Sketch()
        s.initializers.append(onnx.numpy_helper.from_array(np.ones((256, 256, 1, 1), np.int8), "w"))
        integers = upfold.load(
            s.model(s.node("ConvInteger", s.input(1, 256, 40, 48, kind=onnx.TensorProto.UINT8), "w"))
        )
    (used,) = set(re.findall(r"on cpu (\w+)", floats.explain({"x0": (1, WIDTH, 40, 48)})))
    assert used.startswith("avx512")
    assert re.search("matrix unit.* on cpu amx", integers.explain({"x0": (1, 256, 40, 48)}))

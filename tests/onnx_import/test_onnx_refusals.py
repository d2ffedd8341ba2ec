"""What cannot be loaded gets one clear error."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx_sketch import Sketch

import upfold


def valid_model():
    s = Sketch()
    y = s.batch_norm(
        s.conv(s.node("Pad", s.input(1, 2, "h", "w"), [0, 0, 1, 1] * 2), 2, 2, (2, 1), strides=[1, 2]), 2
    )
    y = s.node("Resize", s.node("MaxPool", y, kernel_shape=[2, 2]), "", [1.0, 1, 2, 2], mode="linear")
    y = s.node("Mul", y, s.node("HardSigmoid", s.node("ReduceMean", y, [2, 3]), alpha=0.3))
    return s.model(s.conv(s.node("Concat", y, y, axis=1), 4, 1, transposed=True))


def test_everything_unsupported_is_listed_at_once():
    s = Sketch()
    x = s.input(1, 2, 4, 4)
    y = s.node("Det", s.node("Det", s.node("BatchNormalization", x, *np.ones((4, 2)), training_mode=1)))
    y = s.node("Relu", s.node("Gelu", s.node("Relu", y), domain="com.example"), novel=1)
    with pytest.raises(upfold.Error) as caught:
        upfold.load(s.model(y, s.node("Identity", s.input(3, kind=TensorProto.COMPLEX64))))
    assert str(caught.value).partition(": ")[2].split("; ") == [
        "input 'x1' with type complex64",
        "BatchNormalization with training_mode=1",
        "Det (2 nodes)",
        "com.example.Gelu",
        "Relu with attributes ['novel']",
    ]


@pytest.mark.parametrize(
    ("op_type", "constants", "attributes", "message"),
    [
        ("Conv", [np.ones((2, 2, 3, 3))], {"strides": [1]}, "strides must have 2 values"),
        ("Conv", [np.ones((2, 2, 3, 3))], {"strides": 1.5}, "attribute strides of type INTS"),
        ("Conv", [np.ones((2, 2, 3))], {}, "does not fit an input with 4"),
        ("Conv", [], {}, "input 1 is missing"),
        ("Concat", [], {"axis": 4}, "axes must be distinct and lie in"),
        ("Pad", [[1, 1]], {}, "pads must have 8 values"),
        ("Resize", ["", [1.0, 1, 0, 2]], {}, "scale must be positive"),
        ("Resize", ["", [1.0, 1, 2, 2]], {"mode": "area"}, "Resize with mode='area'"),
        ("Add", [np.ones((1,) * 17)], {}, "more than 16 axes"),
        ("Add", [[1, 2]], {}, "must have one type"),
        ("Einsum", [], {"equation": "ij->i"}, "does not fit operands"),
        ("LRN", [], {"size": 0}, "size must be positive"),
        ("SpaceToDepth", [], {"blocksize": 0}, "positive blocksize"),
        ("Attention", ["x0", [1.0]], {}, "three inputs of one rank"),
        ("Reshape", [[-1, -1]], {}, "cannot reshape"),
        ("Gather", [[2]], {"axis": 1}, r"it must lie in \[-2, 2\), got 2"),
        ("Gemm", [np.ones((2, 2))], {}, "it multiplies matrices"),
        ("Add", ["nowhere"], {}, "does not define"),
        ("Add", ["t0"], {}, "cycle"),
    ],
)
def test_a_faulty_node(op_type, constants, attributes, message):
    s = Sketch()
    with pytest.raises(upfold.Error, match=message):
        upfold.load(s.model(s.node(op_type, s.input(1, 2, "h", "w"), *constants, **attributes)))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"outputs": ["nowhere"]}, "outputs must name tensors of the model"),
        ({"outputs": "t1"}, "outputs must be a list"),
        ({"inputs": ["t1", "t1"]}, "inputs must be distinct"),
        ({"inputs": ["t6"]}, r"also depend on \['x0'\]"),
    ],
)
def test_a_faulty_cut(keywords, message):
    with pytest.raises(upfold.Error, match=message):
        upfold.load(valid_model(), **keywords)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not an ONNX model"),
        (b"\x89PNG\r\n\x1a\n", "not an ONNX model"),
        (valid_model()[:200], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=["empty", "picture", "truncated", "pointer"],
)
def test_a_file_that_is_no_model(data, message):
    with pytest.raises(upfold.Error, match=message):
        upfold.load(data)


def test_a_source_that_cannot_be_read(tmp_path):
    with pytest.raises(upfold.Error, match=r"cannot read .*absent\.onnx"):
        upfold.load(tmp_path / "absent.onnx")
    with pytest.raises(upfold.Error, match="source must be a path or bytes, got int"):
        upfold.load(3)


def test_a_tensor_whose_shape_lies():
    model = onnx.load_from_string(valid_model())
    model.graph.initializer[1].dims[0] = 2**40
    with pytest.raises(upfold.Error, match="cannot read tensor 'c1'"):
        upfold.load(model.SerializeToString())

"""The session gives ONNX Runtime's answers where those depart from the specification, and `load` does not."""

import os

import numpy as np
import onnxruntime
import pytest
from geometries import KINDS, compare
from mixed_models import WIDTH, block, picture
from onnx import TensorProto
from onnx_sketch import Sketch, assert_close

import upfold

pytestmark = pytest.mark.usefixtures("lacking_operators")

COUNT = int(os.environ.get("UPFOLD_TEST_GEOMETRIES", "80"))
DOUBLE = np.float32([1, 1, 2, 2])
DEPARTING = {
    "size": lambda s, x: s.node("Resize", x, "", np.float32([1, 1, 1.3, 1.3]), mode="linear"),
    "positions": lambda s, x: s.node(
        "Resize",
        x,
        "",
        "",
        [1, WIDTH, 224, 224],
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    ),
    "long stride": lambda s, x: s.conv(x, WIDTH, WIDTH, auto_pad="SAME_UPPER", strides=[5, 5]),
    "ceil": lambda s, x: s.node(
        "MaxPool", x, auto_pad="VALID", ceil_mode=1, kernel_shape=[3, 3], strides=[2, 2]
    ),
}
ORDINARY = {
    "nearest": lambda s, x: s.node("Resize", x, "", DOUBLE),
    "linear": lambda s, x: s.node("Resize", x, "", DOUBLE, mode="linear"),
    "corners": lambda s, x: s.node(
        "Resize", x, "", DOUBLE, mode="linear", coordinate_transformation_mode="align_corners"
    ),
    "same": lambda s, x: s.conv(x, WIDTH, WIDTH, (3, 3), auto_pad="SAME_UPPER", strides=[2, 2]),
    "shortcut": lambda s, x: s.conv(x, WIDTH, WIDTH, auto_pad="SAME_LOWER", strides=[2, 2]),
    "transposed": lambda s, x: s.conv(
        x, WIDTH, WIDTH, (4, 4), 1, True, auto_pad="SAME_UPPER", strides=[2, 2]
    ),
    "pool": lambda s, x: s.node("MaxPool", x, auto_pad="SAME_UPPER", kernel_shape=[3, 3], strides=[2, 2]),
}


def behind_a_block(make):
    sketch = Sketch()
    return sketch.model(make(sketch, block(sketch, sketch.input(1, WIDTH, "h", "w"))))


def assert_equals_original(model, feed):
    session = upfold.InferenceSession(model)
    assert_close(session.run(None, feed)[0], onnxruntime.InferenceSession(model).run(None, feed)[0])
    return session.explain(feed)


@pytest.mark.parametrize("kind", KINDS)
def test_random_geometries(kind):
    native = sum(compare(kind, seed) for seed in range(COUNT))
    assert native > COUNT / 3


@pytest.mark.parametrize("name", DEPARTING)
def test_departures(name):
    text = assert_equals_original(behind_a_block(DEPARTING[name]), {"x0": picture(180, 182)})
    assert "on cpu" in text
    assert ("ONNX Runtime treats in its own way" in text) == (name in ("size", "long stride"))


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_nodes_stay_native(name):
    assert "ONNX Runtime" not in assert_equals_original(
        behind_a_block(ORDINARY[name]), {"x0": picture(57, 48)}
    )


@pytest.mark.parametrize("name", DEPARTING)
@pytest.mark.parametrize("convolves", [True, False])
def test_load_follows_the_specification_in_a_mixed_model_of_any_size(name, convolves):
    def model(foreign):
        s = Sketch()
        x = s.input(1, WIDTH, "h", "w")
        x = s.node("Neg", block(s, x)) if convolves else x
        # The two Sins and the difference leave the values as they are.
        x = s.node("Add", x, s.node("Sub", s.node("Sin", x), s.node("Sin", x))) if foreign else x
        return s.model(DEPARTING[name](s, x))

    mixed, alone = upfold.load(model(True)), upfold.load(model(False), fallback=False)
    for x in (picture(10, 10), picture(10, 10), picture(180, 182)):
        assert_close(mixed(x), alone(x))


@pytest.mark.parametrize(
    ("op_type", "given"), [("MaxPool", {"kernel_shape": [2, 2]}), ("ThresholdedRelu", {})]
)
def test_values_that_are_not_finite(op_type, given):
    s = Sketch()
    x, mask = s.input(1, WIDTH, 40, 48), np.zeros((40, 48))
    mask[:4, :4] = -np.inf if op_type == "MaxPool" else np.nan
    model, feed = s.model(s.node(op_type, s.node("Add", block(s, x), mask), **given)), {x: picture()}
    session = upfold.InferenceSession(model)
    got, expected = session.run(None, feed)[0], onnxruntime.InferenceSession(model).run(None, feed)[0]
    np.testing.assert_array_equal(got[..., :3, :3], expected[..., :3, :3])
    assert "ONNX Runtime" not in session.explain(feed)


def floats(s, y):
    return s.node("Cast", y, to=TensorProto.FLOAT)


def whole(s, y):
    return s.node("Cast", s.node("Abs", s.node("Mul", y, 9.0)), to=TensorProto.INT32)


def spoiled(s, y):
    return s.node("Add", y, np.where(np.arange(48) % 7 == 1, np.nan, 0))


def unsorted(s, y):
    values = s.node("TopK", y, [9], sorted=0)
    s.nodes[-1].output.append("positions")
    return values


@pytest.mark.parametrize(
    "build",
    [
        lambda s, y: floats(s, s.node("ArgMax", spoiled(s, y), axis=3)),
        lambda s, y: s.node("ReduceMin", spoiled(s, y), [3]),
        lambda s, y: s.node("Hardmax", spoiled(s, y)),
        lambda s, y: floats(s, s.node("Pow", whole(s, s.node("Add", s.node("Mul", y, 0.0), 9.0)), 7)),
        lambda s, y: s.node("LpPool", y, kernel_shape=[2, 2], dilations=[2, 2], auto_pad="SAME_UPPER"),
        unsorted,
    ],
)
def test_departing_values_are_onnxruntimes(build):
    s = Sketch()
    x = s.input(1, WIDTH, 40, 48)
    model, feed = s.model(build(s, block(s, x))), {x: picture()}
    session = upfold.InferenceSession(model)
    got, expected = session.run(None, feed)[0], onnxruntime.InferenceSession(model).run(None, feed)[0]
    np.testing.assert_allclose(got, expected, atol=1e-4, strict=True)
    assert "in its own way" in session.explain(feed)


@pytest.mark.parametrize(("name", "size"), [("size", (234, 236)), ("ceil", (89, 90))])
def test_load_keeps_its_sizes_where_onnx_infers_others(name, size):
    s = Sketch()
    y = s.node("Sin", DEPARTING[name](s, s.input(1, WIDTH, 180, 182)))
    assert upfold.load(s.model(s.node("Cos", block(s, y))))(picture(180, 182)).shape[2:] == size

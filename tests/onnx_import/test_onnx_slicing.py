import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_sketch import Sketch, assert_matches_onnxruntime

import upfold

SHAPES = ([(1, 12, 9)], [(2, 12, 40)])


@pytest.mark.parametrize(("inputs", "attributes"), [([[3, 4, 5]], {}), ([], {"num_outputs": 3})])
@pytest.mark.also_on_opencl(every=2)
def test_split_of_channels(inputs, attributes):
    sketch = Sketch()
    first = sketch.node(
        "Split", sketch.conv(sketch.input("n", 12, "t"), 12, 12, (3,)), *inputs, axis=1, **attributes
    )
    sketch.nodes[-1].output.extend(["second", "third"])
    assert_matches_onnxruntime(sketch.model("third", sketch.node("Tanh", first), "second"), *SHAPES)


@pytest.mark.parametrize(
    ("starts", "ends", "axes"), [([2], [-1], [2]), ([-5, 1], [99, 2**63 - 1], [1, -1]), ([6], [12], [1])]
)
def test_slices(starts, ends, axes):
    sketch = Sketch()
    part = sketch.node("Slice", sketch.conv(sketch.input("n", 12, "t"), 12, 12, (3,)), starts, ends, axes)
    assert_matches_onnxruntime(sketch.model(part), *SHAPES)


@pytest.mark.parametrize("step", [1, 2, 5, -1, -3])
@pytest.mark.parametrize("size", ["t", 9])
def test_slices_with_any_bounds(size, step):
    sketch, bounds = Sketch(), [-(2**63), -11, -3, 0, 2, 8, 11, 2**40]
    x = sketch.input(2, size)
    pairs = [(start, end) for start in bounds for end in bounds]
    if (size, step) == ("t", 1):  # a crop of both ends needs an axis that is long enough
        pairs = [(start, end) for start, end in pairs if start < 0 or 0 <= end < 2**40]
    model = sketch.model(*(sketch.node("Slice", x, [start], [end], [1], [step]) for start, end in pairs))
    assert_matches_onnxruntime(model, *([(2, n)] for n in ((0, 1, 4, 9, 30) if size == "t" else (9,))))


def test_split_of_a_free_axis():
    sketch = Sketch()
    x = sketch.input(2, "t")
    sketch.nodes.append(helper.make_node("Split", [x], ["a", "b", "c"], axis=1, num_outputs=3))
    rest = sketch.node("Sub", sketch.node("Shape", x, start=1), 2)
    sketch.nodes.append(
        helper.make_node("Split", [x, sketch.node("Concat", rest, [2], axis=0)], "de", axis=1)
    )
    model = sketch.model(*"abcde")
    assert_matches_onnxruntime(model, [(2, 9)], [(2, 11)])
    with pytest.raises(upfold.Error, match="do not split an axis of size 1"):
        upfold.load(model)(sketch.normal(2, 1))


@pytest.mark.parametrize("indices", [-1, [], [[0, 2], [4, -1]], [3, 2, 1, 1, 1, -2, -1, 0]])
@pytest.mark.also_on_opencl(every=2)
def test_gather(indices):
    sketch = Sketch()
    y = sketch.node("Gather", sketch.input(2, "t", 3), np.array(indices, int), axis=1)
    assert_matches_onnxruntime(sketch.model(y), [(2, 5, 3)], [(2, 8, 3)])


def test_gather_past_the_end_of_a_free_axis():
    sketch = Sketch()
    x = sketch.input("t")
    for index in (4, -5):
        with pytest.raises(upfold.Error, match="at node 'Gather"):
            upfold.load(sketch.model(sketch.node("Gather", x, index)))(sketch.normal(4))


@pytest.mark.parametrize("value", [0, 2.5])
def test_tensors_filled_like_another(value):
    sketch = Sketch()
    x = sketch.conv(sketch.input("n", 12, "t"), 12, 12, (3,))
    filler = helper.make_tensor("", TensorProto.FLOAT, [1], [value])
    filled = sketch.node("ConstantOfShape", sketch.node("Shape", x), value=filler)
    assert_matches_onnxruntime(sketch.model(sketch.node("Add", x, filled), filled), *SHAPES)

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


def test_a_slice_that_depends_on_a_free_size_is_refused():
    sketch = Sketch()
    with pytest.raises(upfold.Error, match="Slice with bounds that depend on a free size"):
        upfold.load(sketch.model(sketch.node("Slice", sketch.input(1, 4, "t"), [0], [5], [2])))


@pytest.mark.parametrize("value", [0, 2.5])
def test_tensors_filled_like_another(value):
    sketch = Sketch()
    x = sketch.conv(sketch.input("n", 12, "t"), 12, 12, (3,))
    filler = helper.make_tensor("", TensorProto.FLOAT, [1], [value])
    filled = sketch.node("ConstantOfShape", sketch.node("Shape", x), value=filler)
    assert_matches_onnxruntime(sketch.model(sketch.node("Add", x, filled), filled), *SHAPES)

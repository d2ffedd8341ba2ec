import itertools

import numpy as np
import pytest
from onnx_sketch import Sketch, assert_matches_onnxruntime, optimized, steps

import upfold
from upfold.algorithms.resize_taps import Rounding
from upfold.ir.ops.resize import Coordinates, Resize, ResizeAxis


def enlarge(sketch, x, *scales, mode="nearest"):
    return sketch.node("Resize", x, "", np.array([1.0, 1.0, *scales]), mode=mode)


@pytest.mark.parametrize("factor", [2, 3, 8])
def test_only_true_repetitions_are_recognized(factor):
    recognized = 0
    for coordinates, rounding in itertools.product(Coordinates.__args__, Rounding.__args__):
        op = Resize("nearest", (None, None, ResizeAxis(scale=factor)), coordinates, rounding)
        if op.repeats((1, 1, 7)):
            recognized += 1
            for size in (1, 2, 7):
                np.testing.assert_array_equal(op.taps((1, 1, size), 2).first, np.arange(size).repeat(factor))
    assert recognized == 8


@pytest.mark.parametrize(
    ("scales", "kernel", "pads", "group"),
    [((2, 2), (3, 3), [1, 1, 1, 1], 1), ((3, 1), (5, 2), [0, 1, 4, 0], 2), ((4, 2), (3, 3), [2, 0, 0, 1], 8)],
)
def test_repetition_becomes_a_transposed_convolution(scales, kernel, pads, group):
    sketch = Sketch()
    large = enlarge(sketch, sketch.input("n", 8, "h", "w"), *scales)
    model = sketch.model(sketch.conv(large, 8, 16, kernel, group, pads=pads))
    assert steps(optimized(model)) == ["Conv"]
    spoiled = sketch.normal(1, 8, 9, 9)
    spoiled[0, 3, 4, 4] = np.nan
    assert_matches_onnxruntime(model, [(1, 8, 3, 5)], [(2, 8, 37, 50)], [spoiled])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_pointwise_convolution_runs_first(mode):
    sketch = Sketch()
    large = enlarge(sketch, sketch.input(1, 8, "h", "w"), 2.5, 2, mode=mode)
    model = sketch.model(sketch.node("Relu", sketch.conv(large, 8, 5)))
    assert steps(optimized(model)) == ["Conv", "Resize", "Map"]
    assert_matches_onnxruntime(model, [(1, 8, 6, 11)])


def decoder():
    sketch = Sketch()
    coarse, middle, skip = (sketch.conv(sketch.input(1, 4, None, None), 4, 12) for _ in range(3))
    joined = sketch.node("Concat", enlarge(sketch, coarse, 4, 4), skip, enlarge(sketch, middle, 2, 2), axis=1)
    return sketch.model(sketch.node("Relu", sketch.conv(joined, 36, 20, (3, 3), pads=[1] * 4)))


def test_convolution_over_a_concatenation_splits():
    transposed = [node for node in optimized(decoder()).nodes if getattr(node.op, "transposed", False)]
    assert [node.inputs[1].shape for node in transposed] == [(24, 20, 4, 4)]
    assert_matches_onnxruntime(decoder(), [(1, 4, 9, 11), (1, 4, 18, 22), (1, 4, 36, 44)])


def test_split_still_refuses_parts_of_different_sizes():
    arrays = [np.zeros((1, 4, size, size), np.float32) for size in (1, 2, 1)]
    with pytest.raises(upfold.Error, match="cannot be joined"):
        upfold.load(decoder())(*arrays)

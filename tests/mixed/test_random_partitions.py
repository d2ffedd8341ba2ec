"""Random graphs of upfold's nodes and others, cut into as many parts as they allow."""

import random
from unittest import mock

import numpy as np
import pytest
from onnx import TensorProto
from onnx_sketch import Sketch, run_onnxruntime

import upfold

pytestmark = pytest.mark.usefixtures("lacking_operators")

CHANNELS = 8


def moves(s, random):
    """Each keeps the shape, so that any two tensors can meet."""
    node = s.node

    def halves(x, _):
        first = node("Split", x, axis=1, num_outputs=2)
        s.nodes[-1].output.append(f"{first}b")
        return node("Concat", f"{first}b", node(random.choice(["Relu", "Sin"]), first), axis=1)

    def pooled(x, y):
        small = node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        return node("Resize", small, "", "", node("Shape", y), mode="nearest")

    return [
        *[lambda x, _: s.conv(x, CHANNELS, CHANNELS, (3, 3), pads=[1] * 4)] * 5,
        lambda x, _: s.conv(x, CHANNELS, CHANNELS, (3, 3), CHANNELS, True, pads=[1] * 4),
        lambda x, _: node(
            random.choice(["Relu", "Tanh", "Identity", "Sin", "Softmax", "LpNormalization"]), x
        ),
        *[lambda x, y: node(random.choice(["Add", "Sub", "Max"]), x, y)] * 3,
        lambda x, y: node("Reshape", node("Flatten", x), node("Shape", y)),
        lambda x, y: node("Add", x, node("ConstantOfShape", node("Shape", y))),
        lambda x, y: node("Mul", x, node("Cos", node("GlobalAveragePool", y))),
        lambda x, y: node("Add", x, node("ReduceMean", node("Sin", y), keepdims=0)),
        lambda x, y: node("Div", x, node("Cast", node("Gather", node("Shape", y), 2), to=TensorProto.FLOAT)),
        lambda x, y: node("Where", node("Less", s.normal(CHANNELS, 1, 1), 0.0), x, y),
        lambda x, _: node("Slice", x, [-1], [-99], [1], [-1]),
        halves,
        pooled,
    ]


@pytest.mark.parametrize("seed", range(60))
def test_parts_give_what_the_whole_gives(seed):
    choices, sketch = random.Random(seed), Sketch(seed=seed)
    tensors = [sketch.input(*choices.choice([("n", CHANNELS, "h", "w"), (2, CHANNELS, 6, 10)]))]
    tensors.append(sketch.conv(sketch.node("Cos", tensors[0]), CHANNELS, CHANNELS))
    for move in choices.choices(moves(sketch, choices), k=14):
        tensors.append(move(choices.choice(tensors[-2:]), choices.choice(tensors)))
    source = sketch.model(*sorted({tensors[-1], tensors[1], *choices.sample(tensors[1:], 2)}))
    x = sketch.normal(2, CHANNELS, 6, 10)
    with (
        mock.patch("upfold.frontends.onnx.mixed.partition.seconds_saved", return_value=1e3),
        mock.patch("upfold.runtime.handover.program.MixedProgram.whole_part", None),
    ):
        results = upfold.load(source).run({"x0": x})
    for got, expected in zip(results.values(), run_onnxruntime(source, x), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max(), strict=True)

"""Models with convolutions that are worth taking, among nodes that upfold lacks."""

import numpy as np
from onnx import TensorProto, helper
from onnx_sketch import Sketch

WIDTH = 96


def block(sketch, x):
    x = sketch.node("Relu", sketch.conv(x, WIDTH, WIDTH, (3, 3), pads=[1] * 4))
    return sketch.conv(x, WIDTH, WIDTH, (3, 3), pads=[1] * 4)


def sandwich():
    """Two regions around a normalization, and a connection past both."""
    sketch = Sketch()
    x = sketch.input("n", WIDTH, "h", "w")
    first = block(sketch, sketch.node("Sin", x))
    second = block(sketch, sketch.node("LpNormalization", first, axis=1))
    return sketch.model(sketch.node("Cos", sketch.node("Add", second, x)), first)


def branching():
    """An If whose branches read a region's result without naming it as an input."""
    sketch = Sketch()
    x, flag = sketch.input(1, WIDTH, "h", "w"), sketch.input(kind=TensorProto.BOOL)
    inner = block(sketch, x)

    def branch(op_type):
        result = helper.make_tensor_value_info(op_type, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op_type, [inner], [op_type])], op_type, [], [result])

    return sketch.model(
        block(sketch, sketch.node("If", flag, then_branch=branch("Sin"), else_branch=branch("Neg")))
    )


def picture(height=40, width=48, batch=1):
    return np.random.default_rng(height).standard_normal((batch, WIDTH, height, width), np.float32)

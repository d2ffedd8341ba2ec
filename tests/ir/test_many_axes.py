"""Tensors with more axes than kernels take, on each back end, against the graph's own meaning."""

import operator
import random

import numpy as np
import pytest
from graphs import built, normal, program

from upfold.ir.composites import products, statistics
from upfold.ir.interpreter import interpret
from upfold.ir.ops.depth_to_space import DepthToSpace
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.view import Transpose
from upfold.ir.passes import optimize
from upfold.ir.values import constant
from upfold.support.errors import Unsupported

pytestmark = pytest.mark.also_on_opencl(every=4)

SHAPE = (2, 3, 2, 3, 1, 2, 4, 3)
ALTERNATE = (2, 1, 2, 1, 1, 2, 1, 3)
CASES = {
    "identity": lambda b, x, y: x,
    "constant": lambda b, x, y: constant(normal(*SHAPE)),
    "twice": lambda b, x, y: [b.map(operator.neg, x)] * 2,
    "map": lambda b, x, y: b.map(operator.sub, x, y),
    "broadcast": lambda b, x, y: b.broadcast(y, x.shape),
    "slice": lambda b, x, y: b.slice(b.slice(x, 6, 3, 2, -2), 1, 1, 2),
    "concat": lambda b, x, y: b.concat([x, b.map(operator.mul, x, y)], 4),
    "pad": lambda b, x, y: b.add(Pad(((1, 0), (0, 0)) * 4, value=2.0), x),
    "reflect": lambda b, x, y: b.add(Pad(((0, 0),) * 6 + ((1, 2), (0, 1)), "reflect"), x),
    "mean": lambda b, x, y: statistics.reduce(b, "mean", x, [0, 2, 5, 7]),
    "max": lambda b, x, y: statistics.reduce(b, "max", x, [3, 4, 5]),
    "dot": lambda b, x, y: products.matmul(b, x, products.transpose_matrices(b, y)),
    "linear": lambda b, x, y: products.matmul(b, x, constant(normal(3, 5))),
}


def assert_right(graph, *arrays):
    for got, wanted in zip(program(graph).run(arrays), interpret(graph, arrays), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("free", [False, True])
def test_each_operator(name, free):
    shapes = [(None, *shape[1:]) if free else shape for shape in (SHAPE, ALTERNATE)]
    assert_right(built(CASES[name], *shapes), normal(*SHAPE), normal(*ALTERNATE))


@pytest.mark.parametrize("seed", range(6))
def test_any_order(seed):
    order = random.Random(seed).sample(range(len(SHAPE)), len(SHAPE))
    assert_right(built(lambda b, x: b.transpose(x, order), [None] * len(SHAPE)), normal(*SHAPE))


def test_cutting_into_windows_takes_one_transpose():
    def windows(b, x):
        n, height, width, _ = x.shape
        split = b.reshape(x, (n, height // 4, 4, width // 4, 4, 8))
        return b.reshape(b.transpose(split, (0, 1, 3, 2, 4, 5)), (n * (height // 4) * (width // 4), 16, 8))

    graph = built(windows, (None, None, None, 8))
    assert sum(isinstance(node.op, Transpose) for node in optimize(graph).nodes) == 1
    assert_right(graph, normal(2, 8, 12, 8))


def test_there_are_at_most_three_spatial_axes():
    with pytest.raises(Unsupported, match="more than 5 axes"):
        built(lambda b, x: b.add(DepthToSpace(1), x), (1, 2, 3, 3, 3, 3))

"""The float32 promise where it is hardest to keep."""

import numpy as np
import pytest

import upfold
from upfold import reference
from upfold.backends.cpu import Program
from upfold.graph.graph import Graph, Node
from upfold.ops.convolution import Convolution
from upfold.ops.window import Window


def relative_error(y, exact):
    return np.linalg.norm(y - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("activation", [None, "relu", "relu6", "tanh", "sigmoid"])
@pytest.mark.parametrize("channels", [64, 512])
def test_large_sums_under_an_activation(channels, activation):
    random = np.random.default_rng(0)
    x = random.standard_normal((1, channels, 36, 36), np.float32)
    weight = random.standard_normal((32, channels, 3, 3), np.float32)
    layer = upfold.Conv(weight, padding=1, activation=activation)
    assert relative_error(layer(x), reference.conv(x, weight, padding=1, activation=activation)) <= 1e-5


@pytest.mark.parametrize("method", ["auto", "direct"])
def test_very_long_sums(method):
    random = np.random.default_rng(0)
    x = random.standard_normal((1, 1024, 33, 34), np.float32)
    weight = random.standard_normal((16, 1024, 31, 31), np.float32)
    assert relative_error(upfold.conv(x, weight, method=method), reference.conv(x, weight)) <= 1e-5


def test_direct_method_uses_no_transform():
    weight = np.ones((64, 64, 6, 6), np.float32)
    shape = (1, 64, 120, 120)
    assert "winograd" in upfold.ConvTranspose(weight, stride=2).explain(shape)
    assert "F(" not in upfold.ConvTranspose(weight, stride=2, method="direct").explain(shape)


def test_padding_around_a_single_column():
    x = np.arange(1, 7, dtype=np.float32).reshape(1, 2, 3, 1)
    y = upfold.conv(x, np.ones((2, 2, 1, 1), np.float32), padding=[0, 10])
    np.testing.assert_array_equal(y[0, 0], np.pad([[5], [7], [9]], [(0, 0), (10, 10)]))


def test_one_operator_serves_inputs_of_two_types():
    op = Convolution(np.full((4, 4, 1), 0.5, np.float32), None, (Window(1),))
    graph = Graph(
        ("a", "b"), ("y", "z"), (Node(op, ("a",), "y"), Node(op, ("b",), "z")), dtypes={"a": "float16"}
    )
    y, z = Program(graph).run((np.ones((1, 4, 9), np.float16), np.full((1, 4, 9), 3, np.float32)))
    assert (y == 2).all() and (z == 6).all()

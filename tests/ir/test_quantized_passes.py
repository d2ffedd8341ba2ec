"""Rewrites of 8-bit graphs: those that happen, those that must not, and that no result changes."""

import operator

import numpy as np
import pytest

from upfold.backends.cpu import Program
from upfold.ir import quantized
from upfold.ir.builder import Builder
from upfold.ir.encoding import Encoding, Quantized
from upfold.ir.ops.conv import Conv
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.reduce import Reduce
from upfold.ir.ops.resize import Resize
from upfold.ir.ops.window import Window
from upfold.ir.passes import optimize
from upfold.ir.passes.attach_epilogues import attach_epilogues
from upfold.ir.passes.split_by_axis import split_by_axis

CONV, EACH = "Conv", "Map"
SHAPE = (1, 8, 6, 10)
ZERO = 101
TO = Encoding("uint8", 0.047, 130)
BORDER = ((0, 0), (0, 0), (1, 2), (0, 1))


@pytest.fixture
def b():
    return Builder()


@pytest.fixture
def x(b):
    return Quantized(b.input("x", "uint8", SHAPE), Encoding("uint8", 0.03, ZERO))


def with_epilogues(graph):
    return attach_epilogues((Conv,), operator.eq)(graph)


def conv(b, x, kernel=1):
    rng = np.random.default_rng(len(b.graph([x.value]).nodes))
    weight = rng.integers(-128, 128, (8, 8, kernel, kernel), np.int8)
    op = quantized.integer_convolution(weight, 0, None, (Window(kernel),) * 2)
    return quantized.convolve(b, x, op, rng.uniform(2e-3, 4e-3, 8) / kernel, TO)


def check(b, y, expected_steps):
    plain = b.graph([y.value])
    graph = optimize(plain)
    assert [type(node.op).__name__ for node in graph.nodes] == expected_steps
    x = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
    (got,), (expected,) = (Program(g).run((x,)) for g in (graph, plain))
    assert got.dtype == y.encoding.dtype
    assert len(np.unique(got)) > 4
    np.testing.assert_array_equal(got, expected, strict=True)
    return graph


def test_a_residual_add_is_part_of_the_store(b, x):
    graph = check(b, quantized.add(b, conv(b, x), x, TO, (0, 6)), [CONV, EACH])
    assert len(with_epilogues(graph).nodes) == 1


def test_a_sum_of_two_convolutions_stores_no_int32(b, x):
    graph = check(b, quantized.add(b, conv(b, x), conv(b, x), TO), [CONV, EACH] * 2)
    nodes = with_epilogues(graph).nodes
    assert [node.output.dtype for node in nodes] == ["uint8", "uint8"]


@pytest.mark.parametrize(("value", "folds"), [(ZERO, True), (0, False)])
def test_only_padding_with_the_zero_point_folds(b, x, value, folds):
    padded = Quantized(b.add(Pad(BORDER, value=value), x.value), x.encoding)
    check(b, conv(b, padded, 3), ["Pad"] * (not folds) + [CONV, EACH])


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_resize_stays_before_an_integer_convolution(b, x, kernel):
    large = quantized.move(b, Resize.like_torch(2, "nearest", (2, 2), None, False), [x], x.encoding)
    check(b, conv(b, large, kernel), ["Resize", CONV, EACH])


def test_a_change_of_type_is_not_taken_for_a_shift(b, x):
    signed = quantized.requantize(b, x, Encoding("int8", 0.03, 101 - 128))
    check(b, conv(b, signed), [EACH, CONV, EACH])


def test_a_mean_stays_after_integer_convolutions(b, x):
    y = quantized.blend(b, Reduce("mean", (2, 3)), conv(b, conv(b, x)), TO)
    check(b, y, [CONV, EACH, CONV, EACH, "Reduce", EACH])


def test_roundings_survive_fusion(b, x):
    coarse = quantized.requantize(b, x, Encoding("int8", 0.4, 3))
    check(b, quantized.quantize(b, quantized.dequantize(b, coarse), TO), [EACH])


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(Reduce("max", (2, 3)), "uint8"), (Pad(BORDER, "edge"), "uint8"), (Reduce("mean", (2, 3)), "float32")],
)
def test_the_parts_of_a_split_operator_have_its_type(b, x, op, dtype):
    graph = split_by_axis(b.graph([b.add(op, x.value, dtype=dtype)]))
    assert [node.output.dtype for node in graph.nodes] == [dtype, dtype]

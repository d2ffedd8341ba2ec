"""Rewrites of 8-bit graphs: those that happen, those that must not, and that no result changes."""

import numpy as np
import pytest

from upfold.backends.cpu import Program
from upfold.ir import quantized
from upfold.ir.draft import Draft
from upfold.ir.encoding import Encoding, Quantized
from upfold.ir.names import FreshNames
from upfold.ir.ops.movement import Pad
from upfold.ir.ops.pooling import Reduce
from upfold.ir.ops.resize import Resize
from upfold.ir.ops.window import Window
from upfold.ir.passes import optimize
from upfold.ir.passes.attach_epilogues import attach_epilogues
from upfold.ir.passes.split_by_axis import split_by_axis

CONV, EACH = "Convolution", "Elementwise"
SHAPE = (1, 8, 6, 10)
X = Quantized("x", Encoding("uint8", 0.03, 101))
TO = Encoding("uint8", 0.047, 130)
BORDER = ((0, 0), (0, 0), (1, 2), (0, 1))


@pytest.fixture
def draft():
    draft = Draft(FreshNames(["x"]))
    draft.dtypes["x"] = "uint8"
    return draft


def conv(draft, x, kernel=1):
    rng = np.random.default_rng(len(draft.nodes))
    weight = rng.integers(-128, 128, (8, 8, kernel, kernel), np.int8)
    op = quantized.integer_convolution(weight, 0, None, (Window(kernel),) * 2)
    return quantized.convolve(draft, x, op, rng.uniform(2e-3, 4e-3, 8) / kernel, TO)


def check(draft, y, expected_steps):
    plain = draft.graph(["x"], [y.name])
    graph = optimize(plain)
    assert [type(node.op).__name__ for node in graph.nodes] == expected_steps
    x = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
    (got,), (expected,) = (Program(g).run((x,)) for g in (graph, plain))
    assert got.dtype == y.encoding.dtype
    assert len(np.unique(got)) > 4
    np.testing.assert_array_equal(got, expected, strict=True)
    return graph


def test_a_residual_add_is_part_of_the_store(draft):
    graph = check(draft, quantized.add(draft, conv(draft, X), X, TO, (0, 6)), [CONV, EACH])
    assert len(attach_epilogues(graph, graph.infer_shapes([SHAPE])).nodes) == 1


def test_a_sum_of_two_convolutions_stores_no_int32(draft):
    graph = check(draft, quantized.add(draft, conv(draft, X), conv(draft, X), TO), [CONV, EACH] * 2)
    nodes = attach_epilogues(graph, graph.infer_shapes([SHAPE])).nodes
    assert [graph.dtype(node.output) for node in nodes] == ["uint8", "uint8"]


@pytest.mark.parametrize(("value", "folds"), [(X.encoding.zero, True), (0, False)])
def test_only_padding_with_the_zero_point_folds(draft, value, folds):
    padded = Quantized(draft.append(Pad(BORDER, value=value), ["x"], "uint8"), X.encoding)
    check(draft, conv(draft, padded, 3), ["Pad"] * (not folds) + [CONV, EACH])


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_resize_stays_before_an_integer_convolution(draft, kernel):
    large = quantized.move(draft, Resize.like_torch(2, "nearest", (2, 2), None, False), [X], X.encoding)
    check(draft, conv(draft, large, kernel), ["Resize", CONV, EACH])


def test_a_change_of_type_is_not_taken_for_a_shift(draft):
    signed = quantized.requantize(draft, X, Encoding("int8", 0.03, 101 - 128))
    check(draft, conv(draft, signed), [EACH, CONV, EACH])


def test_a_mean_stays_after_integer_convolutions(draft):
    y = quantized.blend(draft, Reduce("mean", (2, 3)), conv(draft, conv(draft, X)), TO)
    check(draft, y, [CONV, EACH, CONV, EACH, "Reduce", EACH])


def test_roundings_survive_fusion(draft):
    coarse = quantized.requantize(draft, X, Encoding("int8", 0.4, 3))
    check(draft, quantized.quantize(draft, quantized.dequantize(draft, coarse), TO), [EACH])


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(Reduce("max", (2, 3)), "uint8"), (Pad(BORDER, "edge"), "uint8"), (Reduce("mean", (2, 3)), "float32")],
)
def test_the_parts_of_a_split_operator_have_its_type(draft, op, dtype):
    graph = split_by_axis(draft.graph(["x"], [draft.append(op, ["x"], dtype)]))
    assert [graph.dtype(node.output) for node in graph.nodes] == [dtype, dtype]

"""Each rewrite: that it happens, that it stays away where it would be wrong, and that values are kept."""

import operator

import numpy as np
import pytest
from onnx_sketch import Sketch, assert_matches_onnxruntime, optimized, steps

from upfold.ir.expr.core import Apply, nodes
from upfold.ir.ops.conv import Conv
from upfold.ir.passes.attach_epilogues import attach_epilogues
from upfold.ir.passes.fuse_maps import MAX_INPUTS, MAX_PRIMITIVES

SHAPE = (2, 4, 7, 9)
CONV, EACH = "Conv", "Map"
KINDS = [{}, {"group": 2}, {"group": 4}, {"transposed": True}, {"transposed": True, "group": 2}]


@pytest.fixture
def s():
    return Sketch()


@pytest.fixture
def x(s):
    return s.input("n", 4, "h", "w")


def check(s, outputs, expected_steps, *inputs):
    model = s.model(*outputs)
    graph = optimized(model)
    assert steps(graph) == expected_steps
    assert_matches_onnxruntime(model, inputs or [SHAPE])
    return graph


def primitives(expr):
    return [node.primitive for node in nodes(expr) if isinstance(node, Apply) and node.primitive != "settled"]


def with_epilogues(graph):
    return attach_epilogues((Conv,), operator.eq)(graph)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_scales_fold_into_the_convolution_before(s, x, kind):
    y = s.batch_norm(s.conv(x, 4, 8, (3, 2), pads=[1, 0, 1, 1], strides=[2, 1], **kind), 8)
    y = s.node("Sub", s.normal(8, 1, 1), s.node("Div", s.node("Mul", y, 3.0), 4.0))
    graph = check(s, [y], [CONV])
    assert len(graph.nodes[0].labels) == 5


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_scales_fold_into_the_convolution_after(s, x, kind):
    y = s.node("Mul", s.node("Relu", s.conv(x, 4, 8)), s.normal(8, 1, 1))
    graph = check(s, [s.conv(y, 8, 4, (3, 3), pads=[1] * 4, **kind)], [CONV, EACH, CONV])
    assert primitives(graph.nodes[1].op.expr) == ["where_less"]


def test_only_the_scale_after_a_shift_folds_forward(s, x):
    y = s.node("Mul", s.node("Sub", s.node("Relu", s.conv(x, 4, 8)), 0.5), s.normal(8, 1, 1))
    graph = check(s, [s.conv(y, 8, 4, (3, 3))], [CONV, EACH, CONV])
    assert primitives(graph.nodes[1].op.expr) == ["where_less", "sub"]


def test_a_pruned_channel_folds(s, x):
    check(s, [s.node("Mul", s.conv(x, 4, 2), [[[0.0]], [[2.0]]])], [CONV])


def test_a_result_with_another_reader_is_not_scaled(s, x):
    y = s.conv(x, 4, 8)
    check(s, [y, s.node("Mul", y, 2.0)], [CONV, EACH])


def test_a_constant_that_broadcasts_does_not_fold(s, x):
    widened = s.node("Mul", s.conv(x, 4, 1), s.normal(8, 1, 1))
    by_column = s.node("Mul", s.conv(widened, 8, 9), s.normal(9))
    check(s, [by_column], [CONV, EACH, CONV, EACH])


@pytest.mark.parametrize(
    ("weight", "factor", "data"),
    [(1e30, 1e9, 1e-30), (1e-30, 1e-12, 1e30), (1.0, np.inf, 1.0), (1.0, np.nan, 1.0)],
)
def test_no_fold_leaves_the_range_of_float32(s, x, weight, factor, data):
    y = s.node("Mul", s.node("Conv", x, s.normal(4, 4, 1, 1) * weight), factor)
    check(s, [y], [CONV, EACH], s.normal(*SHAPE) * np.float32(data))


def test_an_overflow_between_two_scales_is_kept(s, x):
    y = s.node("Mul", s.node("Mul", x, 1e30), 1e-30)
    check(s, [y], [EACH], s.normal(*SHAPE) * np.float32(1e9))


def test_scales_away_from_convolutions_stay_as_written(s, x):
    y = s.node("MaxPool", s.conv(x, 4, 8), kernel_shape=[2, 2])
    y = s.node("Div", s.batch_norm(y, 8), s.rng.uniform(1, 2, (8, 1, 1)))
    graph = check(s, [y], [CONV, "Pool", EACH])
    assert primitives(graph.nodes[2].op.expr) == ["sub", "mul", "add", "div"]


@pytest.mark.parametrize(
    ("pads", "value", "mode", "folds"),
    [
        ([0, 0, 1, 0, 0, 0, 2, 3], 0.0, "constant", True),
        ([0, 0, 1, 0, 0, 0, 2, 3], 1.0, "constant", False),
        ([0, 0, 1, 0, 0, 0, 2, 3], 0.0, "reflect", False),
        ([0, 0, -1, 0, 0, 0, 2, 3], 0.0, "constant", False),
        ([1, 0, 1, 0, 0, 0, 2, 3], 0.0, "constant", False),
    ],
)
def test_zero_padding_folds(s, x, pads, value, mode, folds):
    y = s.conv(s.node("Pad", x, pads, value, mode=mode), 4, 8, (3, 3), pads=[0, 1, 1, 0], strides=[2, 2])
    check(s, [y], [CONV] if folds else ["Pad", *["Slice"] * (min(pads) < 0), CONV])


def test_a_crop_folds_into_a_transposed_convolution(s, x):
    y = s.conv(x, 4, 8, (4, 4), transposed=True, strides=[2, 2], pads=[1, 0, 0, 0], output_padding=[1, 0])
    check(s, [s.node("Pad", y, [0, 0, -1, -2, 0, 0, -3, 0])], [CONV])


@pytest.mark.parametrize(("middle", "expected"), [(8, [CONV]), (2, [CONV, CONV])])
def test_pointwise_convolutions_merge_when_that_is_cheaper(s, x, middle, expected):
    check(s, [s.conv(s.conv(x, 4, middle), middle, 6)], expected)


def test_a_gate_is_applied_in_the_store_of_the_convolution_that_it_gates(s, x):
    y = s.conv(x, 4, 16)
    gate = s.node("Relu", s.conv(s.node("GlobalAveragePool", y), 16, 4))
    gate = s.node("HardSigmoid", s.conv(gate, 4, 16))
    graph = check(
        s, [s.node("Add", y, s.node("Mul", y, gate))], [CONV, "Reduce", CONV, EACH, CONV, EACH, EACH]
    )
    attached = with_epilogues(graph)
    assert steps(attached) == ["Reduce", CONV, CONV, CONV]
    assert (attached.nodes[-1].inputs[0], *attached.nodes[-1].epilogue.operands) == (
        *graph.inputs,
        attached.nodes[-2].output,
    )
    assert primitives(attached.nodes[-1].epilogue.expr) == ["mul", "add"]


@pytest.mark.parametrize(
    ("pool", "attributes"), [("GlobalMaxPool", {}), ("GlobalAveragePool", {"pads": [1] * 4})], ids=str
)
def test_other_reductions_stay_after_the_convolution(s, x, pool, attributes):
    y = s.conv(x, 4, 8, **attributes)
    check(s, [y, s.conv(s.node(pool, y), 8, 2)], [CONV, "Reduce", CONV])


def test_a_mean_that_is_no_gate_stays_after_the_convolution(s, x):
    y = s.conv(x, 4, 8)
    check(s, [s.node("Sub", y, s.node("GlobalAveragePool", y))], [CONV, "Reduce", EACH])


def test_diamonds_fuse(s, x):
    y = s.node("Div", s.node("Mul", x, s.node("Clip", s.node("Add", x, 3.0), 0.0, 6.0)), 6.0)
    y = s.node("Mul", s.node("Mul", y, s.node("Add", s.node("Erf", s.node("Div", y, 2**0.5)), 1.0)), 0.5)
    graph = check(s, [y], [EACH])
    assert graph.nodes[0].inputs == graph.inputs
    assert primitives(graph.nodes[0].op.expr).count("div") == 3  # the file's two, and erf's own


def test_a_tensor_read_elsewhere_is_not_computed_twice(s, x):
    y = s.node("Tanh", x)
    check(s, [s.node("Neg", y), s.node("Abs", y)], [EACH] * 3)


def test_fusion_is_bounded(s):
    y = s.node("Sum", *[s.input(3, 5) for _ in range(14)])
    for _ in range(12):
        y = s.node("Tanh", y)
    graph = optimized(s.model(y))
    assert len(graph.nodes) < 8
    assert max(len(node.inputs) for node in graph.nodes) == MAX_INPUTS
    assert max(len(primitives(node.op.expr)) for node in graph.nodes) <= MAX_PRIMITIVES
    assert_matches_onnxruntime(s.model(y), [(3, 5)] * 14)


def test_an_epilogue_may_read_the_convolution_s_input(s, x):
    y = s.node("Sub", x, s.conv(x, 4, 4))
    graph = with_epilogues(check(s, [y], [CONV, EACH]))
    (node,) = graph.nodes
    assert node.inputs[:1] == node.epilogue.operands == graph.inputs
    assert node.outputs == graph.outputs
    assert [argument.index for argument in node.epilogue.expr.arguments] == [1, 0]


def test_a_convolution_that_is_broadcast_gets_no_epilogue(s, x):
    graph = check(s, [s.node("Mul", x, s.conv(x, 4, 1))], [CONV, EACH])
    assert steps(with_epilogues(graph)) == [CONV, EACH]

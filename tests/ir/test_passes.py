"""What the passes make of small graphs, as printed, and what the verifier refuses."""

import operator
from dataclasses import replace
from textwrap import dedent

import numpy as np
import pytest
from graphs import built, conv, normal, program

from upfold.ir.composites import norms, products, shaping, statistics
from upfold.ir.expr import functions
from upfold.ir.interpreter import interpret
from upfold.ir.ops.conv import Conv
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.resize import Resize, ResizeAxis
from upfold.ir.passes import optimize
from upfold.ir.passes.attach_epilogues import attach_epilogues
from upfold.ir.passes.cancel_transposes import cancel_transposes
from upfold.ir.passes.fuse_maps import fuse_maps
from upfold.ir.printer import graph_lines
from upfold.ir.values import Value, constant
from upfold.ir.verifier import InvalidGraph, verify


def check(rewrite, graph, shape, printed):
    rewritten, x = rewrite(graph), normal(*shape)
    assert graph_lines(rewritten) == dedent(printed).strip().splitlines()
    np.testing.assert_allclose(interpret(rewritten, [x]), interpret(graph, [x]), atol=1e-5)


def test_transposes_remain_only_at_the_ends_of_a_channels_last_network():
    def network(b, x):
        y = b.add(Pad(((0, 0), (1, 0), (0, 0))), x)
        for _ in range(2):
            y = b.map(functions.absolute, b.to_channels_last(conv(b, b.to_channels_first(y), 9)))
        return statistics.reduce(b, "max", y, [1])

    printed = """
        graph(x: float32[1, T, 4])
          %0: float32[1, 4, T] = Transpose(x, order=[0, 2, 1])
          %1: float32[1, 4, T+1] = Pad(%0, pads=[[0, 0], [0, 0], [1, 0]])
          %2: float32[1, 9, T+1] = Conv(%1, constant float32[9, 4, 1], constant float32[9], windows=[Window(kernel=1)])
          %3: float32[1, 9, T+1] = Map(%2, expr=abs($0))
          %4: float32[1, 9, T+1] = Conv(%3, constant float32[9, 9, 1], constant float32[9], windows=[Window(kernel=1)])
          %5: float32[1, 9, T+1] = Map(%4, expr=abs($0))
          %6: float32[1, 9, 1] = Reduce(%5, statistic=max, axes=[2])
          %7: float32[1, 1, 9] = Transpose(%6, order=[0, 2, 1])
          return %7
    """  # noqa: E501
    check(cancel_transposes, built(network, [1, "T", 4]), (1, 5, 4), printed)


def test_a_linear_layer_takes_its_bias_and_a_residual_into_one_node():
    def network(b, x):
        y = b.map(operator.add, products.matmul(b, x, constant(normal(9, 9))), constant(normal(9)))
        return b.map(operator.add, y, x)

    printed = """
        graph(x: float32[N, T, 9])
          %0: float32[N, 9, T] = Transpose(x, order=[0, 2, 1])
          %1: float32[N, 9, T] = Conv(%0, constant float32[9, 9, 1], constant float32[9], windows=[Window(kernel=1, may_be_empty=True)]) then (%0, ($0 + $1))
          %2: float32[N, T, 9] = Transpose(%1, order=[0, 2, 1])
          return %2
    """  # noqa: E501
    attach = attach_epilogues((Conv,), operator.eq)
    check(lambda graph: attach(optimize(graph)), built(network, ["N", "T", 9]), (2, 5, 9), printed)


def test_a_resize_to_twice_a_free_size_folds_into_the_convolution():
    def network(b, x):
        op = Resize("nearest", (None, None, ResizeAxis(size=2 * x.shape[2])), "asymmetric", "floor")
        return conv(b, b.add(op, x), 9, 3, padding=(1, 1))

    printed = """
        graph(x: float32[1, 4, T])
          %0: float32[1, 9, 2*T] = Conv(x, constant float32[4, 9, 4], constant float32[9], windows=[TransposedWindow(kernel=4, stride=2, padding=[1, 1])])
          return %0
    """  # noqa: E501
    check(optimize, built(network, [1, 4, "T"]), (1, 4, 6), printed)


def test_maps_fuse_and_absorb_a_broadcast():
    def network(b, x):
        rows = b.broadcast(constant(np.float32([[1], [2]])), x.shape)
        return b.map(lambda y: y * y, b.map(operator.sub, x, rows))

    printed = """
        graph(x: float32[2, W])
          %0: float32[2, W] = Map(x, float32[2, 1]{1.0, 2.0}, expr=t0 = ($0 - $1); (t0 * t0))
          return %0
    """
    check(fuse_maps, built(network, [2, "W"]), (2, 5), printed)


def test_attention_copies_nothing():
    def network(b, x):
        batch, length, width = x.shape
        heads = b.reshape(
            products.matmul(b, x, constant(normal(width, 3 * width))), (batch, length, 3, 2, 16)
        )
        parts = b.transpose(heads, (2, 0, 3, 1, 4))
        q, k, v = (shaping.squeeze(b, b.slice(parts, 0, i, 1), [0]) for i in range(3))
        shares = norms.softmax(b, products.matmul(b, q, b.transpose(k, (0, 1, 3, 2))), [3])
        merged = b.reshape(b.transpose(products.matmul(b, shares, v), (0, 2, 1, 3)), x.shape)
        return products.matmul(b, merged, constant(normal(width, width)))

    steps = program(built(network, ["N", "T", 32])).explain([(2, 50, 32)])
    assert not [method for step in steps for method in step.methods if "copy" in method or "to N" in method]


def two_maps():
    return built(lambda b, x: b.map(functions.relu, b.map(functions.exp, x)), [3])


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda first, second: (second, first), "reads an undefined value"),
        (lambda first, second: (first, first, second), "defines a value again"),
        (lambda first, second: (first,), "an output is undefined"),
        (
            lambda first, second: (replace(first, outputs=(Value("float32", (4,)),)), second),
            r"makes float32 \(3,\)",
        ),
    ],
)
def test_the_verifier_refuses(damage, complaint):
    graph = two_maps()
    with pytest.raises(InvalidGraph, match=complaint):
        verify(replace(graph, nodes=damage(*graph.nodes)))


def test_a_pass_is_not_given_what_it_does_not_expect():
    graph = two_maps()
    with pytest.raises(InvalidGraph, match="fuse_maps needs that the graph has_no_dead_nodes"):
        fuse_maps(replace(graph, outputs=graph.nodes[0].outputs))

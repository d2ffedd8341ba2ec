"""Chains of reshapes and transposes: their values, and how many copies they take."""

import random
from math import prod

import numpy as np
import pytest
from graphs import built, conv, normal, program

from upfold.ir.composites import norms
from upfold.ir.expr import functions
from upfold.ir.interpreter import interpret
from upfold.ir.ops.concat import Concat
from upfold.ir.ops.conv import Conv, Filter
from upfold.ir.ops.resize import Resize
from upfold.ir.ops.view import Reshape
from upfold.ir.ops.window import Window
from upfold.ir.passes import optimize

pytestmark = pytest.mark.also_on_opencl(every=8)


def check(graph, *arrays):
    compiled = program(graph)
    for got, wanted in zip(compiled.run(arrays), interpret(graph, arrays), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())
    return [method for step in compiled.explain([x.shape for x in arrays]) for method in step.methods]


def regrouped(draw, size):
    factors = [p for p in (2, 3, 17) for power in range(1, 12) if size % p**power == 0]
    shape = [1] * draw.randint(1, 6)
    for factor in factors:
        shape[draw.randrange(len(shape))] *= factor
    return shape


@pytest.mark.parametrize("seed", range(48))
def test_random_chains(seed):
    draw = random.Random(seed)
    shape = (draw.choice([1, 2]), draw.choice([3, 4, 34]), draw.choice([4, 6]), draw.choice([6, 16, 36]))

    def network(b, x):
        x, seen = conv(b, x, shape[1]) if seed % 2 else x, []
        for _ in range(draw.randint(1, 4)):
            x = b.reshape(x, regrouped(draw, prod(shape)))
            seen.append(x := b.transpose(x, draw.sample(range(x.rank), x.rank)))
        x = b.reshape(x, draw.sample(shape, 4))
        ends = [x, b.map(functions.relu, x), conv(b, x, 5), b.concat([x, x], 1), b.slice(x, 3, 0, 1)]
        return [
            *draw.sample(ends, draw.randint(1, 2)),
            *[b.reshape(seen[0], [prod(shape)])] * (seed % 3 == 0),
        ]

    check(built(network, shape), normal(*shape))


@pytest.mark.parametrize("batch", [1, 3, None])
def test_unfolding_patches_needs_no_change_of_layout(batch, default_device):
    def network(b, x):
        n, x = x.shape[0], conv(b, x, 16, 3, padding=(1, 1))
        x = b.transpose(b.reshape(x, (n * 16 * 4, 2, 5, 2)), (0, 2, 1, 3))
        x = b.transpose(b.reshape(x, (n, 16, 20, 4)), (0, 3, 2, 1))
        return conv(b, b.to_channels_first(b.reshape(x, (n * 4, 20, 16))), 8)

    methods = check(built(network, (batch, 3, 8, 10)), normal(batch or 2, 3, 8, 10))
    assert sum(method.startswith(("to N", "strided")) for method in methods) <= 2  # at the two ends


@pytest.mark.parametrize("sides", [(6, 7), (None, None)])
def test_tokens_of_a_picture_stay_a_picture(sides):
    def network(b, x):
        x = conv(b, x, 8, 3, padding=(1, 1))
        tokens = b.to_channels_last(b.reshape(x, (2, 8, x.shape[2] * x.shape[3])))
        tokens = b.to_channels_first(norms.layer_norm(b, tokens, [2], 1.5, 0.5, 1e-5))
        wide = b.reshape(b.to_channels_last(conv(b, tokens, 16)), (2, *x.shape[2:], 16))
        wide = conv(b, b.to_channels_first(wide), 16, 3, padding=(1, 1))
        narrow = conv(b, b.map(functions.gelu, b.reshape(wide, (2, 16, tokens.shape[2]))), 8)
        return b.reshape(b.map(lambda x, y: x + y, narrow, tokens), x.shape)

    graph = built(network, (2, 3, *sides))
    assert not any(isinstance(node.op, Reshape) for node in optimize(graph).nodes)
    check(graph, normal(2, 3, 6, 7))


@pytest.mark.parametrize("side", [12, None])
def test_scales_are_joined_after_their_products(side):
    def network(b, x):
        grow = Resize.like_torch(2, "linear", None, x.shape[2:], False)
        parts = [conv(b, conv(b, x, 8, 3, stride=s, padding=(1, 1)), 64) for s in (4, 1, 2)]
        joined = b.concat([b.add(grow, parts[0]), parts[1], b.add(grow, parts[2])], 1)
        return b.conv(joined, Filter.of(Conv((Window(1),) * 2), normal(32, 192, 1, 1), normal(32)))

    graph = built(network, (1, 3, side, side))
    assert max(node.output.shape[1] for node in optimize(graph).nodes) == 32
    check(graph, normal(1, 3, 12, 12))


def test_a_dense_block_copies_nothing():
    def network(b, x):
        parts = [conv(b, x, 16)]
        for _ in range(4):
            parts.append(conv(b, b.map(functions.relu, b.concat(parts, 1)), 16, 3, padding=(1, 1)))
        return conv(b, b.concat(parts, 1), 4)

    assert "copy" not in check(built(network, (1, 16, None, None)), normal(1, 16, 9, 11))


def test_a_narrow_concatenation_does_not_round_a_longer_one():
    def network(b, x):
        return [b.add(Concat(0), x, x, dtype="float16"), b.concat([x, x, x], 0)]

    x = normal(50)
    np.testing.assert_array_equal(program(built(network, x.shape)).run((x,))[1], np.tile(x, 3))

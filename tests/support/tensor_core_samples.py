"""Checks of the kernels that need NVIDIA's instructions. Each takes the class of a driver's programs."""

from functools import partial

import numpy as np
from graphs import built, conv, normal

from upfold.backends.gpu.lowering.convolution import candidates
from upfold.ir.composites import norms, products, statistics
from upfold.ir.composites.recurrent import Layer, gru, lstm
from upfold.ir.interpreter import interpret
from upfold.ir.ops.pad import Pad
from upfold.ir.passes import optimize
from upfold.support.types import Numerics

# Of a few layers in a row.
TOLERANCES = {"float32": 1e-5, "tfloat32": 1e-3, "float16": 2e-3, "bfloat16": 1e-2}


def check(program_class, function, shapes, precision, expected, free=False, choose=None):
    """`expected` is a part of some step's description."""
    graph = built(function, *([None] * len(shape) if free else shape for shape in shapes))
    arrays = [np.random.default_rng(i).standard_normal(shape, np.float32) for i, shape in enumerate(shapes)]
    program = program_class(optimize(graph), Numerics(precision=precision), choose=choose)
    steps = [method for report in program.explain(shapes) for method in report.methods]
    assert any(expected in step for step in steps), steps
    for got, wanted in zip(program.run(tuple(arrays)), interpret(graph, arrays), strict=True):
        error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
        assert error <= TOLERANCES[precision], f"error {error:.1e} in {steps}"
    return steps


def first_that(wanted):
    return lambda problem: next(filter(wanted, candidates(problem)))


def warpgroup_products(program_class):
    def network(b, x):
        y = b.map(lambda y: y * 2 + 1, conv(b, x, 24, 3, padding="same"))
        return b.map(lambda y, z: y + z, y, conv(b, y, 24, 3, padding="same"))

    def wide(b, x):
        return conv(b, b.to_channels_first(x), 40, 3)

    check(
        program_class,
        wide,
        [(1, 140, 8)],
        "tfloat32",
        "tensor cores",
        choose=first_that(lambda m: m.tiling.turned),
    )
    for precision, units, run, rows in [
        ("float16", 2, 3, 128),
        ("bfloat16", 4, 1, 64),
        ("tfloat32", 8, 3, 64),
    ]:
        choose = first_that(
            lambda m, want=(units, run, rows, 1): (
                m.tiling.warpgroups and (m.tiling.units, m.matrix.run, m.tiling.rows, m.matrix.shares) == want
            )
        )
        check(program_class, network, [(2, 8, 5, 7)], precision, "on tensor cores", choose=choose)


def stores_from_registers(program_class):
    def network(b, x):
        y = b.map(lambda y: y * 2 + 1, conv(b, x, 48, 3, padding="same"))
        return b.map(lambda y, z: y + z, y, conv(b, y, 48, 1))

    for precision, warpgroups, lanes in [("float16", True, 4), ("tfloat32", True, 2), ("bfloat16", False, 4)]:
        choose = first_that(
            lambda m, want=(warpgroups, lanes): (m.tiling.warpgroups, m.matrix.lane_run) == want
        )
        check(program_class, network, [(2, 8, 5, 7)], precision, "on tensor cores", choose=choose)


def split_sums(program_class):
    def network(b, x):
        return b.to_channels_last(conv(b, b.to_channels_first(x), 16, 3))

    for precision, warpgroups, shares in [("tfloat32", True, 4), ("float32", False, 2)]:
        choose = first_that(
            lambda m, want=(warpgroups, shares): (m.tiling.warpgroups, m.matrix.shares) == want
        )
        check(program_class, network, [(1, 20, 44)], precision, f"sums split by {shares}", choose=choose)


def attention(program_class):
    def attend(b, queries, keys, values, *masks):
        queries, keys, values = (b.map(lambda x: x * 0.5 + 0.1, x) for x in (queries, keys, values))
        scores = products.matmul(b, queries, b.transpose(keys, (0, 2, 1)))
        scores = b.map(lambda s, mask: s * 0.5 + mask, scores, *masks) if masks else scores
        return products.matmul(b, norms.softmax(b, scores, [2]), values)

    def by_channels(b, *inputs):
        return attend(b, *(b.transpose(x, (0, 2, 1)) for x in inputs))

    check(program_class, by_channels, [(1, 16, 24), (1, 16, 72), (1, 8, 72)], "float16", "attention")
    check(program_class, attend, [(1, 9, 72), (1, 70, 72), (1, 70, 80)], "float16", "attention")
    check(program_class, attend, [(1, 20, 16), (1, 130, 16), (1, 130, 24)], "float16", "attention")
    check(program_class, attend, [(2, 5, 7), (1, 9, 7), (1, 9, 5), (1, 5, 9)], "bfloat16", "attention")


def extreme_attention(program_class):
    def attend(b, queries, keys, values, softmax=norms.softmax):
        return products.matmul(b, softmax(b, products.matmul(b, queries, keys), [1]), values)

    def run(function, *arrays):
        graph = built(function, (5, 16), (16, "keys"), ("keys", 8))
        program = program_class(optimize(graph), Numerics(precision="bfloat16"))
        assert "attention" in str(program.explain([x.shape for x in arrays]))
        np.testing.assert_allclose(*program.run(arrays), *interpret(graph, arrays), rtol=1e-2)

    queries, keys, values = normal(5, 16) / 8, normal(16, 70), normal(70, 8) + 4
    values *= np.float32([3e37, 1e-30] * 4)
    run(attend, queries, keys, values)
    run(partial(attend, softmax=norms.masked_softmax), queries, keys, values)
    run(attend, queries, keys[:, :0], values[:0])


def dots(program_class):
    def turned(b, x, y):
        x, y = (b.transpose(b.map(lambda x: x + 1, each), (0, 2, 1)) for each in (x, y))
        return products.matmul(b, x, y)

    check(program_class, products.matmul, [(2, 9, 35), (1, 35, 66)], "bfloat16", "tensor cores", free=True)
    check(program_class, turned, [(1, 40, 16), (1, 8, 40)], "float16", "tensor cores")


def statistics_of_rows_and_pictures(program_class):
    def rows(b, x):
        return norms.softmax(b, norms.layer_norm(b, x, [1], 2.0, 0.5, 1e-5), [1])

    def pictures(b, x):
        y = b.map(lambda x: x + 3, b.to_channels_first(x))
        normed = norms.group_norm(b, y, 8, 1.0, 0.0, 1e-5)
        return [
            statistics.reduce(b, "max", y, [2, 3]),
            b.add(Pad(((0, 0), (0, 0), (1, 2), (2, 1)), "reflect"), normed),
        ]

    for shape, free in [((5, 40), False), ((2, 1000), False), ((3, 37), True)]:
        check(program_class, rows, [shape], "float32", "rows of", free=free)
    check(program_class, pictures, [(1, 34, 33, 8)], "float32", "over axes [2, 3]")


def recurrences(program_class):
    def layer(gates, units, backwards):
        count = len(backwards)
        return Layer(
            normal(count, gates * units, 3), normal(count, gates * units, units) / 8, backwards=backwards
        )

    two_rounds = partial(gru, layer=layer(3, 35, (False, True)), linear_before_reset=False)
    check(program_class, lambda b, x: [*two_rounds(b, x)], [(3, 1, 3)], "float32", "in clusters")
    check(
        program_class,
        lambda b, x: [*lstm(b, x, layer(4, 70, (True,)))],
        [(2, 1, 3)],
        "float16",
        "clusters of 4",
    )


SAMPLES = [
    warpgroup_products,
    stores_from_registers,
    split_sums,
    attention,
    extreme_attention,
    dots,
    statistics_of_rows_and_pictures,
    recurrences,
]

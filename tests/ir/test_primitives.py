"""Views, reductions and matrix products on each back end, at free sizes, against NumPy."""

import itertools
import random

import numpy as np
import pytest
from graphs import built, conv, normal, program

from upfold.ir.composites import norms, products, shaping, statistics
from upfold.ir.expr import functions
from upfold.ir.interpreter import interpret
from upfold.ir.ops.pad import Pad
from upfold.ir.values import constant

pytestmark = pytest.mark.also_on_opencl(every=1)


def free(shape):
    return [None] * len(shape)


def assert_close(got, wanted, allowed=1e-5):
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, rtol=0, atol=allowed * max(np.abs(wanted).max(initial=0), 1))


@pytest.mark.parametrize("statistic", ["max", "mean", "sum"])
@pytest.mark.parametrize("shape", [(37,), (5, 33), (2, 19, 70), (2, 3, 17, 18), (2, 3, 2, 5, 4)])
def test_reductions_on_any_axes(statistic, shape):
    x, rank = normal(*shape), len(shape)
    for axes in {*((axis,) for axis in range(rank)), (0, rank - 1)[-rank:], tuple(range(rank))}:
        graph = built(lambda b, x: statistics.reduce(b, statistic, x, axes), free(shape))  # noqa: B023
        (got,) = program(graph).run((x,))
        assert_close(got, getattr(x.astype(np.float64), statistic)(axes, keepdims=True))


def test_a_maximum_passes_nan_on_and_an_empty_sum_is_zero():
    x = normal(3, 40) - 100
    x[1, 35] = np.nan
    (top,) = program(built(lambda b, x: statistics.reduce(b, "max", x, [1]), free(x.shape))).run((x,))
    np.testing.assert_array_equal(top, x.max(1, keepdims=True))
    summing = program(built(lambda b, x: statistics.reduce(b, "sum", x, [1]), free(x.shape)))
    np.testing.assert_array_equal(summing.run((np.empty((3, 0), np.float32),))[0], np.zeros((3, 1)))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((7, 5), (5, 3)),
        ((3, 50, 300), (3, 300, 70)),
        ((2, 1, 9, 17), (1, 4, 17, 33)),
        ((2, 2, 3, 1, 1), (3, 1, 20)),
        ((6,), (2, 6, 4)),
        ((2, 4, 6), (6,)),
        ((4, 0), (0, 5)),
    ],
)
def test_matrix_products(first, second):
    x, y = normal(*first), normal(*second, seed=1)
    (got,) = program(built(products.matmul, free(first), free(second))).run((x, y))
    assert_close(got, x.astype(np.float64) @ y)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_products_read_transposed_operands_where_they_lie(dtype):
    x, y = normal(2, 150, 21).astype(dtype), normal(2, 35, 150).astype(dtype)
    swap = (0, 2, 1)
    graph = built(
        lambda b, x, y: products.matmul(b, b.transpose(x, swap), b.transpose(y, swap)),
        free(x.shape),
        free(y.shape),
        dtype=dtype,
    )
    compiled = program(graph)
    wanted = x.astype(np.float64).transpose(swap) @ y.transpose(swap)
    assert_close(compiled.run((x, y))[0], wanted, 1e-5 if dtype == "float32" else 1e-3)
    assert len(compiled.explain([x.shape, y.shape])) == 1


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_transposes(order):
    x = normal(2, 19, 5, 18)
    (got,) = program(built(lambda b, x: b.transpose(x, order), free(x.shape))).run((x,))
    np.testing.assert_array_equal(got, x.transpose(order))


@pytest.mark.parametrize(
    "bounds", [(1, -1, 1), (-3, None, 1), (None, 4, 1), (1, None, 3), (None, None, -1), (5, 0, -2)]
)
@pytest.mark.parametrize("axis", [1, 2])
def test_slices_follow_python(bounds, axis):
    compiled = program(built(lambda b, x: shaping.index_range(b, x, axis, *bounds), [None] * 3))
    for size in (2, 7, 40):
        x = normal(2, size, size)
        np.testing.assert_array_equal(compiled.run((x,))[0], x[(slice(None),) * axis + (slice(*bounds),)])


def test_padding_by_amounts_that_depend_on_the_sizes():
    def centred(b, x):
        extra = [-size % 8 for size in x.shape[2:]]
        return b.add(Pad(((0, 0), (0, 0), *((n // 2, n - n // 2) for n in extra)), value=2), x)

    compiled = program(built(centred, [1, 3, None, None]))
    for height, width in ((5, 8), (9, 11), (3, 1)):
        x = normal(1, 3, height, width)
        pads = [(0, 0), (0, 0), *((-n % 8 // 2, -n % 8 - -n % 8 // 2) for n in (height, width))]
        np.testing.assert_array_equal(compiled.run((x,))[0], np.pad(x, pads, constant_values=2))


def test_sizes_as_data():
    def scaled(b, x):
        width = b.compute("cast", constant(x.shape[1]), dtype="float32")
        return [b.map(lambda x, n: x / n, x, b.compute("sqrt", width)), constant(x.shape)]

    compiled = program(built(scaled, [None, None]))
    for shape in ((2, 9), (3, 16)):
        y, sizes = compiled.run((x := normal(*shape),))
        np.testing.assert_array_equal(y, x / np.sqrt(np.float32(shape[1])))
        assert sizes.tolist() == list(shape)


def test_softmax_and_layer_norm_are_stable():
    x = 1000 + normal(2, 9, 50)

    def both(b, x):
        return [norms.softmax(b, x, [2]), norms.layer_norm(b, x, [2], 2.0, 1.0, 1e-5)]

    shares, normed = program(built(both, free(x.shape))).run((x,))
    centred = x.astype(np.float64) - x.mean(2, np.float64, keepdims=True)
    assert_close(shares, np.exp(centred) / np.exp(centred).sum(2, keepdims=True), 1e-6)
    assert_close(normed, centred / np.sqrt(centred.var(2, keepdims=True) + 1e-5) * 2 + 1, 2e-5)


def random_network(seed):
    generator = random.Random(seed)

    def step(b, x):
        axis, rank = generator.randrange(x.rank), x.rank
        match generator.choice(
            ["transpose", "transpose", "merge", "unit", "slice", "join", "conv", "conv", "norm", "gram"]
        ):
            case "transpose":
                return b.transpose(x, generator.sample(range(rank), rank))
            case "merge" if axis:
                return b.reshape(
                    x, (*x.shape[: axis - 1], x.shape[axis - 1] * x.shape[axis], *x.shape[axis + 1 :])
                )
            case "unit" if rank < 5:
                return shaping.unsqueeze(b, x, [axis])
            case "slice":
                return shaping.index_range(b, x, axis, None, None, generator.choice([2, -1]))
            case "join":
                return b.concat([x, b.map(functions.tanh, x)], axis)
            case "conv" if rank > 2 and isinstance(x.shape[1], int):
                return conv(b, x, generator.choice([1, 5, 20]), generator.choice([1, 3]), padding="same")
            case "conv" if isinstance(x.shape[-1], int):
                return products.matmul(b, x, constant(normal(x.shape[-1], 6)))
            case "norm":
                return b.map(lambda x, y: x + y, x, norms.softmax(b, x, [axis]))
            case "gram" if rank > 1:
                flipped = b.transpose(x, (*range(rank - 2), rank - 1, rank - 2))
                return b.map(functions.tanh, products.matmul(b, b.map(lambda x: x / 16, x), flipped))
        return b.map(lambda x: x * 0.5 + 1, x)

    def network(b, x):
        values = [x]
        for _ in range(generator.randint(2, 7)):
            values.append(step(b, values[-1]))
        return [values[-1], generator.choice(values)]

    return built(network, [None, generator.choice([1, 3, 17]), None, generator.choice([None, 4])])


@pytest.mark.also_on_opencl(every=3)
@pytest.mark.parametrize("seed", range(90))
def test_random_networks_of_views_agree_with_the_interpreter(seed):
    graph = random_network(seed)
    compiled = program(graph)
    for sizes in ((2, 0, 5, 6), (1, 0, 6, 5), (1, 0, 1, 1), (2, 0, 4, 7)):
        x = normal(
            *(dim if isinstance(dim, int) else n for dim, n in zip(graph.inputs[0].shape, sizes, strict=True))
        )
        for got, wanted in zip(compiled.run((x,)), interpret(graph, [x]), strict=True):
            assert_close(got, wanted, 1e-4)

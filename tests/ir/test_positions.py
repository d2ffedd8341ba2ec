"""The operators that make or follow positions, on each back end, against NumPy."""

import itertools

import numpy as np
import pytest
from graphs import built, conv, normal, program
from guard_pages import guarded

import upfold
from upfold.ir.builder import Builder
from upfold.ir.composites import indexing, positions, ranking, sampling
from upfold.ir.interpreter import interpret
from upfold.ir.ops.indexing import Gather, Scatter
from upfold.ir.ops.scan import Scan
from upfold.ir.ops.search import Search
from upfold.ir.ops.sort import ArgSort, Ranking
from upfold.ir.values import constant
from upfold.support.errors import Unsupported

pytestmark = pytest.mark.also_on_opencl(every=3)
TYPES = ["float32", "float16", "float64", "int64", "uint64", "int32", "uint32", "int8", "bool"]


def drawn(shape, dtype="float32", low=-50, high=50):
    values = np.random.default_rng(shape).uniform(low, high, shape)
    return (
        values > 0
        if dtype == "bool"
        else (values if "float" in dtype else np.int64(values // 1)).astype(dtype)
    )


def graph_of(function, arrays, free=True):
    b = Builder()
    b.labels = ("the node",)
    results = function(
        b,
        *(b.input(f"x{i}", x.dtype.name, [None] * x.ndim if free else x.shape) for i, x in enumerate(arrays)),
    )
    return b.graph(list(results) if isinstance(results, list | tuple) else [results])


def against_a_guard(array):
    if not array.size:
        return array
    copy, _ = guarded(array.shape, "end", array.dtype)
    copy[...] = array
    return copy


def check(function, arrays, *wanted, free=True, allowed=0):
    """The kernels and the operators' own `evaluate` must both give what is `wanted`."""
    graph = graph_of(function, arrays, free)
    for results in (program(graph).run(tuple(map(against_a_guard, arrays))), interpret(graph, arrays)):
        for got, expected in zip(results, wanted, strict=True):
            if allowed:
                np.testing.assert_allclose(got, expected, allowed, allowed, strict=True)
            else:
                np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    ("shape", "axis", "picked", "dtype"),
    [
        ((50, 67), 0, (3, 9), "float32"),
        ((50, 67), 1, (40,), "int64"),
        ((9,), 0, (), "bool"),
        ((2, 11, 7, 7), 1, (5,), "float16"),
        ((3, 4, 5, 2), 2, (2, 3, 2), "int8"),
        ((300, 100, 3), 1, (333,), "float64"),
        ((4, 5), 0, (0,), "float32"),
        ((0, 5), 0, (0,), "float32"),
    ],
)
def test_take(shape, axis, picked, dtype):
    x = drawn(shape, dtype)
    indices = drawn(picked, "int32" if axis else "int64", -shape[axis], shape[axis])
    indices = np.asarray(indices)
    check(lambda b, x, i: indexing.take(b, x, i, axis), [x, indices], x.take(indices, axis))
    check(lambda b, x: indexing.take(b, x, constant(indices), axis), [x], x.take(indices, axis))


@pytest.mark.parametrize("axis", range(3))
def test_take_along_with_indices_that_are_smaller_or_a_view(axis):
    x, indices = drawn((5, 6, 37)), drawn((4, 5, 21), "int64", -5, 5)
    part = x[tuple(slice(None if a == axis else n) for a, n in enumerate(indices.shape))]
    wanted = np.take_along_axis(part, indices, axis)
    check(lambda b, x, i: indexing.take_along(b, x, i, axis), [x, indices], wanted)
    turned = np.ascontiguousarray(indices.T)
    check(lambda b, x, i: indexing.take_along(b, x, b.transpose(i, (2, 1, 0)), axis), [x, turned], wanted)


def test_take_nd_with_a_batch():
    x, indices = drawn((2, 4, 5, 19)), drawn((2, 7, 2), "int64", -4, 4)
    wanted = x[np.arange(2)[:, None], indices[..., 0], indices[..., 1]]
    check(lambda b, x, i: indexing.take_nd(b, x, i, 1), [x, indices], wanted, free=False)


@pytest.mark.parametrize("axis", range(4))
def test_each_operator_between_convolutions(axis):
    """There the channels are contiguous."""
    x, picks = normal(3, 20, 5, 6), constant([2, 0, 0, 1])

    def network(b, x):
        x = conv(b, x, 24)
        taken = indexing.take(b, x, picks, axis)
        put = indexing.put_at(b, x, [picks], taken, axis, "add")
        ranked = [ranking.top_k(b, x, axis, 2)[0], ranking.arg_extreme(b, x, axis)]
        return [taken, put, b.add(Scan(axis, reverse=True), x), *ranked]

    check(network, [x], *interpret(graph_of(network, [x], False), [x]), free=False, allowed=1e-4)


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [
        *itertools.product(["replace", "add", "multiply", "maximum"], ["float32", "int64"]),
        *(("minimum", dtype) for dtype in TYPES),
        ("add", "bool"),
    ],
)
def test_repeated_indices_are_applied_in_order(reduction, dtype):
    x, indices = drawn((7, 37), dtype), drawn((12,), "int64", -7, 7)
    rows, wanted = drawn((12, 37), dtype), x.copy()
    combine = (lambda _, update: update) if reduction == "replace" else getattr(np, reduction)
    for index, row in zip(indices, rows, strict=True):
        wanted[index] = combine(wanted[index], row)
    check(lambda b, x, i, u: indexing.put_at(b, x, [i], u, 0, reduction), [x, indices, rows], wanted)
    each = np.tile(indices, (37, 1))
    arrays = [np.ascontiguousarray(array) for array in (x.T, each, rows.T)]
    check(lambda b, x, i, u: indexing.put_along(b, x, i, u, 1, reduction), arrays, wanted.T)


def test_fewer_updates_than_values_and_none():
    x, indices, updates = drawn((5, 6, 7)), drawn((3, 9, 4), "int32", 0, 6), drawn((3, 9, 4))
    wanted = x.copy()
    for i, j, k in np.ndindex(indices.shape):
        wanted[i, indices[i, j, k], k] = updates[i, j, k]
    for count, result in ((9, wanted), (0, x)):
        arrays = [x, indices[:, :count].copy(), updates[:, :count].copy()]
        check(lambda b, x, i, u: indexing.put_along(b, x, i, u, 1), arrays, result)
    check(lambda b, *v: indexing.put_along(b, *v, 1), [x[:1], indices[:0], updates[:0]], x[:1], free=False)


@pytest.mark.parametrize("shape", [(200_000, 1), (3000, 64), (2, 100_000)])
def test_threads_change_no_bit(shape):
    arrays = (normal(*shape), drawn(shape[:1], "int64", 0, shape[0]), normal(*shape, seed=1))

    def network(b, x, indices, updates):
        put = indexing.put_at(b, x, [indices], updates, 0, "add")
        return [put, b.add(Scan(0), x), b.add(Scan(1, reverse=True), x), ranking.top_k(b, x, 0, 2)[1]]

    graph, runnable = graph_of(network, arrays), program(graph_of(network, arrays))
    upfold.set_num_threads(1)
    alone = [result.copy() for result in runnable.run(arrays)]
    np.testing.assert_array_equal(alone[0], interpret(graph, arrays)[0])
    for threads in (2, 5):
        upfold.set_num_threads(threads)
        for got, wanted in zip(runnable.run(arrays), alone, strict=True):
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("wrong", [50, -51, 2**40, -(2**63)])
@pytest.mark.parametrize("count", [3, 100_000])
def test_an_index_out_of_range_is_an_error_and_the_program_goes_on(wrong, count):
    x, indices = against_a_guard(drawn((50, 8))), drawn((count,), "int64", -50, 50)

    def network(b, x, indices):
        b.labels = ("first",)
        first = indexing.take(b, x, b.map(lambda i: i * 0, indices), 0)
        b.labels = ("second",)
        return indexing.put_at(b, x, [indices], first)

    runnable, bad = program(graph_of(network, [x, indices])), indices.copy()
    bad[-2] = wrong
    with pytest.raises(upfold.Error, match=rf"at node 'second': .* lie in \[-50, 50\), got {wrong}$"):
        runnable.run((x, bad))
    wanted = x.copy()
    wanted[indices] = x[0]
    np.testing.assert_array_equal(runnable.run((x, indices))[0], wanted)


def test_negative_and_constant_indices_can_be_out_of_range():
    x = drawn((5, 3))
    with pytest.raises(upfold.Error, match=r"\[0, 5\), got -1"):
        check(lambda b, x, i: indexing.take(b, x, i, 0, from_end=False), [x, np.array([-1])])
    for indices, free in itertools.product(([5], [0, 5, 1], [-6, 2, 2]), (False, True)):
        with pytest.raises(upfold.Error, match=r"must lie in \[-5, 5\)"):
            check(lambda b, x: indexing.take(b, x, constant(indices), 0), [x], free=free)  # noqa: B023
    with pytest.raises(upfold.Error, match="out of range"):
        check(lambda b, x, i: indexing.take(b, x, i, 0), [x[:0], np.array([0])])


def test_the_primitives_hold_any_position_on_the_axis():
    x, places = drawn((5,)), np.array([-1, 5, 2**62, 1])
    check(lambda b, x, i: b.add(Gather(0), x, i), [x, places], x[[4, 4, 4, 1]])
    check(lambda b, *v: b.add(Scatter(0), *v), [x, places, x[:4].copy()], x[[0, 3, 2, 3, 2]])


@pytest.mark.parametrize(("exclusive", "reverse"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [((3, 1001), 1, "int64"), ((4, 9, 37), 1, "float32"), ((30, 1), 0, "int8"), ((5, 3), 0, "float64")],
)
def test_running_totals(shape, axis, dtype, exclusive, reverse):
    x = drawn(shape, dtype, 1, 3) * np.array(2**40 + 1 if dtype == "int64" else 1, dtype)
    for operation in ("add", "multiply"):
        function, lines = getattr(np, operation), np.moveaxis(x, axis, 0)
        ends = [
            slice(i + exclusive, None) if reverse else slice(i + 1 - exclusive) for i in range(len(lines))
        ]
        wanted = np.stack([function.reduce(lines[part], dtype=dtype) for part in ends], axis)
        scan = Scan(axis, operation, exclusive, reverse)
        check(lambda b, x: b.add(scan, x), [x], wanted, allowed=1e-6 * ("float" in dtype))  # noqa: B023


@pytest.mark.parametrize("shape", [(3_000_000, 2), (3_000_000,)])
@pytest.mark.also_on_opencl(every=1)
def test_a_long_running_sum_is_accurate(shape):
    x = np.full(shape, 0.1, np.float32)
    check(lambda b, x: b.add(Scan(0), x), [x], np.cumsum(x, 0, float).astype(np.float32), allowed=3e-7)


def test_a_running_sum_keeps_small_terms_beside_a_large_one():
    x = np.zeros((2, 1000), np.float32)
    x[0, :3], x[1, [0, 1, 700]] = (1, 1e8, -1e8), (1e8, 1, -1e8)
    check(lambda b, x: b.add(Scan(1), x), [x], np.cumsum(x, 1, float).astype(np.float32))


def test_tensors_of_positions_at_free_sizes():
    x, indices = drawn((2, 5, 7)), np.array([[0, 6, 7], [-1, 3, 3]])

    def network(b, x, indices):
        return [
            positions.arange(b, constant(3, "int32"), constant(-2, "int32"), x.shape[2]),
            positions.triangle(b, x, constant(1), upper=True),
            positions.one_hot(b, indices, x.shape[2], 2, constant(False), constant(True)),
        ]

    wanted = (np.arange(3, -11, -2, dtype=np.int32), np.triu(x, 1), indices[..., None] == np.arange(7))
    check(network, [x, indices], *wanted)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("axis", [0, 1])
def test_arg_max_and_arg_min(dtype, axis):
    x = drawn((45, 37), dtype, -9, 9)
    if "float" in dtype:
        x = x.round()
        x[3, [5, 20]], x[9, 5], x[7], x[:, 30] = np.nan, np.nan, -np.inf, np.inf
    for largest, last in ((True, False), (False, True)):
        found = (np.argmax if largest else np.argmin)(np.flip(x, axis) if last else x, axis)
        wanted = x.shape[axis] - 1 - found if last else found
        check(lambda b, x: ranking.arg_extreme(b, x, axis, largest, False, last), [x], wanted)  # noqa: B023


@pytest.mark.parametrize(
    ("shape", "axis", "count", "dtype"),
    [
        ((3, 1000), 1, 5, "float32"),
        ((2, 5000), 1, 300, "float32"),
        ((777, 3), 0, 777, "int64"),
        ((2, 40, 3), 1, 33, "float16"),
        ((70, 3), 1, 2, "uint64"),
        ((900,), 0, 64, "bool"),
        ((1, 1), 1, 1, "float64"),
        ((4, 6), 1, 0, "int32"),
    ],
)
@pytest.mark.parametrize("largest", [True, False])
def test_top_k_keeps_the_order_of_ties(shape, axis, count, dtype, largest):
    x = drawn(shape, "int64").astype(dtype)
    for values in (x, np.sort(x, axis), np.flip(np.sort(x, axis), axis).copy()):
        ranks = np.searchsorted(np.unique(x), values)
        order = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(count), axis)
        wanted = (np.take_along_axis(values, order, axis), order)
        check(lambda b, x: ranking.top_k(b, x, axis, count, largest), [values], *wanted)


def test_a_free_count_may_grow():
    graph = graph_of(lambda b, x: b.add(ArgSort(0, x.shape[0], Ranking(False, False)), x), [normal(1, 2)])
    runnable = program(graph)
    for length in (3, 0, 31, 33, 70, 5000):
        x = normal(length, 2)
        x[length // 2 :: 7] = np.nan
        np.testing.assert_array_equal(runnable.run((x,))[0], np.argsort(x, 0, kind="stable"))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("interpolation", ["nearest", "linear", "cubic"])
def test_wild_coordinates_read_nothing_astray(interpolation, padding):
    wild = np.float32([np.nan, np.inf, -np.inf, 3e38, -1e10, 2.0**31, 0.3, 1, -1])
    grid = np.stack(np.meshgrid(wild, wild), -1)[None]
    for channels in (2, 9):
        x = np.ones((1, channels, 5, 1), np.float32)
        graph = graph_of(
            lambda b, *v: sampling.grid_sample(b, *v, interpolation, padding, True), [x, grid], False
        )
        (got,) = program(graph).run((against_a_guard(x), grid))
        np.testing.assert_allclose(got[..., 6:, 6:], interpret(graph, [x, grid])[0][..., 6:, 6:], atol=1e-6)
        if padding == "zeros":
            assert not got[..., 1:6, 6:].any()


def test_booleans_have_no_running_totals():
    with pytest.raises(Unsupported, match="type bool"):
        built(lambda b, x: b.add(Scan(0), x), [4], dtype="bool")


@pytest.mark.parametrize(
    ("shape", "lines", "dtype", "side"),
    [
        ((301,), (40,), "float32", "left"),
        ((21, 1), (21, 8), "float16", "right"),
        ((2, 9, 5, 19), (1, 9, 1, 7), "int64", "right"),
        ((2, 3, 2, 3, 2, 3), (2, 1, 2, 1, 2, 5), "uint8", "left"),
        ((3, 5), (3, 0), "float64", "left"),
    ],
)
def test_searching_sorted_lines(shape, lines, dtype, side):
    values, lines = drawn(shape, dtype, 0, 20).round(), np.sort(drawn(lines, dtype, 0, 20).round())
    search = np.vectorize(lambda line, row: line.searchsorted(row, side), signature="(n),(m)->(m)")
    check(lambda b, *inputs: b.add(Search(side == "right"), *inputs), (values, lines), search(lines, values))

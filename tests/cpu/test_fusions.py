"""Attention and the statistics along rows: that they are fused, and give what their primitives do."""

import operator

import numpy as np
import pytest
from forcing import forcing_boxes
from graphs import built, conv, normal, program

import upfold
from upfold.ir.builder import Builder
from upfold.ir.composites import norms, products, statistics
from upfold.ir.expr import functions
from upfold.ir.expr.core import where
from upfold.ir.interpreter import interpret
from upfold.ir.ops.pad import Pad
from upfold.ir.values import constant


def check(graph, *arrays, exact=None):
    """Returns each step's stages."""
    results = []
    for threads in (1, 3):
        upfold.set_num_threads(threads)
        results.append((compiled := program(graph)).run(arrays))
    for got, again, wanted in zip(*results, exact or interpret(graph, arrays), strict=True):
        np.testing.assert_array_equal(got, again)
        size = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(
            got, wanted, rtol=0, atol=(1e-3 if got.dtype == "float16" else 1e-5) * size
        )
    return [" > ".join(step.methods) for step in compiled.explain([x.shape for x in arrays])]


def without_nan(b, x, axes):
    return b.map(lambda p: where(functions.is_nan(p), 0.0, p), norms.softmax(b, x, axes))


def attention(score=lambda x: x, softmax=norms.softmax):
    def network(b, queries, keys, values, *masks):
        keys = b.map(lambda x: x * 0.5, products.transpose_matrices(b, keys))
        scores = b.map(score, products.matmul(b, b.map(lambda x: x / 3.0, queries), keys), *masks)
        return products.matmul(b, softmax(b, scores, [scores.rank - 1]), values)

    return network


def graph_of(network, arrays, free=()):
    b = Builder()
    shapes = [[None if axis in free else n for axis, n in enumerate(x.shape)] for x in arrays]
    return b.graph([network(b, *(b.input(f"x{i}", x.dtype.name, shapes[i]) for i, x in enumerate(arrays)))])


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "depth", "width"),
    [
        ((), 1, 1, 1, 1),
        ((3,), 50, 97, 36, 5),
        ((2, 3), 197, 200, 64, 64),
        ((1, 2, 2), 33, 7, 3, 130),
        ((2,), 5, 0, 4, 4),
    ],
)
def test_attention_of_any_shape(batch, queries, keys, depth, width):
    arrays = (
        3 * normal(*batch, queries, depth),
        normal(*batch, keys, depth, seed=1),
        normal(*batch, keys, width, seed=2),
    )
    (step,) = check(graph_of(attention(), arrays, free=[len(batch)]), *arrays)
    assert step.startswith("attention")


@pytest.mark.parametrize("softmax", [norms.softmax, norms.masked_softmax, without_nan])
@pytest.mark.parametrize("shape", [(2, 3, 70, 120), (2, 1, 1, 120), (1, 3, 70, 1), (2, 3, 1, 1)])
@pytest.mark.parametrize("dtype", ["float32", "bool"])
def test_masks_may_hide_whole_blocks_and_rows(softmax, shape, dtype):
    mask = normal(*shape)
    mask[0, 0, 0], mask[-1, -1, -1, :100] = -np.inf, -np.inf
    arrays = [normal(2, 3, 70, 8), normal(2, 1, 120, 8), normal(1, 3, 120, 8)]
    arrays.append(mask if dtype == "float32" else mask > -1)
    score = operator.add if dtype == "float32" else lambda x, kept: where(kept, functions.tanh(x), -np.inf)
    assert len(check(graph_of(attention(score, softmax), arrays), *arrays)) == 1


def test_a_mask_of_free_sizes_joins_the_attention():
    graph = built(attention(operator.add), *[(None, 2, None, 8)] * 3, (None, 1, None, None))
    for queries, keys, mask in [(20, 30, (20, 30)), (20, 30, (1, 30)), (1, 1, (20, 30))]:
        arrays = normal(3, 2, queries, 8), normal(3, 2, keys, 8), normal(3, 2, 30, 8, seed=1)
        assert len(check(graph, *arrays, normal(3, 1, *mask))) == 1


@pytest.mark.parametrize("seed", range(3))
def test_attention_inside_a_reader_of_partial_rows(seed):
    def network(b, *inputs):
        return b.add(Pad(((0, 0), (0, 0), (0, 0), (20, 3))), attention()(b, *inputs))

    arrays = normal(2, 3, 20, 8), normal(2, 3, 30, 8), normal(2, 3, 30, 64)
    with forcing_boxes(seed):
        assert len(check(graph_of(network, arrays), *arrays)) == 1


def test_attention_keeps_non_finite_values_to_their_rows():
    arrays = [normal(2, 40, 8), normal(2, 130, 8), normal(2, 130, 8, seed=1)]
    arrays[0][0, 3, 1], arrays[0][0, 20], arrays[2][1, 100, 5] = np.nan, 1e4, np.inf
    check(graph_of(attention(), arrays), *arrays)


@pytest.mark.parametrize("softmax", [norms.softmax, norms.masked_softmax, without_nan])
def test_attention_to_values_whose_plain_sum_overflows(softmax):
    queries, keys, values = arrays = normal(4, 61, 8), normal(4, 300, 8), normal(4, 300, 9) + 3
    queries[:, ::3] *= 40  # these have only a few weights, and do not overflow
    values[:3] *= np.float32([1e37, -4e37, 1e-33])[:, None, None]
    # Here a later key makes the weights of the huge values zero.
    queries[3, :, 0], keys[3, -1, 0], values[3, :200] = 60, 60, 3e38
    graph = graph_of(attention(softmax=softmax), arrays)
    assert len(check(graph, *arrays)) == 1
    for got, wanted in zip(*program(graph).run(arrays), *interpret(graph, arrays), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5 * abs(wanted).max())


def test_heads_are_read_and_written_where_they_lie():
    def network(b, x):
        heads = b.transpose(b.reshape(x, (2, x.shape[1], 3, 4, 8)), (2, 0, 3, 1, 4))
        parts = [b.reshape(b.slice(heads, 0, i, 1), heads.shape[1:]) for i in range(3)]
        return b.reshape(b.transpose(attention()(b, *parts), (0, 2, 1, 3)), (2, x.shape[1], 32))

    assert len(check(built(network, (2, None, 96)), normal(2, 61, 96))) == 1


def test_attention_to_constants_and_to_planar_tensors():
    def network(b, x):
        tokens = products.transpose_matrices(b, x)
        return attention()(b, tokens, constant(normal(2, 19, 12)), constant(normal(2, 19, 6)))

    check(built(network, (2, 12, 75)), normal(2, 12, 75))


def test_weights_that_are_an_output_are_still_made():
    def network(b, x):
        weights = norms.softmax(b, products.matmul(b, x, products.transpose_matrices(b, x)), [2])
        return [products.matmul(b, weights, x), weights]

    check(built(network, (2, 20, 8)), normal(2, 20, 8))


def spelled_out_norm(b, x, axes):
    centred = b.map(operator.sub, x, statistics.reduce(b, "mean", x, axes))
    variance = statistics.reduce(b, "mean", b.map(lambda x: x * x, centred), axes)
    return b.map(operator.truediv, centred, b.map(lambda v: functions.sqrt(v + 1e-5), variance))


ROWS = {
    "softmax": norms.softmax,
    "log_softmax": norms.log_softmax,
    "layer_norm": lambda b, x, axes: norms.layer_norm(b, x, axes, 2.0, 0.5, 1e-5),
    "rms_norm": lambda b, x, axes: norms.rms_norm(b, x, axes, 2.0, 1e-5),
    "spelled_out": spelled_out_norm,
    "norm": lambda b, x, axes: statistics.vector_norm(b, x, axes, 2),
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_rows_of_any_length_take_one_step(name, dtype):
    graph = built(lambda b, x: ROWS[name](b, x, [2]), (2, None, None), dtype=dtype)
    for shape in [(2, 37, 3), (2, 1, 16), (2, 19, 83), (2, 3, 5000), (2, 4, 1)]:
        x = normal(*shape).astype(dtype)
        exact = interpret(built(lambda b, x: ROWS[name](b, x, [2]), shape), [x.astype(np.float32)])
        assert len(check(graph, x, exact=exact)) == 1


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "spelled_out"])
def test_rows_of_channels_between_convolutions(name):
    def network(b, x):
        rows = ROWS[name](b, conv(b, x, 40, 3), [1])
        return conv(b, b.add(Pad(((0, 0), (3, 2), (1, 1), (0, 0))), rows), 24, 3)

    assert "along rows" in " ".join(check(built(network, (2, 3, None, None)), normal(2, 3, 31, 45)))


@pytest.mark.parametrize(
    "network",
    [
        lambda b, x: norms.softmax(b, x, [1]),
        lambda b, x: products.matmul(b, constant(normal(1, 100)), x),
    ],
    ids=["softmax", "row by matrix"],
)
def test_earlier_sizes_do_not_change_a_result(network):
    graph = built(lambda b, x: b.map(functions.relu, network(b, x)), (100, None))
    for length in (40, 90, 200, 400, 900, 1500):
        x, used = normal(100, length), program(graph)
        used.run((normal(100, 3 * length),))
        np.testing.assert_array_equal(used.run((x,)), program(graph).run((x,)))


def test_a_constant_row_is_normalized_to_its_offset():
    x = np.full((3, 1000), 12345.678, np.float32)
    (got,) = program(built(lambda b, x: ROWS["layer_norm"](b, x, [1]), x.shape)).run((x,))
    np.testing.assert_array_equal(got, 0.5)


def test_activations_join_the_products_of_matrices():
    def network(b, x):
        for width in (24, 40):
            x = b.map(functions.relu, products.matmul(b, x, constant(normal(x.shape[1], width))))
        return x

    assert "elementwise" not in " ".join(check(built(network, (None, 16)), normal(50, 16)))

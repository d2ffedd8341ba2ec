"""Attention, Einstein sums, norms and further reductions on each back end, against NumPy."""

import numpy as np
import pytest
from graphs import built, normal, program

from upfold.ir.composites import norms, shaping, statistics
from upfold.ir.composites.attention import attention
from upfold.ir.composites.einsum import einsum
from upfold.ir.ops.depth_to_space import DepthToSpace
from upfold.ir.values import constant
from upfold.support.errors import Error

pytestmark = pytest.mark.also_on_opencl(every=3)


def run(function, *arrays, free=False):
    graph = built(function, *([None] * x.ndim if free else x.shape for x in arrays))
    return program(graph).run(arrays)[0]


def assert_close(got, wanted):
    np.testing.assert_allclose(got, np.float32(wanted), rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 5, 4), (2, 3, 6, 4)]),
        ("bqc,bchw->bqhw", [(2, 3, 5), (2, 5, 4, 6)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 6)]),
        ("i,j", [(3,), (4,)]),
        ("i,i", [(7,), (7,)]),
        ("ij,jk->k", [(3, 1), (4, 5)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("...ii->...i", [(2, 4, 4)]),
        ("iji", [(3, 2, 3)]),
        ("ba", [(3, 4)]),
        ("abcdef,fgb->gedca", [(2, 3, 2, 3, 2, 4), (4, 2, 3)]),
    ],
)
@pytest.mark.parametrize("fixed_last", [False, True])
def test_einsum(equation, shapes, fixed_last):
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    given, fixed = (arrays[:-1], [constant(arrays[-1])]) if fixed_last and arrays[1:] else (arrays, [])
    got = run(lambda b, *xs: einsum(b, equation, [*xs, *fixed]), *given)
    assert_close(got, np.einsum(equation, *arrays))


@pytest.mark.parametrize("equation", ["ij,jk", "ijk", "i", "ij->ii", "ij->k", "i.j", "i...j...", "1j"])
def test_an_equation_that_does_not_fit_is_named(equation):
    with pytest.raises(Error, match="the equation"):
        built(lambda b, x: einsum(b, equation, [x]), (2, 2))


@pytest.mark.parametrize(
    ("shared_heads", "causal", "softcap"), [(6, False, 0), (2, True, 0), (1, False, 1.5)]
)
def test_attention(shared_heads, causal, softcap):
    q, k, v = normal(2, 6, 5, 8), normal(2, shared_heads, 7, 8), normal(2, shared_heads, 7, 3)
    mask = normal(5, 7)
    mask[2] = mask[4, :3] = -np.inf
    got = run(lambda b, *xs: attention(b, *xs, causal=causal, softcap=softcap).output, q, k, v, mask)
    k, v = (np.repeat(x, 6 // shared_heads, 1) for x in (k, v))
    scores = np.float64(q) @ k.swapaxes(2, 3) / np.sqrt(8)
    powers = np.exp((np.tanh(scores / softcap) * softcap if softcap else scores) + mask)
    powers = np.tril(powers) if causal else powers
    assert_close(got, powers / np.maximum(powers.sum(3, keepdims=True), 1e-300) @ v)


@pytest.mark.parametrize("statistic", ["min", "prod"])
@pytest.mark.parametrize("axes", [(0,), (1,), (3,), (0, 2, 3)])
def test_minima_and_products(statistic, axes):
    x = 1 + normal(2, 19, 3, 37) / 16
    got = run(lambda b, x: statistics.reduce(b, statistic, x, axes), x, free=True)
    assert_close(got, getattr(np.float64(x), statistic)(axes, keepdims=True))


def test_logarithms_of_sums_neither_overflow_nor_lose_infinities():
    x = np.float32([[1e4, 1e4 - 1, 0], [-np.inf] * 3, [np.inf, 0, 1], [-np.inf, -200, -201]])
    wanted = np.logaddexp.reduce(np.float64(x), 1, keepdims=True)
    assert_close(run(lambda b, x: statistics.log_sum_exp(b, x, [1]), x), wanted)
    assert_close(run(lambda b, x: norms.log_softmax(b, x, [1]), x[::3].copy()), x[::3] - wanted[::3])


@pytest.mark.parametrize("p", [1, 2, 3, 2.5, np.inf])
def test_lp_norm(p):
    x = normal(3, 20) * np.float32([[1], [0], [1]])
    wanted = x / np.maximum(np.linalg.norm(x, p, 1, keepdims=True), 1e-12)
    assert_close(run(lambda b, x: norms.lp_norm(b, x, [1], p, 1e-12), x), wanted)


@pytest.mark.parametrize("channel_major", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 8), (2, 3, 4, 6), (2, 3, 4, 6, 8)])
def test_depth_to_space_undoes_space_to_depth(shape, channel_major):
    x = normal(*shape)
    got = run(lambda b, x: shaping.space_to_depth(b, x, 2, channel_major), x, free=True)
    np.testing.assert_array_equal(DepthToSpace(2, channel_major).evaluate(got)[0], x)


@pytest.mark.parametrize("statistic", ["max", "min", "sum", "prod"])
@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
def test_reductions_of_integers_are_exact_and_wrap_around(statistic, dtype):
    x = np.random.default_rng(0).integers(2**64, size=(2, 5, 3, 37), dtype=np.uint64).astype(dtype) | 1
    for axes in ((3,), (0, 1, 2)):
        graph = built(lambda b, x: statistics.reduce(b, statistic, x, axes), x.shape, dtype=dtype)  # noqa: B023
        wanted = getattr(x, statistic)(axes, keepdims=True).astype(dtype)
        np.testing.assert_array_equal(program(graph).run((x,))[0], wanted, strict=True)


@pytest.mark.parametrize("length", [0, 40])
@pytest.mark.parametrize(("statistic", "function"), [("max", np.any), ("min", np.all)])
def test_any_and_all(statistic, function, length):
    x = np.arange(length) < np.array([[0], [1], [40]])
    graph = built(lambda b, x: statistics.reduce(b, statistic, x, [1], False), [None] * 2, dtype="bool")
    np.testing.assert_array_equal(program(graph).run((x,))[0], function(x, 1), strict=True)


@pytest.mark.parametrize(
    ("x", "mean"),
    [
        (np.int32([2**31 - 1, 2**31 - 2]), 2**31 - 2),
        (np.int8([-3, -4]), -3),
        (np.float64([1, 1 + 2**-40]), 1 + 2**-41),
    ],
)
def test_means_of_other_types(x, mean):
    graph = built(lambda b, x: statistics.reduce(b, "mean", x, [0]), [None], dtype=x.dtype.name)
    np.testing.assert_array_equal(program(graph).run((x,))[0], np.array([mean], x.dtype), strict=True)

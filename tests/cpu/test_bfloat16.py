"""Products and intermediate tensors in bfloat16: on the processor's instructions, and on emulated ones."""

import operator
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from bfloat16_checks import check_bfloat16
from bfloat16_emulation import SETS, forcing_rounded, using_bfloat16
from graphs import built, conv, normal, program
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from matrix_unit_emulation import using_a_matrix_unit
from problems import Problem, problems, with_dtype

import upfold
from upfold.backends.cpu import compiler
from upfold.ir.composites import fourier, norms, products
from upfold.ir.interpreter import interpret
from upfold.ir.ops.pad import Pad

LARGEST = np.finfo(np.float32).max


@pytest.fixture(params=SETS)
def isa(request):
    with using_bfloat16(request.param):
        yield


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def error(got, wanted):
    wanted = wanted.astype(np.float64)
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@st.composite
def even_problems(draw, operators):
    """With twice the input channels, so that each group has an even number."""
    problem = draw(problems(operators))
    shape, weight_shape = list(problem.shape), list(problem.weight_shape)
    shape[1] *= 2
    weight_shape[problem.operator == "conv"] *= 2
    return replace(problem, shape=tuple(shape), weight_shape=tuple(weight_shape))


@st.composite
def doubling(draw, axes):
    depth, columns, kernel = draw(st.integers(2, 20)), draw(st.integers(1, 20)), draw(st.integers(3, 6))
    shape = (1, 2 * depth, *[draw(st.integers(3, 20)) for _ in range(axes)])
    return Problem(
        "conv_transpose", shape, (2 * depth, columns, *[kernel] * axes), {"stride": 2, "padding": 1}
    )


ANY = even_problems(["conv", "conv_transpose"])
METHODS = {
    "direct": ANY,
    "skipping direct": ANY,
    "winograd": ANY | doubling(2),
    "cook-toom": ANY,
    "stacked direct": doubling(1) | doubling(2),
    "stacked winograd": doubling(2),
    "stacked cook-toom": doubling(1),
}


@pytest.mark.parametrize("name", METHODS)
@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(data=st.data(), seed=st.integers(0, 1000), isa=st.sampled_from(list(SETS)))
def test_forced_method(name, data, seed, isa):
    dtype = data.draw(st.sampled_from(["float32", "float32", "float16"]))
    problem = with_dtype(data.draw(METHODS[name]), dtype, seed)
    with using_bfloat16(isa), forcing_rounded(name, seed):
        layer, cut_layer = (problem.layer(precision="bfloat16") for _ in range(2))
        assume("of bf16" in layer.explain(problem.x.shape, dtype))
        check_bfloat16(problem, layer, cut_layer, seed)


def test_operands_round_to_nearest_even_and_sums_are_float32(isa):
    x, weight = normal(1, 64, 9, 30), normal(40, 64, 1, 1)
    x.view(np.uint32)[..., ::2] = x.view(np.uint32)[..., ::2] & 0xFFFF0000 | 0x8000
    with forcing_rounded("direct"):
        y = upfold.Conv(weight, precision="bfloat16")(x)
    assert error(y, upfold.reference.conv(rounded(x), rounded(weight))) < 1e-6


@pytest.mark.parametrize("name", ["direct", "winograd"])
@pytest.mark.parametrize("huge", ["input", "weight"])
def test_the_largest_floats_stay_finite(isa, name, huge):
    x, weight = normal(1, 16, 12, 12) / 1000, normal(16, 16, 3, 3) / 1000
    (x if huge == "input" else weight).flat[[70, 700]] = LARGEST, -LARGEST
    with forcing_rounded(name):
        layer = upfold.Conv(weight, padding=1, precision="bfloat16")
    assert "of bf16" in layer.explain(x.shape)
    assert error(layer(x), upfold.reference.conv(x, weight, padding=1)) < 1e-2


def test_hand_made_filters_stay_exact(isa):
    x, weight = np.round(normal(1, 64, 500) * 1e4), np.round(normal(64, 64, 1) * 3)
    np.testing.assert_array_equal(
        upfold.conv(x, weight, precision="bfloat16"), upfold.reference.conv(x, weight)
    )


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("length", [64, 100, 2048])
def test_fourier_transforms_stay_in_float32(isa, parts, length):
    def network(b, x):
        spectra = fourier.stft(b, x, np.hanning(length).astype(np.float32), length // 4)
        return [spectra, fourier.dft(b, spectra, 2, length, inverse=True, onesided=True)]

    shape = (1, 40 * length, parts)
    assert "of bf16" not in str(program(built(network, shape), "bfloat16").explain([shape]))


def joined(b, x):
    parts = [conv(b, x, 32), b.map(lambda x: x * 3.0, conv(b, x, 16))]
    padded = b.add(Pad(((0, 0), (0, 0), (1, 0), (0, 2)), value=0.3), b.concat(parts, 1))
    return conv(b, b.transpose(padded, (0, 1, 3, 2)), 32, 3, stride=2)


def residual(b, x):
    stream = conv(b, x, 32)
    return conv(b, b.map(operator.add, stream, conv(b, conv(b, stream, 64), 32)), 48)


def returned(b, x):
    return [middle := conv(b, x, 32), conv(b, middle, 64)]


def normalized(b, x):
    return conv(b, norms.softmax(b, conv(b, x, 32), [1]), 64)


def attend(b, queries, keys, values):
    scores = products.matmul(b, b.map(lambda x: x / 8.0, queries), products.transpose_matrices(b, keys))
    return products.matmul(b, norms.softmax(b, scores, [scores.rank - 1]), values)


def attending(b, x):
    return conv(b, attend(b, *[conv(b, x, 32)] * 3), 64)


@pytest.mark.parametrize(
    ("network", "count"), [(joined, 5), (residual, 1), (returned, 0), (normalized, 1), (attending, 1)]
)
@pytest.mark.parametrize("name", [*SETS, "matrix unit"])
def test_tensors_are_narrowed_only_where_that_changes_no_result(name, network, count):
    x, graph, narrowed = normal(1, 32, 11, 14), built(network, (1, 32, 11, 14)), []
    x[0, 3, 4, 5] = np.inf if network is joined else 1

    def narrow(*arguments, original=compiler.narrow_tensors):
        narrowed.append(original(*arguments))
        return narrowed[-1]

    results = []
    for replacement in (narrow, lambda graph, _: graph):
        with (
            using_bfloat16(name) if name in SETS else using_a_matrix_unit(),
            forcing_rounded("direct" if name in SETS else name),
            mock.patch.object(compiler, "narrow_tensors", replacement),
        ):
            results.append(program(graph, "bfloat16").run((x,)))
    assert sum(node.output.dtype == "bf16" for node in narrowed[0].nodes) == count
    for got, from_wide, exact in zip(*results, interpret(graph, [x]), strict=True):
        np.testing.assert_array_equal(got, from_wide)
        np.testing.assert_array_equal(finite := np.isfinite(got), np.isfinite(exact))
        assert error(got[finite], exact[finite]) < 1e-2


def check_rounded(network, *arrays, rounds=True):
    graph, results = built(network, *(x.shape for x in arrays)), []
    for threads in (1, 3):
        upfold.set_num_threads(threads)
        results += (compiled := program(graph, "bfloat16")).run(arrays)
    np.testing.assert_array_equal(*results)
    (exact,) = interpret(graph, arrays)
    np.testing.assert_array_equal(finite := np.isfinite(results[0]), np.isfinite(exact))
    assert error(results[0][finite], exact[finite]) < (1e-2 if rounds else 1e-5)
    assert ("of bf16" in str(compiled.explain([x.shape for x in arrays]))) == rounds


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width"),
    [(2, 2, 6, 6), (50, 97, 36, 5), (437, 200, 64, 64), (33, 7, 6, 130)],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_attention(isa, queries, keys, depth, width, transposed):
    arrays = [normal(2, queries, depth), normal(2, keys, depth, seed=1), normal(2, keys, width, seed=2)]
    arrays[0][0, 1, 1], arrays[2][1, -1, 1] = np.nan, np.inf
    if not transposed:
        return check_rounded(attend, *arrays)
    turned = [np.ascontiguousarray(x.swapaxes(1, 2)) for x in arrays]
    return check_rounded(lambda b, *xs: attend(b, *(products.transpose_matrices(b, x) for x in xs)), *turned)


@pytest.mark.parametrize(("mean", "stated"), [(0, 0.004), (30, 0.045)])
def test_attention_errs_with_the_size_of_its_scores(isa, mean, stated):
    arrays = normal(1, 128, 64), normal(1, 256, 64) + mean, normal(1, 256, 64, seed=1)
    graph = built(attend, *(x.shape for x in arrays))
    assert error(*program(graph, "bfloat16").run(arrays), *interpret(graph, arrays)) < stated


def test_attention_to_values_whose_plain_sum_overflows(isa):
    check_rounded(attend, normal(2, 50, 8), normal(2, 200, 8), (normal(2, 200, 6) + 3) * 1e37)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(48, 48, 48), (67, 1029, 131), (90, 3, 90)])
@pytest.mark.parametrize("turned", [(), (0,), (1,)])
def test_products_of_two_tensors(isa, rows, depth, columns, turned):
    """Those of little depth make coordinates and angles, and stay in float32."""
    arrays = [normal(2, rows, depth), normal(depth, columns, seed=1) / 8]
    arrays[0][1, 5, -1], arrays[0][0, 7, 0], arrays[1][0, 9] = np.nan, LARGEST, np.inf

    def network(b, *xs):
        return products.matmul(
            b, *(products.transpose_matrices(b, x) if i in turned else x for i, x in enumerate(xs))
        )

    arrays = [np.ascontiguousarray(x.swapaxes(-1, -2)) if i in turned else x for i, x in enumerate(arrays)]
    check_rounded(network, *arrays, rounds=depth > 3)

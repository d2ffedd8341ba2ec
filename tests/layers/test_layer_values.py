"""Layers against the reference."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from instruction_sets import INSTRUCTION_SETS, using
from problems import ACTIVATIONS, LAYOUTS, OPERATORS, Problem, problems, read_cases

import upfold

ACL_PROBLEMS = read_cases("acl_shapes.jsonl")
# Large enough to be split among threads, and to span several blocks of channels and rows.
LARGE_PROBLEMS = [
    Problem("conv", (2, 70, 37, 45), (90, 70, 3, 3), {"padding": 1}, activation="relu"),
    Problem("conv", (1, 386, 19, 23), (200, 386, 1, 1)),
    Problem("conv", (1, 3, 131, 157), (21, 3, 7, 7), {"stride": 2, "padding": 3}),
    Problem("conv", (1, 48, 3001), (48, 48, 7), {"dilation": 3, "padding": "same"}),
    Problem("conv_transpose", (1, 72, 33, 41), (72, 40, 4, 4), {"stride": 2, "padding": 1}),
    Problem("conv_transpose", (1, 32, 61, 67), (32, 3, 4, 4), {"stride": 2, "padding": 1}, activation="tanh"),
    Problem("conv_transpose", (1, 64, 301), (64, 32, 16), {"stride": 8, "padding": 4}),
    Problem("conv_transpose", (1, 24, 9, 13, 15), (24, 20, 3, 3, 3), {"stride": 2, "padding": "same"}),
    Problem("conv_transpose", (1, 21, 30, 34), (21, 1, 16, 16), {"stride": 8, "padding": 4, "groups": 21}),
    Problem("depthwise_conv", (2, 72, 57, 63), (72, 1, 5, 5), {"padding": 2}, activation="hard_swish"),
    Problem("depthwise_conv", (1, 20, 40, 44), (20, 1, 31, 31), {"padding": "same"}),
    Problem("upsample", (2, 21, 65, 71), geometry={"scale": 2, "mode": "linear"}),
    Problem("upsample", (1, 40, 65, 71), geometry={"scale": 3}),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("problem", ACL_PROBLEMS, ids=lambda problem: problem.operator)
@pytest.mark.also_on_opencl(every=37)
def test_arm_compute_library_shapes(problem, layout):
    problem = replace(problem, layout=layout)
    problem.check(problem.layer()(problem.x))


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("operator", OPERATORS)
@settings(max_examples=50)
@given(data=st.data())
def test_random_geometry(operator, instruction_set, data):
    problem = data.draw(problems([operator]))
    with using(instruction_set):
        layer = problem.layer(method=data.draw(st.sampled_from(["auto", "direct"])))
        # NaN shows any output that is left unwritten.
        out = np.full(layer.output_shape(problem.x.shape), np.nan, np.float32)
        problem.check(layer(problem.x, out=out))


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activation(activation, instruction_set):
    problem = Problem("conv", (1, 1, 2001), (1, 1, 1), has_bias=False, activation=activation)
    x = np.linspace(-12, 12, 2001, dtype=np.float32).reshape(problem.shape) / problem.weights[0]
    x[0, 0, 7] = np.nan
    with using(instruction_set):
        problem.check(problem.layer()(x), x)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("problem", LARGE_PROBLEMS, ids=lambda problem: problem.operator)
def test_large_layers_give_the_same_bits_on_any_number_of_threads(problem, layout):
    problem = replace(problem, layout=layout)
    upfold.set_num_threads(1)
    alone = problem.layer()(problem.x)
    problem.check(alone)
    for threads in (2, 3, 7):
        upfold.set_num_threads(threads)
        np.testing.assert_array_equal(problem.layer()(problem.x).view(np.uint32), alone.view(np.uint32))


@pytest.mark.parametrize("operator", OPERATORS)
@settings(max_examples=25)
@given(data=st.data())
def test_non_finite_inputs_reach_exactly_the_references_outputs(operator, data):
    problem = data.draw(problems([operator], activations=["relu"]))
    x = problem.x.copy()
    for _ in range(data.draw(st.integers(1, 3))):
        x.flat[data.draw(st.integers(0, x.size - 1))] = data.draw(st.sampled_from([np.nan, np.inf, -np.inf]))
    layer = problem.layer()
    problem.check(layer(x), x)
    problem.check(layer(problem.x))  # nothing lingers in scratch memory


@pytest.mark.also_on_opencl(every=1)
def test_a_linear_resize_keeps_an_infinity_that_it_does_not_blend():
    y = upfold.upsample(
        np.array([[[np.inf, 0, -np.inf]]], np.float32), size=5, mode="linear", align_corners=True
    )
    np.testing.assert_array_equal(y, [[[np.inf, np.inf, 0, -np.inf, -np.inf]]])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("problem", [LARGE_PROBLEMS[i] for i in (0, 4, 9, 11)], ids=lambda p: p.operator)
def test_one_layer_serves_any_size(problem, layout):
    layer = replace(problem, layout=layout).layer()
    for batch, height, width in [(1, 9, 30), (3, 1, 1), (0, 4, 4), (1, 21, 5), (1, 9, 30)]:
        resized = replace(problem, shape=(batch, problem.shape[1], height, width), layout=layout)
        resized.check(layer(resized.x))

"""The 8-bit reference against the float64 one, and against values worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from problems import ACTIVATIONS, BYTES, Problem, problems, with_dtype

import upfold
from upfold import Quantization, reference

UNIT = {name: Quantization(1) for name in ("input_quant", "weight_quant", "output_quant")}


def real(q, quantization):
    return (q.astype(np.float64) - quantization.zero_point) * quantization.scale


def real_weights(problem):
    weight, bias = problem.weights
    quantization = problem.quantization["weight_quant"]
    outputs = np.arange(len(weight))[:, None]
    if problem.operator == "conv_transpose":
        group = outputs // (len(weight) // problem.geometry["groups"])
        outputs = group * weight.shape[1] + np.arange(weight.shape[1])
    outputs = outputs.reshape(outputs.shape + (1,) * (weight.ndim - 2))
    scales, zeros = (np.resize(it, outputs.max() + 1) for it in (quantization.scale, quantization.zero_point))
    real_bias = None if bias is None else bias * scales * problem.quantization["input_quant"].scale
    return (weight - zeros[outputs]) * scales[outputs], real_bias


def assert_nearest_steps(stored, values, quantization):
    limits = np.iinfo(stored.dtype)
    steps = np.clip(values / quantization.scale + quantization.zero_point, limits.min, limits.max)
    np.testing.assert_allclose(stored, steps, rtol=0, atol=0.501)


@settings(max_examples=150)
@given(problem=problems(activations=[], dtypes=BYTES))
def test_results_are_the_steps_nearest_to_the_real_layers(problem):
    source = problem.quantization.get("input_quant", Quantization(1))
    weights = real_weights(problem) if problem.weights else ()
    function = getattr(reference, problem.operator)
    values = function(real(problem.x, source), *weights, **problem.geometry, layout=problem.layout)
    assert_nearest_steps(problem.expected(), values, problem.quantization.get("output_quant", source))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_act_on_the_requantized_result(activation):
    plain = with_dtype(Problem("conv", (1, 8, 40), (8, 8, 3)), "int8", seed=1)
    quantization = plain.quantization["output_quant"]
    values = reference.upsample(real(plain.expected(), quantization), 1, activation=activation)
    assert_nearest_steps(replace(plain, activation=activation).expected(), values, quantization)


def test_padding_counts_as_the_zero_point_and_ties_go_to_even():
    x, weight = np.array([[[11, 13]]], np.uint8), np.array([[[3, 4]]], np.uint8)
    y = reference.conv(
        x,
        weight,
        [1],
        padding=[(2, 1)],
        input_quant=Quantization(0.5, 10),
        weight_quant=Quantization(2, 2),
        output_quant=Quantization(2, 101),
    )
    # The sums are 1, 3, 8 and 4.
    assert y.tolist() == [[[101, 103, 105, 103]]]


def test_linear_upsampling_rounds_once():
    x = np.array([[[[0, 2], [1, 255]]]], np.uint8)
    y = reference.upsample(x, size=3, mode="linear", align_corners=True)
    assert y.tolist() == [[[[0, 1, 2], [0, 64, 128], [1, 128, 255]]]]


@pytest.mark.parametrize(("dtype", "keywords"), [(np.uint8, {}), (np.float32, UNIT)])
def test_types_and_quantization_must_go_together(dtype, keywords):
    with pytest.raises(upfold.Error, match="8"):
        reference.conv(np.ones((1, 1, 1), dtype), np.ones((1, 1, 1), np.int8), **keywords)


@pytest.mark.parametrize("operator", ["conv", "conv_transpose"])
def test_random_problems_are_not_hidden_by_saturation(operator):
    problem = Problem(operator, (1, 16, 12, 12), (16, 16, 3, 3), {"stride": 2, "padding": 1})
    results = [with_dtype(problem, "int8", seed).expected() for seed in range(60)]
    assert np.mean([(y > -128) & (y < 127) for y in results]) > 0.85
    assert np.median([np.unique(y).size for y in results]) > 100

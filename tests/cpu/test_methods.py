"""Every method, forced on random geometry and cut into random boxes."""

import numpy as np
import pytest
from forcing import forcing_boxes, forcing_method
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from instruction_sets import INSTRUCTION_SETS, using
from problems import problems

METHODS = {
    "direct": ["conv", "conv_transpose", "depthwise_conv"],
    "depthwise": ["depthwise_conv", "conv_transpose"],
    "winograd": ["conv", "conv_transpose"],
    "cook-toom": ["conv", "conv_transpose"],
    "stacked direct": ["conv_transpose"],
    "stacked winograd": ["conv_transpose"],
    "stacked cook-toom": ["conv_transpose"],
}


@pytest.mark.parametrize("name", METHODS)
@settings(suppress_health_check=list(HealthCheck))
@given(data=st.data(), seed=st.integers(0, 1000), isa=st.sampled_from(INSTRUCTION_SETS))
def test_forced_method(name, data, seed, isa):
    problem = data.draw(problems(METHODS[name]))
    with using(isa), forcing_method(name, seed) as used:
        layer, cut_layer = problem.layer(), problem.layer()
        layer.explain(problem.x.shape)
        assume(used)
        y = layer(problem.x)
        problem.check(y)
        with forcing_boxes(seed):
            np.testing.assert_array_equal(cut_layer(problem.x), y)

        spoiled = problem.x.copy()
        spoiled.flat[seed * 7919 % spoiled.size] = (np.nan, np.inf)[seed % 2]
        problem.check(layer(spoiled), spoiled)


@given(problem=problems(["upsample"]), seed=st.integers(0, 1000), isa=st.sampled_from(INSTRUCTION_SETS))
def test_upsampling_in_random_boxes(problem, seed, isa):
    with using(isa), forcing_boxes(seed):
        problem.check(problem.layer()(problem.x))

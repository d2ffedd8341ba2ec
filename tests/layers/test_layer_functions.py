"""The functions, and their reuse of prepared layers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import OPERATORS, Problem, problems

import upfold
from upfold.api.layer_cache import LayerCache


@pytest.mark.parametrize("operator", OPERATORS)
@settings(max_examples=15)
@given(data=st.data())
def test_functions_give_what_layers_give(operator, data):
    problem = data.draw(problems([operator]))
    expected = problem.layer()(problem.x)
    np.testing.assert_array_equal(problem.call_function(), expected)
    out = np.empty_like(expected)
    assert problem.call_function(out=out) is out
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("operator", ["conv", "conv_transpose", "depthwise_conv"])
def test_a_change_to_any_one_weight_is_noticed(operator):
    problem = Problem(operator, (1, 4, 9), (4, 1, 9) if operator == "depthwise_conv" else (4, 4, 3))
    problem.check(problem.call_function())
    for array in problem.weights:
        for index in range(array.size):
            array.flat[index] += 1
            problem.check(problem.call_function())


def test_a_changed_list_of_options_is_noticed():
    padding = [[0, 1]]
    assert upfold.conv([[[1.0]]], [[[2.0]]], padding=padding).tolist() == [[[2, 0]]]
    padding[0].reverse()
    assert upfold.conv([[[1.0]]], [[[2.0]]], padding=padding).tolist() == [[[0, 2]]]


def test_a_bad_option_is_refused_after_an_equal_good_one():
    upfold.conv([[[1.0]]], [[[2.0]]], stride=2)
    with pytest.raises(upfold.Error, match="stride"):
        upfold.conv([[[1.0]]], [[[2.0]]], stride=2.0)


def test_threads_may_call_functions_with_their_own_weights():
    x = np.ones((1, 1, 4), np.float32)
    factors = [i % 150 for i in range(450)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda factor: upfold.conv(x, [[[factor]]]).mean(), factors)
    assert list(results) == factors


def fetch(cache, value, size=1):
    return cache.layer_with_weights(upfold.Conv, np.full((1, 1, size), value, np.float32), None, {})


def test_equal_weights_share_a_layer():
    cache = LayerCache()
    first, other = fetch(cache, 1), fetch(cache, 2)
    assert first is not other
    assert fetch(cache, 1) is first and fetch(cache, 2) is other


@pytest.mark.parametrize("limit", [{"max_layers": 2}, {"max_weight_bytes": 8}], ids=str)
def test_the_layer_used_longest_ago_is_dropped(limit):
    cache = LayerCache(**limit)
    first, second = fetch(cache, 1), fetch(cache, 2)
    fetch(cache, 1)
    fetch(cache, 3)
    assert fetch(cache, 1) is first
    assert fetch(cache, 2) is not second


def test_a_layer_too_large_to_keep_pushes_nothing_out():
    cache = LayerCache(max_weight_bytes=8)
    small = fetch(cache, 1)
    assert fetch(cache, 1, size=3) is not fetch(cache, 1, size=3)
    assert fetch(cache, 1) is small

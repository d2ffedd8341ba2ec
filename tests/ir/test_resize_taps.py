"""The positions of a resize, against PyTorch and against exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from graphs import built

from upfold.ir.ops.resize import Resize, ResizeAxis
from upfold.support.errors import Error


def output_shape(op, shape):
    """With a free size, so that the symbolic rule is what gets checked."""
    graph = built(lambda b, x: b.add(op, x), [None] * len(shape))
    return graph.signature.bind([shape]).shape(graph.outputs[0].shape)


@pytest.mark.parametrize(("mode", "align"), [("nearest", False), ("linear", False), ("linear", True)])
def test_like_torch(mode, align):
    requests = [((s,), None) for s in (0.29, 1 / 3, 0.5, 0.7, 1, 1.1, 1.5, 2, 2.3, 3, math.pi)]
    requests += [(None, (n,)) for n in range(1, 45)]
    for length in (*range(4, 30), 100):
        ramp = torch.arange(length, dtype=torch.float64)[None, None]
        for scale, size in requests:
            op = Resize.like_torch(1, mode, scale, size, align)
            first, second, weight = op.taps((1, 1, length), 2)
            expected = torch.nn.functional.interpolate(ramp, size, scale, mode, align or None)
            assert output_shape(op, (1, 1, length)) == expected.shape
            np.testing.assert_allclose(first + (second - first) * weight, expected[0, 0], rtol=0, atol=1e-6)
            np.testing.assert_array_equal(np.clip(second - first, 0, 1), second - first)
            assert mode == "nearest" or (weight[first == second] == 0.5).all()


@pytest.mark.parametrize(
    ("rounding", "rule"),
    [
        ("floor", math.floor),
        ("ceil", math.ceil),
        ("round_prefer_floor", lambda x: math.ceil(x - Fraction(1, 2))),
        ("round_prefer_ceil", lambda x: math.floor(x + Fraction(1, 2))),
    ],
)
def test_ties(rounding, rule):
    for length in range(1, 22):
        for size in range(1, 22):
            op = Resize("nearest", (ResizeAxis(size=size),), rounding=rounding)
            positions = [Fraction((2 * o + 1) * length - size, 2 * size) for o in range(size)]
            expected = [min(max(rule(x), 0), length - 1) for x in positions]
            assert op.taps((length,), 0).first.tolist() == expected


def test_positions_are_exact_on_a_long_axis():
    length = 2**26 + 1
    first, _, weight = Resize("linear", (ResizeAxis(size=2),), "asymmetric").taps((length,), 0)
    assert (first[1], weight[1]) == (2**25, 0.5)


def test_unscaled_axes_stay_in_place():
    axes = (None, ResizeAxis(size=3), ResizeAxis(scale=1.1), ResizeAxis(scale=2))
    op, shape = Resize("nearest", axes, "tf_half_pixel_for_nn", "ceil"), (2, 3, 5, 5)
    kept = [op.sampling(shape, axis) == (size, 1, 0, 1) for axis, size in enumerate(shape)]
    assert kept == [True, True, False, False]


def test_a_resize_to_nothing_is_refused():
    with pytest.raises(Error, match="leaves no output"):
        output_shape(Resize("linear", (ResizeAxis(scale=0.1),)), (5,))

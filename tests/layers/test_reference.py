"""The reference against PyTorch in float64, and against values worked out by hand."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import ACTIVATIONS, OPERATORS, problems
from torch.nn import functional

import upfold
from upfold import reference

TORCH_ACTIVATIONS = {
    None: lambda y: y,
    "relu": functional.relu,
    "relu6": functional.relu6,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hard_swish": functional.hardswish,
    "silu": functional.silu,
    "gelu": functional.gelu,
    upfold.LeakyRelu(0.2): lambda y: functional.leaky_relu(y, 0.2),
    upfold.Clamp(-0.5, 0.75): lambda y: y.clamp(-0.5, 0.75),
}


def pad(x, pairs):
    """Zeros around `x`. A negative amount crops."""
    return functional.pad(x, [side for pair in reversed(pairs) for side in pair])


def halves(total, odd_unit_at_end):
    small, large = total // 2, (total + 1) // 2
    return (small, large) if odd_unit_at_end else (large, small)


def torch_conv(x, weight, *, stride, dilation, padding, groups=None):
    if isinstance(padding, str):
        axes = zip(x.shape[2:], weight.shape[2:], stride, dilation, strict=True)
        totals = [(k - 1) * d + 1 - (n % s or s) for n, k, s, d in axes]
        padding = [halves(max(total, 0), padding == "same") for total in totals]
    function = getattr(functional, f"conv{x.ndim - 2}d")
    return function(pad(x, padding), weight, None, stride, 0, dilation, groups or x.shape[1])


def torch_conv_transpose(x, weight, *, stride, dilation, padding, output_padding, groups, output_size=None):
    function = getattr(functional, f"conv_transpose{x.ndim - 2}d")
    y = function(x, weight, None, stride, 0, output_padding, groups, dilation)
    if not isinstance(padding, list):
        wanted = output_size or np.multiply(x.shape[2:], stride)
        excess = np.subtract(y.shape[2:], wanted).tolist()
        padding = [halves(total, padding == "same") if total > 0 else (0, total) for total in excess]
    return pad(y, [(-before, -after) for before, after in padding])


def torch_upsample(x, *, mode, scale=None, size=None, align_corners=None):
    if mode == "linear":
        return functional.interpolate(
            x, size, scale, ["linear", "bilinear", "trilinear"][x.ndim - 3], align_corners
        )
    # In float32, as `interpolate` has it, a whole position may come out just short. Repeating and
    # stepping is exact.
    for axis in range(2, x.ndim):
        if size is None:
            up, down = scale[axis - 2].as_integer_ratio()
        else:
            up, down = size[axis - 2], x.shape[axis]
        steps = torch.arange(x.shape[axis] * up // down) * down
        x = x.index_select(axis, torch.arange(x.shape[axis]).repeat_interleave(up)[steps])
    return x


def with_torch(problem):
    x = torch.from_numpy(problem.x).double()
    if problem.layout == "channels_last":
        x = x.movedim(-1, 1).contiguous()
    if problem.operator == "upsample":
        y = torch_upsample(x, **problem.geometry)
    else:
        weight, bias = problem.weights
        function = torch_conv_transpose if problem.operator == "conv_transpose" else torch_conv
        y = function(x, torch.from_numpy(weight).double(), **problem.geometry)
        if bias is not None:
            y = (y.movedim(1, -1) + torch.from_numpy(bias).double()).movedim(-1, 1)
    y = TORCH_ACTIVATIONS[problem.activation](y)
    return (y.movedim(1, -1) if problem.layout == "channels_last" else y).numpy()


@pytest.mark.parametrize("operator", OPERATORS)
@settings(max_examples=80)
@given(data=st.data())
def test_agrees_with_torch(operator, data):
    problem = data.draw(problems([operator]))
    np.testing.assert_allclose(problem.expected(), with_torch(problem), rtol=0, atol=1e-11, strict=True)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_agree_with_torch(activation):
    x = np.linspace(-30, 30, 601).reshape(1, 1, -1)
    expected = TORCH_ACTIVATIONS[activation](torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(reference.upsample(x, 1, activation=activation), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    "wanted", [{"scale": 2}, {"scale": 1.5}, {"scale": (0.5, 3)}, {"size": (9, 20)}], ids=str
)
def test_nearest_agrees_with_interpolate(wanted):
    x = np.random.default_rng(0).standard_normal((2, 3, 7, 11))
    expected = functional.interpolate(torch.from_numpy(x), wanted.get("size"), wanted.get("scale")).numpy()
    np.testing.assert_array_equal(reference.upsample(x, **wanted), expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 10, 102, 20, 200]),
        ({"padding": [(2, 1)]}, [102, 20]),
        ({"padding": "same"}, [1, 10, 102, 20]),
        ({"padding": "same_lower"}, [10, 102, 20, 200]),
        ({"output_size": 4}, [10, 102, 20, 200]),
        ({"output_size": 4, "padding": "same"}, [1, 10, 102, 20]),
        ({"output_size": 6}, [1, 10, 102, 20, 200, 0]),
        ({"output_padding": 1, "padding": 1}, [10, 102, 20, 200]),
    ],
    ids=str,
)
def test_transposed_values(options, expected):
    assert reference.conv_transpose([[[1, 2]]], [[[1, 10, 100]]], stride=2, **options).tolist() == [
        [expected]
    ]


@pytest.mark.parametrize(
    ("padding", "expected"), [("valid", [21, 32]), ("same", [21, 32, 3]), ("same_lower", [10, 21, 32])]
)
def test_ordinary_values(padding, expected):
    assert reference.conv([[[1, 2, 3]]], [[[1, 10]]], padding=padding).tolist() == [[expected]]

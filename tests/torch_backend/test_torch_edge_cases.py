"""Operators at the values, types and spellings where a converter could depart from eager mode."""

import math
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch_compiled import Net, compile_with_upfold, counting_runs, fresh_inference  # noqa: F401

import upfold
from upfold.integrations.torch import compiler

SPECIAL = torch.tensor([0.0, -0.0, 1.0, -2.5, 1e-24, 3e30, math.inf, -math.inf, math.nan])
INTEGERS = torch.tensor([0, 1, -1, 2, 7, -9, 256, 300, 255])
BYTES = INTEGERS.flip(0).byte()
PICTURE = torch.arange(1.0, 25).view(1, 2, 3, 4)
GRID = torch.stack([SPECIAL.where(SPECIAL != 3e30, 0.3)] * 2, -1)


def sampled(x, grid):
    return [
        F.grid_sample(x, grid[None, None], mode, padding, aligned)
        for mode in ("bilinear", "nearest")
        for padding in ("border", "reflection")
        for aligned in (False, True)
    ]


CASES = {
    "powers of two": (lambda x: (x.log2().floor(), x.log2().ceil()), 2.0 ** torch.arange(-126, 128)),
    "powers of ten": (
        lambda x: (x.log10().floor(), x.log10().ceil()),
        (10.0 ** torch.arange(-37, 39).double()).float(),
    ),
    "logarithms": (lambda x: (x.log2(), x.log10()), torch.cat([SPECIAL, torch.linspace(0.5, 2, 999)])),
    "roots": (lambda x: (x**0.5, x**-0.5, x**1.5), SPECIAL),
    "lengths": (lambda x: torch.hypot(x, x[:, None]), SPECIAL),
    "logic in place": (
        lambda x, n: (
            *(y.clone().logical_not_() for y in (x, n)),
            x.clone().logical_and_(n),
            n.clone().logical_or_(x),
            n.byte().logical_xor_(n),
        ),
        SPECIAL,
        INTEGERS,
    ),
    "comparisons in place": (lambda x, n: (x.clone().gt_(0), n.clone().eq_(x)), SPECIAL, INTEGERS),
    "rounded integers": (
        lambda n, u: (n.floor(), n.ceil(), n.round(), n.trunc(), u.ceil(), u.trunc()),
        INTEGERS,
        BYTES,
    ),
    "truths of bytes": (lambda u: (u.any(), u.view(3, 3).all(1)), BYTES),
    "keywords in any order": (
        lambda n, x: torch.bucketize(n, right=True, boundaries=x),
        INTEGERS,
        torch.tensor([-1.5, -0.5, 1.5]),
    ),
    "normalizing": (
        lambda x: (F.normalize(x, dim=()), F.normalize(x * (x > 4), dim=3, eps=0.0)),
        PICTURE,
    ),
    "grids without a place": (sampled, PICTURE, GRID),
    "a padding of minus zero": (lambda x: 1 / F.pad(x, (1, 1), value=-0.0), PICTURE),
    "patches by position": (lambda x: F.unfold(x, 3, 1, 1), PICTURE),
    "a dropout of nothing": (lambda x: F.dropout(x, 0.0) * 2, PICTURE),
}
# upfold does not run these, and must not take them for others.
LEFT = {
    "a wider divisor": (lambda u: u.clone().floor_divide_(torch.tensor([300])), BYTES),
    "a wider bound": (lambda u, n: u.clone().clamp_(min=n), BYTES, INTEGERS),
    "a wider exponent": (lambda u, n: u.clone().pow_(n), BYTES, INTEGERS),
    "a scaled elu": (
        lambda x: (F.elu_(x.clone(), 2.0, 3.0), torch._C._nn.elu(y := x * 2, 2.0, 3.0), y + 1),
        SPECIAL,
    ),
}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=0, equal_nan=True)


def compiled_runs(function, inputs):
    """With a region for whatever upfold takes, however little it gains."""
    with mock.patch.multiple(compiler, _may_gain=lambda node: True, seconds_saved=lambda *_: math.inf):
        actual, runs = counting_runs(compile_with_upfold(function), *inputs)
    assert_equal(actual, function(*inputs))
    return runs


@pytest.mark.parametrize("name", CASES)
def test_under_compile(name):
    function, *inputs = CASES[name]
    assert compiled_runs(function, inputs) == 1


@pytest.mark.parametrize("name", CASES)
def test_as_a_model(name):
    function, *inputs = CASES[name]
    actual = upfold.from_torch(Net(lambda net, *given: function(*given)), *inputs)(*inputs)
    actual = tuple(map(torch.tensor, actual)) if isinstance(actual, tuple) else torch.tensor(actual)
    assert_equal(actual, function(*inputs))


@pytest.mark.parametrize("name", LEFT)
def test_what_is_left_to_pytorch(name):
    function, *inputs = LEFT[name]
    compiled_runs(function, inputs)
    with pytest.raises(upfold.Error, match="cannot run the module"):
        upfold.from_torch(Net(lambda net, *given: function(*given)), *inputs)

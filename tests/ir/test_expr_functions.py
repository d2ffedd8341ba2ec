"""Each function against PyTorch in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graphs import built, program

from upfold.ir.expr import functions
from upfold.ir.expr.activations import Clamp, LeakyRelu, activation_expr
from upfold.ir.expr.core import Operand, Scalar
from upfold.ir.expr.evaluate import evaluate
from upfold.ir.ops.map import Map
from upfold.support.errors import Error

# Name: the exact function, and the share of |x| that is added to |exact| in the error's divisor.
# That share is 1 only where the definition itself subtracts nearly equal terms.
FUNCTIONS = {
    "exp": (torch.exp, 0),
    "log": (torch.log, 0),
    "sigmoid": (torch.sigmoid, 0),
    "silu": (F.silu, 0),
    "tanh": (torch.tanh, 0),
    "erf": (torch.erf, 0),
    "elu": (F.elu, 0),
    "selu": (F.selu, 0),
    "celu": (F.celu, 0),
    "softplus": (lambda x: F.softplus(x, threshold=50), 0),
    "softsign": (F.softsign, 0),
    "mish": (F.mish, 0),
    "relu": (F.relu, 0),
    "ceil": (torch.ceil, 0),
    "gelu": (F.gelu, 1),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), 1),
    "hard_swish": (F.hardswish, 1),
}
MAGNITUDES = np.concatenate(
    [np.geomspace(1e-30, 3e38, 20_000), np.linspace(0, 10, 100_001), np.arange(80, 90, 0.01)]
)
POINTS = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.inf, -np.inf, np.nan]]).astype(np.float32)


def in_numpy(expr):
    return evaluate(expr, [POINTS])


def in_a_kernel(expr):
    """With fused products, and with subnormals flushed."""
    return program(built(lambda b, x: b.add(Map(expr), x), POINTS.shape)).run((POINTS,))[0]


@pytest.mark.parametrize("run", [in_numpy, in_a_kernel])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_accurate_everywhere(name, run):
    exact_function, share = FUNCTIONS[name]
    got = run(getattr(functions, name)(Operand(0)))
    exact = exact_function(torch.from_numpy(POINTS).double())
    finite = exact.float().isfinite().numpy()
    np.testing.assert_array_equal(got[~finite], exact.float().numpy()[~finite])
    x, got, exact = POINTS[finite], got[finite], exact.numpy()[finite]
    # exp(x) is flushed below 1.2e-38, and some functions multiply it by x, about -88 there.
    error = np.maximum(np.abs(got - exact) - 1.1e-36, 0)
    divisor = np.abs(exact) + (np.abs(x) if share else 0) + 1e-300
    assert (error / divisor).max() < 5e-7


def test_saturation_is_exact():
    far = np.array([-np.inf, -3e38, -100, 100, 3e38, np.inf])
    for function in (functions.erf, functions.tanh):
        np.testing.assert_array_equal(evaluate(function(Operand(0)), [far]), np.sign(far))
    np.testing.assert_array_equal(evaluate(functions.sigmoid(Operand(0)), [far]), far > 0)
    assert evaluate(functions.exp(Operand(0)), [0]) == 1
    assert evaluate(functions.log(Operand(0)), [1]) == 0


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_extremes_pass_on_nan_from_either_side(name):
    values = np.array([-np.inf, -2, 0, 3, np.inf, np.nan], np.float32)
    ours, exact = getattr(functions, name), getattr(np, name)
    got = evaluate(ours(Operand(0), Operand(1)), [values[:, None], values])
    np.testing.assert_array_equal(got, exact(values[:, None], values))
    for value in values:
        np.testing.assert_array_equal(
            evaluate(ours(Scalar(value), Operand(0)), [values]), exact(value, values)
        )


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("relu6", [0, 1, 6, np.nan]),
        (LeakyRelu(0.25), [-1, 1, 8, np.nan]),
        (Clamp(-2, 2), [-2, 1, 2, np.nan]),
        (Clamp(high=2), [-4, 1, 2, np.nan]),
    ],
)
def test_activation_keyword(activation, expected):
    np.testing.assert_array_equal(evaluate(activation_expr(activation), [[-4, 1, 8, np.nan]]), expected)


@pytest.mark.parametrize(
    "make",
    [lambda: "rlu", lambda: ["relu"], lambda: Clamp(2, 1), lambda: Clamp(np.nan), lambda: LeakyRelu("1")],
)
def test_bad_activation_is_refused(make):
    with pytest.raises(Error, match="got"):
        activation_expr(make())

"""Each function against PyTorch in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graphs import built, program
from instruction_sets import INSTRUCTION_SETS, using

from upfold.ir.expr import functions, trigonometry
from upfold.ir.expr.activations import Clamp, LeakyRelu, activation_expr
from upfold.ir.expr.core import Operand, Scalar
from upfold.ir.expr.evaluate import evaluate
from upfold.ir.expr.power import power
from upfold.ir.ops.map import Map
from upfold.support.errors import Error, Unsupported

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
    **{
        name: (getattr(torch, name), 0)
        for name in ("expm1", "log1p", "sinh", "cosh", "asinh", "acosh", "atanh")
    },
    **{name: (getattr(torch, name), 0) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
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


def in_a_portable_kernel(expr):
    with using("portable"):
        return in_a_kernel(expr)


@pytest.mark.also_on_opencl(every=7)
@pytest.mark.parametrize("run", [in_a_kernel, in_numpy, in_a_portable_kernel])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_accurate_everywhere(name, run):
    exact_function, share = FUNCTIONS[name]
    got = run((getattr(functions, name, None) or getattr(trigonometry, name))(Operand(0)))
    exact = exact_function(torch.from_numpy(POINTS).double())
    finite = exact.float().isfinite().numpy()
    np.testing.assert_array_equal(got[~finite], exact.float().numpy()[~finite])
    x, got, exact = POINTS[finite], got[finite], exact.numpy()[finite]
    # exp(x) is flushed below 1.2e-38, and some functions multiply it by x, about -88 there.
    error = np.maximum(np.abs(got - exact) - 1.1e-36, 0)
    divisor = np.abs(exact) + (np.abs(x) if share else 0) + 1e-300
    assert (error / divisor).max() < 5e-7


def mapped(function, *arrays):
    graph = built(lambda b, *xs: b.map(function, *xs), *[x.shape for x in arrays], dtype=arrays[0].dtype.name)
    return program(graph).run(arrays)[0]


@pytest.mark.parametrize("instruction_set", [INSTRUCTION_SETS[0], "portable"])
def test_sines_never_pass_one_and_keep_their_zeros(instruction_set, monkeypatch):
    monkeypatch.setenv("UPFOLD_ISA", instruction_set)
    quarter = np.float32(np.pi / 2).view(np.int32)
    x = np.arange(quarter - 20_000, quarter + 20_000, dtype=np.int32).view(np.float32)
    assert mapped(trigonometry.sin, x).max() == 1
    zeros = np.float32([0.0, -0.0])
    assert mapped(trigonometry.sin, zeros).tobytes() == zeros.tobytes()
    np.testing.assert_array_equal(mapped(trigonometry.cos, zeros), 1)
    near_roots = (np.arange(1, 400_000) * (np.pi / 2)).astype(np.float32)
    for ours, exact in ((trigonometry.sin, np.sin), (trigonometry.cos, np.cos)):
        np.testing.assert_allclose(mapped(ours, near_roots), exact(near_roots.astype(np.float64)), 5e-7)


SPECIAL = np.float32([0, 0.3, 0.5, 1, 1.001, 2, 2.5, 3, 7, 17, 1e-9, 1e10, 3e38, np.inf, np.nan])
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])


def assert_like(got, exact, allowed):
    with np.errstate(over="ignore"):
        exact = exact.astype(np.float32)
    np.testing.assert_allclose(got, exact, allowed, 2e-38)
    np.testing.assert_array_equal(*(np.signbit(x[~np.isnan(exact)]) for x in (got, exact)))


@pytest.mark.also_on_opencl(every=1)
def test_atan2():
    y, x = SPECIAL[:, None], SPECIAL[None]
    assert_like(mapped(trigonometry.atan2, y, x), np.arctan2(y, x, dtype=np.float64), 5e-7)


@pytest.mark.also_on_opencl(every=1)
@np.errstate(all="ignore")
def test_powers_of_floats():
    x, y = SPECIAL[:, None], SPECIAL[None]
    assert_like(mapped(power, x, y), np.power(x, y, dtype=np.float64), 1e-6)
    x, y = (
        np.geomspace(1e-30, 1e30, 1001, dtype=np.float32)[:, None],
        np.linspace(-9, 9, 143, dtype=np.float32)[None],
    )
    assert_like(mapped(power, x, y), np.power(x, y, dtype=np.float64), 1e-6)
    x, y = np.arange(-9, 10, dtype=np.float32)[:, None], np.arange(8, dtype=np.float32)[None]
    np.testing.assert_array_equal(mapped(power, x, y), x.astype(np.int64) ** y.astype(np.int64))


@pytest.mark.parametrize("exponent", [0, 1, 2, 5, 16, 17, -1, -3, 0.5, -0.5, 0.25, np.inf])
@np.errstate(all="ignore")
def test_constant_powers(exponent):
    exact = np.power(SPECIAL, np.full(SPECIAL.shape, exponent), dtype=np.float64)
    assert_like(mapped(lambda x: power(x, exponent), SPECIAL), exact, 1e-6)


@pytest.mark.also_on_opencl(every=2)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_powers_of_integers(dtype):
    x, y = (
        np.array([[-7], [-2], [-1], [0], [1], [3], [1000]], dtype),
        np.array([[0, 1, 2, 19, 39, 1001]], dtype),
    )
    np.testing.assert_array_equal(mapped(power, x, y), x**y)
    np.testing.assert_array_equal(mapped(lambda x: power(x, 39), x), x**39)
    np.testing.assert_array_equal(mapped(lambda x: power(x, -3), x), np.where(abs(x) == 1, x, 0))
    roots = np.arange(500, dtype=dtype)
    np.testing.assert_array_equal(mapped(lambda x: power(x, 0.5), roots * roots), roots)


@pytest.mark.also_on_opencl(every=9)
@pytest.mark.parametrize(
    "name", ["exp", "log", "expm1", "log1p", "tanh", "sigmoid", "softplus", "sinh", "asinh", "atanh"]
)
def test_float64_has_all_its_digits(name):
    sizes = np.concatenate(
        [np.geomspace(1e-300, 1e300, 2000), np.linspace(0, 4, 2001), np.arange(690, 712, 0.1)]
    )
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]])
    exact = FUNCTIONS[name][0](torch.from_numpy(x)).numpy()
    if name == "sinh":  # PyTorch's overflows early
        with np.errstate(over="ignore"):
            exact = np.sinh(x)
    np.testing.assert_allclose(mapped(getattr(functions, name), x), exact, 1e-15, 2 * np.finfo(float).tiny)


@np.errstate(all="ignore")
def test_powers_in_float64():
    x, y = SPECIAL[:, None].astype(np.float64), SPECIAL[None].astype(np.float64)
    np.testing.assert_allclose(mapped(power, x, y), x**y, 1e-14, 4e-308)


def test_float64_is_refused_where_it_would_not_be_accurate():
    for function in (functions.erf, trigonometry.sin, trigonometry.atan):
        with pytest.raises(Unsupported, match="float64"):
            function(Operand(0, "float64"))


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

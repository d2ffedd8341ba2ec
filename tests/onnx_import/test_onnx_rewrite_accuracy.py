"""No rewrite loses what the file's own order of operations has, and statistics are stable."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from instruction_sets import INSTRUCTION_SETS, using
from onnx import TensorProto
from onnx_sketch import Sketch, run_onnxruntime
from quantized_sketch import TypedSketch

import upfold

everywhere = pytest.mark.also_on_opencl(every=1)
PRESSURE = np.float32(101325)
BYTES = np.arange(256, dtype=np.float32).reshape(1, 4, 8, 8)
EYE = np.eye(4).reshape(4, 4, 1, 1)


def run(x, build):
    """The passes are the same for any method. This one keeps tensor cores from rounding an identity."""
    s = TypedSketch()
    model = s.model(build(s, s.typed_input(x)))
    return upfold.load(model, method="direct")(x), run_onnxruntime(model, x)[0]


def steps_with(s, x, *steps):
    for op_type, *constants in steps:
        x = s.node(op_type, x, *constants)
    return x


def by_channel(value):
    return np.full((4, 1, 1), value)


EXACT = {
    "division": [("Div", 255.0), ("Sub", 1.0), ("Neg",), ("Sqrt",)],
    "division by channel": [("Div", by_channel(255.0)), ("Sub", 1.0)],
    "division and floor": [("Div", 41.0), ("Floor",)],
    "there and back": [("Div", 255.0), ("Mul", 255.0)],
    "a rounded product": [("Mul", 1 / 255), ("Sub", 1.0), ("Neg",), ("Sqrt",)],
    "a large mean": [("Add", PRESSURE), ("Sub", by_channel(PRESSURE + 100)), ("Mul", 0.3)],
    "rounding by addition": [("Mul", 0.3), ("Add", 1.5 * 2**23), ("Sub", 1.5 * 2**23)],
    "overflow": [("Mul", 1e28), ("Mul", 1e9), ("Mul", 1e-9)],
    "division before a convolution": [("Div", 255.0), ("Conv", EYE)],
    "product before a convolution": [("Mul", 1 / 255), ("Conv", EYE, -np.ones(4))],
    "a mean after a convolution": [("Conv", EYE), ("Sub", 100.0), ("Mul", 0.3)],
    "a share of counted pixels": [("Conv", np.ones((4, 1, 1, 1)).repeat(4, 1)), ("Div", 9.0), ("Floor",)],
}


@everywhere
@pytest.mark.parametrize("name", EXACT)
def test_arithmetic_is_done_as_written(name):
    np.testing.assert_array_equal(*run(BYTES, lambda s, x: steps_with(s, x, *EXACT[name])))


@everywhere
def test_equal_products_cancel():
    x = Sketch().normal(1, 4, 8, 8)
    got, _ = run(x, lambda s, x: s.node("Sub", s.node("Mul", x, x), s.node("Pow", x, 2.0)))
    assert not got.any()


def any_floats():
    """Far enough from the subnormals, which are flushed."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(4096) * 10 ** rng.uniform(-24, 37, 4096)
    x[:8] = [0.0, -0.0, np.inf, -np.inf, np.nan, 3.4e38, 255, 6]
    return x.astype(np.float32).reshape(1, 1, 64, 64)


def check_division(divisor, in_a_store):
    x, before = any_floats(), [("Conv", np.ones((1, 1, 1, 1)))] * in_a_store
    np.testing.assert_array_equal(*run(x, lambda s, x: steps_with(s, x, *before, ("Div", divisor))))


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("in_a_store", [False, True])
def test_division_is_correctly_rounded(instruction_set, in_a_store):
    with using(instruction_set):
        for divisor in (6.0, -255.0, 0.229, 2**0.5, 0.25, 0.0):
            check_division(divisor, in_a_store)


@pytest.mark.parametrize("default_device", ["opencl"], indirect=True)
@pytest.mark.parametrize("promised", [False, True])
def test_division_and_roots_are_correctly_rounded_on_a_device(default_device, promised):
    from upfold.backends.gpu.drivers.opencl import program

    target_of = program.target_of
    with mock.patch.object(program, "target_of", lambda d: replace(target_of(d), exact_division=promised)):
        check_division(6.0, True)
        got, _ = run(np.abs(any_floats()), lambda s, x: s.node("Sqrt", x))
    np.testing.assert_array_equal(got, np.sqrt(np.abs(any_floats())))


def batch_norm(s, x):
    return s.node("BatchNormalization", x, *(np.full(4, value) for value in (1.0, 0.0, PRESSURE, 9.0)))


@everywhere
@pytest.mark.parametrize(
    "standardize",
    [
        lambda s, x: steps_with(s, x, ("Sub", PRESSURE), ("Div", 3.0)),
        lambda s, x: steps_with(s, x, ("Add", by_channel(-PRESSURE)), ("Mul", by_channel(1 / 3))),
        lambda s, x: steps_with(s, x, ("Conv", EYE, np.full(4, -PRESSURE)), ("Mul", 1 / 3)),
        lambda s, x: s.node("Conv", s.node("Conv", x, EYE, np.full(4, -PRESSURE)), EYE / 3),
        batch_norm,
    ],
    ids=["divided", "by channel", "in a bias", "in two layers", "batch normalization"],
)
def test_a_large_mean_is_taken_off_before_a_convolution(standardize):
    x, weight = PRESSURE + 3 * Sketch().normal(1, 4, 8, 8), Sketch().normal(4, 4)
    got, _ = run(x, lambda s, x: s.node("Conv", standardize(s, x), weight[..., None, None]))
    exact = np.einsum("oi,nihw->nohw", weight, (x.astype(np.float64) - PRESSURE) / 3)
    np.testing.assert_allclose(got, exact, rtol=0, atol=1e-5)


MEANS = {
    "picture": ((1, 3, 700, 300), lambda s, x: s.node("GlobalAveragePool", x)),
    "row": ((1, 1, 1, 300_000), lambda s, x: s.node("ReduceMean", x, [2, 3])),
    "column": ((1, 20, 30_000, 1), lambda s, x: s.node("ReduceMean", x, [2])),
    "window": ((1, 3, 200, 100), lambda s, x: s.node("AveragePool", x, kernel_shape=[200, 100])),
}


@everywhere
@pytest.mark.parametrize("name", MEANS)
def test_a_long_mean_is_right_to_its_last_bit(name):
    shape, build = MEANS[name]
    flat = np.full(shape, 250.1, np.float32)
    assert (run(flat, build)[0] == np.float32(250.1)).all()
    x = flat + 0.05 * Sketch().normal(*shape)
    exact = x.mean((2, 3), np.float64, keepdims=True)
    np.testing.assert_allclose(run(x, build)[0], exact, rtol=0, atol=np.spacing(np.float32(250)))
    x[:, :, 0, 0] = np.inf
    assert (run(x, build)[0] == np.inf).all()


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_a_long_mean_on_each_instruction_set(instruction_set):
    with using(instruction_set):
        test_a_long_mean_is_right_to_its_last_bit("column")


@everywhere
@pytest.mark.parametrize(
    "mean",
    [
        lambda s, x: s.node("ReduceMean", x, [2, 3]),
        lambda s, x: s.node("ReduceMean", x, [1]),
        lambda s, x: s.node("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4),
    ],
    ids=["pixels", "channels", "window"],
)
def test_a_variance_does_not_overflow_in_float16(mean):
    def standardized(s, x):
        distance = s.node("Sub", x, mean(s, x))
        return s.node("Div", distance, s.node("Sqrt", mean(s, s.node("Mul", distance, distance))))

    x = (1000 * Sketch().normal(1, 8, 12, 12)).astype(np.float16)
    got, exact = run(x, standardized)[0], run(x.astype(np.float32), standardized)[1]
    np.testing.assert_allclose(got, exact, rtol=1e-3, atol=1e-5)


def test_the_processor_convolves_squares_in_float32():
    x, box = np.full((1, 4, 8, 8), 1000, np.float16), np.full((4, 4, 2, 2), 1 / 16, np.float16)
    got, _ = run(x, lambda s, x: s.node("Sqrt", s.node("Conv", s.node("Mul", x, x), box)))
    assert (got == 1000).all()


@everywhere
def test_a_cast_to_float16_and_back_rounds():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        ties = (halves[:-1].astype(np.float32) + halves[1:]) / 2
        x = np.concatenate(
            [ties, np.nextafter(ties, np.float32(0)), any_floats().ravel(), [65519, 65520]], dtype="f"
        )
        expected = x.astype(np.float16).astype(np.float32)
    got, _ = run(
        x, lambda s, x: s.node("Cast", s.node("Cast", x, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
    )
    np.testing.assert_array_equal(got, expected)

"""Tensors of every type through Map, casts and the kernels that move them, against NumPy and ml_dtypes."""

import itertools
import operator
from typing import get_args

import ml_dtypes
import numpy as np
import pytest
from graphs import built, conv, normal, program
from instruction_sets import INSTRUCTION_SETS, using

from upfold.ir.expr import arithmetic, functions
from upfold.ir.expr.core import equal, where
from upfold.ir.interpreter import interpret
from upfold.ir.ops.depth_to_space import DepthToSpace
from upfold.ir.ops.pad import Pad
from upfold.ir.values import constant
from upfold.support.types import CodedType, NumpyType, as_bits

INTEGERS = [name for name in get_args(NumpyType) if "int" in name]
FLOATS = ["float16", "float32", "float64"]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge]


def samples(dtype):
    """The extremes, and numbers of every size."""
    rng = np.random.default_rng(0)
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        spread = rng.standard_normal(30) * 10.0 ** rng.integers(-2, 4, 30)
        return np.array([0, 1, -1, 2.5, -3.5, 7, np.inf, -np.inf, np.nan, *spread], dtype)
    limits = np.iinfo(dtype)
    spread = rng.integers(limits.min, limits.max, 30, dtype) >> rng.integers(0, limits.bits, 30).astype(dtype)
    small = np.array([0, 1, -1, 2, -3, 7, 8, 31, 32, 63, 64]).astype(dtype)
    return np.concatenate([np.array([limits.min, limits.max], dtype), small, spread])


def check(function, arrays, wanted, compare=np.testing.assert_array_equal):
    """Both the kernels and the graph's own meaning."""
    graph = built(function, *[[None] * x.ndim for x in arrays], dtype=arrays[0].dtype.name)
    for results in (program(graph).run(tuple(arrays)), interpret(graph, arrays)):
        for index, (got, exact) in enumerate(zip(results, wanted, strict=True)):
            assert got.dtype == exact.dtype, index
            compare(got, exact, err_msg=f"output {index}")


def check_pairs(dtype, pairs):
    """Each of ours beside NumPy's, on all pairs of samples."""
    x, y = samples(dtype)[:, None], samples(dtype)[None]
    with np.errstate(all="ignore"):
        wanted = [exact(x, y) for _, exact in pairs]
    check(lambda b, x, y: [b.map(ours, x, y) for ours, _ in pairs], (x, y), wanted)


def integer_pairs():
    same = [operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor, *COMPARISONS]
    return [
        *zip(same, same, strict=True),
        (equal, np.equal),
        (functions.maximum, np.maximum),
        (functions.minimum, np.minimum),
        (arithmetic.quotient, lambda x, y: (x - np.fmod(x, y)) // y),
        (arithmetic.floor_divide, np.floor_divide),
        (arithmetic.mod, np.mod),
        (arithmetic.fmod, np.fmod),
        (arithmetic.shift_left, np.left_shift),
        (arithmetic.shift_right, np.right_shift),
        (lambda x, y: functions.absolute(x) ^ functions.sign(y), lambda x, y: abs(x) ^ np.sign(y)),
        (lambda x, y: where(x < y, ~x, -y), lambda x, y: np.where(x < y, ~x, -y)),
    ]


def float_pairs():
    same = [operator.add, operator.mul, operator.truediv, *COMPARISONS]
    return [
        *zip(same, same, strict=True),
        (equal, np.equal),
        (arithmetic.fmod, np.fmod),
        (arithmetic.mod, np.mod),
        (lambda x, y: functions.is_nan(x) | functions.is_inf(y), lambda x, y: np.isnan(x) | np.isinf(y)),
        (lambda x, y: functions.nearest(x) + functions.floor(y), lambda x, y: np.rint(x) + np.floor(y)),
    ]


@pytest.mark.also_on_opencl(every=3)
@pytest.mark.parametrize("dtype", ["int64", "int8", "uint8", "uint32", "int16", "uint16", "int32", "uint64"])
def test_integer_arithmetic_is_exact(dtype):
    check_pairs(dtype, integer_pairs())


@pytest.mark.also_on_opencl(every=1)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_arithmetic_is_ieee(dtype):
    check_pairs(dtype, float_pairs())


@pytest.mark.also_on_opencl(every=1)
def test_logic():
    same = [operator.and_, operator.or_, operator.xor, operator.lt, lambda x, y: ~x & y]
    check_pairs("bool", [*zip(same, same, strict=True), (equal, np.equal)])


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS[-2:])
def test_other_instruction_sets(instruction_set):
    with using(instruction_set):
        check_pairs("uint64", integer_pairs()[6:])
        check_pairs("float64", float_pairs()[6:])


@pytest.mark.also_on_opencl(every=1)
def test_a_remainder_is_exact_however_large_the_quotient():
    x, y = np.float32([[3e38], [-1e20], [16777215]]), np.float32([[3, 1e-30, 0.1, 2e38]])
    check(lambda b, x, y: b.map(arithmetic.fmod, x, y), (x, y), [np.fmod(x, y)])


@pytest.mark.also_on_opencl(every=1)
def test_constants_keep_all_their_digits():
    x, large = samples("int64"), 2**60 + 1

    def function(b, x):
        return [b.map(operator.add, x, constant(large)), b.map(arithmetic.mod, x, constant(-1000003))]

    check(function, (x,), [x + large, x % -1000003])
    check(lambda b, x: b.map(operator.mul, x, constant(0.1)), (y := samples("float64"),), [y * 0.1])


@pytest.mark.also_on_opencl(every=2)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_fused_steps_wrap_as_separate_ones_do(dtype):
    def function(b, x):
        return b.cast(b.map(lambda x: arithmetic.quotient(x, 2), b.map(operator.mul, x, x)), "int64")

    x = samples(dtype)
    check(function, (x,), [np.trunc(x * x / 2).astype(np.int64)])


@pytest.mark.also_on_opencl(every=1)
def test_a_convolution_stores_conditions_and_wide_integers():
    def function(b, x):
        wide = b.map(lambda y: y + (2**40 + 1), b.cast(conv(b, x, 20), "int64"))
        return [wide, b.map(lambda y: y > 0.25, conv(b, x, 70, 3))]

    x = normal(1, 8, 9, 9) * 3
    graph = built(function, x.shape)
    for got, wanted in zip(program(graph).run((x,)), interpret(graph, [x]), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.also_on_opencl(every=6)
@pytest.mark.parametrize("source", get_args(NumpyType))
def test_casts(source):
    x, others = samples(source), [name for name in get_args(NumpyType) if name != source]
    if source in FLOATS:  # an integer type takes only what fits it
        check(lambda b, x: b.cast(x, "bool"), (x,), [x.astype(bool)])
        x = abs(x[abs(x) < 128])
    with np.errstate(over="ignore"):
        check(lambda b, x: [b.cast(x, to) for to in others], (x,), [x.astype(to) for to in others])


@pytest.mark.also_on_opencl(every=3)
@pytest.mark.parametrize("dtype", get_args(CodedType))
def test_coded_types_are_those_of_ml_dtypes(dtype):
    bits = (ml_dtypes.iinfo if "int" in dtype else ml_dtypes.finfo)(dtype).bits
    every = np.arange(2**bits, dtype=f"u{np.dtype(dtype).itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        values = every.astype(np.float32)
    check(lambda b, x: b.cast(x, "float32"), (every,), [values])
    if "int" in dtype:
        values = np.arange(-20, 20)
    elif dtype != "float8_e8m0fnu":
        finite = np.sort(values[np.isfinite(values)])
        ties = finite[1:] / 2 + finite[:-1] / 2
        beyond = finite[-1] + (finite[-1] - finite[-2]) * np.float32([0.4, 0.5, 0.6])
        values = np.concatenate([values, ties, np.nextafter(ties, 0), beyond, -beyond, np.float32([3e38])])

    def same_numbers(got, wanted, err_msg):
        np.testing.assert_array_equal(got.astype(np.float32), wanted.astype(np.float32), err_msg)

    with np.errstate(all="ignore"):
        check(lambda b, x: b.cast(x, dtype), (values,), [values.astype(dtype)], same_numbers)


@pytest.mark.also_on_opencl(every=3)
@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64", "bool", "int32", "uint16", "bfloat16"])
def test_elements_move_bit_for_bit(dtype):
    shape, size = (2, 20, 5, 19), np.dtype(dtype).itemsize
    x = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (*shape, size), np.uint8)
    x = x.view(dtype)[..., 0]
    fill = {"int64": 2**60 + 1, "uint64": 2**64 - 1, "float64": 0.1, "int32": -(2**31) + 1}.get(dtype, 1)
    pads = ((0, 0), (0, 0), (0, 0), (2, 3))

    def function(b, x):
        return [
            b.transpose(x, (0, 2, 3, 1)),
            b.transpose(x, (3, 1, 0, 2)),
            b.concat([b.slice(x, 3, 18, 6, -3), x], 3),
            b.add(Pad(pads, value=fill), x),
            b.add(Pad(pads, "reflect"), x),
            b.add(DepthToSpace(2, False), x),
        ]

    graph = built(function, shape, dtype=dtype)
    for got, wanted in zip(program(graph).run((x,)), interpret(graph, [x]), strict=True):
        assert got.dtype == dtype
        np.testing.assert_array_equal(as_bits(got).view(f"u{size}"), as_bits(wanted).view(f"u{size}"))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("shape", [(70, 1), (2, 70, 1), (3, 2, 1, 5), (2, 3, 4, 1, 1), (2, 3, 4, 5, 70)])
def test_short_axes_with_every_broadcast(shape, dtype):
    """Kernels join the axes along which nothing has a gap. The slice leaves one."""
    rng = np.random.default_rng(0)
    added = program(built(lambda b, x, y: b.map(operator.add, x, y), *[[None] * len(shape)] * 2, dtype=dtype))
    for kept in itertools.product((False, True), repeat=len(shape)):
        x, y = (rng.integers(0, 99, s).astype(dtype) for s in (shape, np.where(kept, shape, 1)))
        np.testing.assert_array_equal(added.run((x, y))[0], x + y)
    for axis in range(len(shape)):
        graph = built(lambda b, x: b.map(operator.neg, b.slice(x, axis, 0, 1)), shape, dtype=dtype)  # noqa: B023
        np.testing.assert_array_equal(program(graph).run((x,))[0], -x.take([0], axis))

"""The arrays that layers take and give, and who owns them."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from instruction_sets import INSTRUCTION_SETS, using
from problems import LAYOUTS, Problem

import upfold

CONV = Problem("conv", (2, 5, 6, 7), (5, 5, 3, 3), {"padding": 1})
ONE_OF_EACH = [
    CONV,
    Problem("conv_transpose", (2, 5, 6, 7), (5, 3, 4, 4), {"stride": 2, "padding": [(0, 1), (2, 1)]}),
    Problem("depthwise_conv", (2, 5, 6, 7), (10, 1, 3, 3), {"padding": "same"}, activation="relu"),
    Problem("upsample", (2, 5, 6, 7), geometry={"scale": 2, "mode": "linear"}),
]
each_operator = pytest.mark.parametrize("problem", ONE_OF_EACH, ids=lambda problem: problem.operator)


def unaligned(array):
    return np.ndarray(array.shape, array.dtype, bytearray(b"\0" + array.tobytes()), offset=1)


WRITEABLE_FORMS = {
    "plain": np.copy,
    "big-endian": lambda a: a.astype(">f4"),
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "unaligned": unaligned,
    "unpickled": lambda a: pickle.loads(pickle.dumps(a)),
}
FORMS = {
    **WRITEABLE_FORMS,
    "list": np.ndarray.tolist,
    "float64": lambda a: a.astype(np.float64),
    "read-only": lambda a: np.broadcast_to(a, a.shape),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_float_array_gives_the_same_result(form):
    x, weight, bias = map(FORMS[form], (CONV.x, *CONV.weights))
    expected = CONV.layer()(CONV.x)
    np.testing.assert_array_equal(upfold.Conv(weight, bias, padding=1)(x), expected, strict=True)
    np.testing.assert_array_equal(upfold.conv(x, weight, bias, padding=1), expected, strict=True)


def test_masked_values_are_refused():
    CONV.check(CONV.layer()(np.ma.masked_array(CONV.x, False)))
    with pytest.raises(upfold.Error, match="the input must have no masked values"):
        CONV.layer()(np.ma.masked_greater(CONV.x, 1))


def test_subnormal_weights_do_not_trip_the_caller_s_floating_point_checks():
    weight, x = np.full((32, 32, 3, 3), 1e-39, np.float32), np.ones((1, 32, 40, 40), np.float32)
    with np.errstate(all="raise"):
        assert np.abs(upfold.Conv(weight)(x)).max() < 1e-36


@each_operator
def test_an_empty_batch(problem):
    assert problem.layer()(problem.x[:0]).shape == (0, *problem.expected().shape[1:])


def test_lists_of_whole_numbers_are_taken_as_floats():
    assert upfold.conv([[[1, 2, 3]]], [[[1, 10]]], [100]).tolist() == [[[121, 132]]]


@pytest.mark.parametrize("form", WRITEABLE_FORMS)
def test_any_writeable_float32_array_serves_as_out(form):
    expected = CONV.layer()(CONV.x)
    out = WRITEABLE_FORMS[form](np.zeros_like(expected))
    assert CONV.layer()(CONV.x, out=out) is out
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shift", [0, 9, -9])
def test_out_may_overlap_the_input(shift, layout):
    problem = replace(CONV, layout=layout)
    memory = np.zeros(problem.x.size + 18, np.float32)
    x, out = (memory[start:][: problem.x.size].reshape(problem.x.shape) for start in (9, 9 + shift))
    x[...] = problem.x
    problem.check(problem.layer()(x, out=out))


@each_operator
def test_later_calls_leave_results_alone(problem):
    layer = problem.layer()
    first, view = layer(problem.x), layer(problem.x)[1:]
    for factor in range(2, 6):
        layer(problem.x * factor)
    problem.check(first)
    np.testing.assert_array_equal(view, first[1:])
    assert first.flags.writeable and first.flags.c_contiguous


def test_an_upsample_that_changes_nothing_still_copies():
    y = upfold.upsample(CONV.x, 1)
    np.testing.assert_array_equal(y, CONV.x)
    assert not np.shares_memory(y, CONV.x)


def test_a_layer_owns_its_weights():
    weight, bias = (array.copy() for array in CONV.weights)
    layer = upfold.Conv(weight, bias, padding=1)
    weight[...], bias[...] = 0, 0
    CONV.check(layer(CONV.x))


def test_the_depth_multiplier_follows_the_input():
    layer = ONE_OF_EACH[2].layer()
    for channels in (10, 5, 2, 1, 10):
        problem = replace(ONE_OF_EACH[2], shape=(1, channels, 4, 5))
        problem.check(layer(problem.x))


def test_one_scale_suits_any_number_of_axes():
    layer = upfold.Upsample(scale=2)
    shapes = [layer.output_shape((1, 3, *[5] * axes)) for axes in (1, 2, 3)]
    assert shapes == [(1, 3, 10), (1, 3, 10, 10), (1, 3, 10, 10, 10)]


@each_operator
def test_layers_survive_pickling(problem):
    layer = problem.layer()
    before = layer(problem.x)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(layer))(problem.x), before)


@each_operator
def test_threads_may_share_a_layer(problem):
    inputs = [problem.x[..., : 2 + i % 5] + i for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(problem.layer(), inputs))
    for x, y in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(y, problem.layer()(x))


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@each_operator
def test_explain_names_the_instruction_set_and_the_result(problem, instruction_set):
    problem = replace(problem, layout="channels_last")
    with using(instruction_set):
        text = problem.layer().explain(problem.x.shape)
    # AMX is named only for steps that use it.
    assert ("avx512" if instruction_set == "amx" and "matrix unit" not in text else instruction_set) in text
    assert str(problem.expected().shape) in text


def test_importing_upfold_leaves_out_what_layers_do_not_need():
    program = "import sys, upfold; print(*{'onnx', 'typer', 'rich', 'PIL'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []

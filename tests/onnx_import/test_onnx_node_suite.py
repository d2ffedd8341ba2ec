"""ONNX's own node tests, as they are given, and with no other runtime's help."""

import re
from contextlib import suppress

import numpy as np
import pytest
from onnx_cases import REFUSED, all_cases, as_value, numeric_cases, run_natively, with_constants
from onnx_sketch import run_onnxruntime

import upfold
from upfold.frontends.onnx import cut_graph, elementwise, read_model
from upfold.frontends.onnx.convert import Conversion

# Its expected values count the overhang of a last window as padding. ONNX Runtime and PyTorch do not.
SETTLED_BY_ONNXRUNTIME = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
NOT_REFUSED = {case.name for case in numeric_cases()} - REFUSED
NATIVE = [case for case in all_cases() if case.name in NOT_REFUSED]
ANY_CONSTANTS = {
    # Without fused products, Gelu(-4) errs by 4e-7, which is more than its cases allow of so small a result.
    *elementwise.OPERATORS.keys() - {"Gelu"},
    *("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"),
    *("Concat", "ConstantOfShape", "Expand", "Flatten", "Gather", "Gemm", "MatMul", "Reshape", "Shape"),
    *("Size", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
FOLDED = [case for case in NATIVE if {node.op_type for node in case.model.graph.node} <= ANY_CONSTANTS]


def assert_right(case, results, data_set=0):
    inputs, outputs = (list(map(as_value, values)) for values in case.data_sets[data_set])
    if case.name == SETTLED_BY_ONNXRUNTIME:
        outputs = run_onnxruntime(case.model.SerializeToString(), *inputs)
    for got, expected in zip(results, outputs, strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(got, expected)
        else:
            # These cases were rounded after each step. ONNX's own runner allows this of all bfloat16.
            rtol = 2**-6 if re.match("test_attention.*_bf16", case.name) else case.rtol
            np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol, case.atol)


def assert_runs_right(case):
    for data_set, results in enumerate(run_natively(case)):
        assert_right(case, results, data_set)


def test_at_least_85_percent_are_native():
    """`test_node` runs each that counts here."""
    passing = [case for case in NATIVE if case.name != SETTLED_BY_ONNXRUNTIME]
    assert len(passing) >= 0.85 * len(numeric_cases()) > 1000


@pytest.mark.parametrize("case", NATIVE, ids=lambda case: case.name)
@pytest.mark.also_on_opencl(every=7)
def test_node(case):
    assert_runs_right(case)


def test_the_other_cases_are_refused_or_right():
    for case in all_cases():
        if case.name not in NOT_REFUSED:
            with suppress(upfold.Error):
                assert_runs_right(case)


@pytest.mark.parametrize("case", FOLDED, ids=lambda case: case.name)
def test_on_constants_alone(case):
    """They are worked out while loading, by other code than the kernels."""
    file = read_model(with_constants(case, 0).SerializeToString())
    cut, conversion = cut_graph(file.model.graph, None, None), Conversion(file)
    conversion.add_constants(cut.initializers)
    for node in cut.nodes:
        conversion.convert(node, cut.used)
    assert_right(case, [conversion.values[name].array for name in cut.outputs])

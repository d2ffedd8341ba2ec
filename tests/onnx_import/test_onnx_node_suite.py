"""ONNX's own node tests, with no other runtime's help. A case on the list fails if it is refused."""

import numpy as np
import pytest
from onnx_cases import NATIVE, all_cases, as_value, load_natively, runs_natively, with_constants
from onnx_sketch import run_onnxruntime

import upfold
from upfold.frontends.onnx import cut_graph, read_model
from upfold.frontends.onnx.convert import Conversion
from upfold.frontends.onnx.operators import OPERATORS
from upfold.frontends.onnx.opsets import OLDEST_OPSET

# Its expected values count the overhang of a last window as padding. ONNX Runtime and PyTorch do not.
SETTLED_BY_ONNXRUNTIME = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
LISTED = [case for case in all_cases() if case.name in NATIVE]
LAYER_NORMS = [c for c in all_cases() if [n.op_type for n in c.model.graph.node] == ["LayerNormalization"]]
ANY_CONSTANTS = {
    *(name for name, operator in OPERATORS.items() if operator.fold),
    *("Concat", "ConstantOfShape", "Expand", "Flatten", "Gather", "Gemm", "MatMul", "Reshape", "Shape"),
    *("Size", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
FOLDED = [
    case
    for case in all_cases()
    if {node.op_type for node in case.model.graph.node} <= ANY_CONSTANTS
    and case.model.opset_import[0].version >= OLDEST_OPSET
    and not any(word in case.name.lower() for word in ("string", "e8m0"))
]


def assert_right(case, results):
    inputs, outputs = (list(map(as_value, values)) for values in case.data_sets[0])
    if case.name == SETTLED_BY_ONNXRUNTIME:
        outputs = run_onnxruntime(case.model.SerializeToString(), *inputs)
    for got, expected in zip(results, outputs, strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(got, expected)
        else:
            np.testing.assert_allclose(got.astype(float), expected.astype(float), case.rtol, case.atol)


def assert_runs_right(case):
    model, inputs = load_natively(case)
    results = model(*inputs)
    assert_right(case, results if isinstance(results, tuple) else [results])


def test_the_suite_is_all_there():
    """An older onnx package lacks some of the cases."""
    assert len(LISTED) > 0.75 * len(NATIVE) > 400
    tested = {node.op_type for case in LISTED + FOLDED for node in case.model.graph.node}
    assert set(OPERATORS) - tested <= {"LayerNormalization", "Not", "Swish"}


@pytest.mark.parametrize("case", LISTED, ids=lambda case: case.name)
@pytest.mark.also_on_opencl(every=23)
def test_node(case):
    assert_runs_right(case)


@pytest.mark.parametrize("case", LAYER_NORMS, ids=lambda case: case.name)
def test_the_first_output_of_layer_normalization(case):
    """The cases also ask for its statistics, which only training needs."""
    inputs, (expected, *_) = case.data_sets[0]
    model = upfold.load(case.model.SerializeToString(), outputs=[case.model.graph.output[0].name])
    np.testing.assert_allclose(model(*inputs), expected, case.rtol, 1e-6, strict=True)


def test_cases_that_are_not_listed_are_refused_or_right():
    for case in all_cases():
        if case.name not in NATIVE and runs_natively(case):
            assert_runs_right(case)


@pytest.mark.parametrize("case", FOLDED, ids=lambda case: case.name)
def test_on_constants_of_any_type(case):
    """A model cannot return all of these types, so the values are taken from its conversion."""
    file = read_model(with_constants(case, 0)[0])
    cut, conversion = cut_graph(file.model.graph, None, None), Conversion(file)
    conversion.add_constants(cut.initializers)
    for node in cut.nodes:
        conversion.convert(node, cut.used)
    assert_right(case, [conversion.values[name].array for name in cut.outputs])

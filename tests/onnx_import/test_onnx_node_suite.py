"""ONNX's own node tests, for every supported operator and type."""

import copy
from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_cases import all_cases
from onnx_sketch import run_onnxruntime

import upfold
from upfold.frontends.onnx.file import TENSOR_TYPES
from upfold.frontends.onnx.operators import OPERATORS

# Of all other operators, only the first input is given at run time.
ALL_INPUTS_VARY = {"Add", "Sub", "Mul", "Div", "Sum", "Mean", "Max", "Min", "Concat", "Clip", "PRelu"}
TYPED = {"QuantizeLinear", "DequantizeLinear", "QLinearConv", "ConvInteger"}
ANY_TYPE = {"MaxPool", "Pad", "Concat", "Identity"}
UNSUPPORTED_VALUES = [
    ("mode", b"cubic"),
    ("antialias", 1),
    ("coordinate_transformation_mode", b"tf_crop_and_resize"),
    ("training_mode", 1),
]
# Its expected values count the overhang of a last window as padding. ONNX Runtime and PyTorch do not.
SETTLED_BY_ONNXRUNTIME = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def applies(case):
    graph = case.model.graph
    if len(graph.node) != 1 or len(graph.output) != 1 or "_expanded" in case.name:
        return False
    (node,) = graph.node
    if node.op_type in TYPED:
        values = [value.type.tensor_type for value in (*graph.input, *graph.output)]
        return (
            all(t.elem_type in TENSOR_TYPES for t in values[:-1])
            and values[-1].elem_type in (*TENSOR_TYPES, TensorProto.INT32)
            and "blocked" not in case.name
        )
    tensors = [value.type.tensor_type for value in (*graph.input[:1], *graph.output)]
    types = TENSOR_TYPES if node.op_type in ANY_TYPE else (TensorProto.FLOAT, TensorProto.FLOAT16)
    return (
        node.op_type in {*OPERATORS, "Constant"} - {"Pow"}  # Pow is supported for a few exponents only
        and not case.name.startswith("test_training")
        and all(t.elem_type in types and len(t.shape.dim) <= 5 for t in tensors)
        and not any((a.name, helper.get_attribute_value(a)) in UNSUPPORTED_VALUES for a in node.attribute)
        and not case.name.endswith("empty_set")  # a reduction over nothing is refused
        and not case.name.endswith("neg_steps")
    )


CASES = [case for case in all_cases() if applies(case)]


def test_the_suite_is_all_there():
    counts = Counter(case.model.graph.node[0].op_type for case in CASES)
    assert set(OPERATORS) - set(counts) <= {"Pow", "Shape", "Split", "Swish"}
    assert counts.total() >= 180
    assert counts["Resize"] >= 20
    assert counts["ConvTranspose"] >= 10


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.also_on_opencl(every=11)
def test_node(case):
    model = copy.deepcopy(case.model)
    graph = model.graph
    ((inputs, outputs),) = case.data_sets
    *inputs, expected = (
        numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x) for x in (*inputs, *outputs)
    )
    varying = len(inputs) if graph.node[0].op_type in ALL_INPUTS_VARY else 1
    for info, values in zip(graph.input[varying:], inputs[varying:], strict=True):
        graph.initializer.append(numpy_helper.from_array(values, info.name))
    if case.name == SETTLED_BY_ONNXRUNTIME:
        (expected,) = run_onnxruntime(model.SerializeToString(), *inputs)
    got = upfold.load(model.SerializeToString())(*inputs[:varying])
    np.testing.assert_allclose(got, expected, rtol=case.rtol, atol=case.atol, strict=True)

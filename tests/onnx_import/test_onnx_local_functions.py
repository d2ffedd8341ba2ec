"""Functions that a file defines for itself."""

import numpy as np
import onnx
import pytest
from onnx_sketch import assert_matches_onnxruntime

import upfold


def with_functions(last):
    imports = 'opset_import: ["": 19, "own": 1]'
    text = f"""<ir_version: 9, {imports}> g (float[n, 2, 2] x, float top)
        => (float[n, 2, 2] y, float[n, 2, 2] z)
        {{ t = own.Leak<slope = 0.5>(x, top)  y, z = own.Twice(t) }}
        <domain: "own", {imports}> Leak<slope: float = 0.25>(x, top) => (y)
        {{ t = LeakyRelu<alpha: float = @slope>(x)  y = Clip(t, , top) }}
        <domain: "own", {imports}> Twice(x) => (t, y) {{ t = own.Leak(x)  y = {last}(t) }}"""
    return onnx.parser.parse_model(text).SerializeToString()


def test_attributes_defaults_and_absent_inputs():
    assert_matches_onnxruntime(with_functions("Neg"), [(5, 2, 2), np.array(0.5, np.float32)])


def test_a_refusal_names_the_function_and_the_operator():
    with pytest.raises(upfold.Error, match=r"does not support: own.Twice with \(Det\)$"):
        upfold.load(with_functions("Det"))


def test_the_opset_may_be_left_to_the_functions():
    text = """<ir_version: 9, opset_import: ["own": 1]> g (float[2, 2, 2] x) => (float[2, 2, 2] y)
        { y = own.F(x) }
        <domain: "own", opset_import: ["": 11]> F(x) => (y) { y = Softmax(x) }"""
    x = np.ones((2, 2, 2), np.float32)
    np.testing.assert_array_equal(upfold.load(onnx.parser.parse_model(text).SerializeToString())(x), x / 4)


def test_a_function_s_graph_attribute_that_reads_outer_tensors():
    imports = 'opset_import: ["": 19, "own": 1]'
    text = f"""<ir_version: 9, {imports}> g (float[2] x) => (float[2] y)
        {{ k = Neg(x)  y = own.F<body = t () => (float[2] r) {{ r = Abs(k) }}>(x) }}
        <domain: "own", {imports}> F<body>(x) => (y)
        {{
            c = Constant<value = bool {{1}}>()
            y = If<then_branch: graph = @body, else_branch: graph = @body>(c)
        }}"""
    with pytest.raises(upfold.Error, match="a subgraph that reads outer tensors"):
        upfold.load(onnx.parser.parse_model(text).SerializeToString())

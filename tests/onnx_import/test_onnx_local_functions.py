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

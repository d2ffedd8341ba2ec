"""Write quantized ONNX models a node at a time, and state their arithmetic in NumPy."""

import numpy as np
import torch
from onnx import helper, numpy_helper
from onnx_sketch import Sketch, optimized, run_onnxruntime, steps
from test_onnx_hard_nodes import convolved

import upfold
from upfold.ir.ops.conv import Conv

f32 = np.float32
MICROSOFT = "com.microsoft"


class TypedSketch(Sketch):
    """NumPy's narrow types are kept in constants. Outputs get their types by inference."""

    def constant(self, values):
        values = np.asarray(values)
        if values.dtype.itemsize == 8:
            return super().constant(values)
        self.initializers.append(numpy_helper.from_array(values, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def typed_input(self, array):
        return self.input(*array.shape, kind=helper.np_dtype_to_tensor_dtype(array.dtype))

    def bytes(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def q(self, x, scale, zero, **attributes):
        return self.node("QuantizeLinear", x, f32(scale), zero, **attributes)

    def dq(self, x, scale, zero, **attributes):
        return self.node("DequantizeLinear", x, f32(scale), zero, **attributes)

    def qdq(self, x, scale, zero):
        return self.dq(self.q(x, scale, zero), scale, zero)

    def qconv(self, x, x_scale, before, after, kernel=(1, 1), **attributes):
        """Has results of about 1 for inputs of about 1."""
        scales = f32(self.rng.uniform(0.5, 1, after) / 64 / np.sqrt(before * np.prod(kernel)))
        weight = self.dq(self.bytes("int8", after, before, *kernel), scales, np.zeros(after, "int8"), axis=0)
        steps = self.rng.integers(-999, 999, after, "int32")
        bias = self.dq(steps, scales * f32(x_scale), np.zeros(after, "int32"), axis=0)
        return self.node("Conv", x, weight, bias, **attributes)

    def model(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "sketch", self.inputs, results, self.initializers)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def store(values, zero):
    """Rounds float32 steps into the type of `zero`."""
    assert values.dtype == f32
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(values) + int(zero), limits.min, limits.max).astype(zero.dtype)


def centred(x, zero):
    return x.astype(f32) - f32(zero)


def exact_sums(case, x, weight, bias=None):
    """`x` and `weight` are less their zero points."""
    tensors = (None if a is None else torch.from_numpy(a.astype(np.float64)) for a in (x, weight, bias))
    return convolved(case, *tensors).numpy().astype(np.int32)


def run_checked(model, expected_steps, *arrays):
    """The model's result, which must come from these steps and be within 1 of ONNX Runtime's."""
    if expected_steps is not None:
        assert steps(optimized(model)) == expected_steps
    got = upfold.load(model)(*arrays)
    (expected,) = run_onnxruntime(model, *arrays)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert np.abs(got.astype(int) - expected).max() <= 1
    assert len(np.unique(got)) > 4
    return got


def integer_convolutions(model):
    """For each convolution, whether it is an integer one."""
    return [node.inputs[1].is_integer for node in optimized(model).nodes if isinstance(node.op, Conv)]

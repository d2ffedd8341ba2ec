"""Write an ONNX model a node at a time, and compare upfold with ONNX Runtime on it."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import upfold
from upfold.frontends.onnx import cut_graph, import_cut, read_model
from upfold.ir.passes import optimize


class Sketch:
    def __init__(self, opset=19, seed=0):
        self.opset = opset
        self.rng = np.random.default_rng(seed)
        self.inputs, self.nodes, self.initializers = [], [], []

    def input(self, *shape, kind=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(f"x{len(self.inputs)}", kind, shape))
        return self.inputs[-1].name

    def node(self, op_type, *inputs, **attributes):
        """Inputs that are not names become constants: float32, unless they are integers."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(op_type, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, values):
        values = np.asarray(values)
        values = values.astype(np.int64 if values.dtype.kind == "i" else np.float32)
        self.initializers.append(numpy_helper.from_array(values, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def conv(self, x, before, after, kernel=(1, 1), group=1, transposed=False, **attributes):
        channels = (before, after // group) if transposed else (after, before // group)
        weight = self.normal(*channels, *kernel) / np.sqrt(before / group * np.prod(kernel))
        op_type = "ConvTranspose" if transposed else "Conv"
        return self.node(op_type, x, weight, self.normal(after) / 4, group=group, **attributes)

    def batch_norm(self, x, channels):
        gain, variance = self.rng.uniform(0.5, 1.5, (2, channels))
        return self.node(
            "BatchNormalization", x, gain, self.normal(channels), self.normal(channels), variance
        )

    def model(self, *outputs):
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "sketch", self.inputs, results, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def optimized(model):
    file = read_model(model)
    return optimize(import_cut(file, cut_graph(file.model.graph, None, None)).graph)


def steps(graph):
    return [type(node.op).__name__ for node in graph.nodes]


def run_onnxruntime(model, *arrays):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return session.run(None, {info.name: x for info, x in zip(session.get_inputs(), arrays, strict=True)})


def assert_close(got, expected):
    """The promise for one layer, and a bound on each element so that one wrong pixel cannot hide."""
    assert got.shape == expected.shape
    assert got.dtype == np.float32
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(got), finite)
    expected = expected[finite].astype(np.float64)
    error = np.abs(got[finite] - expected)
    assert np.sqrt(np.square(error).sum()) <= 1e-5 * np.sqrt(np.square(expected).sum())
    assert error.max(initial=0) <= 1e-4 * np.abs(expected).max(initial=0)


def assert_matches_onnxruntime(model, *runs):
    """Each run is a list with an array or a shape for each input."""
    loaded = upfold.load(model)
    rng = np.random.default_rng(1)
    for run in runs:
        arrays = [rng.standard_normal(x, np.float32) if isinstance(x, tuple) else x for x in run]
        results = loaded(*arrays)
        results = results if isinstance(results, tuple) else [results]
        for got, expected in zip(results, run_onnxruntime(model, *arrays), strict=True):
            assert_close(got, expected)

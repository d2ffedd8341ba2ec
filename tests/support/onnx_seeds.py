"""Small valid models that between them hold every operator that the importer runs or folds."""

from collections import defaultdict

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx_cases import REFUSED, numeric_cases, with_constants
from onnx_sketch import Sketch
from quantized_seeds import QUANTIZED
from signal_seeds import SIGNAL_SEEDS

from upfold.frontends.onnx.operators import OPERATORS
from upfold.frontends.onnx.source_node import SourceNode

PICTURE = (1, 4, 5, 6)
f32, u8, i8 = np.float32, np.uint8, np.int8


class _Seed(Sketch):
    """Python's floats become the model's float type, and NumPy's values keep theirs."""

    def __init__(self, opset, floats):
        super().__init__(opset)
        self.floats = floats

    def input(self, *shape, dtype=None):
        return super().input(*shape, kind=helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.floats)))

    def constant(self, values):
        values = np.asarray(values)
        values = values.astype(self.floats) if values.dtype == float else values
        self.initializers.append(numpy_helper.from_array(values, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def normal(self, *shape):
        return self.rng.standard_normal(shape)

    def bytes(self, dtype, *shape):
        return self.rng.integers(0, 256, shape).astype(dtype)

    def qdq(self, x, zero):
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, 0.0371, zero), 0.0371, zero)

    def whole(self, *outputs):
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        graph = helper.make_graph(self.nodes, "seed", self.inputs, results, self.initializers)
        domains = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        opsets = [helper.make_opsetid(*pair) for pair in sorted(domains.items())]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _convolutions(s, x):
    y = s.conv(s.node("Pad", x, [0, 0, 1, 0, 0, 0, 0, 1]), 4, 4, (3, 2), 2, strides=[1, 2], pads=[1, 0, 0, 1])
    return [s.node("Relu", s.batch_norm(y, 4)), s.conv(x, 4, 4, (2, 2), 4, auto_pad="SAME_UPPER")]


def _transposed(s, x):
    options = {"strides": [2, 1], "output_padding": [1, 0], "dilations": [1, 2], "pads": [0, 1, 1, 0]}
    sized = s.conv(x, 4, 2, (3, 3), transposed=True, strides=[2, 2], output_shape=[10, 12])
    return [s.conv(x, 4, 2, (2, 2), transposed=True, **options), sized]


def _one_axis(s, x):
    y = s.conv(s.node("Squeeze", s.node("ReduceMax", x, [2]), [2]), 4, 2, (3,), kernel_shape=[3])
    return [s.node("Unsqueeze", y, [1])]


def _pools(s, x):
    window = {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 0, 0, 1]}
    return [
        s.node("MaxPool", x, **window, ceil_mode=1, dilations=[1, 1]),
        s.node("AveragePool", x, **window, count_include_pad=1),
    ]


def _gate(s, x):
    gate = s.node("HardSigmoid", s.node("GlobalAveragePool", s.conv(x, 4, 4)), alpha=0.3)
    return [s.node("Mul", x, gate), s.node("GlobalMaxPool", x), s.node("ReduceMean", x, [1], keepdims=0)]


def _resizes(s, x):
    repeated = s.node("Resize", x, "", f32([1, 1, 2, 2]), mode="nearest", nearest_mode="round_prefer_ceil")
    options = {"mode": "linear", "coordinate_transformation_mode": "align_corners", "axes": [2, 3]}
    return [s.conv(repeated, 4, 2, (3, 3), pads=[1] * 4), s.node("Resize", x, "", "", [7, 4], **options)]


def _movement(s, x):
    y = s.node("DepthToSpace", s.node("Concat", x, s.node("Identity", x), axis=1), blocksize=2, mode="CRD")
    y = s.node("Slice", s.node("Dropout", y, 0.5), [1, 0], [-1, 9], [3, 2], [1, 1])
    return [s.node("Pad", y, [1, 2], 1.5, [-1], mode="reflect"), s.node("Cast", x, to=TensorProto.FLOAT)]


def _halves(s, x):
    s.nodes.append(helper.make_node("Split", [x, s.constant([1, 3])], ["left", "right"], axis=1))
    return [s.node("Sub", "left", "right")]


def _arithmetic(s, x):
    y = s.node("Div", s.node("Sum", x, s.input(6), 1.0), 2 + s.normal(4, 1, 1) ** 2)
    y = s.node("Clip", s.node("Mean", s.node("Max", y, x), s.node("Min", y, 0.5)), -1.0, 1.0)
    return [s.node("PRelu", y, s.normal(4, 1, 1)), s.node("Pow", s.node("Add", x, x), 2.0)]


def _activations(*names):
    return lambda s, x: [s.node(name, x) for name in names]


def _sizes(s, x):
    shape = s.node("Shape", x)
    spatial = s.node("Mul", s.node("Gather", shape, [2, 3]), s.node("Constant", value_ints=[2, 3]))
    sizes = s.node("Concat", s.node("Slice", shape, [0], [2]), spatial, axis=0)
    filled = s.node("ConstantOfShape", shape, value=numpy_helper.from_array(np.ones(1, s.floats)))
    return [s.node("Resize", x, "", "", sizes, mode="linear"), s.node("Add", x, filled)]


def _folded_shapes(s, x):
    ramp = s.node("CastLike", s.node("Range", 0, s.node("Size", s.normal(3)), 1), 1.0)
    tiled = s.node("Expand", s.node("Tile", ramp, [2]), [5, 1])
    turned = s.node("Transpose", s.node("Reshape", s.node("Flatten", tiled), [6, -1]), perm=[1, 0])
    return [s.node("Add", x, turned)]


def _folded_sums(s, x):
    product = s.node("MatMul", s.node("Gemm", s.normal(5, 2), s.normal(3, 2), transB=1), s.normal(3, 6))
    y = s.node("ReduceProd", s.node("ReduceSum", s.normal(2, 2, 6), [0]), [1])
    return [s.node("Add", x, s.node("Div", product, s.node("ReduceL2", y)))]


def _folded_logic(s, x):
    a, b = s.normal(2, 6)
    either = s.node("Or", s.node("Less", a, b), s.node("Equal", s.node("Mod", np.arange(6), 2), 0))
    both = s.node("And", either, s.node("Not", s.node("Greater", a, 1.0)))
    return [s.node("Add", x, s.node("Where", both, s.node("Round", a), b))]


def _views(s, x):
    y = s.node("Transpose", s.node("Reshape", x, [0, 2, -1]), perm=[2, 0, 1])
    y = s.node("Gather", s.node("Slice", y, [-2], [1], [0], [-3]), [[1, -1], [0, 0]], axis=2)
    grown = s.node("Expand", s.node("Flatten", x, axis=2), [2, 1, 1])
    return [y, s.node("Tile", grown, [1, 2, 1])]


def _products(s, x):
    scores = s.node("MatMul", x, s.node("Transpose", x, perm=[0, 1, 3, 2]))
    features = s.node("ReduceSum", x, [2, 3], keepdims=0)
    mixed = s.node("MatMul", s.node("Transpose", x, perm=[0, 2, 3, 1]), s.normal(4, 3))
    dense = s.node("Gemm", features, s.normal(3, 4), s.normal(3), transB=1, alpha=0.5)
    return [s.node("Softmax", scores, axis=2), mixed, dense]


def _normalizations(s, x):
    gain, offset = s.normal(2, 4)
    last = s.node("Transpose", x, perm=[0, 2, 3, 1])
    return [
        s.node("LayerNormalization", last, gain, offset, axis=-1),
        s.node("InstanceNormalization", x, gain, offset, epsilon=0.01),
        s.node("GroupNormalization", x, gain, offset, num_groups=2 if s.opset >= 21 else 4),
    ]


def _old(s, x):
    y = s.node("Pad", s.node("Clip", x, min=-0.5), pads=[0, 0, 1, 0, 0, 0, 0, 2], value=1.5)
    y = s.node("Slice", s.node("Upsample", y, f32([1, 1, 2, 2])), starts=[1], ends=[-1], axes=[3])
    return [s.node("Squeeze", s.node("ReduceMean", y, axes=[2]), axes=[2])]


def _quantized_convolution(s, x):
    scales = np.linspace(0.002, 0.003, 4)
    weight = s.node("DequantizeLinear", s.bytes(i8, 4, 4, 2, 2), scales, np.zeros(4, i8), axis=0)
    bias = s.node("DequantizeLinear", s.bytes(np.int32, 4), scales * 0.0371, axis=0)
    return [s.qdq(s.node("Relu", s.node("Conv", s.qdq(x, u8(120)), weight, bias, pads=[1] * 4)), u8(3))]


def _quantized_others(s, x):
    x = s.qdq(x, i8(-3))
    pooled = s.node("MaxPool", s.node("Tanh", x), kernel_shape=[2, 2])
    by_channel = s.node("QuantizeLinear", x, np.linspace(0.0213, 0.0517, 4), s.bytes(u8, 4), axis=1)
    return [s.qdq(s.node("Add", x, x), i8(5)), s.qdq(pooled, i8(0)), by_channel]


def _integers(s, x):
    x, weight = s.input(*PICTURE, dtype=u8), s.bytes(u8, 2, 4, 2, 2)
    scaled = s.node("QLinearConv", x, 0.02, u8(128), weight, 0.01, u8(127), 0.1, u8(100), np.int32([5, -9]))
    return [scaled, s.node("ConvInteger", x, weight, u8(3), u8(130), strides=[2, 1])]


def _mixed(s, x):
    y = s.conv(s.input(1, 48, "h", "w"), 48, 48, (3, 3), transposed=True)
    return [s.node("Det", s.node("Slice", s.node("Relu", y), [0, 0], [2, 2], [2, 3]))]


def _with_bodies(s, x):
    def branch(op_type):
        result = helper.make_empty_tensor_value_info(op_type)
        return helper.make_graph([helper.make_node(op_type, [y], [op_type])], op_type, [], [result])

    y = s.conv(x, 4, 4)
    return [s.node("If", np.array(True), then_branch=branch("Sin"), else_branch=branch("Neg"))]


def _scan(s, x):
    nodes = [helper.make_node("Add", ["a", "b"], ["sum"]), helper.make_node("Neg", ["sum"], ["item"])]
    ends = (list(map(helper.make_empty_tensor_value_info, names)) for names in ("ab", ("sum", "item")))
    options = {"body": helper.make_graph(nodes, "body", *ends), "num_scan_inputs": 1, "scan_input_axes": [2]}
    total = s.node("Scan", s.normal(1, 4, 6), x, **options)
    s.nodes[-1].output.append("items")
    return [total, "items"]


def _random(s, x):
    drawn = [s.node(f"Random{kind}Like", x) for kind in ("Normal", "Uniform")]
    drawn += [s.node(f"Random{kind}", shape=[5, 6], seed=1.0) for kind in ("Normal", "Uniform")]
    return [s.node("Sum", x, *drawn)]


def _attention(s, x):
    turned = s.node("RotaryEmbedding", x, *s.normal(2, 1, 5, 2), rotary_embedding_dim=4)
    y = s.node("Attention", turned, x, x, s.normal(5, 5), is_causal=1, softcap=2.0)
    return [s.node("RMSNormalization", y, s.normal(6)), s.node("Einsum", x, y, equation="nctd,nksd->nckts")]


def seed_models():
    plain = [name for name, operator in OPERATORS.items() if "unary" in repr(operator.convert)]
    plain += ["Celu", "Gelu"]
    floats = [_convolutions, _transposed, _one_axis, _pools, _gate, _resizes, _movement, _halves, _arithmetic]
    floats += [_sizes, _folded_shapes, _views, _products, _normalizations, *SIGNAL_SEEDS]
    others = [_folded_sums, _folded_logic, _quantized_convolution, _quantized_others, _integers]
    others += [
        _mixed,
        _with_bodies,
        _scan,
        _random,
        _attention,
        *(_activations(*plain[start::4]) for start in range(4)),
    ]
    plans = [
        *((build, 24, f32, PICTURE) for build in floats + others + QUANTIZED),
        *((build, 19, np.float16, PICTURE) for build in floats),
        *((build, 18, f32, ("n", 4, "h", "w")) for build in floats),
        (_old, 9, f32, PICTURE),
    ]
    seeds = [(_Seed(opset, dtype), build, shape) for build, opset, dtype, shape in plans]
    models = [s.whole(*build(s, s.input(*shape))) for s, build, shape in seeds]
    return models + _node_tests(set(OPERATORS) - operators_of(models))


def operators_of(models):
    return {SourceNode(node).op_type for model in models for node in model.graph.node}


def _node_tests(operators):
    """The first and the last of ONNX's own tests of each, with only the first input left to the call."""
    cases = defaultdict(list)
    for case in numeric_cases():
        if len(case.model.graph.node) == 1 and case.name not in REFUSED:
            cases[operators_of([case.model]).pop()].append(case)
    chosen = {case.name: case for name in sorted(operators) for case in cases[name][:1] + cases[name][-1:]}
    return [with_constants(case, 1) for case in chosen.values()]

"""Small valid models that between them hold every operator, for the fuzzer to start from."""

import struct
from functools import cache, partial

import numpy as np
import tflite_loop_samples as loops
from tflite_sketch import RELU, RELU6, VALID, Sketch, schema

from upfold.frontends.tflite.operators import operator_name

SHAPE = (2, 4, 6, 8)
PADS = [[0, 0], [1, 2], [3, 0], [0, 2]]
STRIDES = {"strideH": 2, "strideW": 1}
FLOAT, SIGNED, EVERY = ("float32",), ("float32", "int8"), ("float32", "int8", "uint8")
WITH_16_BITS, WHOLE = (*SIGNED, "int16"), ("float32", "int32")


def on_input(name, arguments, shape, options, s, **encoding):
    s.apply(name, [s.input(*SHAPE), *arguments], s.tensor(shape, **encoding), options)


def function(name, options=None, **encoding):
    return partial(on_input, name, [], SHAPE, options, **encoding)


def of_positive_values(name, s):
    s.apply(name, [s.input(values=abs(s.values(SHAPE)))], SHAPE)


def binary(name, s):
    options = (name.title(), {"fusedActivationFunction": RELU}) if len(name) == 3 else None
    s.apply(name, [s.input(*SHAPE), s.constant(s.values((6, 1)))], SHAPE, options)


def with_weights(name, weight, axis, shape, options, s):
    x = s.input(*SHAPE)
    s.apply(name, [x, *s.weights(x, weight, axis)], shape, options)


def transposed(s):
    x, shape = s.input(*SHAPE), (2, 8, 6, 3)
    weight, bias = s.weights(x, (3, 3, 2, 8))
    s.apply("TRANSPOSE_CONV", [shape, weight, x, bias], shape, ("TransposeConv", STRIDES))


def mediapipes_transposed(s):
    x, options = s.input(*SHAPE), struct.pack("<3i", 1, 2, 2)
    s.apply("Convolution2DTransposeBias", [x, *s.weights(x, (2, 2, 2, 8))], (2, 8, 12, 2), custom=options)


def sparse_weights(s):
    weight = s.apply("DENSIFY", [s.sparse_constant()], (4, 9))
    s.apply("FULLY_CONNECTED", [s.input(2, 9), weight, None], (2, 4), ("FullyConnected", {}))


def narrow_weights(s):
    narrow = s.constant(s.values((4, 3, 3, 8), "int8"), scale=[0.1, 0.2, 0.3, 0.4], zero=0)
    weight = s.apply("DEQUANTIZE", [narrow], (4, 3, 3, 8))
    bias = s.apply("DEQUANTIZE", [s.constant(s.values(4, "float16"))], (4,))
    s.apply("CONV_2D", [s.input(*SHAPE), weight, bias], (2, 2, 6, 4), ("Conv2D", STRIDES))


def batch_matmul(s):
    y = s.tensor((2, 4, 6, 5), reach=30.0)
    s.apply("BATCH_MATMUL", [s.input(*SHAPE), s.input(4, 5, 8)], y, ("BatchMatMul", {"adjY": True}))


def change_of_type(name, target, s):
    s.apply(name, [s.input(*SHAPE)], s.tensor(SHAPE, target, reach=2.0))


def split_and_join(s):
    halves = [s.tensor((2, 4, 3, 8)) for _ in range(2)]
    s.apply("SPLIT", [2, s.input(*SHAPE)], halves, ("Split", {"numSplits": 2}))
    s.apply("CONCATENATION", halves[::-1], (2, 4, 3, 16), ("Concatenation", {"axis": -1}))


def unpack_and_pack(s):
    parts = [s.tensor(SHAPE[1:]) for _ in range(2)]
    s.apply("UNPACK", [s.input(*SHAPE)], parts, ("Unpack", {"num": 2}))
    s.apply("PACK", parts, (4, 2, 6, 8), ("Pack", {"valuesCount": 2, "axis": 1}))


def unit_axes(s):
    y = s.apply("EXPAND_DIMS", [s.input(3, 1, 5), -1], (3, 1, 5, 1))
    s.apply("SQUEEZE", [y], (3, 5, 1), ("Squeeze", {"squeezeDims": [1]}))


def pad_with_a_value(s):
    s.apply("PADV2", [s.input(*SHAPE), PADS, s.values(())], (2, 7, 9, 10))


def arg_extreme(name, s):
    options = (name.title().replace("_", ""), {"outputType": schema.TensorType.INT32})
    s.apply(name, [s.input(*SHAPE), [2]], s.tensor((2, 4, 8), "int32"), options)


def of_two_inputs(name, s):
    x = s.values(SHAPE)
    s.apply(name, [s.input(values=abs(x) if name == "POW" else x), s.input(*SHAPE)], SHAPE)


def choice(comparison, s):
    x, y = s.input(*SHAPE), s.constant(s.inputs[0][0, :, :1])
    s.apply(
        "SELECT_V2", [s.apply(comparison, [x, y], s.tensor(SHAPE, "bool")), s.constant(s.values(8)), x], SHAPE
    )


def choice_of_rows(s):
    s.apply("SELECT", [np.array([True, False]), s.input(*SHAPE), s.input(*SHAPE)], SHAPE)


def logic(s):
    x, y = s.input(*SHAPE), s.input(6, 1)
    both = s.apply("LOGICAL_AND", [x, s.apply("LOGICAL_NOT", [y], (6, 1))], SHAPE)
    either = s.apply("LOGICAL_OR", [both, s.values(8)], SHAPE)
    every = s.apply("REDUCE_ALL", [either, [0]], SHAPE[1:], ("Reducer", {}))
    s.apply("REDUCE_ANY", [every, [0]], (1, 6, 8), ("Reducer", {"keepDims": True}))


def volume(name, s):
    x, options = s.input(1, 3, 4, 5, 2), {"strideD": 2, "strideH": 1, "strideW": 3, "dilationHFactor": 2}
    if name == "CONV_3D":
        s.apply(name, [x, *s.weights(x, (2, 3, 4, 2, 3), 4)], (1, 2, 4, 2, 3), ("Conv3D", options))
    else:
        (weight, bias), shape = s.weights(x, (3, 2, 4, 3, 2), 3), (1, 5, 4, 15, 3)
        s.apply(name, [shape, weight, x, bias], shape, ("Conv3D", options))


def dilation(s):
    x = s.apply("SPACE_TO_BATCH_ND", [s.input(*SHAPE), [2, 3], [[2, 2], [1, 5]]], (12, 4, 4, 8))
    options = ("Conv2D", {"padding": VALID, "strideH": 1, "strideW": 1})
    y = s.apply("CONV_2D", [x, *s.weights(x, (5, 3, 2, 8))], (12, 2, 3, 5), options)
    s.apply("BATCH_TO_SPACE_ND", [y, [2, 3], [[0, 1], [2, 0]]], (2, 3, 7, 5))


def spectrum(name, s):
    z = s.apply("RFFT2D", [s.input(2, 3, 10), [4, 8]], s.tensor((2, 4, 5), "complex64"))
    s.apply(name, [s.apply("RESHAPE", [z, [8, 5]], s.tensor((8, 5), "complex64"))], (8, 5))


def top_k(s):
    s.apply("TOPK_V2", [s.input(*SHAPE), 3], [s.tensor((2, 4, 6, 3)), s.tensor((2, 4, 6, 3), "int32")])


def one_hot(s):
    s.apply("ONE_HOT", [s.input(5), 200, 3, -1], (200, 5), ("OneHot", {"axis": 0}))


def lookup(s):
    rows = s.apply("FLOOR_MOD", [s.input(values=s.values(9, "int32")), 5], s.tensor([9], "int32"))
    s.apply("EMBEDDING_LOOKUP", [rows, s.constant(s.values((5, 4)), zero=0)], s.tensor((9, 4), zero=0))


def scatter(s):
    s.apply("SCATTER_ND", [[[1, 2], [0, 3], [1, 2]], s.input(3, 5), [2, 4, 5]], (2, 4, 5))


def update_slice(known, s):
    starts = [1, 9, 2, 0] if known else s.input(values=np.int32([1, 9, 2, 0]))
    s.apply("DYNAMIC_UPDATE_SLICE", [s.input(*SHAPE), s.input(1, 2, 3, 8), starts], SHAPE)


def segments(name, s):
    s.apply(name, [s.input(5, 3), [2, 0, -1, 2, 1], 3], (3, 3))


def split_by_sizes(s):
    parts = [s.tensor((2, 4, size, 8)) for size in (1, 3, 2)]
    s.apply("SPLIT_V", [s.input(*SHAPE), [1, -1, 2], -2], parts, ("SplitV", {"numSplits": 3}))


def made_from_a_shape(s):
    x, count = s.input(3, 1, 5), partial(s.tensor, dtype="int32")
    sizes = s.apply("SHAPE", [x], count([3]), ("Shape", {"outType": schema.TensorType.INT32}))
    wider = s.apply("BROADCAST_ARGS", [sizes, [4, 1]], count([3]))
    rows = s.apply("RANGE", [10, s.apply("RANK", [x], count([])), -2], count([4]))
    terms = [
        s.apply("FILL", [wider, s.values(())], (3, 4, 5)),
        s.apply("BROADCAST_TO", [s.apply("ZEROS_LIKE", [x], (3, 1, 5)), wider], (3, 4, 5)),
        s.apply(
            "ADD",
            [x, s.apply("CAST", [s.apply("RESHAPE", [rows, [4, 1]], count([4, 1]))], (4, 1))],
            (3, 4, 5),
        ),
    ]
    s.apply("ADD_N", terms, (3, 4, 5))


def arithmetic_on_a_shape(s):
    x = s.input(*SHAPE)
    sizes = s.apply("SHAPE", [x], s.tensor([4], "int32"), ("Shape", {"outType": schema.TensorType.INT32}))
    doubled = s.apply("MUL", [sizes, [1, 2, 2, 1]], s.tensor([4], "int32"), ("Mul", {}))
    shape = s.apply("FLOOR_DIV", [doubled, [1, 1, 1, 4]], s.tensor([4], "int32"))
    s.apply("RESHAPE", [x, shape], (2, 8, 12, 2))


_WINDOW = {**STRIDES, "filterHeight": 3, "filterWidth": 2}
_DILATED = {"padding": VALID, **STRIDES, "dilationWFactor": 2, "fusedActivationFunction": RELU6}
_STEPS = {"scale": 1 / 256, "zero": -128}
_RESPONSE = {"radius": 2, "bias": 1.0, "alpha": 0.3, "beta": 0.75}
_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_ON_INPUT = [
    ("AVERAGE_POOL_2D", [], (2, 2, 6, 8), ("Pool2D", _WINDOW)),
    ("MAX_POOL_2D", [], (2, 2, 6, 8), ("Pool2D", _WINDOW)),
    ("MEAN", [[1, 2]], (2, 8), ("Reducer", {})),
    ("SUM", [[0, 3]], (4, 6), ("Reducer", {})),
    ("TRANSPOSE", [[2, 0, 3, 1]], (6, 2, 8, 4), None),
    ("STRIDED_SLICE", [[0, -1, 1], [2, 0, 6], [1, -2, 3]], (2, 2, 2, 8), ("StridedSlice", {})),
    ("REDUCE_MAX", [[-1]], (2, 4, 6, 1), ("Reducer", {"keepDims": True})),
    ("RESIZE_BILINEAR", [[7, 4]], (2, 7, 4, 8), ("ResizeBilinear", {"halfPixelCenters": True})),
    ("RESIZE_NEAREST_NEIGHBOR", [[8, 5]], (2, 8, 5, 8), ("ResizeNearestNeighbor", {})),
    ("RESHAPE", [[3, -1, 4]], (3, 32, 4), ("Reshape", {"newShape": [3, -1, 4]})),
    ("SLICE", [[1, 0, 2, 3], [1, -1, 3, 4]], (1, 4, 3, 4), None),
    (
        "STRIDED_SLICE",
        [[0, -3, 2, 5], [9, -1, 5, 6], [1] * 4],
        (2, 2, 3),
        ("StridedSlice", {"shrinkAxisMask": 8}),
    ),
    ("PAD", [PADS], (2, 7, 9, 10), None),
    ("MIRROR_PAD", [PADS], (2, 7, 9, 10), ("MirrorPad", {})),
    ("DEPTH_TO_SPACE", [], (2, 8, 12, 2), ("DepthToSpace", {"blockSize": 2})),
    ("GATHER", [[[3, 0], [5, 5]]], (2, 4, 2, 2, 8), ("Gather", {"axis": 2})),
    ("GATHER", [[[3, 0, 1], [5, 5, 2]]], (2, 4, 3, 8), ("Gather", {"axis": 2, "batchDims": 1})),
    ("REDUCE_MIN", [[1, 3]], (2, 6), ("Reducer", {})),
    ("MIRROR_PAD", [[[0, 0], [4, 2], [3, 0], [0, 1]]], (2, 10, 9, 9), ("MirrorPad", {"mode": 1})),
    ("SPACE_TO_DEPTH", [], (2, 2, 3, 32), ("SpaceToDepth", {"blockSize": 2})),
    ("SPACE_TO_BATCH_ND", [[2, 3], [[1, 1], [0, 3]]], (12, 3, 3, 8), None),
    ("BATCH_TO_SPACE_ND", [[1, 2], [[1, 0], [2, 3]]], (1, 3, 7, 8), None),
    ("TILE", [[1, 2, 1, 3]], (2, 8, 6, 24), None),
    ("REVERSE_V2", [[1, 2]], SHAPE, None),
    (
        "STRIDED_SLICE",
        [[1, 0, 0, 2], [2, 0, 0, 7], [1, 1, 1, 2]],
        (4, 6, 1, 3),
        ("StridedSlice", {"shrinkAxisMask": 1, "ellipsisMask": 2, "newAxisMask": 4}),
    ),
    ("GATHER_ND", [[[1, 3], [0, 2], [1, 0]]], (3, 6, 8), None),
]
_WITH_WEIGHTS = [
    ("CONV_2D", (5, 3, 2, 8), 0, (2, 1, 4, 5), ("Conv2D", _DILATED)),
    (
        "DEPTHWISE_CONV_2D",
        (1, 3, 2, 16),
        3,
        (2, 2, 6, 16),
        ("DepthwiseConv2D", {**STRIDES, "depthMultiplier": 2}),
    ),
    ("FULLY_CONNECTED", (5, 8), 0, (48, 5), ("FullyConnected", {})),
]
_RECIPES = [
    *[(function(name), FLOAT) for name in ("ABS", "CEIL", "ELU", "EXP", "FLOOR", "NEG", "ROUND", "SQUARE")],
    *[(function(name), FLOAT) for name in ("SIN", "COS", "SIGN")],
    (function("RELU_0_TO_1"), SIGNED),
    (function("LOG_SOFTMAX", scale=1 / 16, zero=127), SIGNED),
    (function("L2_NORMALIZATION", ("L2Norm", {}), scale=1 / 128, zero=0), EVERY),
    (function("LOCAL_RESPONSE_NORMALIZATION", ("LocalResponseNormalization", _RESPONSE)), FLOAT),
    *[(function(name), EVERY) for name in ("HARD_SWISH", "RELU", "RELU6", "RELU_N1_TO_1")],
    *[(partial(of_positive_values, name), FLOAT) for name in ("LOG", "SQRT", "RSQRT")],
    (function("LOGISTIC", **_STEPS), (*EVERY, "int16")),
    (function("TANH", scale=1 / 128, zero=0), EVERY),
    (function("SOFTMAX", ("Softmax", {"beta": 1.5}), **_STEPS), EVERY),
    (function("LEAKY_RELU", ("LeakyRelu", {"alpha": 0.3})), EVERY),
    (function("GELU", ("Gelu", {})), SIGNED),
    *[
        (partial(binary, name), (*EVERY, "int16", "int32"))
        for name in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM")
    ],
    *[(partial(binary, name), SIGNED) for name in ("PRELU", "SQUARED_DIFFERENCE")],
    *[(partial(binary, name), WHOLE) for name in ("DIV", "FLOOR_DIV", "FLOOR_MOD")],
    *[(partial(on_input, *row), SIGNED) for row in _ON_INPUT],
    *[(partial(on_input, *row), ("int16",)) for row in _ON_INPUT[:7]],
    *[(partial(with_weights, *row), (*EVERY, "int16")) for row in _WITH_WEIGHTS],
    *[(recipe, EVERY) for recipe in (transposed, split_and_join, unpack_and_pack, pad_with_a_value)],
    *[
        (recipe, FLOAT)
        for recipe in (mediapipes_transposed, sparse_weights, narrow_weights, made_from_a_shape)
    ],
    *[(recipe, WITH_16_BITS) for recipe in (batch_matmul, dilation, split_by_sizes, choice_of_rows)],
    *[
        (recipe, SIGNED)
        for recipe in (top_k, lookup, partial(update_slice, True), partial(update_slice, False))
    ],
    *[(partial(arg_extreme, name), EVERY) for name in ("ARG_MAX", "ARG_MIN")],
    *[(partial(of_two_inputs, name), FLOAT) for name in ("POW", "ATAN2")],
    *[(partial(choice, name), (*SIGNED, "int32")) for name in _COMPARISONS],
    *[(partial(volume, name), FLOAT) for name in ("CONV_3D", "CONV_3D_TRANSPOSE")],
    *[(partial(segments, f"UNSORTED_SEGMENT_{name}"), WHOLE) for name in ("SUM", "PROD", "MAX", "MIN")],
    (partial(on_input, "REDUCE_PROD", [[0]], SHAPE[1:], ("Reducer", {})), WHOLE),
    (partial(on_input, "SUM", [[1]], (2, 6, 8), ("Reducer", {})), ("int32", "int64")),
    (partial(on_input, "CUMSUM", [2], SHAPE, ("Cumsum", {"exclusive": True, "reverse": True})), WHOLE),
    *[(partial(spectrum, name), FLOAT) for name in ("COMPLEX_ABS", "REAL", "IMAG")],
    (scatter, WHOLE),
    (one_hot, ("int32",)),
    (logic, ("bool",)),
    *[(recipe, FLOAT) for recipe in loops.RECIPES],
    *[(recipe, SIGNED) for recipe in (unit_axes, arithmetic_on_a_shape)],
    (partial(change_of_type, "QUANTIZE", "int8"), EVERY),
    (partial(change_of_type, "QUANTIZE", "int16"), WITH_16_BITS),
    (partial(change_of_type, "DEQUANTIZE", "float32"), ("int8", "uint8", "int16", "float16")),
    (partial(change_of_type, "CAST", "float32"), ("bool",)),
    (partial(change_of_type, "CAST", "int32"), EVERY),
    (partial(change_of_type, "CAST", "int8"), ("int32", "uint8")),
]
_SAMPLES = [(recipe, dtype) for recipe, dtypes in _RECIPES for dtype in dtypes]
SAMPLE_COUNT = len(_SAMPLES)


def sample(number):
    recipe, dtype = _SAMPLES[number % SAMPLE_COUNT]
    s = Sketch(np.dtype(dtype))
    recipe(s)
    return s


def sample_name(number):
    s = sample(number)
    types = {"int16" for it in s.graph.tensors if it.type == schema.TensorType.INT16} | {s.dtype.name}
    return "-".join([*operator_names(s)[-2:], *sorted(types)])


def operator_names(s):
    """Of the first subgraph."""
    codes = [s.model.operatorCodes[operator.opcodeIndex] for operator in s.model.subgraphs[0].operators]
    return [code.customCode or operator_name(code.builtinCode) for code in codes]


def sample_of(name, dtype="float32"):
    """The first that has the operator `name`. A `dtype` of None is any."""
    return sample(_first_samples()[name, dtype])


@cache
def _first_samples():
    numbers = reversed(range(SAMPLE_COUNT))
    return {
        (name, dtype): n
        for n in numbers
        for name in operator_names(sample(n))
        for dtype in (_SAMPLES[n][1], None)
    }

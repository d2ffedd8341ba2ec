"""Small valid models that between them hold every operator, for the fuzzer to start from."""

import struct
from functools import cache, partial

import numpy as np
from tflite_sketch import RELU, RELU6, VALID, Sketch, schema

from upfold.frontends.tflite.operators import operator_name

SHAPE = (2, 4, 6, 8)
PADS = [[0, 0], [1, 2], [3, 0], [0, 2]]
STRIDES = {"strideH": 2, "strideW": 1}
FLOAT, SIGNED, EVERY = ("float32",), ("float32", "int8"), ("float32", "int8", "uint8")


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
    s.apply(
        "BATCH_MATMUL", [s.input(*SHAPE), s.input(4, 5, 8)], (2, 4, 6, 5), ("BatchMatMul", {"adjY": True})
    )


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


def arg_max(s):
    y = s.tensor((2, 4, 8), "int32")
    s.apply("ARG_MAX", [s.input(*SHAPE), [2]], y, ("ArgMax", {"outputType": schema.TensorType.INT32}))


def arithmetic_on_a_shape(s):
    x = s.input(*SHAPE)
    sizes = s.apply("SHAPE", [x], s.tensor([4], "int32"), ("Shape", {"outType": schema.TensorType.INT32}))
    doubled = s.apply("MUL", [sizes, [1, 2, 2, 1]], s.tensor([4], "int32"), ("Mul", {}))
    shape = s.apply("FLOOR_DIV", [doubled, [1, 1, 1, 4]], s.tensor([4], "int32"))
    s.apply("RESHAPE", [x, shape], (2, 8, 12, 2))


_WINDOW = {**STRIDES, "filterHeight": 3, "filterWidth": 2}
_DILATED = {"padding": VALID, **STRIDES, "dilationWFactor": 2, "fusedActivationFunction": RELU6}
_STEPS = {"scale": 1 / 256, "zero": -128}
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
    *[(function(name), EVERY) for name in ("HARD_SWISH", "RELU", "RELU6", "RELU_N1_TO_1")],
    *[(partial(of_positive_values, name), FLOAT) for name in ("LOG", "SQRT", "RSQRT")],
    (function("LOGISTIC", **_STEPS), EVERY),
    (function("TANH", scale=1 / 128, zero=0), EVERY),
    (function("SOFTMAX", ("Softmax", {"beta": 1.5}), **_STEPS), EVERY),
    (function("LEAKY_RELU", ("LeakyRelu", {"alpha": 0.3})), EVERY),
    (function("GELU", ("Gelu", {})), SIGNED),
    *[(partial(binary, name), (*EVERY, "int32")) for name in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM")],
    *[(partial(binary, name), SIGNED) for name in ("PRELU", "SQUARED_DIFFERENCE")],
    *[(partial(binary, name), ("float32", "int32")) for name in ("DIV", "FLOOR_DIV")],
    *[(partial(on_input, *row), SIGNED) for row in _ON_INPUT],
    *[(partial(with_weights, *row), EVERY) for row in _WITH_WEIGHTS],
    *[(recipe, EVERY) for recipe in (transposed, split_and_join, unpack_and_pack, pad_with_a_value, arg_max)],
    *[(recipe, FLOAT) for recipe in (mediapipes_transposed, sparse_weights, narrow_weights, batch_matmul)],
    *[(recipe, SIGNED) for recipe in (unit_axes, arithmetic_on_a_shape)],
    (partial(change_of_type, "QUANTIZE", "int8"), EVERY),
    (partial(change_of_type, "DEQUANTIZE", "float32"), ("int8", "uint8", "float16")),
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


def operator_names(s):
    return [code.customCode or operator_name(code.builtinCode) for code in s.model.operatorCodes]


def sample_of(name, dtype="float32"):
    """The first that has the operator `name`."""
    return sample(_first_samples()[name, dtype])


@cache
def _first_samples():
    numbers = reversed(range(SAMPLE_COUNT))
    return {(name, _SAMPLES[n][1]): n for n in numbers for name in operator_names(sample(n))}

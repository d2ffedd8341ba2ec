"""Operators with weights or windows, against LiteRT."""

import struct

import numpy as np
import pytest
from tflite_sketch import RELU, RELU6, SAME, VALID, Sketch, schema

import upfold

every_type = pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
STRIDES = {"strideH": 2, "strideW": 1}
WINDOWS = pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"padding": SAME, **STRIDES, "fusedActivationFunction": RELU6}, (4, 9)),
        ({"padding": VALID, "strideH": 1, "strideW": 1, "dilationHFactor": 2, "dilationWFactor": 3}, (4, 6)),
    ],
    ids=["strided", "dilated"],
)


@every_type
@WINDOWS
def test_convolution(dtype, options, size):
    s = Sketch(dtype)
    x = s.input(2, 8, 9, 5)
    s.apply("CONV_2D", [x, *s.weights(x, (7, 3, 2, 5))], (2, *size, 7), ("Conv2D", options))
    s.check()


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_grouped_convolution(dtype):
    s = Sketch(dtype)
    x = s.input(1, 6, 5, 6)
    s.apply("CONV_2D", [x, *s.weights(x, (4, 3, 3, 3))], (1, 3, 5, 4), ("Conv2D", STRIDES))
    s.check()


@every_type
@WINDOWS
@pytest.mark.parametrize("multiplier", [1, 2])
def test_depthwise(dtype, options, size, multiplier):
    s = Sketch(dtype)
    x, outputs = s.input(1, 8, 9, 5), 5 * multiplier
    options = ("DepthwiseConv2D", {**options, "depthMultiplier": multiplier})
    s.apply("DEPTHWISE_CONV_2D", [x, *s.weights(x, (1, 3, 2, outputs), axis=3)], (1, *size, outputs), options)
    s.check()


@every_type
@pytest.mark.parametrize(
    ("padding", "kernel", "size"),
    [(SAME, (3, 4), (8, 15)), (SAME, (4, 2), (7, 15)), (VALID, (3, 4), (9, 16)), (VALID, (2, 3), (9, 17))],
)
def test_transposed(dtype, padding, kernel, size):
    s = Sketch(dtype)
    x, shape = s.input(1, 4, 5, 6), (1, *size, 3)
    weight, bias = s.weights(x, (3, *kernel, 6))
    options = {"padding": padding, "strideH": 2, "strideW": 3, "fusedActivationFunction": RELU}
    s.apply("TRANSPOSE_CONV", [shape, weight, x, bias], shape, ("TransposeConv", options))
    s.check()


def test_transposed_with_a_shape_worked_out_as_keras_does():
    s = Sketch()
    x = s.input(2, 4, 5, 6)
    sizes = s.apply("SHAPE", [x], s.tensor([4], "int32"), ("Shape", {"outType": schema.TensorType.INT32}))
    batch, height, doubled = (s.tensor([], "int32") for _ in range(3))
    for axis, size in enumerate((batch, height)):
        s.apply(
            "STRIDED_SLICE", [sizes, [axis], [axis + 1], [1]], size, ("StridedSlice", {"shrinkAxisMask": 1})
        )
    s.apply("MUL", [height, 2], doubled, ("Mul", {}))
    shape = s.apply("PACK", [batch, doubled, 5, 3], s.tensor([4], "int32"), ("Pack", {"valuesCount": 4}))
    weight, _ = s.weights(x, (3, 3, 3, 6))
    s.apply("TRANSPOSE_CONV", [shape, weight, x], (2, 8, 5, 3), ("TransposeConv", STRIDES))
    s.check()


@pytest.mark.parametrize(("padding", "size"), [(1, (8, 15)), (2, (10, 15))])
def test_mediapipes_transposed(padding, size):
    s = Sketch()
    x, options = s.input(1, 4, 5, 6), struct.pack("<3i", padding, 3, 2)
    s.apply("Convolution2DTransposeBias", [x, *s.weights(x, (2, 4, 3, 6))], (1, *size, 2), custom=options)
    s.check(kernels="AUTO")  # only XNNPACK has it


@every_type
@pytest.mark.parametrize(("keep", "shape"), [(False, (6, 5)), (True, (2, 3, 5))])
@pytest.mark.also_on_opencl(every=11)
def test_fully_connected(dtype, keep, shape):
    s = Sketch(dtype)
    x, options = s.input(2, 3, 12), {"keepNumDims": keep, "fusedActivationFunction": RELU}
    s.apply("FULLY_CONNECTED", [x, *s.weights(x, (5, 12))], shape, ("FullyConnected", options))
    s.check()


@pytest.mark.parametrize("dtype", ["float16", "int8", "uint8"])
def test_narrow_weights_in_a_float_model(dtype):
    s = Sketch()
    weight = s.apply("DEQUANTIZE", [s.constant(s.values((4, 3, 3, 2), dtype))], (4, 3, 3, 2))
    s.apply("CONV_2D", [s.input(1, 6, 5, 2), weight, s.values(4)], (1, 3, 5, 4), ("Conv2D", STRIDES))
    s.check()


def test_sparse_weights_in_blocks():
    s = Sketch()
    weight = s.apply("DENSIFY", [s.sparse_constant()], (4, 9))
    s.apply("FULLY_CONNECTED", [s.input(2, 9), weight, None], (2, 4), ("FullyConnected", {}))
    s.check()


@every_type
@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
@pytest.mark.parametrize(("padding", "kernel", "size"), [(SAME, (3, 2), (4, 7)), (VALID, (8, 7), (1, 1))])
@pytest.mark.also_on_opencl(every=11)
def test_pool(dtype, name, padding, kernel, size):
    s = Sketch(dtype)
    options = {"padding": padding, **STRIDES, "filterHeight": kernel[0], "filterWidth": kernel[1]}
    options["fusedActivationFunction"] = RELU
    s.apply(name, [s.input(2, 8, 7, 10)], (2, *size, 10), ("Pool2D", options))
    s.check()


@every_type
@pytest.mark.parametrize("name", ["MEAN", "REDUCE_MAX"])
@pytest.mark.parametrize(("axes", "keep"), [((1, 2), False), ((-1,), True), ((0, 2), False)])
@pytest.mark.also_on_opencl(every=11)
def test_reduction(dtype, name, axes, keep):
    s = Sketch(dtype)
    shape = np.zeros((2, 4, 5, 3)).sum(axes, keepdims=keep).shape
    y = s.tensor(shape, reach=2.0 if name == "MEAN" else 3.0)
    s.apply(name, [s.input(2, 4, 5, 3), axes], y, ("Reducer", {"keepDims": keep}))
    s.check()


@every_type
@pytest.mark.parametrize(("axes", "keep"), [((1, 2), False), ((-1,), True), ((0, 2), False)])
@pytest.mark.also_on_opencl(every=11)
def test_sum(dtype, axes, keep):
    s = Sketch(dtype)
    y = s.tensor(np.zeros((2, 4, 5, 3)).sum(axes, keepdims=keep).shape, reach=20.0)
    s.apply("SUM", [s.input(2, 4, 5, 3), axes], y, ("Reducer", {"keepDims": keep}))
    s.check()


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "options", "shape"),
    [
        ((2, 3, 5, 7), (3, 7, 4), {}, (2, 3, 5, 4)),
        ((2, 5, 7), (4, 7), {"adjY": True}, (2, 5, 4)),
        ((7, 5), (2, 7, 4), {"adjX": True}, (2, 5, 4)),
    ],
)
@pytest.mark.also_on_opencl(every=5)
def test_batch_matmul(first, second, options, shape, constant):
    s = Sketch()
    factors = [s.input(*first), s.values(second) if constant else s.input(*second)]
    s.apply("BATCH_MATMUL", factors, shape, ("BatchMatMul", options))
    s.check()


@every_type
@pytest.mark.parametrize("shape", [(3, 11), (1, 4, 5, 3)])
@pytest.mark.also_on_opencl(every=11)
def test_softmax(dtype, shape):
    s = Sketch(dtype)
    s.apply(
        "SOFTMAX", [s.input(*shape)], s.tensor(shape, scale=1 / 256, zero=-128), ("Softmax", {"beta": 1.5})
    )
    s.check()


@every_type
@pytest.mark.parametrize(
    ("name", "kind"),
    [("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")],
)
@pytest.mark.parametrize("options", [{}, {"alignCorners": True}, {"halfPixelCenters": True}], ids=str)
@pytest.mark.also_on_opencl(every=11)
def test_resize(dtype, name, kind, options):
    s = Sketch(dtype)
    s.apply(name, [s.input(1, 5, 6, 3), [9, 4]], (1, 9, 4, 3), (kind, options))
    s.check()


@every_type
def test_a_pool_makes_only_the_channels_that_are_kept(dtype):
    s = Sketch(dtype)
    options = ("Pool2D", {"strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 2})
    pooled = s.apply("MAX_POOL_2D", [s.input(1, 8, 6, 40)], (1, 4, 3, 40), options)
    s.apply("SLICE", [pooled, [0, 0, 0, 3], [1, 4, 3, 20]], (1, 4, 3, 20))
    s.check(steps=0)
    step, _ = upfold.load(s.bytes()).profile({"t0": s.inputs[0]}, 1)[-1]
    assert any("max pooling" in method for method in step.methods)

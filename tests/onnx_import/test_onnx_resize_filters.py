"""Cubic, antialiased and cropping resizes, against ONNX's reference."""

import numpy as np
import onnx
import pytest
from instruction_sets import INSTRUCTION_SETS, using
from onnx.reference import ReferenceEvaluator
from onnx_sketch import Sketch, assert_close, optimized, run_onnxruntime

import upfold
from upfold.ir.interpreter import interpret

FILTERS = [
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    {"mode": "cubic", "antialias": 1},
    {"mode": "linear", "antialias": 1, "exclude_outside": 1},
]
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}


def resize(*inputs, rank=4, after_conv=False, **attributes):
    s = Sketch()
    x = s.input(None, 3, *[None] * (rank - 2))
    return s.model(s.node("Resize", s.conv(x, 3, 20) if after_conv else x, *inputs, **attributes))


def assert_right(model, *shapes):
    loaded, reference, graph = upfold.load(model), ReferenceEvaluator(model), optimized(model)
    for shape in shapes:
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        (expected,) = reference.run(None, {"x0": x})
        assert_close(loaded(x), expected)
        assert_close(interpret(graph, [x])[0], expected)


@pytest.mark.also_on_opencl(every=3)
@pytest.mark.parametrize("attributes", FILTERS)
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_enlarging_and_shrinking(attributes, coordinates):
    model = resize("", [1, 1, 1.8125, 0.34375], coordinate_transformation_mode=coordinates, **attributes)
    assert_right(model, (2, 3, 10, 60), (1, 3, 1, 3), (1, 3, 2, 7))


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("after_conv", [False, True], ids=["NCHW", "NHWC"])
def test_long_and_short_bands_in_both_layouts(instruction_set, after_conv):
    with using(instruction_set):
        model = resize("", "", [5, 19], axes=[2, 3], after_conv=after_conv, **FILTERS[2])
        assert_right(model, (1, 3, 70, 300), (1, 3, 3, 8))


@pytest.mark.also_on_opencl(every=1)
@pytest.mark.parametrize("after_conv", [False, True], ids=["NCHW", "NHWC"])
def test_any_axes(after_conv):
    assert_right(resize("", [2, 1.5, 1, 0.5], after_conv=after_conv, **FILTERS[2]), (2, 3, 4, 9))


@pytest.mark.also_on_opencl(every=1)
@pytest.mark.parametrize("axis", [2, 3])
def test_an_infinity_reaches_only_the_outputs_that_weigh_it(axis):
    model = upfold.load(resize("", [0.25], axes=[axis], **FILTERS[3]))
    x = np.ones((1, 3, 40, 40), np.float32)
    np.moveaxis(x, axis, 0)[9] = np.inf
    spoiled = np.moveaxis(~np.isfinite(model(x)), axis, 0)
    np.testing.assert_array_equal(np.flatnonzero(spoiled.any((1, 2, 3))), [1, 2])


@pytest.mark.also_on_opencl(every=2)
@pytest.mark.parametrize("attributes", [{"mode": "nearest"}, {"mode": "linear"}, FILTERS[0], FILTERS[3]])
@pytest.mark.parametrize(
    ("roi", "sizes"),
    [([0.13, 0.21, 0.77, 0.9], [6, 20]), ([-0.31, 0.93, 1.27, 0.11], [7, 4]), ([0.1, 0, 0.43, 1], [1, 11])],
)
def test_crops(attributes, roi, sizes):
    assert_right(resize(roi, "", sizes, axes=[2, 3], **CROP, **attributes), (2, 3, 8, 11), (1, 3, 21, 30))


@pytest.mark.also_on_opencl(every=1)
def test_a_crop_by_scales_and_of_an_axis_that_keeps_its_size():
    model = resize([0, 0, -0.23, 0.25, 1, 1, 0.8, 1.51], [1.0, 1, 2, 1], mode="linear", **CROP)
    assert_right(model, (2, 3, 8, 11), (1, 3, 5, 2))


@pytest.mark.parametrize("attributes", FILTERS)
@pytest.mark.parametrize("scale", [2, 1.5, 0.25, 0.37])
def test_streams_and_tiles(attributes, scale):
    model = upfold.load(resize("", [1.0, 1, scale], rank=3, **attributes))
    x = np.random.default_rng(0).standard_normal((1, 3, 331), np.float32)
    stream = model.stream()
    pieces = [stream.push(piece) for piece in np.split(x, [1, 2, 30, 31, 200], -1)]
    assert_close(np.concatenate([*pieces, stream.flush()], -1), model(x))
    assert_close(model.map_tiles(x, tile=40), model(x))


def of_bytes(dtype, scale, attributes):
    text = f"""<ir_version: 9, opset_import: ["": 19]> g ({dtype}[1, 5, h, w] x) => ({dtype}[1, 5, ?, ?] y)
    <float[4] scales = {{1, 1, {scale}, {scale}}}> {{ y = Resize<{attributes}>(x, "", scales) }}"""
    return onnx.parser.parse_model(text).SerializeToString()


@pytest.mark.also_on_opencl(every=1)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_linear_resize_of_bytes_is_cut_toward_zero(dtype):
    x = np.random.default_rng(0).integers(0, 256, (1, 5, 9, 12)).astype(dtype)
    source = of_bytes(dtype, 2, 'mode = "linear"')
    np.testing.assert_array_equal(upfold.load(source)(x), run_onnxruntime(source, x)[0], strict=True)
    model = upfold.load(of_bytes(dtype, 7, 'mode = "linear"'))
    for value in np.array([3, 101, 127, 129, 255]).astype(dtype):
        assert (model(np.full_like(x, value)) == value).all()


@pytest.mark.also_on_opencl(every=1)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_cubic_resize_of_bytes_rounds_and_saturates(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).choice([limits.min, 7, limits.max], (1, 5, 9, 12))
    (exact,) = run_onnxruntime(of_bytes("float", 2, 'mode = "cubic"'), x.astype(np.float32))
    y = upfold.load(of_bytes(dtype, 2, 'mode = "cubic"'))(x.astype(dtype))
    assert y.dtype == dtype and np.abs(y - exact.clip(limits.min, limits.max)).max() <= 0.501

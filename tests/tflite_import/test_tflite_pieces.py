"""TFLite's channels-last models of fixed sizes, in tiles and streams."""

import numpy as np
import pytest
from tflite_sketch import SAME, Sketch, relative_error

import upfold


def convolve(s, x, kernel, stride, output):
    options = (
        "Conv2D",
        {"padding": SAME, "strideW": stride, "strideH": 1, "dilationWFactor": 1, "dilationHFactor": 1},
    )
    return s.apply("CONV_2D", [x, *s.weights(x, (output[3], *kernel, s[x].shape[3]))], output, options)


def picture_model(dtype, height, width):
    s = Sketch(dtype)
    x = s.input(values=np.zeros((1, height, width, 3), dtype))
    low = convolve(s, x, (3, 3), 2, (1, height, width // 2, 8))
    high = s.apply("RESIZE_BILINEAR", [low, [height, width]], (1, height, width, 8))
    convolve(s, high, (3, 3), 1, (1, height, width, 2))
    return upfold.load(s.bytes())


def assert_same(y, expected):
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    assert relative_error(y, expected) <= (1e-4 if y.dtype.kind == "f" else 0)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_tiles_give_what_a_file_of_the_whole_size_gives(dtype):
    x = Sketch(dtype).values((1, 40, 52, 3))
    assert_same(picture_model(dtype, 8, 8).map_tiles(x, tile=12), picture_model(dtype, 40, 52)(x))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_model_from_pytorch_keeps_its_channels_first(channels):
    s = Sketch()
    x = s.apply("TRANSPOSE", [s.input(1, channels, 20, 24), [0, 2, 3, 1]], (1, 20, 24, channels))
    s.apply("TRANSPOSE", [convolve(s, x, (3, 3), 1, (1, 20, 24, 4)), [0, 3, 1, 2]], (1, 4, 20, 24))
    model, progress = upfold.load(s.bytes()), []
    y = model.map_tiles(*s.inputs, tile=(10, 8), progress=lambda done, total: progress.append(total))
    assert_same(y, model(*s.inputs))
    assert progress[-1] == 6


def test_tiles_of_a_model_that_the_passes_leave_empty():
    s = Sketch()
    x = s.apply("TRANSPOSE", [s.input(1, 5, 6, 3), [0, 3, 1, 2]], (1, 3, 5, 6))
    s.apply("TRANSPOSE", [x, [0, 2, 3, 1]], (1, 5, 6, 3))
    np.testing.assert_array_equal(upfold.load(s.bytes()).map_tiles(*s.inputs, tile=2), *s.inputs)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_stream_through_reshapes(dtype):
    s = Sketch(dtype)
    rows = s.apply("RESHAPE", [s.input(1, 40, 3), [1, 1, 40, 3]], (1, 1, 40, 3))
    y = convolve(s, convolve(s, rows, (1, 5), 2, (1, 1, 20, 8)), (1, 3), 1, (1, 1, 20, 4))
    s.apply("RESHAPE", [y, [1, 20, 4]], (1, 20, 4))
    model, (x,) = upfold.load(s.bytes()), s.inputs
    stream = model.stream()
    results = [*map(stream.push, np.split(x, [1, 8, 21], 1)), stream.flush()]
    assert_same(np.concatenate(results, 1), model(x))
    stream.push(x[:, :39])
    with pytest.raises(upfold.Error, match="padded differently"):
        stream.flush()

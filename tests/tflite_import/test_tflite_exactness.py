"""Where a last bit decides a whole result: positions of a resize, and large integers."""

import numpy as np
import pytest
from tflite_sketch import Sketch

import upfold


@pytest.mark.also_on_opencl(every=7)
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("options", [{}, {"alignCorners": True}, {"halfPixelCenters": True}], ids=str)
@pytest.mark.parametrize(
    ("before", "after"), [((14, 26), (46, 22)), ((2, 14), (82, 23)), ((27, 2), (45, 83))]
)
def test_a_nearest_resize_takes_litert_s_neighbours(dtype, options, before, after):
    s = Sketch(dtype)
    inputs = [s.input(1, *before, 3), list(after)]
    s.apply("RESIZE_NEAREST_NEIGHBOR", inputs, (1, *after, 3), ("ResizeNearestNeighbor", options))
    s.check(steps=0)


def nearest_resize(before, after, options):
    s = Sketch()
    inputs = [s.input(1, *before, 3), list(after)]
    s.apply("RESIZE_NEAREST_NEIGHBOR", inputs, (1, *after, 3), ("ResizeNearestNeighbor", options))
    return upfold.load(s.bytes()), s.inputs[0]


@pytest.mark.also_on_opencl(every=3)
@pytest.mark.parametrize("options", [{}, {"halfPixelCenters": True}, {"alignCorners": True}])
@pytest.mark.parametrize(
    ("before", "after"), [((14, 26), (46, 22)), ((2, 27), (83, 45)), ((2, 52), (82, 103))]
)
def test_tiles_take_the_same_neighbours(options, before, after):
    model, x = nearest_resize(before, after, options)
    for tile in (1, 9):
        np.testing.assert_array_equal(model.map_tiles(x, tile=tile), model(x))


def test_tiles_of_another_size_take_the_neighbours_of_a_file_of_that_size():
    larger, x = nearest_resize((42, 52), (138, 44), {})
    np.testing.assert_array_equal(nearest_resize((14, 26), (46, 22), {})[0].map_tiles(x, tile=9), larger(x))


def test_only_an_axis_on_which_float32_moves_a_neighbour_cannot_be_streamed():
    model, x = nearest_resize((2, 14), (82, 28), {})
    stream = model.stream(axis=2)
    np.testing.assert_array_equal(np.concatenate([stream.push(x), stream.flush()], 2), model(x))
    with pytest.raises(upfold.Error, match="depends on the whole length"):
        model.stream(axis=1)


def product_less(a, b, dtype):
    s = Sketch(dtype)
    x, y = (s.input(values=np.array(values, dtype)) for values in (a, b))
    s.apply("SUB", [s.apply("MUL", [x, x], (2,)), s.apply("MUL", [y, y], (2,))], (2,))
    return s


@pytest.mark.also_on_opencl(every=1)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_large_integers_are_exact(dtype):
    product_less([45001, 3], [45000, 7], dtype).check()


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("RESHAPE", [[2, 2]], (2, 2)),
        ("GATHER", [[1, 0, 0]], (3,)),
        ("PADV2", [[[1, 1]], 2**24 + 3], (6,)),
        ("ADD", [-(2**25) - 1], (4,)),
    ],
)
def test_a_large_integer_is_never_rounded(constant, name, arguments, shape):
    s, x = Sketch("int32"), np.int32([2**24 + 1, 1, 2, 3])
    s.apply(name, [x if constant else s.input(values=x), *arguments], shape)
    s.check()


def test_a_large_integer_can_become_a_float():
    s = Sketch("int32")
    s.apply("CAST", [s.input(values=np.int32([2**30 + 1, 1]))], s.tensor([2], "float32"))
    s.check()


@pytest.mark.also_on_opencl(every=1)
@pytest.mark.parametrize("index", [-1, 4])
@pytest.mark.parametrize("name", ["GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"])
def test_an_index_out_of_range_is_an_error(name, index):
    s = Sketch()
    inputs = [s.input(4, 3), s.input(values=np.int32([[0], [index]]))]
    s.apply(name, inputs[::-1] if name == "EMBEDDING_LOOKUP" else inputs, (2, 3))
    with pytest.raises(upfold.Error, match=f"{name} t2.*{index}"):
        upfold.load(s.bytes())(*s.inputs)

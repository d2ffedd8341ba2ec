"""Matrix products of 8-bit tensors, and zero points that are computed. All sums are exact."""

from unittest import mock

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_sketch import optimized, run_onnxruntime, steps
from quantized_sketch import MICROSOFT, TypedSketch, f32, integer_convolutions, run_checked, store

import upfold
from upfold.backends.cpu import program

SX, ZX, SW, SY, ZY = f32(0.031), np.uint8(101), f32(0.0023), f32(0.043), np.uint8(90)


@pytest.fixture
def s():
    return TypedSketch()


def run(model, *arrays):
    return upfold.load(model, fallback=False)(*arrays)


def exact(x, x_zero, y, y_zero):
    return np.matmul(x.astype(np.int32) - x_zero, y.astype(np.int32) - y_zero)


def dynamic(s, x):
    s.nodes.append(helper.make_node("DynamicQuantizeLinear", [x], names := [f"{x}.{n}" for n in "qsz"]))
    return names


SHAPES = [
    ((3, 37, 70), (70, 21)),
    ((2, 3, 19, 33), (2, 1, 33, 83)),
    ((5, 601), (601, 4)),
    ((9,), (2, 9, 5)),
    ((4, 9), (9,)),
    ((9,), (9,)),
    ((3, 0), (0, 2)),
]


@pytest.mark.parametrize("computed", ["x", "x zx", "x y", "x y zx zy", "y", "x zy"])
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.also_on_opencl(every=11)
def test_matmul_integer_is_exact_whatever_is_computed(s, shapes, computed):
    x_type, y_type = s.rng.permutation(["uint8", "int8"]) if len(computed) % 4 else ("uint8", "int8")
    arrays = {"x": s.bytes(x_type, *shapes[0]), "y": s.bytes(y_type, *shapes[1])}
    arrays |= {"zx": s.bytes(x_type), "zy": s.bytes(y_type)}
    given = [name for name in arrays if name in computed.split()]
    inputs = [s.typed_input(array) if name in given else array for name, array in arrays.items()]
    got = run(s.model(s.node("MatMulInteger", *inputs)), *(np.asarray(arrays[name]) for name in given))
    expected = exact(arrays["x"], arrays["zx"], arrays["y"], arrays["zy"])
    np.testing.assert_array_equal(got, np.asarray(expected), strict=True)


@pytest.mark.parametrize("constant_weight", [False, True])
@pytest.mark.also_on_opencl(every=1)
def test_sums_past_the_precision_of_float32(s, constant_weight):
    x, y = (s.rng.integers(250, 256, shape, "uint8") for shape in ((3, 5001), (5001, 5)))
    zero = np.array(1, "uint8")
    names = [s.typed_input(x), y if constant_weight else s.typed_input(y), s.typed_input(zero)]
    got = run(s.model(s.node("MatMulInteger", *names)), x, *[y][constant_weight:], zero)
    np.testing.assert_array_equal(got, exact(x, 1, y, 0), strict=True)


@pytest.mark.parametrize("constant_weight", [False, True])
def test_zero_points_by_row_and_by_column(s, constant_weight):
    x, y, rows, columns = (
        s.bytes("uint8", 6, 20),
        s.bytes("int8", 20, 7),
        s.bytes("uint8", 6),
        s.bytes("int8", 7),
    )
    names = [s.typed_input(x), y if constant_weight else s.typed_input(y), rows, columns]
    got = run(s.model(s.node("MatMulInteger", *names)), x, *[y][constant_weight:])
    np.testing.assert_array_equal(got, exact(x, rows[:, None], y, columns), strict=True)


def test_a_depth_whose_sums_could_overflow_is_refused(s):
    names = [s.input(*shape, kind=TensorProto.UINT8) for shape in ((1, 40_000), (40_000, 1))]
    with pytest.raises(upfold.Error, match="could pass int32"):
        upfold.load(s.model(s.node("MatMulInteger", *names)), fallback=False)


@pytest.mark.parametrize("form", ["QDQ", "QLinearMatMul"])
@pytest.mark.parametrize("constant_weight", [False, True])
@pytest.mark.also_on_opencl(every=3)
def test_requantized_product(s, form, constant_weight):
    x, w = s.bytes("uint8", 2, 11, 40), s.bytes("int8", 40, 24)
    scales = SW * f32(s.rng.uniform(0.5, 1, 24)) if constant_weight else SW
    first, second = s.typed_input(x), w if constant_weight else s.typed_input(w)
    zeros = np.zeros(scales.shape, "int8")
    if form == "QDQ":
        y = s.q(s.node("MatMul", s.dq(first, SX, ZX), s.dq(second, scales, zeros, axis=1)), SY, ZY)
    else:
        y = s.node(form, first, SX, ZX, second, scales, zeros, SY, ZY)
    got = run_checked(s.model(y), None, x, *[w][constant_weight:])
    np.testing.assert_array_equal(got, store(f32(exact(x, ZX, w, 0)) * (SX * scales / SY), ZY), strict=True)
    assert integer_convolutions(s.model(y)) == [True] * constant_weight


@pytest.mark.also_on_opencl(every=1)
def test_a_computed_scale_serves_any_value_and_a_constant_one_must_be_finite(s):
    x, w = s.bytes("uint8", 5, 40), s.bytes("int8", 40, 24)
    first, rest = s.typed_input(x), (ZX, w, SW, np.int8(0), SY, ZY)
    model = upfold.load(s.model(s.node("QLinearMatMul", first, s.input(), *rest)), fallback=False)
    for scale in (SX, SX / 3):
        expected = store(f32(exact(x, ZX, w, 0)) * (scale * SW / SY), ZY)
        np.testing.assert_array_equal(model(x, np.array(scale)), expected, strict=True)
    assert not model(x, np.array(np.nan, f32)).any()
    with pytest.raises(upfold.Error, match="must be finite"):
        upfold.load(s.model(s.node("QLinearMatMul", first, f32(np.nan), *rest)), fallback=False)


@pytest.mark.parametrize("form", ["QDQ", "QGemm"])
@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm_adds_its_bias_to_the_sums(s, form, transposed):
    x, w, bias = s.bytes("uint8", 5, 40), s.bytes("int8", 40, 24), s.rng.integers(-9999, 9999, 24, "int32")
    scales, zeros, stored = (
        SW * f32(s.rng.uniform(0.5, 1, 24)),
        np.zeros(24, "int8"),
        w.T if transposed else w,
    )
    if form == "QDQ":
        terms = s.dq(stored, scales, zeros, axis=1 - transposed), s.dq(bias, SX * scales, bias * 0, axis=0)
        y = s.q(s.node("Gemm", s.dq(s.typed_input(x), SX, ZX), *terms, transB=transposed), SY, ZY)
    else:
        inputs = s.typed_input(x), SX, ZX, stored, scales, zeros, bias, SY, ZY
        y = s.node(form, *inputs, transB=transposed, domain=MICROSOFT)
    expected = store(f32(exact(x, ZX, w, 0) + bias) * (SX * scales / SY), ZY)
    np.testing.assert_array_equal(run_checked(s.model(y), None, x), expected, strict=True)
    assert integer_convolutions(s.model(y)) == [True]


def test_qgemm_without_an_output_scale_gives_floats(s):
    x, w, bias = s.bytes("uint8", 40, 5), s.bytes("int8", 40, 24), s.rng.integers(-999, 999, (5, 1), "int32")
    y = s.node(
        "QGemm", s.typed_input(x), SX, ZX, w, SW, np.int8(3), bias, transA=1, alpha=0.3, domain=MICROSOFT
    )
    np.testing.assert_allclose(run(s.model(y), x), run_onnxruntime(s.model(y), x)[0], rtol=1e-6, strict=True)


@pytest.mark.parametrize("offset", [0, 9, -9, None], ids=["mixed", "positive", "negative", "zeros"])
@pytest.mark.also_on_opencl(every=4)
def test_dynamic_quantization(s, offset):
    x = s.normal(2, 5, 37) * 0 if offset is None else s.normal(2, 5, 37) + f32(offset)
    model = s.model(*dynamic(s, s.typed_input(x)))
    for got, expected in zip(run(model, x), run_onnxruntime(model, x), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    "geometry",
    [
        {},
        {"pads": [1, 0, 2, 1], "strides": [2, 1]},
        {"auto_pad": "SAME_UPPER", "strides": [2, 2], "group": 8},
    ],
    ids=str,
)
@pytest.mark.also_on_opencl(every=2)
def test_convolution_with_a_computed_zero_point(s, geometry):
    q, _, zero = dynamic(s, s.input(2, 8, None, None))
    weight = s.bytes("uint8", 16, 8 // geometry.get("group", 1), 3, 3)
    model = s.model(s.node("ConvInteger", q, weight, zero, np.uint8(120), **geometry))
    assert integer_convolutions(model) == [True]
    loaded = upfold.load(model, fallback=False)
    for x in (s.normal(2, 8, 9, 10) + 1, s.normal(2, 8, 6, 7) - 2):
        np.testing.assert_array_equal(loaded(x), run_onnxruntime(model, x)[0], strict=True)


def test_a_dynamic_layer_scales_its_sums_in_one_expression(s):
    q, scale, zero = dynamic(s, s.input(1, None, 40))
    sums = s.node("Cast", s.node("MatMulInteger", q, s.bytes("int8", 40, 24), zero), to=TensorProto.FLOAT)
    model = s.model(s.node("Add", s.node("Mul", sums, s.node("Mul", scale, SW)), s.normal(24)))
    kinds = steps(graph := optimized(model))
    whole = [
        node
        for node in graph.nodes[kinds.index("Conv") :]
        if node.output.shape[1:] == (24, graph.inputs[0].shape[1])
    ]
    assert [type(node.op).__name__ for node in whole] == ["Conv", "Map"]
    x = s.normal(1, 7, 40)
    np.testing.assert_array_equal(run(model, x), run_onnxruntime(model, x)[0], strict=True)


def test_a_new_zero_point_compiles_nothing(s):
    q, _, zero = dynamic(s, s.input(3, 40))
    model = s.model(s.node("MatMulInteger", q, s.bytes("int8", 40, 24), zero))
    loaded, x = upfold.load(model, fallback=False), s.normal(3, 40)
    loaded(x)
    with mock.patch.object(program, "compile_graph", side_effect=AssertionError):
        np.testing.assert_array_equal(loaded(x + 2), run_onnxruntime(model, x + 2)[0], strict=True)


@pytest.mark.parametrize("op_type", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat"])
def test_products_that_onnxruntime_fuses(s, op_type):
    x, w, scales = s.normal(2, 7, 40), s.bytes("int8", 40, 24), SW * f32(s.rng.uniform(0.5, 1, 24))
    inputs = [s.typed_input(x), w, scales, np.zeros(24, "int8"), s.normal(24)]
    if op_type == "MatMulIntegerToFloat":
        q, scale, zero = dynamic(s, inputs[0])
        inputs = [q, w, scale, scales, zero, *inputs[3:]]
    model = s.model(s.node(op_type, *inputs, domain=MICROSOFT))
    np.testing.assert_allclose(run(model, x), run_onnxruntime(model, x)[0], atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")]
)
def test_matmul_n_bits(s, bits, zeros):
    x, scales = s.normal(3, 70), f32(s.rng.uniform(0.01, 0.02, (12, 3)))
    inputs = [s.typed_input(x), s.bytes("uint8", 12, 3, 4 * bits), scales]
    given = {None: "", "packed": s.bytes("uint8", 12, 2 + bits // 8), "float": s.normal(12, 3) + 8}[zeros]
    settings = {"K": 70, "N": 12, "bits": bits, "block_size": 32, "domain": MICROSOFT}
    model = s.model(s.node("MatMulNBits", *inputs, given, "", s.normal(12), **settings))
    np.testing.assert_allclose(run(model, x), run_onnxruntime(model, x)[0], atol=1e-4, strict=True)

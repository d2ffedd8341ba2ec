"""Corners of TFLite's schema and quantization rules, each of which is followed or refused."""

import math

import numpy as np
import pytest
from tflite_samples import operator_names, sample_of
from tflite_sketch import RELU, VALID, Sketch, run_litert, schema, sparse_level

import upfold
from upfold.frontends.tflite.operators import OPERATORS
from upfold.frontends.tflite.schema import LATER_OPTIONS


def assert_refused(s, message):
    with pytest.raises(upfold.Error, match=message) as refusal:
        upfold.load(s.bytes())
    assert str(refusal.value).isprintable()


def tensor_at(s, name, place):
    """An operator's tensor, counting its inputs and then its outputs."""
    operator = s.graph.operators[operator_names(s).index(name)]
    return s.graph.tensors[[*operator.inputs, *operator.outputs][place]]


@pytest.mark.parametrize("name", [name for name, kind in OPERATORS.items() if kind.options_type])
def test_options_of_another_operator_are_refused(name):
    s = sample_of(name, dtype=None)
    operator = s.graph.operators[operator_names(s).index(name)]
    assert OPERATORS[name].options_type == (
        operator.builtinOptionsType or LATER_OPTIONS + operator.builtinOptions2Type
    )
    operator.builtinOptionsType, operator.builtinOptions = (
        schema.BuiltinOptions.SVDFOptions,
        schema.SVDFOptionsT(),
    )
    assert_refused(s, "options of another operator")


@pytest.mark.parametrize(("name", "kind"), [("MAXIMUM", "AddOptions"), ("ADD", "NONE")])
def test_options_that_litert_does_not_read_are_ignored(name, kind):
    s = Sketch()
    s.apply(name, [s.input(9), s.input(9)], (9,), ("Add", {"fusedActivationFunction": RELU}))
    s.graph.operators[0].builtinOptionsType = getattr(schema.BuiltinOptions, kind)
    s.check()


@pytest.mark.parametrize(
    ("name", "field", "value", "message"),
    [
        ("PACK", "valuesCount", 3, "3 parts"),
        ("UNPACK", "num", 1, "1 parts"),
        ("SPLIT", "numSplits", 3, "3 parts"),
        ("ARG_MAX", "outputType", schema.TensorType.INT64, "ask for int64"),
        ("CONCATENATION", "fusedActivationFunction", RELU, "a fused activation"),
        ("CONV_2D", "fusedActivationFunction", schema.ActivationFunctionType.TANH, "not a clamp"),
        ("FULLY_CONNECTED", "weightsFormat", 1, "shuffled"),
        ("FULLY_CONNECTED", "quantSpec", [1], "options that upfold does not know"),
        ("TRANSPOSE_CONV", "padding", VALID, "cannot give"),
        ("GATHER", "batchDims", 3, "batch_dims"),
        ("STRIDED_SLICE", "offset", True, "relative ends"),
        ("SOFTMAX", "beta", math.inf, "finite beta"),
        ("LEAKY_RELU", "alpha", math.nan, "alpha must be finite"),
    ],
)
def test_an_option_is_not_passed_over(name, field, value, message):
    s = sample_of(name)
    setattr(s.graph.operators[operator_names(s).index(name)].builtinOptions, field, value)
    assert_refused(s, message)


@pytest.mark.parametrize(
    ("name", "dtype", "place", "field", "value", "message"),
    [
        *[
            (name, "int8", -1, field, value, "quantized alike")
            for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR", "MAXIMUM", "PAD", "PACK")
            for field, value in (("scale", [0.5]), ("zeroPoint", [3]))
        ],
        ("PADV2", "int8", 2, "scale", [0.5], "quantized alike"),
        ("SOFTMAX", "uint8", -1, "zeroPoint", [7], "least uint8"),
        ("CONV_2D", "int8", 1, "zeroPoint", [1] * 5, "weights must have the zero point 0"),
        ("CONV_2D", "int8", 1, "quantizedDimension", -4, "along axis -4"),
        ("CONV_2D", "int8", 1, "detailsType", 2, "blockwise"),
        ("CONV_2D", "uint8", 2, "scale", [0.5], "its bias must"),
        ("CONV_2D", "int8", 2, "scale", [1e-5] * 3, "its bias must"),
        ("CONV_2D", "int8", 2, "zeroPoint", [1] * 5, "its bias must"),
        ("RELU", "int8", 0, "scale", [math.nan], "positive and finite"),
        ("RELU", "int8", 0, "scale", [0], "no scale"),
    ],
)
def test_quantization_against_the_rules_is_refused(name, dtype, place, field, value, message):
    s = sample_of(name, dtype)
    setattr(tensor_at(s, name, place).quantization, field, value)
    assert_refused(s, message)


def test_a_fully_connected_layer_may_have_int8_weights_with_a_zero_point():
    s = Sketch("int8")
    weight = s.constant(s.values((5, 8)), scale=0.002, zero=20)
    s.apply("FULLY_CONNECTED", [s.input(3, 8), weight, None], (3, 5), ("FullyConnected", {}))
    s.check()


@pytest.mark.parametrize(("dtype", "weights"), [("int8", "uint8"), ("uint8", "int8")])
def test_weights_of_the_other_8_bit_type_are_refused(dtype, weights):
    s = Sketch(dtype)
    s.apply("FULLY_CONNECTED", [s.input(3, 8), s.constant(s.values((5, 8), weights))], (3, 5))
    assert_refused(s, f"{dtype} input and {weights} weights")


def test_int8_weights_in_a_float_layer_are_expanded():
    s, scales = Sketch(), np.float32([0.1, 0.2, 0.3])
    weight = s.values((3, 8), "int8")
    s.apply("FULLY_CONNECTED", [s.input(2, 8), s.constant(weight, scale=scales, zero=0)], (2, 3))
    np.testing.assert_allclose(upfold.load(s.bytes())(*s.inputs), s.inputs[0] @ weight.T * scales, rtol=1e-5)


def looked_up(s, weights):
    s.apply("EMBEDDING_LOOKUP", [s.input(values=np.int32([2, 0])), weights(3, 4)], (2, 4))


def one_hot_rows(s, *shape):
    """LiteRT's quantization of the input loses nothing of these."""
    return s.input(values=np.eye(4, dtype=np.float32)[: math.prod(shape) // 4].reshape(shape))


def connected(s, weights):
    s.apply("FULLY_CONNECTED", [one_hot_rows(s, 4, 4), weights(5, 4), None], (4, 5), ("FullyConnected", {}))


def convolved(s, weights):
    inputs = [one_hot_rows(s, 1, 2, 2, 4), weights(5, 2, 2, 4), s.values(5)]
    s.apply("CONV_2D", inputs, (1, 2, 2, 5), ("Conv2D", {"strideH": 1, "strideW": 1}))


def one_step_of_lstm(s, weights):
    matrices = [weights(2, depth) for depth in (4, 2) for _ in range(4)]
    biases, states = list(s.values((4, 2))), [s.tensor((1, 2)) for _ in "hc"]
    for state in states:
        s[state].isVariable = True
    inputs = [one_hot_rows(s, 1, 1, 4), *matrices, None, None, None, *biases, None, None, *states]
    options = ("UnidirectionalSequenceLSTM", {"fusedActivationFunction": schema.ActivationFunctionType.TANH})
    s.apply("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, (1, 1, 2), options)


@pytest.mark.parametrize("layer", [looked_up, connected, convolved, one_step_of_lstm])
def test_uint8_weights_of_a_float_layer_hold_int8(layer):
    def with_zero(zero):
        layer(s := Sketch(), lambda *shape: s.constant(s.values(shape, "uint8"), scale=0.01, zero=zero - 128))
        return s

    with_zero(0).check(kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    assert_refused(with_zero(128), "must have the zero point 0")


def test_a_float_depthwise_layer_takes_no_uint8_weights():
    s = Sketch()
    weights = s.constant(s.values((1, 1, 1, 4), "uint8"), zero=-128)
    options = ("DepthwiseConv2D", {"strideH": 1, "strideW": 1})
    s.apply("DEPTHWISE_CONV_2D", [s.input(1, 3, 3, 4), weights], (1, 3, 3, 4), options)
    assert_refused(s, "float32 input and uint8 weights")


def test_a_prelu_of_16_bits_has_slopes_of_8():
    s = Sketch("int16")
    s.apply("PRELU", [s.input(6, 4), s.constant(np.int8([10, -30, 50, 99]), scale=0.01, zero=3)], (6, 4))
    s.check()


@pytest.mark.parametrize(("dtype", "offset"), [("int8", 0), ("uint8", 128)])
def test_a_quantized_scatter_adds_to_the_zero_point(dtype, offset):
    s = Sketch(dtype)
    updates = s.input(values=(np.array([3, 4, 20]) + offset).astype(dtype), zero=-9)
    s.apply("SCATTER_ND", [[[1], [1], [2]], updates, [4]], (4,))
    s.check(steps=0)


def test_a_scatter_does_not_rescale():
    s = Sketch("int8")
    s.apply("SCATTER_ND", [[[1], [2]], s.input(2, scale=0.5), [3]], (3,))
    assert_refused(s, "quantized alike")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, dtype) for name in ("MAXIMUM", "MINIMUM") for dtype in ("int8", "uint8")),
        ("FLOOR_DIV", "int8"),
        ("FLOOR_MOD", "int8"),
        ("REDUCE_MAX", "int16"),
        ("REDUCE_MIN", "int16"),
    ],
)
def test_narrow_integers_without_a_scale(name, dtype):
    s = Sketch(dtype)
    x = s.input(4, 16)
    if name.startswith("REDUCE"):
        s.apply(name, [x, [0]], (16,), ("Reducer", {}))
    else:
        s.apply(name, [x, s.constant(np.array([2, -4, 3, -128] * 4).astype(dtype))], (4, 16))
    for tensor in s.graph.tensors:
        tensor.quantization = None
    s.check(steps=0)


def test_quantized_zeros_are_the_zero_point():
    s = Sketch("int8")
    s.apply("ZEROS_LIKE", [s.input(3)], s.tensor((3,), zero=-9))
    assert upfold.load(s.bytes())(*s.inputs).tolist() == [-9] * 3


@pytest.mark.parametrize("name", ["MEAN", "SUM", "REDUCE_MAX"])
def test_a_scalar_is_reduced_along_any_axis(name):
    s = Sketch()
    s.apply(name, [s.input(), [0]], (), ("Reducer", {}))
    s.check()


def test_a_squeeze_may_name_an_axis_twice():
    s = Sketch()
    s.apply("SQUEEZE", [s.input(1, 2, 1)], (2, 1), ("Squeeze", {"squeezeDims": [0, -3]}))
    s.check()


def test_a_squeeze_without_axes_does_not_keep_a_free_axis_of_1():
    s = Sketch()
    s.apply("SQUEEZE", [s.free(s.input(2, 3, 1), 0)], (2, 3), ("Squeeze", {}))
    model = upfold.load(s.bytes())
    assert model(s.values((5, 3, 1))).shape == (5, 3)
    with pytest.raises(upfold.Error, match="whether an axis is dropped"):
        model(s.values((1, 3, 1)))


def test_a_sparse_constant_may_store_nothing():
    s = Sketch()
    sparse, levels = s.constant(np.float32([])), [sparse_level(2), sparse_level(2, [0, 0, 0], [])]
    s[sparse].shape, s[sparse].sparsity = [2, 2], schema.SparsityParametersT([0, 1], [], levels)
    s.apply("ADD", [s.input(2, 2), s.apply("DENSIFY", [sparse], (2, 2))], (2, 2))
    s.check()


def test_int4_weights_are_expanded():
    s, weight = Sketch(), np.arange(15).reshape(3, 5) - 8
    packed = s.constant(
        np.int8([0x10 * high + (low & 15) for low, high in np.append(weight, 0).reshape(-1, 2)]),
        scale=0.5,
        zero=0,
    )
    s[packed].shape, s[packed].type = [3, 5], schema.TensorType.INT4
    s.apply("DEQUANTIZE", [packed], (3, 5))
    np.testing.assert_array_equal(upfold.load(s.bytes())(), weight / 2)


def test_a_free_size_that_must_be_a_number_keeps_the_stored_one():
    s = sample_of("DEPTHWISE_CONV_2D")
    s.graph.tensors[0].shapeSignature = [-1] * 4
    s.check()
    with pytest.raises(upfold.Error, match=r"count of channels cannot follow .* must stay 8, got 4"):
        upfold.load(s.bytes())(np.zeros((2, 4, 6, 4), np.float32))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_reshape_that_has_two_shapes(dtype):
    s = Sketch()
    s.apply("RESHAPE", [s.input(12), np.array([3, 4], dtype)], (3, 4), ("Reshape", {"newShape": [2, 6]}))
    s.check()


def test_the_depth_multiplier_follows_from_the_shapes():
    s = sample_of("DEPTHWISE_CONV_2D")
    s.graph.operators[0].builtinOptions.depthMultiplier = 0
    s.check()


@pytest.mark.parametrize(
    ("name", "dtype", "arguments", "message"),
    [
        ("NEG", "int8", [], "NEG with type int8"),
        ("FLOOR_DIV", "int8", [np.int8([3])], "FLOOR_DIV with type int8"),
        ("DIV", "int32", [0], "by zero"),
        ("RELU", "float32", [0], "takes at most 1"),
        ("MIRROR_PAD", "float32", [[[4, 0]]], "less than each size"),
        ("STRIDED_SLICE", "float32", [[0], [4], [0]], "step cannot be 0"),
        ("TRANSPOSE", "float32", [[1]], "axes must be distinct"),
        ("SUM", "bool", [[0]], "SUM with type bool"),
        ("EXP", "int32", [], "EXP with int32 values that have no scale"),
        ("BATCH_MATMUL", "float32", [np.float32([[3]])], "at least 2 axes"),
        ("ADD", "float32", [None], "input 1 is missing"),
    ],
)
def test_arguments_without_a_sure_result_are_refused(name, dtype, arguments, message):
    s = Sketch(dtype)
    s.apply(name, [s.input(4), *arguments], (4,))
    assert_refused(s, message)


@pytest.mark.parametrize(("source", "target"), [("i4", "i1"), ("i4", "u1"), ("u1", "i1"), ("i1", "u1")])
def test_a_cast_between_integers_wraps(source, target):
    s = Sketch(source)
    s.apply("CAST", [s.input(values=np.arange(-600, 600).astype(source))], s.tensor([1200], target))
    s.check(steps=0)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("constant", [False, True])
def test_a_cast_from_float_saturates(dtype, constant):
    s, x = Sketch(), np.float32([1e30, -1e30])
    s.apply("CAST", [x if constant else s.input(values=x)], s.tensor([2], dtype))
    limits = np.iinfo(dtype)
    np.testing.assert_allclose(upfold.load(s.bytes())(*s.inputs), [limits.max, limits.min], rtol=2**-23)


@pytest.mark.parametrize(
    ("place", "field", "value", "message"),
    [
        (1, "externalBuffer", 1, "values in another file"),
        (1, "isVariable", True, "a variable"),
        (1, "shape", [1] * 69 + [6], "impossible shape"),
        (2, "buffer", 1, "twice"),
    ],
)
def test_a_tensor_that_is_no_plain_constant_is_refused(place, field, value, message):
    s = sample_of("ADD")
    setattr(tensor_at(s, "ADD", place), field, value)
    assert_refused(s, message)


@pytest.mark.parametrize(
    ("index", "level"),
    [
        (0, sparse_level(3)),
        (0, schema.DimensionMetadataT(format=2, denseSize=2)),
        (1, sparse_level(3, [1, 3, 4], [0, 2, 1])),
        (1, sparse_level(3, [0, 4, 3], [0, 2, 1])),
        (1, sparse_level(3, [0, 2, 3], [2, 2, 1])),
        (1, sparse_level(3, [0, 2, 3], [0, 3, 1])),
    ],
)
def test_sparse_indices_that_lie_are_refused(index, level):
    s = sample_of("DENSIFY")
    s.graph.tensors[0].sparsity.dimMetadata[index] = level
    assert_refused(s, "indices of a sparse constant")


def test_another_version_of_the_schema_is_refused():
    s = sample_of("RELU")
    s.model.version = 4
    assert_refused(s, "version 4")


def test_a_custom_operator_is_not_the_built_in_one_of_its_name():
    s = sample_of("RELU")
    s.model.operatorCodes[0] = schema.OperatorCodeT(schema.BuiltinOperator.CUSTOM, "RELU")
    assert_refused(s, "custom operator 'RELU'")


def test_a_subgraph_that_nothing_calls_is_not_read():
    s = sample_of("RELU")
    s.model.subgraphs.append(schema.SubGraphT(outputs=[99]))
    np.testing.assert_array_equal(upfold.load(s.bytes())(*s.inputs), s.inputs[0].clip(0))


def test_a_buffer_after_the_flatbuffer():
    s = sample_of("ADD")
    [expected], values = run_litert(s.bytes(), s.inputs), s.model.buffers[1].data.tobytes()
    s.model.buffers[1] = schema.BufferT(offset=4097, size=len(values))
    data = s.bytes().ljust(4097, b"\0") + values
    np.testing.assert_array_equal(upfold.load(data)(*s.inputs), expected)
    with pytest.raises(upfold.Error, match="cut short"):
        upfold.load(data[:-1])


def test_custom_options_after_the_flatbuffer():
    s = sample_of("Convolution2DTransposeBias")
    expected, [operator] = upfold.load(s.bytes())(*s.inputs), s.graph.operators
    options, operator.customOptions = bytes(operator.customOptions), None
    operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize = 4096, len(options)
    np.testing.assert_array_equal(upfold.load(s.bytes().ljust(4096, b"\0") + options)(*s.inputs), expected)


def test_a_buffers_own_data_comes_before_its_offset():
    s = sample_of("ADD")
    s.model.buffers[1].offset, s.model.buffers[1].size = 8, s.model.buffers[1].data.size
    s.check()

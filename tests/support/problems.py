"""A test problem: one layer, its data, and the value that the reference gives for it."""

import json
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st
from quantized_data import convolution_data, random_bytes, random_quantization

import upfold
from upfold import reference

CASES = Path(__file__).parents[2] / "cases"
TOLERANCE = 1e-5
TOLERANCES = {"float32": TOLERANCE, "tfloat32": 1e-3, "bfloat16": 1e-2}
FLOAT16_TOLERANCE = 1e-3
BYTES = ["uint8", "int8"]
NARROW_DTYPES = [*BYTES, "float16"]
LAYERS = {
    "conv": upfold.Conv,
    "conv_transpose": upfold.ConvTranspose,
    "depthwise_conv": upfold.DepthwiseConv,
    "upsample": upfold.Upsample,
}
OPERATORS = list(LAYERS)
LAYOUTS = ["channels_first", "channels_last"]
ACTIVATIONS = [
    *("relu", "relu6", "sigmoid", "tanh", "hard_swish", "silu", "gelu"),
    upfold.LeakyRelu(0.2),
    upfold.Clamp(-0.5, 0.75),
]


@dataclass(frozen=True)
class Problem:
    operator: str  # the function's name
    shape: tuple  # of the input, as (batch, channels, *spatial) in either layout
    weight_shape: tuple | None = None
    geometry: dict = field(default_factory=dict)  # keywords such as stride and padding
    has_bias: bool = True
    activation: object = None
    layout: str = "channels_first"
    dtype: str = "float32"
    seed: int = 0  # picks an 8-bit problem's data and quantization, and a float16 problem's type of weight

    @property
    def quantized(self):
        return self.dtype in BYTES

    @property
    def extreme(self):
        """Whether 8-bit inputs and weights lie at the ends of their ranges."""
        return self.seed % 3 == 2

    @cached_property
    def x(self):
        if self.quantized:
            x = random_bytes(np.random.default_rng([1, self.seed]), self.dtype, self.shape, self.extreme)
        else:
            x = np.random.default_rng(1).standard_normal(self.shape, np.float32).astype(self.dtype)
        return np.ascontiguousarray(np.moveaxis(x, 1, -1)) if self.layout == "channels_last" else x

    @cached_property
    def weights(self):
        """The positional arguments after the input. Results have a spread near 1, where activations bend."""
        if self.weight_shape is None:
            return ()
        if self.quantized:
            weight, bias, _ = self._quantized_convolution
        else:
            random, (outputs, terms) = np.random.default_rng(2), self._outputs_and_terms
            dtype = self.dtype if self.seed % 2 == 0 else "float32"
            weight = (random.standard_normal(self.weight_shape, np.float32) / math.sqrt(terms)).astype(dtype)
            bias = random.standard_normal(outputs, np.float32).astype(dtype)
        return weight, bias if self.has_bias else None

    @property
    def _outputs_and_terms(self):
        """The output channels, and the weights that each has."""
        outputs = self.weight_shape[0]
        if self.operator == "conv_transpose":
            outputs = self.weight_shape[1] * self.geometry.get("groups", 1)
        return outputs, math.prod(self.weight_shape) // outputs

    @cached_property
    def _quantized_convolution(self):
        outputs, terms = self._outputs_and_terms
        if self.operator == "conv_transpose":
            strides = np.broadcast_to(self.geometry.get("stride", 1), len(self.shape) - 2)
            terms /= np.minimum(strides, self.weight_shape[2:]).prod()
        random = np.random.default_rng([2, self.seed])
        return convolution_data(random, self.x, self.weight_shape, outputs, terms, self.extreme)

    @cached_property
    def quantization(self):
        """The quantization keywords. An upsampling has none, one or both."""
        if not self.quantized:
            return {}
        if self.weight_shape is not None:
            return self._quantized_convolution[2]
        random = np.random.default_rng([2, self.seed])
        names = ["input_quant", "output_quant"][: random.integers(self.activation is not None, 3)]
        return {name: random_quantization(random, self.dtype) for name in names}

    @property
    def options(self):
        return {**self.geometry, **self.quantization, "activation": self.activation, "layout": self.layout}

    def layer(self, **extra):
        return LAYERS[self.operator](*self.weights, **self.options, **extra)

    def call_function(self, **extra):
        return getattr(upfold, self.operator)(self.x, *self.weights, **self.options, **extra)

    def expected(self, x=None):
        return getattr(reference, self.operator)(self.x if x is None else x, *self.weights, **self.options)

    def check(self, y, x=None, precision="float32"):
        """Asserts the promise for this type, and that `y` is finite exactly where the reference is."""
        exact = self.expected(x)
        assert (y.dtype, y.shape) == (self.dtype, exact.shape)
        if self.quantized:
            np.testing.assert_array_equal(y, exact, str(self))
            return
        with np.errstate(over="ignore"):
            finite = np.isfinite(exact.astype(self.dtype))
        np.testing.assert_array_equal(np.isfinite(y), finite)
        error = np.linalg.norm(y[finite] - exact[finite])
        divisor = np.linalg.norm(exact[finite])
        # Among so few sums, all may cancel or be cut off by the activation.
        if np.unique(exact[finite].round(2)).size < 16:
            divisor = max(divisor, np.linalg.norm(self._on_absolute_values(x)[finite]))
        tolerance = max(FLOAT16_TOLERANCE * (self.dtype == "float16"), TOLERANCES[precision])
        assert error <= tolerance * divisor, f"error {error:.2e} in a norm of {divisor:.2e} for {self}"

    def _on_absolute_values(self, x):
        x = self.x if x is None else np.where(np.isfinite(x), x, 0)
        arrays = [None if array is None else np.abs(array) for array in (x, *self.weights)]
        return getattr(reference, self.operator)(*arrays, **self.geometry, layout=self.layout)


def with_dtype(problem, dtype, seed=0):
    """The same layer on another type. One seed in three gives extreme 8-bit values."""
    return replace(problem, dtype=dtype, seed=seed)


def read_cases(name):
    """The problems of a layer list in cases/."""
    return [_from_case(json.loads(line)) for line in (CASES / name).read_text().splitlines()]


def _from_case(case):
    shape = (case["batch"], case["channels"], *case["size"])
    if case["op"] == "upsample":
        return Problem("upsample", shape, geometry={"scale": case["scale"], "mode": case["mode"]})
    axes = len(case["size"])
    geometry = {key: case[key] for key in ("stride", "dilation", "groups")}
    geometry["padding"] = list(zip(case["pads"][:axes], case["pads"][axes:], strict=True))
    operator = case["op"]
    if operator == "depthwise":
        operator = "depthwise_conv"
        del geometry["groups"]
    channels = _weight_channels(operator, case["channels"], case["out_channels"], case["groups"])
    return Problem(operator, shape, (*channels, *case["kernel"]), geometry)


def _weight_channels(operator, inputs, outputs, groups):
    return (inputs, outputs // groups) if operator == "conv_transpose" else (outputs, inputs // groups)


# Around one, two and four vectors of 4, 8 and 16 lanes.
CHANNELS = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65])
# By the number of spatial axes: the longest input, and the longest kernel.
LIMITS = {1: (150, 11), 2: (24, 5), 3: (7, 3)}


@st.composite
def problems(draw, operators=OPERATORS, activations=ACTIVATIONS, dtypes=("float32",)):
    """Any valid problem of one of `operators`, on one of `dtypes`."""
    operator = draw(st.sampled_from(operators))
    axes = draw(st.sampled_from([2, 1, 3, 2]))
    sizes = draw(_each(axes, st.integers(1, LIMITS[axes][0])))
    batch = draw(st.integers(1, 3))
    problem = draw(
        _upsample(batch, sizes) if operator == "upsample" else _convolution(operator, batch, sizes)
    )
    problem = replace(
        problem,
        activation=draw(st.none() | st.sampled_from([None, *activations])),
        layout=draw(st.sampled_from(LAYOUTS)),
    )
    if list(dtypes) == ["float32"]:
        return problem
    return with_dtype(problem, draw(st.sampled_from(dtypes)), draw(st.integers(0, 9999)))


def _each(axes, values):
    return st.tuples(*[values] * axes)


@st.composite
def _upsample(draw, batch, sizes):
    axes = len(sizes)
    geometry = {"mode": draw(st.sampled_from(["nearest", "linear"]))}
    if geometry["mode"] == "linear":
        geometry["align_corners"] = draw(st.booleans())
    if draw(st.booleans()):
        geometry["size"] = draw(_each(axes, st.integers(1, 2 * LIMITS[axes][0])))
    else:
        geometry["scale"] = draw(_each(axes, st.sampled_from([2, 1, 3, 4, 1.5, 1.25, 2.75, 0.5])))
        assume(all(size * scale >= 1 for size, scale in zip(sizes, geometry["scale"], strict=True)))
    return Problem("upsample", (batch, draw(CHANNELS), *sizes), geometry=geometry)


@st.composite
def _convolution(draw, operator, batch, sizes):
    axes = len(sizes)
    kernel = draw(_each(axes, st.integers(1, LIMITS[axes][1])))
    stride = draw(_each(axes, st.sampled_from([1, 2, 1, 2, 3, 4])))
    dilation = draw(_each(axes, st.sampled_from([1, 1, 1, 2, 3])))
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    geometry = {"stride": stride, "dilation": dilation}

    if operator == "depthwise_conv" or draw(st.integers(0, 4)) == 4:
        groups = inputs = draw(CHANNELS)
        outputs = groups * draw(st.sampled_from([1, 1, 2, 3]))
    else:
        groups = draw(st.sampled_from([1, 1, 1, 2, 3]))
        inputs, outputs = groups * draw(CHANNELS), groups * draw(CHANNELS)
    if operator != "depthwise_conv":
        geometry["groups"] = groups

    padding = (
        _transposed_padding(sizes, spans, stride) if operator == "conv_transpose" else _padding(sizes, spans)
    )
    geometry |= draw(padding)
    weight_shape = (*_weight_channels(operator, inputs, outputs, groups), *kernel)
    return Problem(operator, (batch, inputs, *sizes), weight_shape, geometry, draw(st.booleans()))


@st.composite
def _padding(draw, sizes, spans):
    rule = draw(st.sampled_from(["pairs", "pairs", "pairs", "same", "same_lower"]))
    if rule != "pairs":
        return {"padding": rule}
    pairs = []
    for size, span in zip(sizes, spans, strict=True):
        before = draw(st.integers(0, span + 2))
        pairs.append((before, draw(st.integers(max(span - size - before, 0), span + 2))))
    return {"padding": pairs}


@st.composite
def _transposed_padding(draw, sizes, spans, strides):
    extras = tuple(draw(st.integers(0, stride - 1)) for stride in strides)
    axes = zip(sizes, strides, spans, extras, strict=True)
    uncropped = [(size - 1) * stride + span + extra for size, stride, span, extra in axes]
    rule = draw(st.sampled_from(["pairs", "pairs", "pairs", "same", "same_lower", "output_size"]))
    if rule == "output_size":
        wanted = [
            draw(st.integers(max(n - span - 2, 1), n + 2)) for n, span in zip(uncropped, spans, strict=True)
        ]
        odd_unit = draw(st.sampled_from([0, "same", "same_lower"]))
        return {"output_padding": extras, "output_size": wanted, "padding": odd_unit}
    if rule != "pairs":
        return {"output_padding": extras, "padding": rule}
    pairs = []
    for size, span in zip(uncropped, spans, strict=True):
        before = draw(st.integers(0, min(span + 2, size - 1)))
        pairs.append((before, draw(st.integers(0, min(span + 2, size - 1 - before)))))
    return {"output_padding": extras, "padding": pairs}

"""What a library is asked to compute: a layer or a model, with its data."""

from dataclasses import dataclass, replace
from math import prod, sqrt
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from benchmarks.layer import Layer

Array = NDArray[np.float32]


# The spread of an 8-bit layer's inputs, weights and outputs, in steps. They just fill the range.
_INPUT_SPREAD, _WEIGHT_SPREAD, _OUTPUT_SPREAD = 64, 40, 32


@dataclass(frozen=True)
class Scales:
    """Of an 8-bit layer. One for all its weights, which is the form that every peer takes."""

    x: float
    weight: float
    y: float


@dataclass(frozen=True)
class LayerProblem:
    """`x` is channels-first. Upsampling has an empty weight and bias.

    An 8-bit layer has `scales`, int8 weights and an int32 bias. Its input is as after a ReLU.
    """

    layer: Layer
    x: Array
    weight: Array
    bias: Array
    scales: Scales | None = None

    @classmethod
    def with_random_data(cls, layer: Layer, dtype: str = "float32") -> Self:
        problem = cls._in_random_floats(layer)
        if np.dtype(dtype).kind != "f":
            return problem._quantized().with_sign(dtype)
        x, weight, bias = (it.astype(dtype) for it in (problem.x, problem.weight, problem.bias))
        return cls(layer, x, weight, bias)

    @classmethod
    def _in_random_floats(cls, layer: Layer) -> Self:
        random = np.random.default_rng(0)
        x = random.standard_normal(layer.input_shape, np.float32)
        if layer.op == "upsample":
            return cls(layer, x, np.empty(0, np.float32), np.empty(0, np.float32))
        weight = random.standard_normal(layer.weight_shape, np.float32) / sqrt(prod(layer.weight_shape[1:]))
        # A small bias, so that it cannot hide an error in the sums.
        return cls(layer, x, weight, random.standard_normal(layer.out_channels, np.float32) / 10)

    def with_unit_axis(self, axis: int) -> Self:
        layer = self.layer.with_unit_axis(axis)
        weight = self.weight.reshape(layer.weight_shape) if self.weight.size else self.weight
        return replace(self, layer=layer, x=self.x.reshape(layer.input_shape), weight=weight)

    def _quantized(self) -> Self:
        layer, x_scale = self.layer, 1 / _INPUT_SPREAD
        x = _saturated(np.abs(self.x) / x_scale, np.uint8)
        if layer.op == "upsample":
            return replace(self, x=x, scales=Scales(x_scale, 1, x_scale))
        weight_spread = 1 / sqrt(prod(layer.weight_shape[1:]))
        terms = layer.flops / 2 / prod(layer.output_shape)
        scales = Scales(x_scale, weight_spread / _WEIGHT_SPREAD, weight_spread * sqrt(terms) / _OUTPUT_SPREAD)
        weight = _saturated(self.weight / scales.weight, np.int8).clip(-127, None)
        bias = np.rint(self.bias / (scales.x * scales.weight)).astype(np.int32)
        return type(self)(layer, x, weight, bias, scales)

    def with_sign(self, dtype: str) -> Self:
        """The same 8-bit layer on uint8 or on int8, so that a peer can take the one that it runs best."""
        return self if self.x.dtype == dtype else replace(self, x=(self.x.view(np.uint8) ^ 128).view(dtype))

    @property
    def x_zero(self) -> int:
        return int(np.iinfo(self.x.dtype).min)

    @property
    def y_zero(self) -> int:
        return self.x_zero + (0 if self.layer.op == "upsample" else 128)

    def in_float32(self) -> Self:
        """The layer on the real numbers that this one's data stand for."""
        arrays = [it.astype(np.float32, copy=False) for it in (self.x, self.weight, self.bias)]
        if scales := self.scales:
            x, weight, bias = arrays
            arrays = [(x - self.x_zero) * scales.x, weight * scales.weight, bias * (scales.x * scales.weight)]
        return type(self)(self.layer, *arrays)

    def in_steps(self, y: Array, dtype: str) -> Array:
        """The real result `y` as this 8-bit layer would store it in `dtype`."""
        return _saturated(y / self.scales.y + self.with_sign(dtype).y_zero, dtype)


Precision = Literal["float32", "tfloat32", "bfloat16"]


@dataclass(frozen=True)
class ModelProblem:
    path: Path
    inputs: dict[str, Array]
    output_names: tuple[str, ...]
    tflite: bool = False
    tolerance: float = 2e-3  # Of `relative_error`.
    with_free_sizes: Path | None = None  # The same model, which upfold then runs too.
    precision: Precision = "float32"  # What upfold is permitted.


Problem = LayerProblem | ModelProblem


def _saturated(values: Array, dtype: DTypeLike) -> Array:
    return np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def relative_error(output: Array, expected: Array) -> float:
    """A relative norm; for labels, such as a mask of classes, the share that differ."""
    output, expected = np.squeeze(output), np.squeeze(expected)
    if expected.dtype in (np.int32, np.int64):
        return float(np.mean(output != expected))
    difference = np.subtract(output, expected, dtype=np.float32)
    return float(np.linalg.norm(difference) / (np.linalg.norm(expected) or 1))


def to_channels_last(array: Array) -> Array:
    return np.ascontiguousarray(np.moveaxis(array, 1, -1))


def view_channels_first(array: Array) -> Array:
    return np.moveaxis(array, -1, 1)

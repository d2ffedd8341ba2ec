"""What a library is asked to compute: a layer or a model, with its data."""

from dataclasses import dataclass
from math import prod, sqrt
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from benchmarks.layer import Layer

Array = NDArray[np.float32]


@dataclass(frozen=True)
class LayerProblem:
    """`x` is channels-first. Upsampling has an empty weight and bias."""

    layer: Layer
    x: Array
    weight: Array
    bias: Array

    @classmethod
    def with_random_data(cls, layer: Layer) -> Self:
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
        return type(self)(layer, self.x.reshape(layer.input_shape), weight, self.bias)


@dataclass(frozen=True)
class ModelProblem:
    path: Path
    inputs: dict[str, Array]
    output_names: tuple[str, ...]


Problem = LayerProblem | ModelProblem


def to_channels_last(array: Array) -> Array:
    return np.ascontiguousarray(np.moveaxis(array, 1, -1))


def view_channels_first(array: Array) -> Array:
    return np.moveaxis(array, -1, 1)

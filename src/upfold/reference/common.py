"""Layouts, activations and per-axis arguments, as the reference reads them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from upfold.support.errors import Error

Numbers = NDArray[Any]

_erfc = np.vectorize(math.erfc, otypes=[np.float64])

ACTIVATIONS: dict[str, Callable[[Numbers], Numbers]] = {
    "relu": lambda y: np.maximum(y, 0),
    "relu6": lambda y: np.clip(y, 0, 6),
    "sigmoid": lambda y: 1 / (1 + np.exp(-y)),
    "tanh": np.tanh,
    "hard_swish": lambda y: y * np.clip(y * (1 / 6) + 0.5, 0, 1),
    "silu": lambda y: y / (1 + np.exp(-y)),
    "gelu": lambda y: y * _erfc(-y / math.sqrt(2)) / 2,
}


def each_axis(value: Any, axes: int) -> list[Any]:
    values = [value] * axes if value is None or np.isscalar(value) else list(value)
    if len(values) != axes:
        raise Error(f"expected one value, or one for each of {axes} spatial axes, got {value!r}")
    return values


def read_input(x: ArrayLike, layout: str) -> Numbers:
    """`x` as (batch, channels, *spatial)."""
    if layout not in ("channels_first", "channels_last"):
        raise Error(f"layout must be 'channels_first' or 'channels_last', got {layout!r}")
    array = np.asarray(x)
    return np.moveaxis(array, -1, 1) if layout == "channels_last" else array


def write_output(y: Numbers, layout: str) -> Numbers:
    return np.ascontiguousarray(np.moveaxis(y, 1, -1) if layout == "channels_last" else y)


def per_channel(values: ArrayLike, y: Numbers) -> Numbers:
    """One value, or one for each channel of `y`, shaped to broadcast with it."""
    return np.reshape(values, (-1, *[1] * (y.ndim - 2)))


def activate(y: Numbers, activation: Any) -> Numbers:
    if activation is None:
        return y
    if hasattr(activation, "slope"):
        return np.where(y < 0, y * float(activation.slope), y)
    if hasattr(activation, "low"):
        clamped: Numbers = np.clip(y, activation.low, activation.high)
        return clamped
    if activation not in ACTIVATIONS:
        raise Error(f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}")
    return ACTIVATIONS[activation](y)

"""A tensor as the file sees it, and how the graph holds it."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from upfold.support.errors import Unsupported
from upfold.ir.encoding import Encoding
from upfold.ir.quantization import Quantization
from upfold.support.errors import Error
from upfold.support.types import Array, DType, Shape


@dataclass(frozen=True, eq=False)
class Value:
    """All but `name` is in the file's terms. With neither a name nor an array, it only describes a type."""

    shape: Shape
    dtype: np.dtype[Any]
    quantization: Quantization | None = None
    quantized_axis: int = 0
    name: str = ""  # in the graph, of a run-time tensor
    array: Array | None = None  # of a constant

    def __post_init__(self) -> None:
        scale, axis = self.quantization and self.quantization.scale, self.quantized_axis
        if isinstance(scale, tuple) and not (0 <= axis < self.rank and self.shape[axis] == len(scale)):
            raise Error(f"a tensor of shape {self.shape} cannot have {len(scale)} scales along axis {axis}")

    @staticmethod
    def constant(array: Array) -> "Value":
        return Value(array.shape, array.dtype, array=array)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def eight_bit(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def offset(self) -> int:
        """What the graph adds to each value: kernels are fastest on uint8."""
        return 128 if self.dtype == np.int8 else 0

    @property
    def storage(self) -> DType:
        return "uint8" if self.eight_bit else cast(DType, self.dtype.name)

    @property
    def encoding(self) -> Encoding:
        if self.quantization is None:
            raise Unsupported(f"{self.dtype} values that have no scale")
        return Encoding.of(cast(DType, self.dtype.name), self.quantization).unsigned()

    def known(self, role: str) -> Array:
        if self.array is None:
            raise Unsupported(f"{role} computed at run time")
        return self.array

    def integers(self, role: str, count: int | None = None) -> list[int]:
        values = self.known(role)
        if values.dtype.kind != "i" or values.size > 1024 or count not in (None, values.size):
            raise Error(f"{role} must be {count or 'a few'} integers, got {values.size} of {values.dtype}")
        return [int(value) for value in values.flat]

    def stored_values(self) -> Array:
        """A constant as the graph holds it, but in the file's axis order."""
        values = self.known("a tensor")
        return np.asarray(values.view(np.uint8) ^ np.uint8(self.offset)) if self.offset else values

    def real_values(self, role: str) -> Array:
        values = self.known(role)
        if values.dtype.kind == "f":
            return values.astype(np.float32, copy=False)
        if self.quantization is None:
            raise Unsupported(f"{role} of {self.dtype} that have no scale")
        along = [-1 if axis == self.quantized_axis else 1 for axis in range(self.rank)]
        scale, zero = (
            np.reshape(np.asarray(term, np.float32), along if isinstance(term, tuple) else ())
            for term in (self.quantization.scale, self.quantization.zero_point)
        )
        with np.errstate(over="ignore"):
            return np.asarray((values - zero) * scale)


def file_axes(rank: int) -> tuple[int, ...]:
    """For each of the graph's axes, the file's. The graph has the channels second."""
    return (0, rank - 1, *range(1, rank - 1)) if rank > 2 else tuple(range(rank))


def graph_axis(axis: int, rank: int) -> int:
    return file_axes(rank).index(axis)


def graph_shape(shape: Shape) -> Shape:
    return tuple([shape[axis] for axis in file_axes(len(shape))])


def file_shape(shape: Shape) -> Shape:
    return (shape[0], *shape[2:], shape[1]) if len(shape) > 2 else shape

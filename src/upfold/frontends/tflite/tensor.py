"""A tensor as the file declares it."""

from dataclasses import dataclass
from math import prod

import numpy as np

from upfold.frontends.tflite import schema
from upfold.frontends.tflite.flatbuffer import Table
from upfold.frontends.tflite.sparse import densify
from upfold.ir.encoding import Encoding
from upfold.ir.quantization import Quantization
from upfold.support.errors import Error, Unsupported
from upfold.support.lazy import cached_property
from upfold.support.types import Array, DType, Shape

MOST_ELEMENTS = 2**31 - 1  # TFLite's own limit for a tensor


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: Shape
    type_code: int
    data: Array  # as bytes; empty unless the tensor is a constant
    variable: bool
    external: bool  # its values are in another file
    parameters: Table  # of quantization
    scale_count: int
    sparsity: Table

    @property
    def stored(self) -> bool:
        """Whether it has a value without any operator making one."""
        return bool(self.data.size) or self.variable or self.external or 0 in self.shape

    @property
    def dtype(self) -> DType:
        if self.type_code not in schema.TYPES:
            raise Unsupported(f"type {schema.type_name(self.type_code)}")
        return schema.TYPES[self.type_code]

    @property
    def eight_bit(self) -> bool:
        return self.dtype in ("int8", "uint8")

    @property
    def wide_integer(self) -> bool:
        return self.dtype in ("int32", "int64")

    @property
    def quantized_axis(self) -> int:
        return self.parameters.integer(6)

    def scales_and_zeros(self) -> tuple[Array, Array]:
        return self.parameters.array(2, "<f4"), self.parameters.array(3, "<i8")

    @cached_property
    def quantization(self) -> Quantization | None:
        """None unless the tensor is 8-bit and has a scale."""
        if not self.eight_bit:
            return None
        if self.parameters.integer(4, "B"):
            raise Unsupported("custom, blockwise or multi-axis quantization")
        scales, zeros = self.scales_and_zeros()
        if not scales.any():
            return None
        limits = np.iinfo(self.dtype)
        if zeros.size not in (1, scales.size) or zeros.min() < limits.min or zeros.max() > limits.max:
            raise Error(f"tensor {self.name!r} needs a zero point that fits {self.dtype} for each scale")
        if not (np.isfinite(scales) & (scales > 0)).all():
            raise Error(f"the scales of tensor {self.name!r} must be positive and finite")
        return Quantization(scales, zeros)

    @cached_property
    def encoding(self) -> Encoding:
        """Of the uint8 values that the graph holds."""
        if self.quantization is None:
            raise Unsupported(f"{self.dtype} values that have no scale")
        return Encoding.of(self.dtype, self.quantization).unsigned()

    def check_scales(self, shape: Shape) -> None:
        """`shape` is the true one. A computed tensor may declare another."""
        if self.eight_bit and self.quantization and (count := self.scale_count) > 1:
            axis = self.quantized_axis
            if not 0 <= axis < len(shape) or shape[axis] != count:
                raise Error(f"a tensor of shape {shape} cannot have {count} scales along axis {axis}")

    def array(self) -> Array:
        """A view of the file's bytes, where that is possible."""
        if self.variable:
            raise Unsupported("a variable")
        if self.external:
            raise Unsupported("values in another file")
        dtype = np.dtype(self.dtype)
        if self.data.size % dtype.itemsize or (
            not self.sparsity and self.data.size != prod(self.shape) * dtype.itemsize
        ):
            raise Error(f"tensor {self.name!r} has {self.data.size} bytes for {self.shape} of {self.dtype}")
        values = self.data.view(dtype.newbyteorder("<")).astype(dtype, copy=False)
        values = values if values.flags.aligned else values.copy()
        self.check_scales(self.shape)
        return densify(values, self.shape, self.sparsity) if self.sparsity else values.reshape(self.shape)

"""A tensor as the file declares it."""

from dataclasses import dataclass
from math import prod

import numpy as np

from upfold.frontends.tflite import schema
from upfold.frontends.tflite.flatbuffer import Table
from upfold.frontends.tflite.sparse import densify
from upfold.ir.dims import Dims
from upfold.ir.encoding import Encoding
from upfold.ir.quantization import Quantization
from upfold.support.errors import Error, Unsupported
from upfold.support.lazy import cached_property
from upfold.support.recipes import as_type, derive
from upfold.support.types import Array, DType, Shape

MOST_ELEMENTS = 2**31 - 1  # TFLite's own limit for a tensor


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: Shape
    shape_signature: Shape  # -1 marks a free size; it may be left out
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
        return bool(self.data.size or self.sparsity) or self.variable or self.external or 0 in self.shape

    @property
    def free_shape(self) -> list[int | None]:
        marks = self.shape_signature if len(self.shape_signature) == len(self.shape) else self.shape
        return [None if mark == -1 else size for size, mark in zip(self.shape, marks, strict=True)]

    @property
    def is_complex(self) -> bool:
        return self.type_code == schema.COMPLEX64

    @property
    def dtype(self) -> DType:
        """Constants of 4 bits are widened when they are read. For complex numbers, see `spectra`."""
        if self.is_complex:
            return "uint64"
        if self.type_code == schema.INT4 and self.data.size:
            return "int8"
        if self.type_code not in schema.TYPES:
            raise Unsupported(f"type {schema.type_name(self.type_code)}")
        return schema.TYPES[self.type_code]

    @property
    def eight_bit(self) -> bool:
        return self.dtype in ("int8", "uint8")

    @property
    def position_type(self) -> DType:
        """The type of an output that holds sizes or positions."""
        if self.dtype not in ("int16", "int32", "int64"):
            raise Error(f"sizes and positions must be int16, int32 or int64, got {self.dtype}")
        return self.dtype

    @property
    def quantized_axis(self) -> int:
        return self.parameters.integer(6)

    def scales_and_zeros(self) -> tuple[Array, Array]:
        return self.parameters.array(2, "<f4"), self.parameters.array(3, "<i8")

    @cached_property
    def quantization(self) -> Quantization | None:
        """None unless the tensor has 8 or 16 bits and a scale."""
        if not self.eight_bit and self.dtype != "int16":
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
        """Of the values that the graph holds, which are uint8 or int16."""
        if self.quantization is None:
            raise Unsupported(f"{self.dtype} values that have no scale")
        if self.eight_bit:
            return Encoding.of(self.dtype, self.quantization).unsigned()
        if isinstance(scale := self.quantization.scale, tuple) or self.quantization.zero_point:
            raise Error(f"the int16 tensor {self.name!r} must have one scale, and the zero point 0")
        return Encoding(self.dtype, scale, 0)

    def refuse_complex(self) -> None:
        if self.is_complex:
            raise Unsupported("type complex64")

    def require_real(self) -> None:
        if "float" not in self.dtype and self.quantization is None:
            raise Unsupported(f"{self.dtype} values that have no scale")

    def require_symmetric(self) -> None:
        if self.scales_and_zeros()[1].any():
            raise Error(f"its {self.dtype} weights must have the zero point 0")

    def dequantized(self, values: Array, role: str) -> Array:
        """What its `values` stand for, in float32. Those of a bias may have any integer type."""
        if values.dtype.kind == "f":
            return as_type(values, np.float32)
        scales, zeros = self.scales_and_zeros()
        if not (self.quantization or (scales.any() and not zeros.any())):
            raise Unsupported(f"{role} of {self.dtype} that have no scale")
        axis = self.quantized_axis if values.ndim > 1 else 0  # converters give a bias its weights' axis
        _check_scale_count(scales.size, values.shape, axis)
        along = [-1 if other == axis else 1 for other in range(values.ndim)]
        steps = (
            derive(np.subtract, values, as_type(zeros, np.float32).reshape(along))
            if zeros.any()
            else as_type(values, np.float32)
        )
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(derive(np.multiply, steps, scales.reshape(along)))

    def check_scales(self, shape: Dims) -> None:
        """`shape` is the true one. A computed tensor may declare another."""
        if self.quantization:
            _check_scale_count(self.scale_count, shape, self.quantized_axis)

    def array(self) -> Array:
        """A view of the file's bytes, where that is possible."""
        if self.variable:
            raise Unsupported("a variable")
        if self.external:
            raise Unsupported("values in another file")
        dtype, count, data = np.dtype(self.dtype), prod(self.shape), self.data
        if self.type_code == schema.INT4:
            data = derive(_nibbles, data)[: 2 * data.size - count % 2]
        if data.size % dtype.itemsize or (not self.sparsity and data.size != count * dtype.itemsize):
            raise Error(f"tensor {self.name!r} has {self.data.size} bytes for {self.shape} of {self.dtype}")
        values = as_type(data if dtype.kind == "b" else data.view(dtype.newbyteorder("<")), dtype)
        values = values if values.flags.aligned else derive(np.copy, values)
        self.check_scales(self.shape)
        return densify(values, self.shape, self.sparsity) if self.sparsity else values.reshape(self.shape)


def _nibbles(data: Array) -> Array:
    """The low half of a byte comes first."""
    return (np.stack([data << 4, data], 1).view(np.int8) >> 4).ravel()


def _check_scale_count(count: int, shape: Dims, axis: int) -> None:
    if count > 1 and (not 0 <= axis < len(shape) or shape[axis] != count):
        raise Error(f"a tensor of shape {shape} cannot have {count} scales along axis {axis}")

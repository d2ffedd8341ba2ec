"""How a 32-bit word of inputs and one of weights are multiplied into a sum.

Kernels move the words about as floats, and only this looks inside them.
"""

from enum import Enum

import numpy as np

from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.codegen.values import Float
from upfold.backends.cpu.isa.base import Isa
from upfold.ops.base import Array, DType


class Arithmetic(Enum):
    """The value is how many inputs a word holds. Integer sums wrap around, so only the final one must fit."""

    FLOATS = 1
    PAIRS = 2  # int16 inputs and weights
    QUADS = 4  # uint8 inputs, int8 weights

    @property
    def integer(self) -> bool:
        return self is not Arithmetic.FLOATS

    @property
    def input_dtype(self) -> DType:
        return "float32" if self is Arithmetic.FLOATS else "int16" if self is Arithmetic.PAIRS else "uint8"

    @property
    def sum_dtype(self) -> DType:
        return "int32" if self.integer else "float32"

    def words(self, inputs: int) -> int:
        return -(-inputs // int(self.value))

    def free_registers(self, isa: Isa) -> int:
        """A product that is not fused into its sum takes one."""
        return isa.registers - (self.integer and not isa.integer_dots)

    def as_words(self, weights: Array) -> Array:
        """(..., depth, columns) as (..., words, columns). Weights of zero fill the last word."""
        if not self.integer:
            return weights
        *batch, depth, columns = weights.shape
        padded = np.zeros((*batch, columns, self.words(depth) * self.value), f"i{4 // self.value}")
        padded[..., :depth] = weights.swapaxes(-1, -2)
        return padded.view(np.int32).swapaxes(-1, -2)

    def multiply_add(self, k: Builder, total: Float, inputs: Float, weights: Float) -> Float:
        if not self.integer:
            return total.plus_product(inputs, weights)
        dot = k.isa.dot_pairs if self is Arithmetic.PAIRS else k.isa.dot_quads
        return dot(total.bits(), inputs.bits(), weights.bits()).as_float()

    def add(self, a: Float, b: Float) -> Float:
        return (a.bits() + b.bits()).as_float() if self.integer else a + b

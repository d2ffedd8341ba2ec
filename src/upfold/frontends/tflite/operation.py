"""What a converter sees: one of the file's operators, and the graph's value for each of its tensors."""

from dataclasses import dataclass
from math import prod
from typing import cast

import numpy as np

from upfold.frontends.tflite.flatbuffer import Table
from upfold.frontends.tflite.tensor import MOST_ELEMENTS, Tensor
from upfold.frontends.unsigned import held_type, hold, release
from upfold.ir.builder import Builder
from upfold.ir.encoding import Quantized
from upfold.ir.values import Value, constant
from upfold.support.errors import Error, Unsupported
from upfold.support.types import Array, Shape

_MOST_INTEGERS = 1024  # in a list of sizes or axes, each of which becomes a Python object


@dataclass(eq=False)
class Operator:
    name: str
    inputs: list[str]  # empty where one is left out
    outputs: list[str]
    options_type: int
    options: Table  # empty if the operator takes none
    custom_options: Array

    @property
    def label(self) -> str:
        return f"{self.name} {self.outputs[0]}"


class Values:
    """Each tensor as the graph holds it, in the file's order of axes."""

    def __init__(self, builder: Builder, tensors: dict[str, Tensor]) -> None:
        self.builder, self.tensors = builder, tensors
        self.defined: dict[str, Value] = {}

    def __getitem__(self, name: str) -> Value:
        if name not in self.defined:
            if (tensor := self.tensors[name]).stored:
                owned = np.require(tensor.array(), requirements="O")  # a view would keep the file alive
                self.defined[name] = hold(self.builder, constant(owned))
            else:  # its maker was refused; a stand-in lets later operators show what else is missing
                self.add_input(name)
        return self.defined[name]

    def add_input(self, name: str) -> None:
        tensor = self.tensors[name]
        self.define(name, hold(self.builder, self.builder.input(name, tensor.dtype, tensor.shape)))

    def define(self, name: str, x: Value) -> None:
        """Like LiteRT, this works out shapes afresh, and takes the stored values as the file scales them."""
        tensor = self.tensors[name]
        if x.dtype != held_type(tensor.dtype):
            raise Error(f"it gives {x.dtype}, but its output is declared as {tensor.dtype}")
        if not x.is_known:
            _check_size(x)
        tensor.check_scales(sizes(x))
        self.defined.setdefault(name, x)  # the cut may have made an input of it


class Operation:
    """Inputs go by their place in the operator's list."""

    def __init__(self, operator: Operator, values: Values) -> None:
        self._inputs, self._values = operator.inputs, values
        self.name, self.options = operator.name, operator.options
        self.custom_options = operator.custom_options
        self.input_count, self.output_count = len(operator.inputs), len(operator.outputs)
        self.output = values.tensors[operator.outputs[0]]
        self.data_read: list[str] = []  # the inputs that are data, and no settings or weights

    def has(self, index: int) -> bool:
        return index < len(self._inputs) and self._inputs[index] != ""

    def tensor(self, index: int) -> Tensor:
        if not self.has(index):
            raise Error(f"input {index} is missing")
        return self._values.tensors[self._inputs[index]]

    def require_real(self, index: int) -> None:
        if (tensor := self.tensor(index)).wide_integer:
            raise Unsupported(f"type {tensor.dtype}")

    def is_constant(self, index: int) -> bool:
        tensor = self.tensor(index)
        return tensor.stored if (x := self._values.defined.get(tensor.name)) is None else x.is_known

    def value(self, index: int) -> Value:
        tensor = self.tensor(index)
        x = self._values[tensor.name]
        if x.is_known and not tensor.stored:  # each reader may copy it; stored ones were counted ahead
            self._values.builder.budget.compute(x.array.nbytes)
        return x

    def data(self, index: int) -> Value:
        """An input that the result is made of."""
        _check_size(x := self.value(index))
        self.data_read.append(self._inputs[index])
        return x

    def operand(self, index: int) -> Value:
        """Data that must have the output's type."""
        if (dtype := self.tensor(index).dtype) != self.output.dtype:
            raise Unsupported(f"{dtype} in and {self.output.dtype} out")
        return self.data(index)

    def quantized(self, index: int) -> Quantized:
        return Quantized(self.operand(index), self.tensor(index).encoding)

    def array(self, index: int, role: str) -> Array:
        """A constant in the file's own type. It may be a view of the file."""
        if not self.is_constant(index):
            raise Unsupported(f"{role} computed at run time")
        if (tensor := self.tensor(index)).name not in self._values.defined:
            return tensor.array()
        return release(self._values.builder, self.value(index), tensor.dtype).array

    def integers(self, index: int, role: str, count: int | None = None) -> list[int]:
        values = self.array(index, role)
        if values.dtype.kind != "i" or values.size > _MOST_INTEGERS or count not in (None, values.size):
            raise Error(f"{role} must be {count or 'a few'} integers, got {values.size} of {values.dtype}")
        return [int(value) for value in values.flat]

    def reals(self, index: int, role: str) -> Array:
        """What a constant stands for, in float32."""
        tensor, values = self.tensor(index), self.array(index, role)
        if values.dtype.kind == "f":
            return values.astype(np.float32, copy=False)
        if tensor.quantization is None:
            raise Unsupported(f"{role} of {tensor.dtype} that have no scale")
        along = [-1 if axis == tensor.quantized_axis else 1 for axis in range(values.ndim)]
        scale, zero = (
            np.reshape(np.asarray(term, np.float32), along if isinstance(term, tuple) else ())
            for term in (tensor.quantization.scale, tensor.quantization.zero_point)
        )
        with np.errstate(over="ignore"):
            return np.asarray((values - zero) * scale)


def sizes(x: Value) -> Shape:
    """A TFLite model has no free sizes."""
    return cast(Shape, x.shape)


def _check_size(x: Value) -> None:
    if not 0 < (count := prod(sizes(x))) <= MOST_ELEMENTS:
        raise Unsupported(f"a tensor of {count} elements")

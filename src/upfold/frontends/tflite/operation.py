"""What a converter sees: one of the file's operators, and the graph's value for each of its tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from upfold.frontends.axes import positive_axis
from upfold.frontends.tflite.flatbuffer import Table
from upfold.frontends.tflite.scope import Scope
from upfold.frontends.tflite.tensor import Tensor
from upfold.frontends.unsigned import release
from upfold.ir import quantized
from upfold.ir.builder import Builder
from upfold.ir.dims import Dim, Size
from upfold.ir.encoding import Quantized
from upfold.ir.values import Value, constant
from upfold.support.errors import Error, Unsupported
from upfold.support.lazy import cached_property
from upfold.support.types import Array

_MOST_INTEGERS = 1024  # in a list of sizes or axes, each of which becomes a Python object


class Kind(NamedTuple):
    """The numbers are the schema's. A converter may give real values for a quantized output."""

    code: int
    convert: Callable[[Builder, Operation], Value | list[Value]]
    inputs: int | None = 1  # the most that it takes
    options_type: int = 0  # none, for an operator that has nothing to read there
    fields: int = 0  # of the options, as far as upfold knows them
    takes_complex: bool = False


@dataclass(eq=False)
class Operator:
    name: str
    kind: Kind | None  # None if upfold has no converter
    inputs: list[str]  # empty where one is left out
    outputs: list[str]
    options_type: int
    options: Table  # empty if the operator takes none
    custom_options: Array

    @property
    def label(self) -> str:
        return " ".join([self.name, *self.outputs[:1]])


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: dict[str, Tensor]
    operators: list[Operator]
    inputs: list[str]
    outputs: list[str]
    sibling: Callable[[int], Subgraph]  # by its place in the file

    @cached_property
    def makers(self) -> dict[str, Operator]:
        return {name: operator for operator in self.operators for name in operator.outputs}

    @cached_property
    def constants(self) -> list[str]:
        """They include any that an operator would overwrite, which a cut then refuses."""
        made = {*self.inputs, *(name for name in self.makers if not self.tensors[name].data.size)}
        return [name for name, tensor in self.tensors.items() if tensor.stored and name not in made]


class Operation:
    """Inputs go by their place in the operator's list."""

    def __init__(self, operator: Operator, subgraph: Subgraph, scope: Scope) -> None:
        self._operator, self.subgraph, self.scope = operator, subgraph, scope
        self.name, self.options = operator.name, operator.options
        self.custom_options = operator.custom_options
        self.input_count, self.output_count = len(operator.inputs), len(operator.outputs)
        self.outputs = [subgraph.tensors[name] for name in operator.outputs]
        self.output = self.outputs[0]

    def convert(self) -> None:
        operator, b = self._operator, self.scope.builder
        if not (kind := operator.kind):
            raise Unsupported
        if kind.inputs and self.input_count > kind.inputs:
            raise Error(f"it has {self.input_count} inputs, but takes at most {kind.inputs}")
        if kind.options_type and operator.options_type not in (0, kind.options_type):
            raise Error("it has the options of another operator")
        if self.options.has_fields_from(kind.fields):
            raise Unsupported("options that upfold does not know")
        for name in filter(None, () if kind.takes_complex else operator.inputs + operator.outputs):
            self.subgraph.tensors[name].refuse_complex()
        converted = kind.convert(b, self)
        results = converted if isinstance(converted, list) else [converted]
        if len(results) != self.output_count:
            raise Error(f"it has {self.output_count} outputs, but gives {len(results)}")
        for name, result in zip(operator.outputs, results, strict=True):
            self.scope.define(name, result)

    def has(self, index: int) -> bool:
        return index < self.input_count and self._operator.inputs[index] != ""

    def tensor(self, index: int) -> Tensor:
        if not self.has(index):
            raise Error(f"input {index} is missing")
        return self.subgraph.tensors[self._operator.inputs[index]]

    def maker(self, index: int) -> Operation | None:
        """What has made an input, unless the model is cut there."""
        name = self.tensor(index).name
        return (
            Operation(self.subgraph.makers[name], self.subgraph, self.scope)
            if self.scope.made(name)
            else None
        )

    def is_constant(self, index: int) -> bool:
        tensor = self.tensor(index)
        return tensor.stored if (x := self.scope.defined.get(tensor.name)) is None else x.is_constant

    def value(self, index: int) -> Value:
        """As the graph holds it."""
        tensor = self.tensor(index)
        x = self.scope[tensor.name]
        if x.is_known and not tensor.stored:  # each reader may copy it; stored ones were counted ahead
            self.scope.builder.budget.compute(x.array.nbytes * any(x.array.strides))
        return x

    def operand(self, index: int) -> Value:
        """The `value` of an input that must have the output's type."""
        self._check_type(index)
        return self.value(index)

    def quantized(self, index: int) -> Quantized:
        return Quantized(self.operand(index), self.tensor(index).encoding)

    def stored(self, index: int) -> Value:
        """In the file's own type."""
        return release(self.scope.builder, self.value(index), self.tensor(index).dtype)

    def number(self, index: int) -> Value:
        """What an input stands for."""
        if (tensor := self.tensor(index)).quantization is None:
            return self.stored(index)
        if self.is_constant(index):
            return constant(self.reals(index, "values"))
        return quantized.dequantize(self.scope.builder, Quantized(self.value(index), tensor.encoding))

    def term(self, index: int) -> Value:
        """The `number` of an input that must have the output's type."""
        self._check_type(index)
        return self.number(index)

    def real(self, index: int) -> Value:
        """A `term` that is a float, or stands for one."""
        self.tensor(index).require_real()
        return self.term(index)

    def array(self, index: int, role: str) -> Array:
        """A constant in the file's own type. It may be a view of the file."""
        if not self.is_constant(index):
            raise Unsupported(f"{role} computed at run time")
        tensor = self.tensor(index)
        return self.stored(index).array if tensor.name in self.scope.defined else tensor.array()

    def reals(self, index: int, role: str) -> Array:
        """What a constant stands for, in float32."""
        return self.tensor(index).dequantized(self.array(index, role), role)

    def weights(self, index: int) -> Array:
        """The `reals` of a layer that runs in floats. Old converters wrote int8 weights there as uint8."""
        tensor, values = self.tensor(index), self.array(index, "weights")
        if tensor.eight_bit and tensor.quantization:
            tensor.require_symmetric()
            values = values.view("int8")
        return tensor.dequantized(values, "weights")

    def sizes(self, index: int, role: str, count: int | None = None) -> list[Size]:
        """Integers that may depend on free sizes."""
        if not (x := self.stored(index)).is_known:
            raise Unsupported(f"{role} computed at run time")
        found = x.array.size
        if not x.dtype.startswith("int") or found > _MOST_INTEGERS or count not in (None, found):
            raise Error(f"{role} must be {count or 'a few'} integers, got {found} of {x.dtype}")
        return [size if isinstance(size, Dim) else int(size) for size in x.array.flat]

    def integers(self, index: int, role: str, count: int | None = None) -> list[int]:
        return [self.scope.fixed(size, role) for size in self.sizes(index, role, count)]

    def axis(self, index: int, rank: int) -> int:
        return positive_axis(self.integers(index, "an axis", 1)[0], rank)

    def positions(self, index: int) -> Value:
        if not (x := self.value(index)).dtype.startswith("int"):
            raise Error(f"positions must be int16, int32 or int64, got {self.tensor(index).dtype}")
        return x

    def check_count_option(self, count: int) -> None:
        if (stated := self.options.integer(0)) != count:
            raise Error(f"its options say {stated} parts, but it has {count}")

    def _check_type(self, index: int) -> None:
        if (dtype := self.tensor(index).dtype) != self.output.dtype:
            raise Unsupported(f"{dtype} in and {self.output.dtype} out")

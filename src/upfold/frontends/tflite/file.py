"""The tensors and operators of a model file's main graph."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from upfold.support.errors import Unsupported
from upfold.frontends.source import Contents
from upfold.frontends.tflite import schema
from upfold.frontends.tflite.flatbuffer import Table, check_range
from upfold.frontends.tflite.sparse import densify
from upfold.ir.quantization import Quantization
from upfold.support.errors import Error
from upfold.support.limits import MOST_NODES, OverLimit, check_limit
from upfold.support.types import Array, Shape

MOST_ELEMENTS = 2**31 - 1  # TFLite's own limit for a tensor
_MOST_AXES = 32  # NumPy's


@dataclass(frozen=True, eq=False)
class SourceTensor:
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
    def dtype(self) -> np.dtype[Any]:
        if self.type_code not in schema.TYPES:
            raise Unsupported(f"type {schema.type_name(self.type_code)}")
        return schema.TYPES[self.type_code]

    @property
    def quantized_axis(self) -> int:
        return self.parameters.integer(6)

    def scales_and_zeros(self) -> tuple[Array, Array]:
        return self.parameters.array(2, "<f4"), self.parameters.array(3, "<i8")

    def quantization(self) -> Quantization | None:
        """None unless the tensor is 8-bit and has a scale."""
        if self.dtype.itemsize > 1:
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

    def array(self) -> Array:
        if self.variable:
            raise Unsupported("a variable")
        if self.external:
            raise Unsupported("values in another file")
        dtype = self.dtype.newbyteorder("<")
        if self.data.size % dtype.itemsize or (
            not self.sparsity and self.data.size != prod(self.shape) * dtype.itemsize
        ):
            raise Error(f"tensor {self.name!r} has {self.data.size} bytes for {self.shape} of {self.dtype}")
        values = np.require(self.data.view(dtype), self.dtype, ["ALIGNED"])
        return densify(values, self.shape, self.sparsity) if self.sparsity else values.reshape(self.shape)


@dataclass(eq=False)
class SourceOperator:
    name: str
    inputs: list[str]  # empty where one is left out
    outputs: list[str]
    options_type: int
    options: Table  # empty if the operator takes none
    custom_options: Array

    @property
    def label(self) -> str:
        return f"{self.name} {self.outputs[0]}"

    def has_input(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] != ""

    def check_signature(self) -> None:
        signature = schema.SIGNATURES[self.name]
        if signature.most_inputs and len(self.inputs) > signature.most_inputs:
            raise Error(f"it has {len(self.inputs)} inputs, but takes at most {signature.most_inputs}")
        if signature.options_type and self.options_type not in (0, signature.options_type):
            raise Error("it has the options of another operator")
        if self.options.has_fields_from(signature.option_count):
            raise Unsupported("options that upfold does not know")


@dataclass(frozen=True)
class ModelFile:
    tensors: dict[str, SourceTensor]
    operators: list[SourceOperator]
    inputs: list[str]
    outputs: list[str]


def read_model(contents: Contents) -> ModelFile:
    try:
        return _read_main_graph(contents.data)
    except OverLimit:
        raise
    except Error as error:
        raise Error(f"{contents.what} is a TFLite model that is cut short or damaged: {error}") from None


def _read_main_graph(data: bytes) -> ModelFile:
    model = Table.root(data)
    if (version := model.integer(0, "I")) != schema.VERSION:
        raise Error(f"its schema has version {version}, not {schema.VERSION}")
    graphs = model.tables(2, "subgraphs")
    if not graphs or not graphs[0].integers(2):
        raise Error("it has no outputs")
    graph = graphs[0]
    operator_tables = graph.tables(3, "nodes", MOST_NODES)
    check_limit("inputs of nodes", sum(operator.length(1) for operator in operator_tables), 5 * MOST_NODES)
    tensors = _read_tensors(graph, [_read_buffer(data, buffer) for buffer in model.tables(4, "buffers")])
    names = list(tensors)
    kinds = [_read_operator_name(code) for code in model.tables(1, "operator codes")]

    def named(indices: tuple[int, ...], least: int = 0) -> list[str]:
        if indices and not least <= min(indices) <= max(indices) < len(names):
            raise Error(f"it refers to the tensors {list(indices)}, but has {len(names)}")
        return [names[index] if index >= 0 else "" for index in indices]

    operators = []
    for operator in operator_tables:
        if (kind := operator.integer(0, "I")) >= len(kinds):
            raise Error(f"it refers to operator code {kind}, but has {len(kinds)}")
        inputs, outputs = named(operator.integers(1), least=-1), named(operator.integers(2))
        operators.append(_read_operator(operator, kinds[kind], inputs, outputs))
    return ModelFile(tensors, operators, named(graph.integers(1)), named(graph.integers(2)))


def _read_operator(operator: Table, name: str, inputs: list[str], outputs: list[str]) -> SourceOperator:
    options_type, signature = operator.integer(3, "B"), schema.SIGNATURES.get(name)
    options = operator.table(4) if options_type and signature and signature.options_type else Table.empty()
    return SourceOperator(name, inputs, outputs, options_type, options, operator.array(5, "u1"))


def _read_buffer(data: bytes, buffer: Table) -> Array:
    # Large models keep their constants after the FlatBuffer.
    start, size = buffer.integer(1, "Q"), buffer.integer(2, "Q")
    if start <= 1 or buffer.length(0):
        return buffer.array(0, "u1")
    check_range(data, start, size)
    return np.frombuffer(data, np.uint8, size, start)


def _read_operator_name(code: Table) -> str:
    # Old files have only the first field, which is too narrow for the later operators.
    number = max(code.integer(0, "b"), code.integer(3))
    return (
        schema.custom_operator_name(code.text(1)) if number == schema.CUSTOM else schema.operator_name(number)
    )


def _read_tensors(graph: Table, buffers: list[Array]) -> dict[str, SourceTensor]:
    tensors: dict[str, SourceTensor] = {}
    for index, tensor in enumerate(graph.tables(0, "tensors")):
        name, shape, buffer = tensor.text(3), tensor.integers(0), tensor.integer(2, "I")
        while not name or name in tensors:  # the file goes by index, and need not name tensors apart
            name += f":{index}"
        if len(shape) > _MOST_AXES or min(shape, default=0) < 0 or prod(filter(None, shape)) > MOST_ELEMENTS:
            raise Error(f"tensor {name!r} has the impossible shape {shape}")
        if buffer and buffer >= len(buffers):
            raise Error(f"tensor {name!r} refers to buffer {buffer}, but there are {len(buffers)}")
        data = buffers[buffer] if buffer else np.empty(0, np.uint8)
        variable, external = bool(tensor.integer(5, "B")), bool(tensor.integer(10, "I"))
        parameters = tensor.table(4)
        tensors[name] = SourceTensor(
            name,
            shape,
            tensor.integer(1, "b"),
            data,
            variable,
            external,
            parameters,
            parameters.length(2),
            tensor.table(6),
        )
    return tensors

"""Reads the tensors and operators of a model file's main graph."""

from dataclasses import dataclass
from math import prod

import numpy as np

from upfold.frontends.source import Contents
from upfold.frontends.tflite import schema
from upfold.frontends.tflite.flatbuffer import Table, check_range
from upfold.frontends.tflite.operation import Operator
from upfold.frontends.tflite.operators import OPERATORS, custom_operator_name, operator_name
from upfold.frontends.tflite.tensor import MOST_ELEMENTS, Tensor
from upfold.support.errors import Error
from upfold.support.limits import MOST_NODES, OverLimit, check_limit
from upfold.support.types import Array

_MOST_AXES = 32  # NumPy's
_NO_DATA = np.empty(0, np.uint8)


@dataclass(frozen=True)
class ModelFile:
    tensors: dict[str, Tensor]
    operators: list[Operator]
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


def _read_operator(operator: Table, name: str, inputs: list[str], outputs: list[str]) -> Operator:
    options_type, kind = operator.integer(3, "B"), OPERATORS.get(name)
    options = operator.table(4) if options_type and kind and kind.options_type else Table.empty()
    return Operator(name, inputs, outputs, options_type, options, operator.array(5, "u1"))


def _read_buffer(data: bytes, buffer: Table) -> Array:
    # Large models keep their constants after the FlatBuffer.
    if (own := buffer.array(0, "u1")).size or (start := buffer.integer(1, "Q")) <= 1:
        return own
    check_range(data, start, size := buffer.integer(2, "Q"))
    return np.frombuffer(data, np.uint8, size, start)


def _read_operator_name(code: Table) -> str:
    # Old files have only the first field, which is too narrow for the later operators.
    number = max(code.integer(0, "b"), code.integer(3))
    return custom_operator_name(code.text(1)) if number == schema.CUSTOM else operator_name(number)


def _read_tensors(graph: Table, buffers: list[Array]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for index, tensor in enumerate(graph.tables(0, "tensors")):
        name, shape, buffer = tensor.text(3), tensor.integers(0), tensor.integer(2, "I")
        while not name or name in tensors:  # the file goes by index, and need not name tensors apart
            name += f":{index}"
        if len(shape) > _MOST_AXES or min(shape, default=0) < 0 or prod(filter(None, shape)) > MOST_ELEMENTS:
            raise Error(f"tensor {name!r} has the impossible shape {shape}")
        if buffer and buffer >= len(buffers):
            raise Error(f"tensor {name!r} refers to buffer {buffer}, but there are {len(buffers)}")
        data = buffers[buffer] if buffer else _NO_DATA
        variable, external = bool(tensor.integer(5, "B")), bool(tensor.integer(10, "I"))
        type_code, parameters, sparsity = tensor.integer(1, "b"), tensor.table(4), tensor.table(6)
        tensors[name] = Tensor(
            name, shape, type_code, data, variable, external, parameters, parameters.length(2), sparsity
        )
    return tensors

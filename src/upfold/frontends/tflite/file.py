"""Reads a model file's signatures, and the tensors and operators of its subgraphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

import numpy as np

from upfold.frontends.source import Contents
from upfold.frontends.tflite import schema
from upfold.frontends.tflite.flatbuffer import Table, check_range
from upfold.frontends.tflite.operation import Operator, Subgraph
from upfold.frontends.tflite.operators import OPERATORS, custom_operator_name, operator_name
from upfold.frontends.tflite.tensor import MOST_ELEMENTS, Tensor
from upfold.support.errors import Error
from upfold.support.limits import MOST_NODES, OverLimit, check_limit
from upfold.support.types import Array

_MOST_AXES = 32  # NumPy's
_NO_DATA = np.empty(0, np.uint8)

Names = list[tuple[str, str]]  # each input's or output's public name, and its tensor


def read_entry(contents: Contents, signature: str | None) -> tuple[Subgraph, Names, Names]:
    """A signature's subgraph, or else the first, with its inputs and outputs."""
    with _reading(contents):
        file = _ModelFile(contents.data)
        if signature is None:
            main = file.subgraph(0)
            return main, [(name, name) for name in main.inputs], [(name, name) for name in main.outputs]
        signatures = file.signatures()
        if isinstance(signature, str) and (found := signatures.get(signature)) is not None:
            subgraph = file.subgraph(found.integer(4, "I"))
            return subgraph, _read_names(found, 0, subgraph), _read_names(found, 1, subgraph)
    raise Error(f"signature must be one of the model's, {list(signatures)}, got {signature!r}")


@contextmanager
def _reading(contents: Contents) -> Iterator[None]:
    try:
        yield
    except OverLimit:
        raise
    except Error as error:
        raise Error(f"{contents.what} is a TFLite model that is cut short or damaged: {error}") from None


class _ModelFile:
    """A subgraph is read when it is first needed."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._model = model = Table.root(data)
        if (version := model.integer(0, "I")) != schema.VERSION:
            raise Error(f"its schema has version {version}, not {schema.VERSION}")
        self._graphs = model.tables(2, "subgraphs")
        self._buffers = [_read_bytes(data, buffer, 0, 1) for buffer in model.tables(4, "buffers")]
        self._kinds = [_read_operator_name(code) for code in model.tables(1, "operator codes")]
        self._subgraphs: dict[int, Subgraph] = {}

    def signatures(self) -> dict[str, Table]:
        return {table.text(2): table for table in self._model.tables(7, "signatures")}

    def subgraph(self, index: int) -> Subgraph:
        if not 0 <= index < len(self._graphs):
            raise Error(f"it refers to subgraph {index}, but has {len(self._graphs)}")
        if index not in self._subgraphs:
            self._subgraphs[index] = self._read_subgraph(self._graphs[index])
        return self._subgraphs[index]

    def _read_subgraph(self, graph: Table) -> Subgraph:
        if not graph.integers(2):
            raise Error("it has no outputs")
        tables = graph.tables(3, "nodes", MOST_NODES)
        check_limit("inputs of nodes", sum(operator.length(1) for operator in tables), 5 * MOST_NODES)
        tensors = _read_tensors(graph, self._buffers)
        names = list(tensors)
        operators = [self._read_operator(operator, names) for operator in tables]
        inputs, outputs = _named(graph.integers(1), names), _named(graph.integers(2), names)
        return Subgraph(tensors, operators, inputs, outputs, self.subgraph)

    def _read_operator(self, operator: Table, names: list[str]) -> Operator:
        if (code := operator.integer(0, "I")) >= len(self._kinds):
            raise Error(f"it refers to operator code {code}, but has {len(self._kinds)}")
        inputs, outputs = _named(operator.integers(1), names, least=-1), _named(operator.integers(2), names)
        kind = OPERATORS.get(name := self._kinds[code])
        options_type, field = operator.integer(3, "B"), 4
        if not options_type and (later := operator.integer(11, "B")):
            options_type, field = schema.LATER_OPTIONS + later, 12
        options = operator.table(field) if options_type and kind and kind.options_type else Table.empty()
        custom_options = _read_bytes(self._data, operator, 5, 9)
        return Operator(name, kind, inputs, outputs, options_type, options, custom_options)


def _named(indices: tuple[int, ...], names: list[str], least: int = 0) -> list[str]:
    if indices and not least <= min(indices) <= max(indices) < len(names):
        raise Error(f"it refers to the tensors {list(indices)}, but has {len(names)}")
    return [names[index] if index >= 0 else "" for index in indices]


def _read_names(signature: Table, field: int, subgraph: Subgraph) -> Names:
    entries = signature.tables(field, "names in a signature")
    names = [entry.text(0) for entry in entries]
    if len(set(names)) < len(names) or (field and not names):
        raise Error(f"a signature must have outputs, and distinct names, got {names}")
    tensors = _named(tuple([entry.integer(1, "I") for entry in entries]), list(subgraph.tensors))
    return list(zip(names, tensors, strict=True))


def _read_bytes(data: memoryview, table: Table, field: int, offset_field: int) -> Array:
    """Large models keep constants and custom options after the FlatBuffer, and give an offset and a size."""
    if (own := table.array(field, "u1")).size or (start := table.integer(offset_field, "Q")) <= 1:
        return own
    check_range(data, start, size := table.integer(offset_field + 1, "Q"))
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
        scales, marks = parameters.length(2), tensor.integers(7)
        tensors[name] = Tensor(
            name, shape, marks, type_code, data, variable, external, parameters, scales, sparsity
        )
    return tensors

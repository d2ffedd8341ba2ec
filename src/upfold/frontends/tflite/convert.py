"""The walk over a model's operators."""

from collections.abc import Sequence
from math import prod

import numpy as np

from upfold.frontends.cut import Cut, cut_nodes
from upfold.frontends.refusals import Refusals
from upfold.frontends.source import Source, read_source
from upfold.frontends.tflite.file import ModelFile, read_model
from upfold.frontends.tflite.operation import Operation, Operator, Values, sizes
from upfold.frontends.tflite.operators import OPERATORS
from upfold.frontends.tflite.tensor import Tensor
from upfold.frontends.unsigned import release
from upfold.ir.builder import Builder
from upfold.runtime.signature import EXACT_INTEGERS, Imported, TensorInfo
from upfold.support.errors import Error, Unsupported
from upfold.support.limits import MOST_EXPANDED_BYTES, OverLimit, check_limit

_VALUE_BYTES = 4  # narrower weights may be expanded to float32
_SCALE_BYTES = 64  # with its zero point, as Python numbers


def import_tflite(
    source: Source, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
) -> Imported:
    """The graph of a model, or of its part between the tensors named in `inputs` and `outputs`."""
    contents = read_source(source)
    file = read_model(contents)
    cut = cut_nodes(file.operators, _constants(file), (file.inputs, file.outputs), inputs, outputs)
    check_limit("bytes of constants, counting every use", _footprint(file.tensors, cut), MOST_EXPANDED_BYTES)
    b, refusals = Builder(), Refusals()
    b.budget.store(len(contents.data))
    values, watched = Values(b, file.tensors), dict[str, None]()
    for name in cut.inputs:
        try:
            values.add_input(name)
        except Unsupported as reason:
            refusals.add_input(name, reason)
    for operator in cut.nodes:
        try:
            watched.update(dict.fromkeys(_convert(values, operator)))
        except Unsupported as reason:
            refusals.add_operator(operator.name, reason)
        except OverLimit:
            raise
        except Error as error:
            if not refusals:  # otherwise a stand-in for a refused tensor may be the cause
                raise Error(f"at node {operator.label!r}: {error}") from None
    refusals.raise_if_any()

    try:
        results = []
        for name in (*cut.outputs, *watched):
            b.labels = (name,)
            results.append(release(b, values[name], file.tensors[name].dtype))
        graph = b.graph(results)
    except Unsupported as reason:
        raise Error(f"the model has an output with {reason}, which upfold does not support") from None
    infos = _describe(values, cut.inputs), _describe(values, cut.outputs)
    return Imported(graph, *infos, "channels_last", watched=tuple(watched))


def _constants(file: ModelFile) -> list[str]:
    """They include any that an operator would overwrite, which the cut then refuses."""
    made = {name for op in file.operators for name in op.outputs if not file.tensors[name].data.size}
    made.update(file.inputs)
    return [name for name, tensor in file.tensors.items() if tensor.stored and name not in made]


def _footprint(tensors: dict[str, Tensor], cut: Cut[Operator]) -> int:
    """Tensors may share their bytes in the file, and each use may make a copy."""
    names = [*cut.inputs, *cut.outputs, *(name for op in cut.nodes for name in op.inputs + op.outputs)]
    uses = [tensors[name] for name in names if name]
    return sum(_VALUE_BYTES * prod(x.shape) * x.stored + _SCALE_BYTES * x.scale_count for x in uses)


def _convert(values: Values, operator: Operator) -> list[str]:
    """Returns the tensors that each run must check."""
    if not (kind := OPERATORS.get(operator.name)):
        raise Unsupported
    kind.check(operator)
    values.builder.labels = (operator.label,)
    converted = kind.convert(values.builder, operation := Operation(operator, values))
    results = converted if isinstance(converted, list) else [converted]
    if len(results) != len(operator.outputs):
        raise Error(f"it has {len(operator.outputs)} outputs, but gives {len(results)}")
    for name, result in zip(operator.outputs, results, strict=True):
        values.define(name, result)
    if not any(values.tensors[name].wide_integer for name in operation.data_read):
        return []
    if operator.name in ("CONCATENATION", "PACK") and results[0].is_known:
        return []  # joined exactly, as the open ends of slices are
    return _to_watch(values, operation.data_read + operator.outputs)


def _to_watch(values: Values, names: list[str]) -> list[str]:
    """int32 and int64 values go through float32, and must have fitted it. Constants are checked here."""
    wide = {name: values[name] for name in names if values.tensors[name].wide_integer}
    for x in wide.values():
        if x.is_known and ((x.array <= -EXACT_INTEGERS) | (x.array >= EXACT_INTEGERS)).any():
            raise Unsupported("an integer constant at or past 2^24")
    # What is only moved was checked where it came from.
    makers = {name: values.builder.producer(x) for name, x in wide.items() if not x.is_known}
    return [name for name, node in makers.items() if not (node and node.op.moves)]


def _describe(values: Values, names: list[str]) -> list[TensorInfo]:
    tensors = [values.tensors[name] for name in names]
    return [TensorInfo(x.name, sizes(values[x.name]), np.dtype(x.dtype), x.quantization) for x in tensors]

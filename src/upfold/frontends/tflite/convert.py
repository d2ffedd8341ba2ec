"""The walk over a model's operators."""

from collections.abc import Sequence

from upfold.frontends.cut import cut_nodes
from upfold.frontends.refusals import Refusals
from upfold.support.errors import Unsupported
from upfold.frontends.source import Source, read_source
from upfold.frontends.tflite.builder import Builder
from upfold.frontends.tflite.file import ModelFile, SourceOperator, read_model
from upfold.frontends.tflite.footprint import constant_bytes
from upfold.frontends.tflite.integers import tensors_to_watch
from upfold.frontends.tflite.operators import OPERATORS
from upfold.runtime.signature import Imported, TensorInfo
from upfold.support.errors import Error
from upfold.support.limits import MOST_EXPANDED_BYTES, OverLimit, check_limit


def import_tflite(
    source: Source, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
) -> Imported:
    """The graph of a model, or of its part between the tensors named in `inputs` and `outputs`."""
    file = read_model(read_source(source))
    cut = cut_nodes(file.operators, _constants(file), (file.inputs, file.outputs), inputs, outputs)
    check_limit(
        "bytes of constants, counting every use", constant_bytes(file.tensors, cut), MOST_EXPANDED_BYTES
    )
    builder, refusals = Builder(file.tensors), Refusals()
    watched: dict[str, None] = {}
    for name in cut.inputs:
        try:
            builder.add_input(name)
        except Unsupported as reason:
            refusals.add_input(name, reason)
    for operator in cut.nodes:
        try:
            _convert(builder, operator)
            watched.update(dict.fromkeys(tensors_to_watch(builder, operator)))
        except Unsupported as reason:
            refusals.add_operator(operator.name, reason)
        except OverLimit:
            raise
        except Error as error:
            if not refusals:  # otherwise a stand-in for a refused tensor may be the cause
                raise Error(f"at node {operator.label!r}: {error}") from None
    refusals.raise_if_any()

    try:
        graph = builder.finish([*cut.outputs, *watched])
    except Unsupported as reason:
        raise Error(f"the model has an output with {reason}, which upfold does not support") from None
    infos = _describe(builder, cut.inputs), _describe(builder, cut.outputs)
    return Imported(graph, *infos, "channels_last", watched=tuple(watched))


def _constants(file: ModelFile) -> list[str]:
    """They include any that an operator would overwrite, which the cut then refuses."""
    made = {name for op in file.operators for name in op.outputs if not file.tensors[name].data.size}
    made.update(file.inputs)
    return [name for name, tensor in file.tensors.items() if tensor.stored and name not in made]


def _convert(builder: Builder, operator: SourceOperator) -> None:
    if operator.name not in OPERATORS:
        raise Unsupported
    operator.check_signature()
    builder.draft.labels = (operator.label,)
    converted = OPERATORS[operator.name](builder, operator)
    results = converted if isinstance(converted, list) else [converted]
    if len(results) != len(operator.outputs):
        raise Error(f"it has {len(operator.outputs)} outputs, but gives {len(results)}")
    for name, result in zip(operator.outputs, results, strict=True):
        builder.define(name, result)


def _describe(builder: Builder, names: list[str]) -> list[TensorInfo]:
    values = map(builder.value, names)
    return [TensorInfo(n, x.shape, x.dtype, x.quantization) for n, x in zip(names, values, strict=True)]

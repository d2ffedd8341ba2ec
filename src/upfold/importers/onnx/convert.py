"""The walk over a model's nodes, and the report of all that it cannot convert."""

from collections.abc import Sequence

from upfold.errors import Error
from upfold.graph.names import FreshNames
from upfold.importers.imported import Imported
from upfold.importers.onnx.builder import Blocked, Builder
from upfold.importers.onnx.constants import FOLDABLE, constant_value, fold
from upfold.importers.onnx.cut import cut_graph
from upfold.importers.onnx.file import ModelFile, read_model
from upfold.importers.onnx.operators import OPERATORS
from upfold.importers.onnx.signature import describe_inputs, describe_outputs
from upfold.importers.onnx.source_node import SourceNode
from upfold.importers.refusals import Refusals, Unsupported
from upfold.importers.source import Source


def import_onnx(
    source: Source,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> Imported:
    """The graph of a model, or of its part between the tensors named in `inputs` and `outputs`."""
    file = read_model(source)
    cut = cut_graph(file.model.graph, inputs, outputs)
    input_infos = describe_inputs(file.model, cut)
    builder = Builder(file.opset, FreshNames([*cut.used, *cut.inputs]))
    builder.constants.update((tensor.name, file.array(tensor)) for tensor in cut.initializers)

    refusals = Refusals()
    for info in input_infos:
        try:
            builder.add_input(info)
        except Unsupported as reason:
            refusals.add_input(info.name, reason)
    for node in cut.nodes:
        try:
            _convert(file, builder, node, cut.used)
        except Blocked:
            pass
        except Unsupported as reason:
            refusals.add_operator(node.op_type, reason)
        except Error as error:
            raise Error(f"at node {node.label!r}: {error}") from None
    refusals.raise_if_any()

    try:
        graph = builder.finish(cut.inputs, cut.outputs)
    except Unsupported as reason:
        raise Error(f"the model has an output with {reason}, which upfold does not support") from None
    ranks, dtypes = list(map(builder.rank, graph.outputs)), list(map(graph.dtype, graph.outputs))
    output_infos = describe_outputs(file.model, cut.outputs, ranks, dtypes)
    return Imported(graph, input_infos, output_infos)


def _convert(file: ModelFile, builder: Builder, node: SourceNode, used: set[str]) -> None:
    if node.op_type in FOLDABLE and all(name in builder.constants for name in node.inputs if name):
        fold(builder, node)
        return
    operator = OPERATORS.get(node.op_type)
    if operator is None and node.op_type != "Constant":
        raise Unsupported
    if not used.isdisjoint(node.outputs[1:]):
        raise Unsupported("more than one output")
    if operator is None:
        builder.constants[node.output] = constant_value(file, node)
    elif unknown := [name for name in node.attributes if name not in operator.attributes]:
        raise Unsupported(f"attributes {unknown}")
    else:
        builder.labels = (node.label,)
        operator.convert(builder, node)

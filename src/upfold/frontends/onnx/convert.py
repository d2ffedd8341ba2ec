"""The walk over a model's nodes, and the report of all that it cannot convert."""

from dataclasses import replace
from functools import partial

from upfold.frontends.onnx.builder import Blocked, Builder, Deferred
from upfold.frontends.onnx.constants import FOLDABLE, constant_value, fill, fold, is_filling, is_uniform
from upfold.frontends.onnx.cut import Cut
from upfold.frontends.onnx.departures import convert_like_onnxruntime
from upfold.frontends.onnx.file import ModelFile
from upfold.frontends.onnx.operators import OPERATORS
from upfold.frontends.onnx.opsets import check_form, check_version
from upfold.frontends.onnx.signature import describe_inputs, describe_outputs
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.refusals import FreeSize, Refusals
from upfold.support.errors import Unsupported
from upfold.ir.graph import Graph
from upfold.runtime.signature import Imported, TensorInfo
from upfold.support.errors import Error
from upfold.support.limits import Budget
from upfold.support.types import Array, Shape

# Exporters work out these operators' parameters from the sizes of tensors.
_RESIZING = ("Pad", "Resize", "Upsample")
_FROM_SIZES = "values worked out from free input sizes"


def import_cut(file: ModelFile, cut: Cut, input_infos: list[TensorInfo] | None = None) -> Imported:
    """`input_infos` stand in for what the file says of the cut's inputs."""
    input_infos = describe_inputs(file.model, cut) if input_infos is None else input_infos
    names = [tensor.name for tensor in cut.initializers]
    stored = dict(zip(names, file.arrays(cut.initializers, Budget()), strict=True))
    builder, graph = _build(file, cut, stored, input_infos)
    ranks, dtypes = list(map(builder.rank, graph.outputs)), list(map(graph.dtype, graph.outputs))
    output_infos = describe_outputs(file.model, cut.outputs, ranks, dtypes)
    graph_for = partial(_graph_for, file, cut, stored, input_infos) if builder.is_outline else None
    return Imported(graph, input_infos, output_infos, graph_for=graph_for)


def _graph_for(
    file: ModelFile, cut: Cut, stored: dict[str, Array], inputs: list[TensorInfo], shapes: tuple[Shape, ...]
) -> Graph:
    sized = [replace(info, shape=shape) for info, shape in zip(inputs, shapes, strict=True)]
    return _build(file, cut, stored, sized)[1]


def _build(
    file: ModelFile, cut: Cut, stored: dict[str, Array], input_infos: list[TensorInfo]
) -> tuple[Builder, Graph]:
    builder = Builder(file.opset, cut.fresh_names())
    builder.budget.store(sum(array.nbytes for array in stored.values()))
    builder.constants.update(stored)

    refusals = Refusals()
    has_free_sizes = any(not isinstance(size, int) for info in input_infos for size in info.shape)
    for info in input_infos:
        try:
            builder.add_input(info)
        except Unsupported as reason:
            refusals.add_input(info.name, reason)
    for node in cut.nodes:
        try:
            convert_node(file, builder, node, cut.used)
        except Blocked:
            pass
        except Unsupported as reason:
            # With fixed inputs, a size is unknown only behind a node that is already listed.
            if has_free_sizes or not refusals or not isinstance(reason, FreeSize):
                refusals.add_operator(node.op_type, reason)
        except Error as error:
            raise type(error)(f"at node {node.label!r}: {error}") from None
    refusals.raise_if_any()

    try:
        if not builder.deferred.isdisjoint(cut.outputs):
            raise Unsupported(_FROM_SIZES)
        return builder, builder.finish(cut.inputs, cut.outputs)
    except Unsupported as reason:
        raise Error(f"the model has an output with {reason}, which upfold does not support") from None


def convert_node(file: ModelFile, builder: Builder, node: SourceNode, used: set[str]) -> None:
    builder.labels = (node.label,)
    if node.op_type not in OPERATORS and node.op_type not in FOLDABLE and node.op_type != "Constant":
        raise Unsupported
    check_version(node, builder.opset)
    if is_filling(builder, node):
        fill(file, builder, node)
        return
    unknown_inputs = {name for name in node.inputs if name and name not in builder.constants}
    if node.op_type in FOLDABLE and not unknown_inputs:
        fold(file, builder, node)
        return
    if node.op_type in (*FOLDABLE, "Identity") and unknown_inputs and unknown_inputs <= builder.deferred:
        builder.deferred.update(filter(None, node.outputs))
        return
    operator = OPERATORS.get(node.op_type)
    if operator is None and node.op_type != "Constant":
        raise Unsupported  # it can only be folded, and an input is not constant
    if node.op_type != "Split" and not used.isdisjoint(node.outputs[1:]):
        raise Unsupported("more than one output")
    if not builder.deferred.isdisjoint(node.inputs[:1] if node.op_type in _RESIZING else node.inputs):
        raise FreeSize(_FROM_SIZES)
    if operator is None:
        builder.constants[node.output] = constant_value(file, builder, node)
    elif unknown := [name for name in node.attributes if name not in operator.attributes]:
        raise Unsupported(f"attributes {unknown}")
    else:
        check_form(node, builder.opset, operator.most_inputs)
        # Each reader of a constant copies it. A uniform one that is no weight is copied only for a run.
        for constant in (builder.constants[name] for name in node.inputs if name in builder.constants):
            waits = is_uniform(constant) and "Conv" not in node.op_type
            (builder.budget.expand if waits else builder.budget.compute)(constant.nbytes)
        try:
            (convert_like_onnxruntime if file.like_onnxruntime else operator.convert)(builder, node)
        except Deferred:
            builder.stand_in(node)

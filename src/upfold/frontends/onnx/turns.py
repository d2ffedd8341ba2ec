"""Several parts as one model that runs any one of them, so that they share one session and its threads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from upfold.frontends.onnx.cut import Cut
from upfold.frontends.onnx.external import is_external
from upfold.frontends.onnx.file import ModelFile
from upfold.frontends.onnx.handover import fit_in_a_model
from upfold.frontends.onnx.schema import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto
from upfold.frontends.onnx.submodel import Types, add_nodes, empty_model, tensor_type
from upfold.ir.names import FreshNames

# What If, Identity and Cast take in every opset.
_PLAIN_TYPES = {
    TensorProto.DataType.Value(name)
    for name in ("BOOL", "DOUBLE", "FLOAT", "FLOAT16", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16")
}


@dataclass(frozen=True)
class Turns:
    model: ModelProto
    selector: str  # the input that takes a part's number, in int32. Other parts' inputs may be left out.
    inputs: Mapping[str, str]  # the model's name for each part's input
    outputs: Mapping[str, str]


def can_take_turns(cut: Cut, types: Types) -> bool:
    return all(
        name in types and types[name].tensor_type.elem_type in _PLAIN_TYPES
        for name in (*cut.inputs, *cut.outputs)
    )


def in_turns(file: ModelFile, cuts: Sequence[Cut], types: Types, places: Mapping[str, int]) -> Turns:
    """Each part is a branch of an If. `places` are those of `add_nodes`."""
    made = {name for cut in cuts for node in cut.nodes for name in node.outputs}
    fresh = FreshNames([*made, *(name for cut in cuts for name in cut.used)])
    # A branch cannot define a name that the main graph has.
    inputs = {name: fresh(name) if name in made else name for cut in cuts for name in cut.inputs}
    outputs = {name: fresh(name) for cut in cuts for name in cut.outputs}
    model, selector = empty_model(file), fresh("upfold's turn")
    graph = model.graph
    graph.input.add(name=selector, type=tensor_type(TensorProto.INT32))
    for name, outer in inputs.items():
        graph.input.add(name=outer, type=types[name])
    # Only the main graph's weights can stay outside the model, but a branch's own are optimized better.
    external = {tensor.name: tensor for cut in cuts for tensor in cut.initializers if is_external(tensor)}
    if fit_in_a_model(external.values()):
        external = {}
    graph.initializer.extend(external.values())
    for number, cut in enumerate(cuts):
        own, chosen = fresh(selector), fresh(selector)
        graph.initializer.add(name=own, data_type=TensorProto.INT32, int32_data=[number])
        graph.node.add(op_type="Equal", input=[selector, own], output=[chosen])
        choice = graph.node.add(op_type="If", input=[chosen])
        work, idle = _branch(choice, "then_branch"), _branch(choice, "else_branch")
        work.initializer.extend(tensor for tensor in cut.initializers if tensor.name not in external)
        for name in cut.inputs:
            if inputs[name] != name:
                work.node.add(op_type="Identity", input=[inputs[name]], output=[name])
        add_nodes(work, cut, places)
        computed = {name for node in work.node for name in node.output}
        for name in dict.fromkeys(cut.outputs):
            kind, result, filler = tensor_type(types[name].tensor_type.elem_type), name, fresh(name)
            if name not in computed:
                work.node.add(op_type="Identity", input=[name], output=[result := fresh(name)])
            cast = idle.node.add(op_type="Cast", input=[selector], output=[filler])
            cast.attribute.add(name="to", type=AttributeProto.INT, i=kind.tensor_type.elem_type)
            for holder, held in ((work, result), (idle, filler), (graph, outputs[name])):
                holder.output.add(name=held, type=kind)
            choice.output.append(outputs[name])
    return Turns(model, selector, inputs, outputs)


def _branch(node: NodeProto, name: str) -> GraphProto:
    graph: GraphProto = node.attribute.add(name=name, type=AttributeProto.GRAPH).g
    graph.name = name
    return graph

"""A part of a model as a model of its own, and the types of its tensors."""

from collections.abc import Mapping
from math import prod

from upfold.frontends.onnx.cut import Cut
from upfold.frontends.onnx.file import MOST_AXES, ModelFile
from upfold.frontends.onnx.inference import with_inferred_types
from upfold.frontends.onnx.schema import GraphProto, ModelProto, TensorProto, TypeProto
from upfold.frontends.onnx.signature import declared_types

Types = Mapping[str, TypeProto]

# From this version on, weights need not be listed among the inputs.
_WEIGHTS_APART = 4
# Larger tensors are weights, whose values say nothing about shapes.
_MOST_SHAPING_ELEMENTS = 64


def empty_model(file: ModelFile) -> ModelProto:
    whole = file.model
    model = ModelProto(
        ir_version=max(whole.ir_version, _WEIGHTS_APART),
        opset_import=whole.opset_import,
        functions=whole.functions,
    )
    model.graph.name = "part"
    return model


def add_nodes(graph: GraphProto, cut: Cut, places: Mapping[str, int]) -> None:
    """A node whose output is in `places` gets that number, not counting Constants: idle nodes go before."""
    if places.keys().isdisjoint(cut.used):
        graph.node.extend(node.proto for node in cut.nodes)
        return
    fresh, count = cut.fresh_names(), len(graph.node)
    idle = fresh("upfold's filler")
    graph.initializer.add(name=idle, data_type=TensorProto.FLOAT, float_data=[0])
    for node in cut.nodes:
        while count < places.get(node.output, 0):
            graph.node.add(op_type="Identity", input=[idle], output=[fresh(f"{idle} {count}")])
            count += 1
        graph.node.append(node.proto)
        count += node.op_type != "Constant"


def submodel(
    file: ModelFile, cut: Cut, types: Types, weights: bool = True, places: Mapping[str, int] | None = None
) -> ModelProto:
    """Without `weights`, the large ones become inputs. `places` are those of `add_nodes`."""
    model = empty_model(file)
    graph = model.graph
    add_nodes(graph, cut, places or {})
    for values, names in ((graph.input, cut.inputs), (graph.output, dict.fromkeys(cut.outputs))):
        for name in names:
            values.add(name=name, type=types.get(name))
    for tensor in cut.initializers:
        if weights or prod(tensor.dims[:MOST_AXES]) <= _MOST_SHAPING_ELEMENTS:
            graph.initializer.append(tensor)
        else:
            graph.input.add(name=tensor.name, type=tensor_type(tensor.data_type, tuple(tensor.dims)))
    return model


def tensor_type(element: int, shape: tuple[int | None, ...] | None = None) -> TypeProto:
    result = TypeProto()
    result.tensor_type.elem_type = element
    if shape is not None:
        result.tensor_type.shape.SetInParent()
        for size in shape:
            result.tensor_type.shape.dim.add(dim_value=size)
    return result


def infer_types(file: ModelFile, cut: Cut, inputs: Types | None = None) -> dict[str, TypeProto]:
    """As far as ONNX can tell from the inputs. What a file says of its other tensors is often out of date."""
    declared = dict(inputs or declared_types(file.model.graph, cut.inputs))
    outline = submodel(file, cut, declared, weights=False)
    inferred = with_inferred_types(outline, follow_values=True).graph
    values = (value for value in (*inferred.value_info, *inferred.output) if value.type.WhichOneof("value"))
    return {value.name: TypeProto.FromString(value.type.SerializeToString()) for value in values} | declared

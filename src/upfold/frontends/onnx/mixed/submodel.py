"""A part of a model as a model of its own."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from upfold.frontends.onnx.cut import Cut
from upfold.frontends.onnx.file import STANDARD_DOMAINS, ModelFile, import_onnx
from upfold.frontends.onnx.mixed.randomness import seeding_places
from upfold.frontends.onnx.schema import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
)
from upfold.frontends.onnx.source_node import SourceNode
from upfold.support.types import CODED_TYPES, Array

Types = Mapping[str, TypeProto]

# From this version on, weights need not be listed among the inputs.
WEIGHTS_APART = 4


def empty_model(file: ModelFile, functions: bool = True) -> ModelProto:
    whole = file.model
    return ModelProto(
        ir_version=max(whole.ir_version, WEIGHTS_APART),
        opset_import=[
            {"domain": it.domain, "version": file.opset if it.domain in STANDARD_DOMAINS else it.version}
            for it in whole.opset_import
        ],
        functions=whole.functions if functions else (),
        graph=GraphProto(name="part"),
    )


def add_nodes(graph: GraphProto, cut: Cut, places: Mapping[str, int], fresh: Iterator[str]) -> None:
    """A node whose output is in `places` gets that number, not counting Constants: idle nodes go before."""
    count, idle = len(graph.node), next(fresh)
    if not places.keys().isdisjoint(cut.used):
        graph.initializer.add(name=idle, data_type=TensorProto.FLOAT, float_data=[0])
    for node in cut.nodes:
        while count < places.get(node.output, 0):
            graph.node.add(op_type="Identity", input=[idle], output=[next(fresh)])
            count += 1
        graph.node.append(node.proto)
        count += node.op_type != "Constant"


def submodel(file: ModelFile, cut: Cut, types: Types) -> ModelProto:
    graph = (model := empty_model(file)).graph
    add_nodes(graph, cut, seeding_places(file), cut.fresh_names())
    graph.initializer.extend(cut.initializers)
    for name in cut.inputs:
        graph.input.add(name=name, type=types.get(name))
    for name in dict.fromkeys(cut.outputs):
        graph.output.add(name=name)
    return model


def tensor_type(element: int, shape: Sequence[object] | None = None) -> TypeProto:
    """Sizes that are no numbers are free."""
    result = TypeProto()
    result.tensor_type.elem_type = element
    if shape is not None:
        result.tensor_type.shape.SetInParent()
        for size in shape:
            result.tensor_type.shape.dim.add(dim_value=size if isinstance(size, int) else None)
    return result


def element_code(dtype: str) -> int:
    """ONNX's number for NumPy's type."""
    if dtype in CODED_TYPES:
        return int(import_onnx().helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    return int(
        TensorProto.DataType.Value({"float32": "float", "float64": "double"}.get(dtype, dtype).upper())
    )


def constant_node(node: SourceNode, array: Array) -> SourceNode:
    proto = NodeProto(op_type="Constant", name=node.proto.name, output=node.outputs[:1])
    tensor = TensorProto(data_type=element_code(array.dtype.name), dims=array.shape, raw_data=array.tobytes())
    proto.attribute.add(name="value", type=AttributeProto.TENSOR, t=tensor)
    return SourceNode(proto)

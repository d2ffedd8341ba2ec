"""The types and shapes of a cut's inputs and outputs."""

import numpy as np

from upfold.frontends.onnx.cut import Cut
from upfold.frontends.onnx.file import numpy_type
from upfold.frontends.onnx.inference import expanded_nodes, inferred_graph
from upfold.frontends.onnx.schema import GraphProto, ModelProto, TensorProto, TypeProto
from upfold.runtime.signature import TensorInfo
from upfold.support.errors import Error
from upfold.support.types import DType


def describe_inputs(model: ModelProto, cut: Cut) -> list[TensorInfo]:
    graph = model.graph
    if not declares_ranks(model, cut):
        expanded_nodes(model, graph.node)  # for its limits
        graph = inferred_graph(model)
    types = declared_types(graph, cut.inputs)
    return [describe_tensor(name, types.get(name), cut) for name in cut.inputs]


def declares_ranks(model: ModelProto, cut: Cut) -> bool:
    """Of all the cut's inputs."""
    types = declared_types(model.graph, cut.inputs)
    return all(name in types and types[name].tensor_type.HasField("shape") for name in cut.inputs)


def describe_outputs(
    model: ModelProto, names: list[str], ranks: list[int], dtypes: list[DType]
) -> list[TensorInfo]:
    types = declared_types(model.graph, names)
    infos = []
    for name, rank, dtype in zip(names, ranks, dtypes, strict=True):
        shape = _dimensions(types.get(name, TypeProto()))
        infos.append(TensorInfo(name, shape if len(shape) == rank else (None,) * rank, np.dtype(dtype)))
    return infos


def describe_value(name: str, declared: TypeProto | None) -> TensorInfo:
    """Any input or output. What is not a tensor has the type `object`."""
    if declared is None or not declared.HasField("tensor_type"):
        return TensorInfo(name, (), np.dtype(object), has_shape=False)
    dtype = numpy_type(declared.tensor_type.elem_type or TensorProto.FLOAT)
    return TensorInfo(name, _dimensions(declared), dtype, has_shape=declared.tensor_type.HasField("shape"))


def describe_tensor(name: str, declared: TypeProto | None, cut: Cut) -> TensorInfo:
    """An input of a cut. What ONNX cannot tell is guessed from its use."""
    untold = TypeProto(tensor_type=TypeProto.Tensor())
    info = describe_value(name, declared if declared and declared.WhichOneof("value") else untold)
    if info.has_shape or info.dtype == object:
        return info
    if name not in cut.ranks_from_use:
        raise Error(f"the model does not say how many axes input {name!r} has")
    return TensorInfo(name, (None,) * cut.ranks_from_use[name], info.dtype)


def declared_types(graph: GraphProto, names: list[str]) -> dict[str, TypeProto]:
    wanted = set(names)
    values = (*graph.value_info, *graph.output, *graph.input)
    return {value.name: value.type for value in values if value.name in wanted}


def _dimensions(declared: TypeProto) -> tuple[int | str | None, ...]:
    # Some exporters write a free size as -1.
    return tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else str(axis.dim_param) or None
        for axis in declared.tensor_type.shape.dim
    )

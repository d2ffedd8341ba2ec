"""The types and shapes of a cut's inputs and outputs."""

from typing import Any

import numpy as np

from upfold.frontends.onnx.cut import Cut
from upfold.frontends.onnx.file import TENSOR_TYPES
from upfold.frontends.onnx.inference import expanded_nodes, inferred_graph
from upfold.frontends.onnx.schema import GraphProto, ModelProto, TensorProto, TypeProto
from upfold.frontends.refusals import Malformed
from upfold.runtime.signature import TensorInfo
from upfold.support.errors import Error
from upfold.support.lazy import importing
from upfold.support.types import DType

Dimensions = tuple[int | str | None, ...]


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
    shapes = {name: _dimensions(it.tensor_type) for name, it in declared_types(model.graph, names).items()}
    infos = []
    for name, rank, dtype in zip(names, ranks, dtypes, strict=True):
        shape = shapes.get(name, ())
        infos.append(TensorInfo(name, shape if len(shape) == rank else (None,) * rank, np.dtype(dtype)))
    return infos


def describe_value(name: str, declared: TypeProto | None) -> TensorInfo:
    """Any input or output. What is not a tensor has the type `object`."""
    if declared is None or not declared.HasField("tensor_type"):
        return TensorInfo(name, (), np.dtype(object), has_shape=False)
    tensor = declared.tensor_type
    return TensorInfo(
        name, _dimensions(tensor), _dtype(name, tensor.elem_type), has_shape=tensor.HasField("shape")
    )


def describe_tensor(name: str, declared: TypeProto | None, cut: Cut) -> TensorInfo:
    """An input of a cut. What ONNX cannot tell is guessed from its use."""
    info = (
        describe_value(name, declared)
        if declared and declared.WhichOneof("value")
        else TensorInfo(name, (), np.dtype("float32"), has_shape=False)
    )
    if info.has_shape or info.dtype == object:
        return info
    if name not in cut.ranks_from_use:
        raise Error(f"the model does not say how many axes input {name!r} has")
    return TensorInfo(name, (None,) * cut.ranks_from_use[name], info.dtype)


def _dtype(name: str, code: int) -> np.dtype[Any]:
    if code == TensorProto.UNDEFINED or code in TENSOR_TYPES:
        return np.dtype(TENSOR_TYPES.get(code, "float32"))
    with importing("onnx"):
        import onnx

    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise Malformed(f"tensor {name!r} has the unknown type {code}") from None


def declared_types(graph: GraphProto, names: list[str]) -> dict[str, TypeProto]:
    wanted = set(names)
    values = (*graph.value_info, *graph.output, *graph.input)
    return {value.name: value.type for value in values if value.name in wanted}


def _dimensions(declared: TypeProto.Tensor) -> Dimensions:
    # Some exporters write a free size as -1.
    return tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else str(axis.dim_param) or None
        for axis in declared.shape.dim
    )

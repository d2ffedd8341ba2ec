"""Finds which of a model's nodes upfold could run, were the others run by someone else."""

from dataclasses import dataclass, field

import numpy as np

from upfold.frontends.onnx.builder import Blocked, Builder
from upfold.frontends.onnx.constants import FOLDABLE, is_filling
from upfold.frontends.onnx.convert import convert_node
from upfold.frontends.onnx.cut import Cut
from upfold.frontends.onnx.departures import may_depart
from upfold.frontends.onnx.file import ModelFile
from upfold.frontends.onnx.operators import OPERATORS
from upfold.frontends.onnx.schema import TypeProto
from upfold.frontends.onnx.signature import describe_tensor, describe_value
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.onnx.submodel import Types, tensor_type
from upfold.support.errors import Unsupported
from upfold.runtime.signature import TensorInfo
from upfold.support.errors import Error
from upfold.support.limits import OverLimit
from upfold.support.types import Shape


@dataclass
class Survey:
    supported: set[SourceNode] = field(default_factory=set)
    refused: dict[SourceNode, str] = field(default_factory=dict)  # and for what, if not for the operator
    # Supported nodes that must follow the specification, and in ONNX Runtime might not.
    reserved: set[SourceNode] = field(default_factory=set)
    # Constants and shapes. They cost nothing, so whoever needs one works it out.
    free: set[SourceNode] = field(default_factory=set)
    # The run-time tensors of supported nodes. A type or rank that ONNX cannot tell is a guess.
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    constant_shapes: dict[str, Shape] = field(default_factory=dict)


def survey(file: ModelFile, cut: Cut, types: Types) -> Survey:
    found, stored = Survey(), {tensor.name: tensor for tensor in cut.initializers}
    builder = Builder(file.opset, cut.fresh_names())

    def try_node(node: SourceNode) -> None:
        names = [name for name in node.inputs if name and name not in builder.constants]
        computed = [name for name in names if name not in stored]
        if node.op_type not in OPERATORS and not is_filling(builder, node):
            if node.op_type != "Constant" and (computed or node.op_type not in FOLDABLE):
                raise Unsupported
        # A region that computes with its sizes would be prepared anew for each.
        elif not builder.deferred.isdisjoint(names) and not is_filling(builder, node):
            raise Unsupported("values worked out from sizes that only a run tells")
        unread = {name: stored[name] for name in names if name in stored}
        builder.constants.update(zip(unread, file.arrays(unread.values(), builder.budget), strict=True))
        for name in computed:
            if name not in found.tensors and name not in builder.deferred:
                info = describe_tensor(name, types.get(name), cut)
                builder.add_input(info)
                found.tensors[name] = info
        convert_node(file, builder, node, cut.used)
        outputs = [name for name in node.outputs if name in cut.used]
        if node.op_type == "Shape" or all(name in builder.constants for name in outputs):
            found.free.add(node)
            return
        found.tensors |= {name: _described(builder, name, types) for name in outputs}
        found.supported.add(node)
        if not file.like_onnxruntime and may_depart(builder, node):
            found.reserved.add(node)

    for node in cut.nodes:
        try:
            try_node(node)
        except (OverLimit, MemoryError):
            raise
        except Blocked:
            found.refused[node] = "an input of unknown type"
        except Unsupported as reason:
            found.refused[node] = str(reason)
        except Error as error:  # even a malformed node may only seem so, by a guessed rank
            found.refused[node] = f"a form that upfold cannot read ({error})"
    found.constant_shapes = {name: array.shape for name, array in builder.constants.items()}
    return found


def without_doubtful_sizes(cut: Cut, types: Types, reserved: set[SourceNode]) -> dict[str, TypeProto]:
    """ONNX's inference may side with ONNX Runtime on a reserved node, and so misjudge all that follows."""
    behind: set[str] = set()
    for node in cut.nodes:
        if node in reserved or not behind.isdisjoint(node.inputs):
            behind.update(filter(None, node.outputs))
    result = dict(types)
    for name in behind.intersection(types):
        if (tensor := types[name].tensor_type).HasField("shape"):
            result[name] = tensor_type(tensor.elem_type, (None,) * len(tensor.shape.dim))
    return result


def _described(builder: Builder, name: str, types: Types) -> TensorInfo:
    inferred, rank = describe_value(name, types.get(name)).shape, builder.rank(name)
    sizes = inferred if len(inferred) == rank else (None,) * rank
    shape = tuple(builder.known_size(name, axis) or size for axis, size in enumerate(sizes))
    return TensorInfo(name, shape, np.dtype(builder.type_of(name)))

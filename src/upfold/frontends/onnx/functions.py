"""Operators that are converted through their definition as a function, in the specification or the file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.file import ModelFile, import_onnx
from upfold.frontends.onnx.schema import AttributeProto, GraphProto
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.builder import Builder
from upfold.ir.values import Value
from upfold.support.errors import Unsupported


def expand(b: Builder, node: Call) -> list[Value | None]:
    return _inline(node, *_definition(node))


def local_function(file: ModelFile, node: SourceNode) -> Operator | None:
    """The line that the table would have, if the node calls one of the file's own functions."""
    if (function := file.functions.get((node.proto.domain, node.proto.op_type, node.proto.overload))) is None:
        return None
    defaults = {attribute.name: attribute for attribute in function.attribute_proto}
    return Operator(
        lambda b, call: _inline(call, function, defaults),
        (*function.attribute, *defaults),
        len(function.input),
    )


def _inline(node: Call, function: Any, defaults: Mapping[str, AttributeProto]) -> list[Value | None]:
    if len(node.inputs) > len(node.proto.input):
        raise Unsupported("a subgraph that reads outer tensors")
    given = {name: node.value(index) for index, name in enumerate(function.input) if node.has_input(index)}
    wanted = [name for index, name in enumerate(function.output) if node.wants(index)]
    graph = GraphProto(node=function.node)
    for listed, names in ((graph.input, given), (graph.output, wanted)):
        for name in names:
            listed.add(name=name)
    _bind(graph, {**defaults, **node.attributes}, set(function.input) - set(given))
    results = dict(zip(wanted, node.inline(graph, list(given.values())), strict=True))
    return [results.get(name) for name in function.output]


def _definition(node: Call) -> tuple[Any, dict[str, AttributeProto]]:
    """The function for this node, and its attributes' defaults."""
    onnx, domain = import_onnx(), node.proto.domain if node.op_type != node.proto.op_type else ""
    opset, newest = node.file.opset, onnx.defs.onnx_opset_version()
    version = 1 if domain else opset  # as in `check_version`
    if not 0 < opset <= newest or not onnx.defs.has(node.proto.op_type, version, domain):
        raise Unsupported(f"opset {opset}, in which the installed onnx package does not define it")
    schema = onnx.defs.get_schema(node.proto.op_type, version, domain)
    imports = [onnx.helper.make_opsetid(*pair) for pair in {"": opset, domain: version}.items()]
    types = {name: _type(node.value(index)) for index, name in enumerate(node.inputs) if name}
    try:  # the functions' builders trust their nodes
        onnx.shape_inference.infer_node_outputs(schema, node.proto, types, opset_imports=imports)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        raise Malformed(f"it does not follow the specification: {str(error)!r}") from None
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((v for v in versions if v <= opset), default=versions[0])
    if schema.has_context_dependent_function:
        listed = [types[name].SerializeToString() if name else b"" for name in node.inputs]
        text = schema.get_context_dependent_function_with_opset_version(
            version, node.proto.SerializeToString(), listed
        )
    else:
        text = schema.get_function_with_opset_version(version)
    if not (function := onnx.FunctionProto.FromString(text)).node:
        raise Unsupported("a form that the specification has no function for")
    return function, {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}


def _type(x: Value) -> Any:
    helper = import_onnx().helper
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), shape)


def _bind(graph: GraphProto, attributes: Mapping[str, AttributeProto], absent: set[str]) -> None:
    """Puts in the attributes that its nodes refer to, and takes out the inputs that are `absent`."""
    for node in graph.node:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            name, wanted = attribute.name, attribute.ref_attr_name
            if wanted in attributes:
                attribute.CopyFrom(attributes[wanted])
                attribute.name = name
            elif wanted:
                node.attribute.remove(attribute)
            elif attribute.HasField("g"):
                _bind(attribute.g, attributes, absent)


_WINDOW = ("output_datatype", "periodic")

OPERATORS = {
    "BlackmanWindow": Operator(expand, _WINDOW),
    "HammingWindow": Operator(expand, (*_WINDOW, "alpha", "beta")),
    "HannWindow": Operator(expand, _WINDOW),
    "CausalConvWithState": Operator(expand, ("activation", "dilation"), 4),
    "CenterCropPad": Operator(expand, ("axes",), 2),
    "GeGLU": Operator(expand, ("approximate",), 2),
    "GroupedMatMul": Operator(expand, ("transB",), 4),
    "LinearAttention": Operator(
        expand, ("chunk_size", "kv_num_heads", "q_num_heads", "scale", "update_rule", "v_num_heads"), 6
    ),
    "NegativeLogLikelihoodLoss": Operator(expand, ("ignore_index", "reduction"), 3),
    "Pack": Operator(expand, ("axis", "bits", "group_size", "output_type", "radix"), 1),
    "SoftmaxCrossEntropyLoss": Operator(expand, ("ignore_index", "reduction"), 3),
    "SwiGLU": Operator(expand, ("alpha",), 2),
    "Unpack": Operator(expand, ("axis", "bits", "group_size", "radix"), 2),
    "ai.onnx.preview.FlexAttention": Operator(
        expand, ("prob_mod", "scale", "score_mod", "softmax_precision"), 3
    ),
}

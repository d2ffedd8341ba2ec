"""Nodes whose value is known at import."""

import numpy as np

from upfold.errors import Error
from upfold.expr.core import where_less
from upfold.importers.onnx.builder import Blocked, Builder
from upfold.importers.onnx.file import TENSOR_TYPES, ModelFile
from upfold.importers.onnx.source_node import SourceNode
from upfold.importers.refusals import Unsupported
from upfold.ops.base import Array

# What exporters put on constants. Convolutions and the like are left to upfold's own kernels.
FOLDABLE = frozenset(
    {
        *("Abs", "Add", "Ceil", "Clip", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg", "Pow"),
        *("Reciprocal", "Round", "Sqrt", "Sub", "And", "Equal", "Greater", "Less", "Not", "Or", "Where"),
        *("Cast", "CastLike", "Concat", "ConstantOfShape", "Expand", "Flatten", "Gather", "Range"),
        *("Reshape", "Shape", "Size", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
        *("Gemm", "MatMul", "ReduceL2", "ReduceProd", "ReduceSum"),
    }
)


def constant_value(file: ModelFile, node: SourceNode) -> Array:
    """The value of a Constant node."""
    match list(node.attributes):
        case ["value"]:
            return file.array(node.attributes["value"].t)
        case ["value_float"]:
            return np.array(node.number("value_float", 0.0), np.float32)
        case ["value_floats"]:
            return np.array(node.numbers("value_floats"), np.float32)
        case ["value_int"]:
            return np.array(node.integer("value_int"), np.int64)
        case ["value_ints"]:
            return np.array(node.integers("value_ints"), np.int64)
    raise Unsupported(f"attributes {list(node.attributes)}")


def fold(builder: Builder, node: SourceNode) -> None:
    """Evaluates a `FOLDABLE` node whose inputs are all constants."""
    feeds = {name: builder.constants[name] for name in node.inputs if name}
    try:
        with np.errstate(all="ignore"):
            results = _evaluate(node, feeds, builder.opset)
    except Exception as error:  # the evaluator passes on whatever NumPy raises
        raise Error(f"cannot evaluate it on its constant inputs: {error}") from None
    builder.constants.update(zip(filter(None, node.outputs), map(np.asarray, results), strict=False))


def shape(builder: Builder, node: SourceNode) -> None:
    try:
        sizes = builder.static_shapes.get(builder.tensor(node.input(0)))
    except Blocked:  # or the arithmetic that follows would be listed as unsupported too
        sizes = None
    if sizes is None:
        builder.deferred.add(node.output)
        if not node.attributes:
            builder.shapes_of[node.output] = node.input(0)
        return
    start, end = node.integer("start", 0), node.integer("end", len(sizes))
    builder.constants[node.output] = np.array(sizes[start:end], np.int64)


def is_filling(builder: Builder, node: SourceNode) -> bool:
    """Whether it is what PyTorch's `zeros_like` and its kin are exported as."""
    return node.op_type == "ConstantOfShape" and node.has_input(0) and node.input(0) in builder.shapes_of


def fill(file: ModelFile, builder: Builder, node: SourceNode) -> None:
    like = builder.shapes_of[node.input(0)]
    value = file.array(node.attributes["value"].t) if "value" in node.attributes else np.zeros(1, np.float32)
    if value.size != 1 or value.dtype.name != builder.type_of(like):
        raise Unsupported(f"type {value.dtype}")
    # The tensor only lends its shape.
    builder.emit_elementwise(node, [like], lambda x: where_less(x, x, value.item(), value.item()))


def _evaluate(node: SourceNode, feeds: dict[str, Array], opset: int) -> list[Array]:
    # Some exporters reshape or cast every bias, and the evaluator is slower to import than a model to load.
    if node.op_type == "Reshape" and feeds[node.inputs[1]].all():
        return [feeds[node.inputs[0]].reshape(feeds[node.inputs[1]])]
    if node.op_type == "Cast" and "float" in (dtype := TENSOR_TYPES.get(node.integer("to"), "")):
        return [feeds[node.inputs[0]].astype(dtype)]
    import onnx
    from onnx.reference import ReferenceEvaluator

    proto = onnx.NodeProto.FromString(node.proto.SerializeToString())
    untyped = onnx.helper.make_empty_tensor_value_info
    outputs = [untyped(name) for name in node.outputs if name]
    graph = onnx.helper.make_graph([proto], "constant", [untyped(name) for name in feeds], outputs)
    graph.node[0].domain = ""
    return list(ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds))  # type: ignore[arg-type]

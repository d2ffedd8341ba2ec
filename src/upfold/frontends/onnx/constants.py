"""Nodes whose value is known at import."""

import numpy as np

from upfold.frontends.onnx.builder import Blocked, Builder
from upfold.frontends.onnx.file import TENSOR_TYPES, ModelFile
from upfold.frontends.onnx.fold_costs import broadcast_elements, listed_sizes, result_bytes, summed_terms
from upfold.frontends.onnx.schema import TensorProto
from upfold.frontends.onnx.source_node import SourceNode
from upfold.frontends.refusals import Malformed
from upfold.support.errors import Unsupported
from upfold.ir.expr.core import where_less
from upfold.support.errors import Error
from upfold.support.lazy import importing
from upfold.support.limits import OverLimit
from upfold.support.types import Array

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
_FLAGS = frozenset({"allowzero", "fmod", "keepdims", "noop_with_empty_axes"})


def constant_value(file: ModelFile, builder: Builder, node: SourceNode) -> Array:
    """The value of a Constant node."""
    match list(node.attributes):
        case ["value"]:
            return file.arrays([node.tensor("value")], builder.budget)[0]
        case ["value_float"]:
            return np.array(node.number("value_float", 0.0), np.float32)
        case ["value_floats"]:
            return np.array(node.numbers("value_floats"), np.float32)
        case ["value_int"]:
            return np.array(node.integer("value_int"), np.int64)
        case ["value_ints"]:
            return np.array(node.integers("value_ints"), np.int64)
    raise Unsupported(f"attributes {list(node.attributes)}")


def fold(file: ModelFile, builder: Builder, node: SourceNode) -> None:
    """Evaluates a `FOLDABLE` node whose inputs are all constants."""
    arrays = [builder.constants[name] for name in node.inputs if name]
    if any(array.dtype.kind in "OSU" for array in arrays) or node.integer("to", 0) == TensorProto.STRING:
        raise Unsupported("type string")
    for name in _FLAGS.intersection(node.attributes):
        node.flag(name)
    try:
        with np.errstate(all="ignore"):
            results = list(map(np.asarray, _evaluate(file, builder, node, arrays)))
        builder.constants.update(zip(filter(None, node.outputs), results, strict=True))
    except (Malformed, OverLimit, MemoryError):
        raise
    except Exception as error:  # the evaluator passes on whatever NumPy raises
        raise Error(f"cannot evaluate it on its constant inputs: {str(error)!r}") from None
    builder.budget.compute(sum(result.nbytes for result in results if not is_uniform(result)))


def is_uniform(constant: Array) -> bool:
    """Whether it is one stored value, as a recurrent network's first states are, however large."""
    return not any(constant.strides)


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
    like, value = builder.shapes_of[node.input(0)], _filler(file, builder, node)
    if value.dtype.name != builder.type_of(like):
        raise Unsupported(f"type {value.dtype}")
    # The tensor only lends its shape.
    builder.emit_elementwise(node, [like], lambda x: where_less(x, x, value.item(), value.item()))


def _filler(file: ModelFile, builder: Builder, node: SourceNode) -> Array:
    """The value of a ConstantOfShape."""
    if len(node.inputs) != 1 or len(node.outputs) != 1 or node.attributes.keys() - {"value"}:
        raise Malformed("it must have one input, one output, and no attribute but value")
    if not node.attributes:
        return np.zeros((), np.float32)
    (value,) = file.arrays([node.tensor("value")], builder.budget)
    if value.size != 1:
        raise Malformed(f"its value must be one number, got shape {value.shape}")
    return value.reshape(())


def _evaluate(file: ModelFile, builder: Builder, node: SourceNode, arrays: list[Array]) -> list[Array]:
    if node.op_type == "ConstantOfShape":
        value, sizes = _filler(file, builder, node), listed_sizes(arrays[0])
        builder.budget.expand(broadcast_elements([sizes]) * value.itemsize)
        return [np.broadcast_to(value, sizes)]
    builder.budget.expect(result_bytes(node, arrays))
    builder.budget.work(summed_terms(node, arrays))
    # Some exporters reshape or cast every bias, and the evaluator is slower to import than a model to load.
    match node.op_type, arrays, list(node.attributes):
        case "Reshape", [values, wanted], [] | ["allowzero"] if wanted.all() and (wanted >= -1).all():
            return [values.reshape(listed_sizes(wanted))]
        case "Cast", [values], ["to"] if "float" in (dtype := TENSOR_TYPES.get(node.integer("to"), "")):
            return [values.astype(dtype)]
    return _by_reference(node, {name: builder.constants[name] for name in node.inputs if name}, builder.opset)


def _by_reference(node: SourceNode, feeds: dict[str, Array], opset: int) -> list[Array]:
    with importing("onnx"), importing("onnx.reference"):
        import onnx.reference.ops  # or the evaluator would, later
        from onnx.reference import ReferenceEvaluator

    proto = onnx.NodeProto.FromString(node.proto.SerializeToString())
    proto.domain = ""
    # The evaluator passes over attributes that it does not know, and would read any file that one names.
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    onnx.checker.check_node(proto, context)
    untyped = onnx.helper.make_empty_tensor_value_info
    outputs = [untyped(name) for name in node.outputs if name]
    graph = onnx.helper.make_graph([proto], "constant", [untyped(name) for name in feeds], outputs)
    return list(ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds))  # type: ignore[arg-type]

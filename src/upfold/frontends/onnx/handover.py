"""What is checked before ONNX's or ONNX Runtime's native code sees a model: they trust its sizes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from upfold.frontends.onnx.external import is_external
from upfold.frontends.onnx.file import (
    STANDARD_DOMAINS,
    TENSOR_TYPES,
    WITH_BODIES,
    ModelFile,
    byte_count,
    check_filled,
    subgraphs,
)
from upfold.frontends.onnx.schema import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
)
from upfold.frontends.refusals import Malformed
from upfold.support.limits import MOST_FILE_BYTES, MOST_NESTING, MOST_NODES, Budget, check_limit
from upfold.support.types import Array

_PLAIN_TYPES = {
    AttributeProto.AttributeType.Value(name) for name in ("FLOAT", "FLOATS", "INT", "INTS", "STRING")
}
_NEEDING_TWO_AXES = ("DFT", "GridSample", "ReverseSequence", "STFT")
_MOST_MOVED_BYTES = MOST_FILE_BYTES // 4  # a model in the making is held several times over


def check_expanded_size(model: ModelProto) -> None:
    """Each call of a function is replaced by a copy of its body, so a few lines can make any size."""
    functions: dict[tuple[str, str], list[FunctionProto]] = {}
    for function in model.functions:
        functions.setdefault(_key(function.domain, function.name), []).append(function)
    # The nodes and the depth of each function, or of all its overloads. None while they are counted.
    known: dict[tuple[str, str], tuple[int, int] | None] = {}

    def of_nodes(nodes: Iterable[NodeProto], above: int) -> tuple[int, int]:
        check_limit("levels of functions and subgraphs", above, MOST_NESTING)
        total = depth = 0
        for node in nodes:
            if not functions and node.op_type not in WITH_BODIES and not node.domain:
                total += 1
                continue
            inner, inner_depth = of_bodies([graph.node for graph in subgraphs(node)], above)
            called, called_depth = of_function(_key(node.domain, node.op_type), above)
            # Each node of a function may take a copy of the graphs that are passed to it.
            total += (1 + called) * (1 + inner)
            depth = max(depth, inner_depth + called_depth)
        check_limit("nodes with those of subgraphs and functions", total, MOST_NODES)
        check_limit("levels of functions and subgraphs", above + depth, MOST_NESTING)
        return total, depth

    def of_bodies(bodies: Sequence[Iterable[NodeProto]], above: int) -> tuple[int, int]:
        if not bodies:
            return 0, 0
        sizes, depths = zip(*(of_nodes(body, above + 1) for body in bodies), strict=True)
        return sum(sizes), 1 + max(depths)

    def of_function(key: tuple[str, str], above: int) -> tuple[int, int]:
        if key not in functions:
            return 0, 0
        if key not in known:
            known[key] = None
            size, depth = of_bodies([function.node for function in functions[key]], above)
            defaults = [NodeProto(attribute=function.attribute_proto) for function in functions[key]]
            known[key] = size * of_nodes(defaults, above)[0], depth
        if (counted := known[key]) is None:
            raise Malformed(f"function {key[1]!r} calls itself")
        return counted

    of_nodes(model.graph.node, 0)


def _key(domain: str, name: str) -> tuple[str, str]:
    return "" if domain == "ai.onnx" else domain, name


def guard_ranks(model: ModelProto) -> None:
    """Some of ONNX Runtime's kernels abort the process on an input with too few axes, if only a run tells.

    A Concat along axis 1 before them raises an error instead.
    """
    bodies: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    count = 0
    for body in bodies:
        for place, node in reversed(list(enumerate(body.node))):
            if node.op_type in WITH_BODIES:
                bodies += subgraphs(node)
            elif node.op_type in _NEEDING_TWO_AXES and node.domain in STANDARD_DOMAINS and node.input:
                name = f"check {(count := count + 1)} that {node.op_type} gets two axes or more"
                guard = NodeProto(op_type="Concat", name=name, input=node.input[:1], output=[name])
                guard.attribute.add(name="axis", type=AttributeProto.INT, i=1)
                node.input[0] = name
                body.node.insert(place, guard)


def settle_tensors(file: ModelFile, model: ModelProto) -> dict[str, Array]:
    """Checks the tensors of `model`, a part of `file`, and leaves none that refers to a file on disk.

    External data moves into the model. If it is too much for that, the main graph's weights stay
    external, and their values are returned.
    """
    budget = Budget()
    weights: list[TensorProto] = []
    others: list[TensorProto] = []
    for tensor, is_weight in _tensors(model):
        if isinstance(tensor, SparseTensorProto):
            budget.compute(byte_count(tensor.values, tensor.dims))
        elif is_external(tensor):
            budget.store(file.locate(tensor).length)
            (weights if is_weight and tensor.data_type in TENSOR_TYPES else others).append(tensor)
        else:
            check_filled(tensor)
    if fit_in_a_model(weights):
        weights, others = [], weights + others
    check_limit("bytes", sum(map(byte_count, others)), MOST_FILE_BYTES)
    for tensor in others:
        tensor.raw_data, tensor.data_location = file.external_data(tensor), TensorProto.DEFAULT
        tensor.ClearField("external_data")
    return dict(zip([tensor.name for tensor in weights], file.arrays(weights, Budget()), strict=True))


def fit_in_a_model(tensors: Iterable[TensorProto]) -> bool:
    return sum(map(byte_count, tensors)) <= _MOST_MOVED_BYTES


def _tensors(model: ModelProto) -> Iterator[tuple[TensorProto | SparseTensorProto, bool]]:
    """Each tensor, and whether it is a weight of the main graph."""
    main = model.graph
    graphs: list[GraphProto] = [main]
    attributes: list[AttributeProto] = []
    for function in model.functions:
        attributes += [*function.attribute_proto, *(a for node in function.node for a in node.attribute)]
    while graphs or attributes:
        if attributes:
            attribute = attributes.pop()
            if attribute.type in _PLAIN_TYPES:
                continue
            graphs += _held(attribute, "g", "graphs")
            yield from ((tensor, False) for tensor in _held(attribute, "t", "tensors"))
            sparse = _held(attribute, "sparse_tensor", "sparse_tensors")
        else:
            graph = graphs.pop()
            attributes += [attribute for node in graph.node for attribute in node.attribute]
            yield from ((tensor, graph is main) for tensor in graph.initializer)
            sparse = graph.sparse_initializer[:]
        yield from ((part, False) for whole in sparse for part in (whole, whole.values, whole.indices))


def _held(attribute: AttributeProto, single: str, many: str) -> list[Any]:
    return [*getattr(attribute, many), *[getattr(attribute, single)] * attribute.HasField(single)]

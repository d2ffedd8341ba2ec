"""Checks what every graph must satisfy. A failure is a fault of upfold's, never of a model."""

from upfold.ir.conditions import Requirements
from upfold.ir.dims import equal
from upfold.ir.expr.core import Operand, nodes
from upfold.ir.graph import Graph, Node
from upfold.ir.ops.map import Map
from upfold.support.errors import Error


class InvalidGraph(AssertionError):
    pass


def verify(graph: Graph) -> None:
    defined = set(graph.inputs)
    _expect(
        tuple(x.shape for x in graph.inputs) == graph.signature.shapes, "the signature is not the inputs'"
    )
    for number, node in enumerate(graph.nodes):
        where = f"node {number}, {type(node.op).__name__} {node.labels}"
        _expect(all(x in defined or x.is_known for x in node.reads), f"{where}, reads an undefined value")
        _expect(not any(y in defined or y.is_known for y in node.outputs), f"{where}, defines a value again")
        _verify_node(node, where)
        defined.update(node.outputs)
    _expect(all(y in defined or y.is_known for y in graph.outputs), "an output is undefined")


def _verify_node(node: Node, where: str) -> None:
    try:
        types = node.op.infer(Requirements(), *node.inputs)
    except Error as error:
        raise InvalidGraph(f"{where}: {error}") from error
    _expect(len(types) == len(node.outputs), f"{where}, has the wrong number of outputs")
    for (dtype, shape), output in zip(types, node.outputs, strict=True):
        # A pass may spell a size differently, so only sizes that are sure to differ are wrong.
        fits = len(shape) == output.rank and all(map(equal, shape, output.shape))
        _expect(
            fits and (node.op.converts or dtype == output.dtype), f"{where}, makes {dtype} {shape}: {output}"
        )
    accesses = node.op.access(*(x.shape for x in node.inputs))
    _expect(list(map(len, accesses)) == [x.rank for x in node.inputs], f"{where}, has the wrong access")
    counted = [(node.op.expr, len(node.inputs))] if isinstance(node.op, Map) else []
    counted += [(node.epilogue.expr, 1 + len(node.epilogue.operands))] if node.epilogue else []
    for expr, count in counted:
        inside = all(part.index < count for part in nodes(expr) if isinstance(part, Operand))
        _expect(inside, f"{where}, lacks an operand of its expression")


def _expect(holds: bool, complaint: str) -> None:
    if not holds:
        raise InvalidGraph(complaint)

"""Subgraphs that operators call, and the operators that do so once."""

from collections.abc import Sequence

from upfold.frontends.cut import Cut, cut_nodes
from upfold.frontends.tflite.operation import Operation, Operator, Subgraph
from upfold.frontends.tflite.scope import Scope
from upfold.frontends.unsigned import held_type
from upfold.ir.builder import Builder
from upfold.ir.expr.core import where
from upfold.ir.values import Value
from upfold.support.errors import Error, Unsupported


def cut_subgraph(
    subgraph: Subgraph,
    scope: Scope,
    ends: tuple[list[str], list[str]],
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> Cut[Operator]:
    """The operators to convert in `scope`, whose limits are checked here."""
    cut = cut_nodes(subgraph.operators, subgraph.constants, ends, inputs, outputs)
    connections = [name for operator in cut.nodes for name in operator.inputs + operator.outputs]
    scope.announce(len(subgraph.operators) + 1, [*cut.inputs, *cut.outputs, *connections])
    return cut


def enter(b: Builder, caller: Operation, subgraph: Subgraph, arguments: Sequence[Value]) -> Scope:
    """Converts `subgraph` in place. Its nodes keep the caller's label."""
    scope = Scope(b, subgraph.tensors, caller.scope)
    cut = cut_subgraph(subgraph, scope, (subgraph.inputs, subgraph.outputs))
    if [x.dtype for x in arguments] != [held_type(subgraph.tensors[name].dtype) for name in cut.inputs]:
        raise Error("its subgraph has other inputs than it is given")
    for name, x in zip(cut.inputs, arguments, strict=True):
        scope.give(name, x)
    for operator in cut.nodes:
        try:
            Operation(operator, subgraph, scope).convert()
        except Unsupported as reason:
            name = repr(operator.name)[1:-1]
            raise Unsupported(f"{name} with {reason}" if str(reason) else name) from None
    return scope


def call(b: Builder, caller: Operation, subgraph: Subgraph, arguments: Sequence[Value]) -> list[Value]:
    scope = enter(b, caller, subgraph, arguments)
    return [scope[name] for name in subgraph.outputs]


def callee(op: Operation, field: int) -> Subgraph:
    """The subgraph that an option names."""
    return op.subgraph.sibling(op.options.integer(field))


def composite(b: Builder, op: Operation) -> list[Value]:
    """Its name is only a hint. The subgraph says what it computes."""
    return call(b, op, callee(op, 1), [op.value(index) for index in range(op.input_count)])


def conditional(b: Builder, op: Operation) -> list[Value]:
    """Unless the condition is a constant, both branches run."""
    condition, arguments = as_condition(b, op.value(0)), [*map(op.value, range(1, op.input_count))]
    if condition.is_constant:
        return call(b, op, callee(op, 0 if condition.array else 1), arguments)
    first, second = (call(b, op, callee(op, field), arguments) for field in (0, 1))
    if [(x.dtype, x.shape) for x in first] != [(x.dtype, x.shape) for x in second]:
        raise Unsupported("branches whose results differ in shape or type")
    return [b.map(where, condition, x, y, dtype=x.dtype) for x, y in zip(first, second, strict=True)]


def as_condition(b: Builder, x: Value) -> Value:
    if x.dtype != "bool":
        raise Error(f"its condition must be bool, got {x.dtype}")
    return b.reshape(x, ())

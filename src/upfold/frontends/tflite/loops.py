"""WHILE. A loop that steps a recurrent cell through a sequence becomes one node. Any other is unrolled."""

from functools import reduce

from upfold.frontends.tflite.calls import as_condition, call, callee, enter
from upfold.frontends.tflite.cell import Cell
from upfold.frontends.tflite.operation import Operation, Subgraph
from upfold.frontends.tflite.scope import Scope
from upfold.frontends.tflite.trace import NotACell, Trace
from upfold.ir.builder import Builder
from upfold.ir.dims import Dim, Size, minimum
from upfold.ir.free_sizes import depends_on
from upfold.ir.values import Value, constant
from upfold.support.errors import Error, Unsupported

# Each step of an unrolled loop adds its nodes to the graph, and so to the time that loading takes.
_MOST_UNROLLED_STEPS = 256
# The input that is the counter, and how many steps more than the distance to the other one are taken.
_COMPARISONS = {"LESS": (0, 0), "LESS_EQUAL": (0, 1), "GREATER": (1, 0), "GREATER_EQUAL": (1, 1)}


def loop(b: Builder, op: Operation) -> list[Value]:
    test, body = callee(op, 0), callee(op, 1)
    state = [op.value(index) for index in range(op.input_count)]
    if len(test.outputs) != 1 or not len(body.inputs) == len(body.outputs) == len(state):
        raise Error(f"its condition must give one value, and its body take and give {len(state)}")
    try:
        return _as_recurrence(b, op, test, body, state)
    except (NotACell, Unsupported):
        pass  # an operator may refuse the free step alone; one that refuses numbers too is named below
    for _ in range(_MOST_UNROLLED_STEPS + 1):
        if not (goes_on := as_condition(b, *call(b, op, test, state))).is_constant:
            raise Unsupported("a count of steps that is not fixed, and a body that is no recurrent cell")
        if not goes_on.array:
            return state
        state = call(b, op, body, state)
    raise Unsupported(f"more than {_MOST_UNROLLED_STEPS} steps, and a body that is no recurrent cell")


def _as_recurrence(
    b: Builder, op: Operation, test: Subgraph, body: Subgraph, state: list[Value]
) -> list[Value]:
    """Converts the body once, apart from the graph, with the step's number as a free size."""
    apart = Builder()
    apart.budget = b.budget
    step = apart.parameter(f"step {op.scope.depth}")
    kept = [before == after for before, after in zip(body.inputs, body.outputs, strict=True)]
    counters = {i for i, x in enumerate(state) if x.is_known and x.is_integer and not x.rank and not kept[i]}

    def argument(index: int, x: Value) -> Value:
        if index in counters:
            return _counted(x, step)
        return x if kept[index] and x.is_known else apart.input("", x.dtype, x.shape)

    before = [argument(index, x) for index, x in enumerate(state)]
    count = _count_of_steps(test, enter(apart, op, test, before), test.outputs[0], step)
    after = call(apart, op, body, before)
    if any(not after[i].is_known or after[i].array.tolist() != before[i].array.item() + 1 for i in counters):
        raise NotACell
    updates = {before[i]: after[i] for i in range(len(state)) if not kept[i] and i not in counters}
    results = Cell(Trace(b, apart, step, count, dict(zip(before, state, strict=True))), updates).results()
    return [_counted(x, count) if i in counters else results.get(before[i], x) for i, x in enumerate(state)]


def _counted(start: Value, steps: Size) -> Value:
    return constant(start.array.item() + steps, start.dtype)


def _count_of_steps(test: Subgraph, scope: Scope, name: str, step: Dim) -> Size:
    """The condition must hold while counters are below their limits."""
    counts, pending = list[Size](), [name]
    for name in pending:
        if not scope.made(name):
            raise NotACell
        if (maker := test.makers[name]).name == "LOGICAL_AND":
            pending += [part for part in maker.inputs if part not in pending]
            continue
        sides = [scope[side] for side in maker.inputs]
        if maker.name not in _COMPARISONS or not all(
            x.is_known and x.is_integer and not x.rank for x in sides
        ):
            raise NotACell
        counter, more = _COMPARISONS[maker.name]
        counts.append(sides[1 - counter].array.item() - sides[counter].array.item() + step + more)
    if depends_on(count := reduce(minimum, counts), [step]) or (isinstance(count, int) and count < 1):
        raise NotACell
    return count

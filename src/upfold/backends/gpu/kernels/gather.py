"""Looks values up in a table."""

from upfold.backends.axes import X
from upfold.backends.gpu.codegen.values import Value, as_value, at_most, call, number, select
from upfold.backends.gpu.kernels.elements import each_element
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.ir.ops.gather import Gather


def gather(op: Gather, finish: Finish, positions: Tensor, table: Tensor) -> str:
    k = positions.k

    def entry(value: Value) -> Value:
        if value.type == "float":
            value = call("fmin", "float", call("fmax", "float", value, number(0)), number(2**30))
        index = k.let(value.to("index") + (128 if positions.dtype == "int8" else 0))
        index = as_value(at_most(select(index < 0, 0, index), table.extent[X] - 1))
        return table.read(moved([0] * 5, {X: index}))[0]

    def make(position: Position, count: int) -> list[Value]:
        return [entry(value) for value in positions.read(position, count)]

    each_element(finish, make)
    return "look up"

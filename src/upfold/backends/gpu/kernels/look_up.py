"""Looks bytes up in a table."""

from upfold.backends.axes import X
from upfold.backends.gpu.codegen.values import Value
from upfold.backends.gpu.kernels.elements import each_element
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved
from upfold.ir.ops.look_up import LookUp


def look_up(op: LookUp, finish: Finish, x: Tensor, table: Tensor) -> str:
    def make(position: Position, count: int) -> list[Value]:
        entries = [x.k.let(value.to("index") & 255) for value in x.read(position, count)]
        return [table.read(moved([0] * 5, {X: entry}))[0] for entry in entries]

    each_element(finish, make)
    return "look up"

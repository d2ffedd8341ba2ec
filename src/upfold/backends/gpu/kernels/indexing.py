"""Kernels that find or follow positions."""

from upfold.backends.axes import X
from upfold.backends.gpu.codegen.values import Value, as_value, at_most, call, number, select
from upfold.backends.gpu.kernels.elements import each_element
from upfold.backends.gpu.kernels.tensors import Finish, Position, Tensor, moved

_UNROLL = 8


def find_largest(axis: int, source: Tensor, finish: Finish) -> None:
    k, output = source.k, finish.output
    place = k.work_items([output.extent[a] for a in output.order])
    position = moved([0] * 5, dict(zip(output.order, place, strict=True)))
    best, found = k.variable(source.read(position)[0]), k.variable(0)
    with k.loop(1, source.extent[axis], unroll=_UNROLL) as index:
        (value,) = source.read(moved(position, {axis: index}))
        with k.when(best < value):
            k.set(best, value)
            k.set(found, index)
    finish.store(position, [found])


def look_up(positions: Tensor, table: Tensor, finish: Finish) -> None:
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

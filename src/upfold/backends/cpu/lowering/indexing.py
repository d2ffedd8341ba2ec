"""Stages that find or follow positions."""

from math import prod

from upfold.backends.axes import C, Order, tensor_axes
from upfold.backends.cpu.kernels.indexing import FindLargest, LookUp
from upfold.backends.cpu.stage import SAME_BOX, Call, Input, Stage, all_of, reach_along
from upfold.ir.values import Value
from upfold.support.types import Shape


def arg_max_stage(place: int, source: Value, shape: Shape, order: Order) -> Stage:
    axis, length = tensor_axes(len(shape))[place], shape[place]
    given = Input(source, reach_along(C, all_of(length)) if axis == C else None)
    kernel = FindLargest(order, axis)
    return Stage("arg max", (given,), lambda: [Call(kernel)], lambda box: prod(box) * (2 * length + 8), order)


def gather_stage(positions: Value, table: Value, order: Order) -> Stage:
    inputs = (Input(positions, SAME_BOX), Input(table))
    return Stage("look up", inputs, lambda: [Call(LookUp(order))], lambda box: 1.5 * prod(box), order)

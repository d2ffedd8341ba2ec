"""A table of bytes."""

from math import prod

from upfold.backends.axes import Order
from upfold.backends.cpu.kernels.look_up import LookUpBytes
from upfold.backends.cpu.stage import SAME_BOX, Call, Input, Stage
from upfold.backends.cpu.target import Target
from upfold.ir.values import Value


def look_up_stage(x: Value, table: Value, order: Order, target: Target) -> Stage:
    # A vector of bytes takes a shuffle and a choice for each part of the table, and a lone byte a cycle.
    per_byte = 256 / target.isa.byte_table / target.vector_bytes if target.isa.byte_table else 1.2
    return Stage(
        "look up",
        (Input(x, SAME_BOX), Input(table)),
        lambda: [Call(LookUpBytes(order))],
        lambda box: prod(box) * (per_byte + 15 / (box[order[-1]] * box[order[-2]])),
        order,
    )

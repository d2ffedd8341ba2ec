"""The stage of fused attention."""

from math import prod

from upfold.backends.axes import AXES, NCHW, Box, X, tensor_axes
from upfold.backends.cpu.kernels.arithmetic import Arithmetic
from upfold.backends.cpu.kernels.attention import Attend
from upfold.backends.cpu.kernels.dot import DotTile
from upfold.backends.cpu.kernels.formula import compile_formula
from upfold.backends.cpu.llvm.emitter import CACHE_LINE, FLOAT
from upfold.backends.cpu.stage import Call, Input, Stage, along
from upfold.backends.cpu.target import FMAS_PER_CYCLE, Target
from upfold.backends.guards import Specializer
from upfold.ir.expr import functions
from upfold.ir.expr.core import Operand
from upfold.ir.graph import Node
from upfold.ir.ops.attention import Attention
from upfold.support.integers import ceil_div

_SOFTMAX_CYCLES = 7  # for a vector of scores
_COPY_CYCLES = 8  # to fetch and round a vector of a key or a value


def attention_stage(op: Attention, node: Node, specializer: Specializer, target: Target) -> Stage:
    (_, keys, values, *operands), lanes = node.inputs, target.lanes
    depth, width = (specializer.assume(x.shape[-1]) for x in (keys, values))
    axis, length = tensor_axes(keys.rank)[op.axis], specializer.sizes[keys.shape[op.axis]]
    arithmetic = (
        Arithmetic.BFLOAT16
        if target.precision == "bfloat16" and target.isa.bfloat16_dots and depth and depth % 2 == 0
        else Arithmetic.FLOATS
    )
    # Usual widths of a head are multiples of its rows.
    tile = DotTile(target.isa.registers // 4, 3 * lanes, 1, target.isa, arithmetic)
    (score, power, quotient), numbers = zip(
        compile_formula(op.score, ("full",) * (1 + len(operands))),
        compile_formula(functions.exp_of_negative(Operand(0) - Operand(1)), ("full", "full")),
        compile_formula(op.quotient, ("full", "full")),
        strict=True,
    )
    kernel = Attend(tile, axis, min(ceil_div(depth * FLOAT, CACHE_LINE), 4), score, power, quotient)
    per_vector = (length + 4 * lanes) * (
        arithmetic.words(depth + width) / FMAS_PER_CYCLE + _SOFTMAX_CYCLES + score.operations
    )

    def cycles(box: Box) -> float:
        copies = kernel.rounds * ceil_div(box[axis], kernel.group) * length * target.vectors(depth + width)
        return (
            prod(box) / box[X] / box[axis] * (target.vectors(box[axis]) * per_vector + copies * _COPY_CYCLES)
        )

    return Stage(
        f"attention, tile {tile}",
        tuple(map(Input, node.inputs)),
        lambda: [Call(kernel)],
        cycles,
        NCHW,
        (op.scale, *(number for some in numbers for number in some)),
        workspace=lambda box, aligned: kernel.workspace(depth, width),
        unit=tuple({X: max(width, 1), axis: tile.columns}.get(other, 1) for other in AXES),
        multiple=along(X, max(width, 1)),  # it makes whole rows, also for a reader that wants less
    )

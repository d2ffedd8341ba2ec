"""A convolution's geometry along Z, Y and X, for kernels that take the padding at run time."""

from collections.abc import Sequence
from typing import NamedTuple

from upfold.algorithms.phases import Taps, split_phases
from upfold.backends.gpu.codegen.values import Term
from upfold.backends.gpu.kernels.tensors import Tensor
from upfold.ir.ops.convolution import Convolution
from upfold.ir.ops.window import Window


def three_windows(op: Convolution) -> tuple[Window, ...]:
    return (*[type(op.windows[0])(1)] * (3 - len(op.windows)), *op.windows)


def unpadded_phases(op: Convolution) -> tuple[tuple[Taps, ...], ...]:
    """The phases of each axis. Padding only shifts them, so they are the same at every size."""
    return tuple(split_phases(window, 0) for window in three_windows(op))


class Shifts(NamedTuple):
    """What to subtract from the phases' input and output indices, along Z, Y and X."""

    input: Sequence[Term]
    output: Sequence[Term]


def shifts(op: Convolution, source: Tensor) -> Shifts:
    name, windows = source.name, op.windows
    before = source.k.sizes(
        len(windows), lambda shapes: [w.pads(n)[0] for w, n in zip(windows, shapes[name][2:], strict=True)]
    )
    none: list[Term] = [0] * 3
    padded = [*none[len(windows) :], *before]
    return Shifts(none, padded) if op.transposed else Shifts(padded, none)

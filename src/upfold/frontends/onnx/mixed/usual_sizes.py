"""Guesses for free sizes. The parts are chosen before any input is seen."""

from collections.abc import Iterable, Mapping

from upfold.ir.dims import Dim, Formula, Size, Sizes
from upfold.ir.graph import Node
from upfold.ir.ops.conv import Conv, Filter

# By the number of spatial axes: the usual side of an input, and the least of the most reduced tensor.
_USUAL_SIDES = {1: (200, 50), 2: (256, 8), 3: (32, 4)}
_MOST_DOUBLINGS = 10  # audio encoders reduce by some hundreds


def usual_sizes(nodes: Iterable[Node], symbols: Mapping[Dim, Size | None]) -> Sizes:
    """A symbol is as large as the earlier size that `symbols` gives it, or else suits the first convolution
    that it reaches. Any other counts a batch.
    """
    by_atom = {atom: symbol for symbol in symbols for (atom,) in symbol.terms}
    seen: set[Formula] = set()
    usual: dict[Dim, int] = {}
    sides: set[Dim] = set()
    least: list[tuple[Size, int]] = []
    for node in nodes:
        if not isinstance(node.op, Conv):
            continue
        side, smallest = _USUAL_SIDES[len(node.op.windows)]
        shape = node.inputs[0].shape
        least += [(size, smallest) for size in node.output.shape[2:] if isinstance(size, Dim)]
        for axis, size in enumerate(shape):
            pending = _atoms(size)
            for atom in pending:
                if atom not in seen:
                    seen.add(atom)
                    pending += atom.inner
                    if symbol := by_atom.get(atom):
                        pending += _atoms(symbols[symbol])
                        usual[symbol] = (1, Filter(node.op, *node.inputs[1:]).in_channels, side)[min(axis, 2)]
                        sides.update([symbol] * (axis >= 2))
    for doublings in range(_MOST_DOUBLINGS):
        sizes = Sizes({})
        for symbol, like in symbols.items():
            own = usual.get(symbol, 1) << doublings * (symbol in sides)
            sizes.add(symbol, own if like is None else sizes[like])
        if all(sizes[size] >= smallest for size, smallest in least):
            break
    return sizes


def _atoms(size: Size | None) -> list[Formula]:
    return [atom for factors in size.terms for atom in factors] if isinstance(size, Dim) else []

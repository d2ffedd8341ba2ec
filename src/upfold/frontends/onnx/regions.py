"""Finds what can run in 8 bits between a DequantizeLinear and a QuantizeLinear.

Every node is added in float, as the file has it, and a note is kept of where its values come from. A
QuantizeLinear reads the notes and builds its result from 8-bit tensors if it can. The float nodes are then
dead, unless something else reads them.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from upfold.ir import quantized
from upfold.ir.draft import Draft
from upfold.ir.encoding import UNBOUNDED, Bounds, Encoding, Quantized
from upfold.ir.expr import functions
from upfold.ir.expr.core import Apply, Expr, Operand, Scalar
from upfold.ir.expr.evaluate import evaluate
from upfold.ir.graph import Node
from upfold.ir.ops.elementwise import Elementwise
from upfold.ir.ops.movement import Pad
from upfold.ir.ops.pooling import Pool, Reduce
from upfold.ir.ops.resize import Resize
from upfold.support.types import Array, DType, Op

_X = Operand(0)
_DEEPEST_SEARCH = 32  # nodes back from a QuantizeLinear; a longer chain stays in float
_EVERY_BYTE = np.arange(256)
_BINARY: dict[str, Callable[..., Quantized]] = {
    "add": quantized.add,
    "sub": partial(quantized.add, subtract=True),
    "mul": quantized.multiply,
}


class _Tabulated(NamedTuple):
    """A tensor that is `values[root]`."""

    root: Quantized
    values: Array


class Regions:
    """All 8-bit tensors here are uint8."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self.dequantized: dict[str, Quantized] = {}
        self._sums: dict[str, quantized.Sums] = {}
        self._tabulated: dict[str, _Tabulated] = {}
        self._producers: dict[str, Node] = {}
        self._built: dict[tuple[str, Encoding, Bounds], Quantized | None] = {}
        self._depth = 0

    def dequantize(self, x: Quantized, dtype: DType, name: str) -> None:
        quantized.dequantize(self._draft, x, dtype, name)
        self.dequantized[name] = x
        root, stored = self._tabulated.get(x.name, (x, _EVERY_BYTE))
        self._tabulated[name] = _Tabulated(root, evaluate(x.encoding.real(_X), [stored]))

    def dequantize_sums(self, sums: quantized.Sums, bias: Array | None, dtype: DType, name: str) -> None:
        quantized.dequantize_sums(self._draft, sums, bias, dtype, name)
        if bias is None:
            self._sums[name] = sums

    def append(self, op: Op, inputs: Sequence[str], dtype: DType, name: str) -> None:
        """Adds a node with a float output."""
        sources = self._sources(inputs)
        encodings = {x.encoding for x in sources}
        if len(encodings) == 1 and quantized.only_picks(op) and not (isinstance(op, Pad) and op.value):
            self.dequantize(quantized.move(self._draft, op, sources, encodings.pop()), dtype, name)
            return
        self._draft.append(op, inputs, dtype, name)
        self._producers[name] = self._draft.nodes[-1]
        if isinstance(op, Elementwise) and all(source in self._tabulated for source in inputs):
            roots, values = zip(*(self._tabulated[source] for source in inputs), strict=True)
            if len({root.name for root in roots}) == 1:
                self._tabulated[name] = _Tabulated(roots[0], evaluate(op.expr, values))

    def quantize(self, x: str, to: Encoding) -> Quantized:
        return self._in_8_bits(x, to, UNBOUNDED) or quantized.quantize(self._draft, x, to)

    def _in_8_bits(self, x: str, to: Encoding, bounds: Bounds) -> Quantized | None:
        if (x, to, bounds) not in self._built and self._depth < _DEEPEST_SEARCH:
            self._depth += 1
            try:
                self._built[x, to, bounds] = self._build(x, to, bounds)
            finally:
                self._depth -= 1
        return self._built.get((x, to, bounds))

    def _build(self, x: str, to: Encoding, bounds: Bounds) -> Quantized | None:
        draft = self._draft
        if x in self.dequantized:
            return quantized.requantize(draft, self.dequantized[x], to, bounds)
        if x in self._sums:
            return quantized.requantize_sums(draft, self._sums[x], to, bounds)
        if x in self._tabulated:
            return self._look_up(self._tabulated[x], to, bounds)
        if (node := self._producers.get(x)) is None:
            return None
        if quantized.only_picks(node.op):  # quantizing keeps the order of values, so it can come first
            parts = [part for name in node.inputs if (part := self._in_8_bits(name, to, UNBOUNDED))]
            return (
                quantized.move(draft, node.op, parts, to, bounds) if len(parts) == len(node.inputs) else None
            )
        match node.op, self._sources(node.inputs):
            case Elementwise(expr), _ if _is_clamp(expr):
                return self._in_8_bits(node.inputs[0], to, _narrowed(expr, bounds))
            case Elementwise(Apply(name, (Operand(0), Operand(1)))), [a, b] if name in _BINARY:
                return _BINARY[name](draft, a, b, to, bounds)
            case Pool() | Reduce() | Resize() as op, [source]:
                return quantized.blend(draft, op, source, to, bounds)
        return None

    def _sources(self, names: Sequence[str]) -> list[Quantized]:
        """The 8-bit tensors behind `names`, if there is one behind each."""
        sources = [self.dequantized[name] for name in names if name in self.dequantized]
        return sources if len(sources) == len(names) else []

    def _look_up(self, x: _Tabulated, to: Encoding, bounds: Bounds) -> Quantized:
        """A table, unless a clamp gives the same 256 results: that is cheaper, and can be part of a store."""
        table = evaluate(to.from_real(_X, bounds), [x.values]).astype(np.uint8)
        low, high = evaluate(to.real(_X), [[table.min(), table.max()]]).tolist()
        clamp = (low if table.min() > 0 else None, high if table.max() < 255 else None)
        if np.array_equal(table, evaluate(to.stored(x.root.encoding.rescaled(_X, to), clamp), [_EVERY_BYTE])):
            result = quantized.requantize(self._draft, x.root, to, clamp)
        else:
            result = quantized.look_up(self._draft, x.root, table, to)
        self._tabulated[result.name] = _Tabulated(x.root, table)
        return result


def _is_clamp(expr: Expr) -> bool:
    match expr:
        case Operand(0):
            return True
        case Apply("where_less", (left, right, Scalar() as bound, x)) if {left, right} == {bound, x}:
            return _is_clamp(x)
    return False


def _narrowed(clamp: Expr, bounds: Bounds) -> Bounds:
    """The bounds of `clamp` followed by `bounds`."""
    ends = evaluate(functions.clamp(clamp, *bounds), [[-math.inf, math.inf]])
    low, high = ends.tolist()
    return (None if low == -math.inf else low, None if high == math.inf else high)

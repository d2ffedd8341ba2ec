"""Sums of products in Einstein's notation, as transposes, sums and matrix products."""

import operator
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from upfold.ir.builder import Builder
from upfold.ir.composites.products import matmul
from upfold.ir.composites.statistics import reduce
from upfold.ir.dims import Size, product
from upfold.ir.ops.map import broadcast_shapes
from upfold.ir.values import Value
from upfold.support.errors import Error, Unsupported

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
# A letter, or for an axis of the ellipsis its place from the end.
_Label = str | int


class _Term(NamedTuple):
    value: Value
    labels: list[_Label]

    def sizes(self, labels: Sequence[_Label]) -> tuple[Size, ...]:
        """1 for those that it lacks."""
        return tuple([self.value.shape[self.labels.index(a)] if a in self.labels else 1 for a in labels])

    def arranged(self, b: Builder, labels: Sequence[_Label]) -> Value:
        """`labels` must hold all of its own."""
        moved = b.transpose(self.value, [self.labels.index(a) for a in labels if a in self.labels])
        return b.reshape(moved, self.sizes(labels))


def einsum(b: Builder, equation: str, operands: Sequence[Value]) -> Value:
    """NumPy's. The operands are multiplied from left to right."""
    inputs, output = _parse(equation, [x.rank for x in operands])
    result, *others = (_diagonal(b, _Term(x, labels)) for x, labels in zip(operands, inputs, strict=True))
    while others:
        other, *others = others
        wanted = {*output, *(label for term in others for label in term.labels)}
        left, right = (
            _summed(b, result, {*wanted, *other.labels}),
            _summed(b, other, {*wanted, *result.labels}),
        )
        # A constant is best on the right, where it is packed once.
        result = _product(b, *((right, left) if left.value.is_constant else (left, right)), wanted)
    return _summed(b, result, set(output)).arranged(b, output)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[_Label]], list[_Label]]:
    """The labels of each operand's axes, and of the result's."""
    misfit = Error(f"the equation {equation!r} does not fit operands with {list(ranks)} axes")

    def labels(text: str, rank: int | None, unnamed: int = 0) -> list[_Label]:
        if not (parts := _TERM.fullmatch(text)):
            raise misfit
        before, ellipsis, after = parts.groups()
        unnamed = unnamed if rank is None else rank - len(before + after)
        if unnamed < 0 or (unnamed and not ellipsis and rank is not None):
            raise misfit
        return [*before, *(range(-unnamed, 0) if ellipsis else ()), *after]

    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if len(texts := given.split(",")) != len(ranks):
        raise misfit
    inputs = list(map(labels, texts, ranks))
    counts = Counter(label for term in inputs for label in term)
    if not arrow:
        wanted = "..." + "".join(
            sorted(a for a, count in counts.items() if isinstance(a, str) and count == 1)
        )
    output = labels(wanted, None, sum(isinstance(label, int) for label in counts))
    if len(set(output) & set(counts)) < len(output):
        raise misfit
    return inputs, output


def _diagonal(b: Builder, term: _Term) -> _Term:
    """With each label once."""
    x, labels = term
    for label in (label for label, count in Counter(labels).items() if count > 1):
        tied = [axis for axis in range(x.rank) if labels[axis] == label]
        rest = [axis for axis in range(x.rank) if axis not in tied]
        for axis in tied:
            b.require.equal(
                x.shape[axis], x.shape[tied[0]], "shape {} has no diagonal {}", x.shape, tuple(tied)
            )
        if not isinstance(size := x.shape[tied[0]], int):
            raise Unsupported("a diagonal of a free size")
        flat = b.reshape(b.transpose(x, rest + tied), (*(x.shape[axis] for axis in rest), size ** len(tied)))
        x = b.slice(flat, len(rest), 0, size, sum(size**power for power in range(len(tied))))
        labels = [*(labels[axis] for axis in rest), label]
    return _Term(x, labels)


def _summed(b: Builder, term: _Term, kept: set[_Label]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    return _Term(reduce(b, "sum", term.value, axes, keep_axes=False), [a for a in term.labels if a in kept])


def _product(b: Builder, left: _Term, right: _Term, kept: set[_Label]) -> _Term:
    shared = [label for label in left.labels if label in right.labels]
    batch, depth = [a for a in shared if a in kept], [a for a in shared if a not in kept]
    rows, columns = ([a for a in term.labels if a not in shared] for term in (left, right))
    labels = batch + rows + columns
    if not depth:
        return _Term(b.map(operator.mul, left.arranged(b, labels), right.arranged(b, labels)), labels)
    terms = broadcast_shapes(b.require, [left.sizes(depth), right.sizes(depth)])
    x = b.broadcast(left.arranged(b, batch + rows + depth), left.sizes(batch + rows) + terms)
    y = b.broadcast(
        right.arranged(b, batch + depth + columns), right.sizes(batch) + terms + right.sizes(columns)
    )
    # A constant matrix takes any number of axes for its rows, and joining them might take a copy.
    height = left.sizes(rows) if y.is_constant and not batch else (product(left.sizes(rows)),)
    x = b.reshape(x, (*left.sizes(batch), *height, product(terms)))
    result = matmul(b, x, b.reshape(y, (*right.sizes(batch), product(terms), product(right.sizes(columns)))))
    return _Term(
        b.reshape(result, result.shape[: len(batch)] + left.sizes(rows) + right.sizes(columns)), labels
    )

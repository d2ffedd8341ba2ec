"""A line in the table of operators."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.regions import Regions
from upfold.ir.ops.base import Op
from upfold.ir.values import Value

# Outputs that it leaves out, or gives as None, are refused if anything reads them.
Converter = Callable[[Regions, Call], Value | Sequence[Value | None]]


class Operator(NamedTuple):
    convert: Converter
    # Any other attribute is refused: a later opset may add one that changes the result.
    attributes: tuple[str, ...] = ()
    most_inputs: int | None = 1  # in the newest opset


def primitive(op_of: Callable[[Call], Op]) -> Converter:
    return lambda b, node: b.add(op := op_of(node), node.value() if op.picks else node.real())

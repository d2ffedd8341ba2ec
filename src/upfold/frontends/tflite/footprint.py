"""A bound on the memory that a model's constants take, known before any of them is read."""

from math import prod

from upfold.frontends.cut import Cut
from upfold.frontends.tflite.builder import LARGEST_FOLDED
from upfold.frontends.tflite.file import SourceOperator, SourceTensor
from upfold.support.types import MAX_RANK

_VALUE_BYTES = 4  # narrower weights may be expanded to float32
_SCALE_BYTES = 64  # with its zero point, as Python numbers


def constant_bytes(tensors: dict[str, SourceTensor], cut: Cut[SourceOperator]) -> int:
    """Each use of a constant counts, because each makes a copy. Computed ones may lie about their shapes."""
    elements = {name: prod(tensors[name].shape) for name in cut.used if tensors[name].stored}
    uses = [*cut.inputs, *cut.outputs]
    for operator in cut.nodes:
        inputs = [name for name in operator.inputs if name]
        uses += inputs
        sources = inputs[:1] if operator.name == "RESHAPE" else inputs  # it may ignore its second
        if operator.name == "SHAPE":
            elements.update(dict.fromkeys(operator.outputs, MAX_RANK))
        elif sources and all(name in elements for name in sources):
            each = _most_folded([elements[name] for name in sources]) // len(operator.outputs)
            elements.update(dict.fromkeys(operator.outputs, each))
    made = [name for operator in cut.nodes for name in operator.outputs]
    scales = sum(tensors[name].scale_count for name in uses + made)
    return _VALUE_BYTES * sum(elements.get(name, 0) for name in uses) + _SCALE_BYTES * scales


def _most_folded(sizes: list[int]) -> int:
    """Only joining and broadcasting make more elements than an input has."""
    return max(*sizes, min(max(sum(sizes), prod(sizes[:2])), LARGEST_FOLDED))

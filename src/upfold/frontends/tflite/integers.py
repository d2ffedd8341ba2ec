"""int32 and int64 values go through float32. This finds those that a run must check for having fitted."""

import numpy as np

from upfold.support.errors import Unsupported
from upfold.frontends.tflite.builder import Builder
from upfold.frontends.tflite.file import SourceOperator
from upfold.frontends.tflite.value import Value
from upfold.runtime.signature import EXACT_INTEGERS

# Their second input holds sizes, axes or positions, which are either constants or moved into range.
_ONE_OPERAND = ("ARG_MAX", "EXPAND_DIMS", "GATHER", "GATHER_ND", "RESHAPE", "SLICE", "STRIDED_SLICE")


def tensors_to_watch(builder: Builder, operator: SourceOperator) -> list[str]:
    """For an operator that was just converted. Its constants are checked here."""
    if operator.name == "SHAPE" or (operator.name == "CAST" and builder.output_type(operator).dtype == "f4"):
        return []
    if operator.name in ("CONCATENATION", "PACK") and builder.value(operator.outputs[0]).array is not None:
        return []  # joined exactly, as the open ends of slices are
    count = 1 if operator.name in _ONE_OPERAND else len(operator.inputs)
    operands = [operator.inputs[index] for index in range(count) if operator.has_input(index)]
    # Beside other types, integers are settings or a bias.
    data = operands[1] if operator.name == "SPLIT" else operands[0]
    if not _is_wide(builder.value(data)):
        return []
    watched = []
    for name in (*operands, *operator.outputs):
        if _is_wide(x := builder.value(name)):
            if x.array is None:
                watched.append(name)
            elif ((x.array <= -EXACT_INTEGERS) | (x.array >= EXACT_INTEGERS)).any():
                raise Unsupported("an integer constant at or past 2^24")
    return watched


def _is_wide(x: Value) -> bool:
    return x.dtype in (np.int32, np.int64)

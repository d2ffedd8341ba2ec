"""The fused LSTM that older converters write."""

import numpy as np

from upfold.frontends.tflite.operation import Operation
from upfold.frontends.tflite.windows import picture
from upfold.ir.builder import Builder
from upfold.ir.composites import recurrent
from upfold.ir.composites.shaping import squeeze
from upfold.ir.expr import functions
from upfold.ir.values import Value
from upfold.support.errors import Error, Unsupported
from upfold.support.types import Array

# Where each group of inputs starts. Gates come in the order input, forget, candidate, output.
_INPUT_WEIGHTS, _STATE_WEIGHTS, _PEEPHOLES, _BIASES, _PROJECTION, _STATES, _NORMS = 1, 5, 9, 12, 16, 18, 20
_ACTIVATIONS: dict[int, recurrent.Function] = {
    0: lambda x: x,
    1: functions.relu,
    2: lambda x: functions.clamp(x, -1.0, 1.0),
    3: lambda x: functions.clamp(x, 0.0, 6.0),
    4: functions.tanh,
}


def sequence_lstm(b: Builder, op: Operation) -> Value:
    """Its states are variables, which start at zero in every call. Quantized ones run in floats."""
    code, limit, time_major = op.options.integer(0, "b"), op.options.number(1), op.options.integer(3, "B")
    if any(map(op.has, (_PROJECTION, _PROJECTION + 1, *range(_NORMS, _NORMS + 4)))) or op.options.integer(
        5, "B"
    ):
        raise Unsupported("a projection, layer norms or diagonal weights")
    if code not in _ACTIVATIONS or not limit >= 0:
        raise Error(f"it cannot have activation {code} and cell clip {limit}")
    if not (op.tensor(_STATES).variable and op.tensor(_STATES + 1).variable):
        raise Error("its states must be variables")
    coupled = not op.has(_INPUT_WEIGHTS)  # the input gate is then one less the forget gate

    def gates(first: int, count: int = 4) -> Array:
        given = [op.weights(index) for index in range(first + coupled, first + count)]
        if len({array.shape for array in given}) > 1 or not given[0].ndim:
            raise Error(f"its gates' weights must have one shape, got {[array.shape for array in given]}")
        return np.concatenate([-given[0]] * coupled + given)[None]

    layer = recurrent.Layer(gates(_INPUT_WEIGHTS), gates(_STATE_WEIGHTS), gates(_BIASES))
    order = (0, 1, 2) if time_major else (1, 0, 2)
    y, _, _ = recurrent.lstm(
        b,
        b.transpose(picture(op.real(0), rank=3), order),
        layer,
        activations=(functions.sigmoid, _ACTIVATIONS[code], _ACTIVATIONS[code]),
        peepholes=gates(_PEEPHOLES, 3).reshape(1, 3, -1) if op.has(_PEEPHOLES + 2) else None,
        limit_cell=lambda c: functions.clamp(c, -limit, limit) if limit else c,
    )
    return b.transpose(squeeze(b, y, [2]), order)

"""Converters for LSTM, GRU and RNN."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from upfold.frontends.onnx.call import Call
from upfold.frontends.onnx.regions import Regions
from upfold.frontends.onnx.table import Operator
from upfold.frontends.refusals import Malformed
from upfold.ir.composites import recurrent
from upfold.ir.composites.indexing import checked
from upfold.ir.composites.positions import iota
from upfold.ir.composites.recurrent import Layer
from upfold.ir.expr import functions
from upfold.ir.expr.core import Expr, where_less
from upfold.ir.values import Value
from upfold.support.errors import Unsupported
from upfold.support.recipes import derive
from upfold.support.types import Array

_X, _W, _R, _B, _LENGTHS, _H, _C, _PEEPHOLES = range(8)
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_USUAL_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# Each function, and the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "elu": (functions.elu, (1.0,)),
    "hardsigmoid": (functions.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (functions.leaky_relu, (0.01,)),
    "relu": (functions.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: functions.tanh(x * beta) * alpha, (1.0, 1.0)),
    "sigmoid": (functions.sigmoid, ()),
    "softplus": (functions.softplus, ()),
    "softsign": (functions.softsign, ()),
    "tanh": (functions.tanh, ()),
    "thresholdedrelu": (functions.thresholded_relu, (1.0,)),
}

# A function's name, with its alpha and beta.
_Activation = tuple[str, tuple[float, ...]]


def convert(b: Regions, node: Call) -> list[Value]:
    backwards = _directions(node)
    activations, batch_first = _activations(node, len(backwards)), node.flag("layout")
    x = _three_axes(b, node.real(_X), batch_first)
    states = [_three_axes(b, node.real(i), batch_first) if node.has_input(i) else None for i in (_H, _C)]
    layer = _layer(node, backwards)
    mask = _mask(b, node, x) if node.has_input(_LENGTHS) else None
    # Directions share a cell unless their activations differ.
    groups = [slice(None)] if activations[0] == activations[-1] else [slice(0, 1), slice(1, 2)]
    parts = []
    for group in groups:
        own = [
            state and (state if len(groups) == 1 else b.slice(state, 0, group.start, 1)) for state in states
        ]
        parts.append(_run(b, node, group, activations[group][0], x, layer.of_directions(group), own, mask))
    y, *finals = (b.concat(values, 0 if i else 2) for i, values in enumerate(zip(*parts, strict=True)))
    if mask:  # as in ONNX Runtime, a sequence of no steps ends with zeros
        started = b.reshape(node.value(_LENGTHS), (1, x.shape[1], 1))
        finals = [b.map(lambda state, on: where_less(0, on, state, 0.0), state, started) for state in finals]
    if batch_first:
        return [b.transpose(y, (1, 0, 2, 3)), *(b.transpose(state, (1, 0, 2)) for state in finals)]
    return [b.transpose(y, (0, 2, 1, 3)), *finals]


def _run(
    b: Regions,
    node: Call,
    group: slice,
    activations: Sequence[_Activation],
    x: Value,
    layer: Layer,
    states: Sequence[Value | None],
    mask: Value | None,
) -> list[Value]:
    limit = node.number("clip", 0) if "clip" in node.attributes else None
    if limit is not None and not limit > 0:
        raise Malformed(f"clip must be above 0, got {limit}")
    # It limits the gates' sums, but not the cell on its way out.
    chosen = [partial(_activate, *each, limit if i < 2 else None) for i, each in enumerate(activations)]
    h, c = states
    if node.op_type == "RNN":
        return recurrent.rnn(b, x, layer, h, mask, chosen[0])
    if node.op_type == "GRU":
        return recurrent.gru(b, x, layer, h, mask, chosen, bool(node.integer("linear_before_reset", 0)))
    peepholes = None
    if node.has_input(_PEEPHOLES):
        peepholes = derive(np.take, _by_direction(node, _PEEPHOLES, "peepholes", 3)[group], [0, 2, 1], 1)
    layer = layer.with_gates([0, 2, 3, 1])
    return recurrent.lstm(b, x, layer, h, c, mask, chosen, peepholes, node.flag("input_forget"))


def _three_axes(b: Regions, x: Value, batch_first: bool) -> Value:
    """With the batch in the middle."""
    if x.rank != 3:
        raise Malformed(f"its input and states must have 3 axes, got shape {x.shape}")
    return b.transpose(x, (1, 0, 2)) if batch_first else x


def _layer(node: Call, backwards: tuple[bool, ...]) -> Layer:
    weights = node.floats(_W, "weights", bulk=True), node.floats(_R, "weights", bulk=True)
    Layer(*weights, backwards=backwards).check(gates := {"RNN": 1, "GRU": 3, "LSTM": 4}[node.op_type])
    if (units := node.integer("hidden_size", weights[1].shape[2])) != weights[1].shape[2]:
        raise Malformed(f"hidden_size={units} does not fit weights of shape {weights[1].shape}")
    if not node.has_input(_B):
        return Layer(*weights, backwards=backwards)
    biases = _by_direction(node, _B, "biases", 2 * gates).reshape(len(backwards), 2, -1)
    return Layer(*weights, biases[:, 0], biases[:, 1], backwards)


def _by_direction(node: Call, index: int, role: str, count: int) -> Array:
    """As (directions, count, units)."""
    values, (directions, _, units) = node.floats(index, role, bulk=True), node.value(_R).array.shape
    if values.shape != (directions, count * units):
        raise Malformed(f"its {role} must have shape {(directions, count * units)}, got {values.shape}")
    return values.reshape(directions, count, units)


def _mask(b: Regions, node: Call, x: Value) -> Value | None:
    lengths, (time, batch, _) = node.value(_LENGTHS), x.shape
    if not lengths.is_integer:
        raise Malformed(f"sequence_lens must be integers, got {lengths.dtype}")
    b.require.same_shape(
        lengths.shape, (batch,), "sequence_lens must have shape ({},), got {}", batch, lengths.shape
    )
    if lengths.is_known and all(length == time for length in lengths.array.flat):
        return None
    return b.map(operator.lt, iota(b, time, 0, 2), checked(b, lengths, time + 1, False), dtype="float32")


def _activations(node: Call, directions: int) -> list[list[_Activation]]:
    """Those of each direction."""
    usual = _USUAL_ACTIVATIONS[node.op_type]
    names = usual * directions
    if "activations" in node.attributes:
        names = [name.decode(errors="replace") for name in node.attributes["activations"].strings]
    # An RNN's default lists two, whatever its direction.
    if len(names) not in (len(usual) * directions, 2 if node.op_type == "RNN" else None):
        raise Malformed(f"it needs {len(usual) * directions} activations, got {names}")
    given = list(map(iter, _parameters(node)))
    return [
        [_activation(name, given) for name in names[d * len(usual) :][: len(usual)]]
        for d in range(directions)
    ]


def leaves_defaults(node: Call) -> bool:
    """Whether an activation's alpha or beta is left out."""
    counts = [
        len(parameters) for each in _activations(node, len(_directions(node))) for _, parameters in each
    ]
    return any(len(given) < sum(n > place for n in counts) for place, given in enumerate(_parameters(node)))


def _directions(node: Call) -> tuple[bool, ...]:
    return _BACKWARDS[node.choice("direction", "forward", _BACKWARDS)]


def _parameters(node: Call) -> list[list[float]]:
    names = ("activation_alpha", "activation_beta")
    return [node.numbers(name) if name in node.attributes else [] for name in names]


def _activation(name: str, given: Sequence[Iterator[float]]) -> _Activation:
    if name.lower() not in _ACTIVATIONS:
        raise Unsupported(f"activation {name!r}")
    defaults = _ACTIVATIONS[name.lower()][1]
    return name.lower(), tuple(
        next(values, default) for values, default in zip(given, defaults, strict=False)
    )


def _activate(name: str, parameters: tuple[float, ...], limit: float | None, x: Expr) -> Expr:
    return _ACTIVATIONS[name][0](x if limit is None else functions.clamp(x, -limit, limit), *parameters)


_SHARED = ("activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size", "layout")

OPERATORS = {
    "GRU": Operator(convert, (*_SHARED, "linear_before_reset"), 6),
    "LSTM": Operator(convert, (*_SHARED, "input_forget"), 8),
    "RNN": Operator(convert, _SHARED, 6),
}

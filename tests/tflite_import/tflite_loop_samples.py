"""Small valid models with subgraphs or recurrent layers."""

from functools import partial

import numpy as np
from tflite_sketch import schema

FEATURES = 3


def loop(s, steps, carried, step):
    """`step(body, counter, *carried)` gives the next values. The model's outputs are the last ones."""

    def subgraph():
        inner, number = s.subgraph()
        tensors = [inner.tensor(s[x].shape) for x in state]
        for tensor, x in zip(tensors, state, strict=True):
            inner[tensor].type = s[x].type
        inner.graph.inputs = [tensor.index for tensor in tensors]
        return inner, number, tensors

    state = [s.constant(0), *carried]
    test, test_number, (counter, *_) = subgraph()
    test.apply("LESS", [counter, steps], test.tensor((), "bool"))
    body, body_number, (counter, *values) = subgraph()
    following = body.apply("ADD", [counter, 1], body.tensor((), "int32"), ("Add", {}))
    body.graph.outputs = [x.index for x in (following, *step(body, counter, *values))]
    results = [s.tensor((), "int32"), *(s.tensor(s[x].shape) for x in carried)]
    options = ("While", {"condSubgraphIndex": test_number, "bodySubgraphIndex": body_number})
    s.apply("WHILE", state, results, options)
    s.graph.outputs = s.graph.outputs[1:]


def dense(s, x, outputs):
    batch, inputs = s[x].shape
    return s.apply(
        "FULLY_CONNECTED", [x, *s.weights(x, (outputs, inputs))], (batch, outputs), ("FullyConnected", {})
    )


def elementwise(s, name, *inputs):
    return s.apply(name, list(inputs), tuple(s[inputs[0]].shape))


def columns(s, x, start, count):
    return s.apply("SLICE", [x, [0, start], [-1, count]], (s[x].shape[0], count))


def gru(s, x, h):
    """As PyTorch orders the gates and the arithmetic, which is not as Keras does."""
    on, units = partial(elementwise, s), s[h].shape[1]
    (xr, xz, xn), (hr, hz, hn) = (
        [columns(s, sums, gate * units, units) for gate in range(3)]
        for sums in (dense(s, x, 3 * units), dense(s, h, 3 * units))
    )
    new = on("TANH", on("ADD", on("MUL", hn, on("LOGISTIC", on("ADD", hr, xr))), xn))
    return [on("ADD", on("MUL", on("SUB", h, new), on("LOGISTIC", on("ADD", hz, xz))), new)]


def lstm(s, x, c, h):
    """With a product for each gate, and the cell ahead of the hidden state."""
    on, units = partial(elementwise, s), s[h].shape[1]
    o, g, f, i = (on("ADD", dense(s, h, units), dense(s, x, units)) for _ in range(4))
    c = on("ADD", on("MUL", on("TANH", g), on("LOGISTIC", i)), on("MUL", c, on("LOGISTIC", f)))
    return [c, on("MUL", on("TANH", c), on("LOGISTIC", o))]


def two_layers(s, x, upper, lower):
    """Each state is multiplied, one of them both before and after its update."""
    on, units = partial(elementwise, s), s[lower].shape[1]
    lower = on("TANH", on("ADD", dense(s, x, units), dense(s, lower, units)))
    return [on("TANH", on("ADD", dense(s, lower, units), dense(s, upper, units))), lower]


def swapping(s, x, first, second):
    return [
        second,
        elementwise(
            s,
            "TANH",
            elementwise(s, "ADD", dense(s, x, s[first].shape[1]), dense(s, first, s[first].shape[1])),
        ),
    ]


def normalized(s, x, h):
    """No cell, because the softmax mixes the units."""
    sums = elementwise(s, "ADD", dense(s, x, s[h].shape[1]), dense(s, h, s[h].shape[1]))
    return [s.apply("SOFTMAX", [sums], tuple(s[h].shape), ("Softmax", {"beta": 1.0}))]


def recurrent(cell, states, s, steps=4, batch=2, units=5, backwards=False):
    """The last state of each step is kept too."""

    def step(body, counter, x, kept, *state):
        time = body.apply("SUB", [steps - 1, counter], body.tensor((), "int32")) if backwards else counter
        state = cell(body, body.apply("GATHER", [x, time], (batch, FEATURES), ("Gather", {})), *state)
        place = body.apply("PACK", [counter, 0, 0], body.tensor([3], "int32"), ("Pack", {"valuesCount": 3}))
        row = body.apply("EXPAND_DIMS", [state[-1], 0], (1, batch, units))
        return [x, body.apply("DYNAMIC_UPDATE_SLICE", [kept, row, place], (steps, batch, units)), *state]

    carried = [s.input(steps, batch, FEATURES), s.constant(np.zeros((steps, batch, units), np.float32))]
    loop(s, steps, carried + [s.input(batch, units) for _ in range(states)], step)


def fused_lstm(s, coupled=False, peepholes=False, **options):
    def gates(shape, count=4):
        return [None] * coupled + [s.constant(s.values(shape) / 2) for _ in range(count - coupled)]

    x, states = s.input(4, 4, FEATURES), [s.tensor((4, 5)), s.tensor((4, 5))]
    for state in states:
        s[state].isVariable = True
    weights = [*gates((5, FEATURES)), *gates((5, 5)), *(gates(5, 3) if peepholes else [None] * 3), *gates(5)]
    options = {"fusedActivationFunction": schema.ActivationFunctionType.TANH, **options}
    inputs = [x, *weights, None, None, *states, *[None] * 4]
    s.apply("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, (4, 4, 5), ("UnidirectionalSequenceLSTM", options))


def _function(s, name):
    inner, number = s.subgraph()
    inner.apply(name, [inner.input(2, 3)], (2, 3))
    return number


def branches(condition, s):
    """`condition` is a constant, or None for an input."""
    x = s.input(2, 3)
    condition = s.input(values=np.array([False])) if condition is None else np.array([condition])
    options = {"thenSubgraphIndex": _function(s, "TANH"), "elseSubgraphIndex": _function(s, "ABS")}
    s.apply("IF", [condition, x], (2, 3), ("If", options))


def composite(s):
    options = {"name": "odml.anything", "decompositionSubgraphIndex": _function(s, "EXP")}
    options["compositeAttributes"] = [0, 0, 1, 0, 36, 1]  # an empty FlexBuffer map
    s.apply("STABLEHLO_COMPOSITE", [s.input(2, 3)], (2, 3), ("StableHLOComposite", options))


def _combiner(s, name):
    """With no operator's name, the second value replaces the first."""
    inner, number = s.subgraph()
    inputs = [inner.input(), inner.input()]
    inner.graph.outputs = [(inner.apply(name, inputs, ()) if name else inputs[1]).index]
    return number


def reduce_window(name, start, s):
    options = {
        "windowDimensions": [1, 3, 1, 2],
        "windowStrides": [1, 2, 1, 1],
        "windowDilations": [1, 1, 1, 2],
    }
    options |= {"padding": [0, 0, 1, 2, 0, 0, 0, 1], "bodySubgraphIndex": _combiner(s, name)}
    inputs = [s.input(2, 5, 3, 4), np.array(start, np.float32)]
    s.apply("STABLEHLO_REDUCE_WINDOW", inputs, (2, 3, 3, 3), ("StablehloReduceWindow", options))


def scatter(s):
    options = {"updateWindowDims": [0, 2], "insertedWindowDims": [1], "scatterDimsToOperandDims": [1]}
    options |= {"indexVectorDim": 1, "updateComputationSubgraphIndex": _combiner(s, None)}
    inputs = [s.input(2, 5, 4), [[3], [0], [4]], s.input(2, 3, 4)]
    s.apply("STABLEHLO_SCATTER", inputs, (2, 5, 4), ("StablehloScatter", options))


RECIPES = [
    partial(reduce_window, "ADD", 0),
    partial(reduce_window, "MAXIMUM", -np.inf),
    scatter,
    partial(recurrent, gru, 1),
    partial(recurrent, lstm, 2, backwards=True),
    partial(recurrent, two_layers, 2),
    partial(recurrent, normalized, 1),
    fused_lstm,
    partial(fused_lstm, coupled=True, peepholes=True, cellClip=0.7, timeMajor=True),
    *(partial(branches, condition) for condition in (True, None)),
    composite,
]

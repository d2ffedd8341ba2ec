"""WHILE: which loops become one node, which are unrolled, and which are refused."""

import numpy as np
import pytest
import tflite_loop_samples as loops
from tflite_samples import sample_of
from tflite_sketch import Sketch

import upfold
from upfold.frontends.tflite import import_tflite


def is_one_node(s):
    return any(type(node.op).__name__ == "Recurrence" for node in import_tflite(s.bytes()).graph.nodes)


@pytest.mark.also_on_opencl(every=5)
@pytest.mark.parametrize(
    "sizes", [{"batch": 1}, {"units": 1}, {"steps": 1}, {"steps": 300, "backwards": True}], ids=str
)
@pytest.mark.parametrize(
    ("cell", "states"), [(loops.gru, 1), (loops.lstm, 2), (loops.two_layers, 2), (loops.swapping, 2)]
)
def test_a_cell_is_told_by_what_it_computes(cell, states, sizes):
    loops.recurrent(cell, states, s := Sketch(), **sizes)
    assert is_one_node(s)
    s.check()


def test_another_short_loop_is_unrolled():
    loops.recurrent(loops.normalized, 1, s := Sketch())
    assert not is_one_node(s)
    s.check()


def test_a_loop_of_no_steps_changes_nothing():
    s = Sketch()
    loops.loop(s, 0, [s.input(2, 3)], lambda body, counter, x: [loops.dense(body, x, 3)])
    s.check()


def test_a_cell_needs_no_sequence():
    s = Sketch()
    loops.loop(
        s, 300, [s.input(2, 3)], lambda body, _, x: [loops.elementwise(body, "TANH", loops.dense(body, x, 3))]
    )
    s.check()


def test_another_long_loop_is_refused():
    loops.recurrent(loops.normalized, 1, s := Sketch(), steps=300)
    with pytest.raises(upfold.Error, match="WHILE with more than 256 steps"):
        upfold.load(s.bytes())


def test_a_loop_that_ends_by_its_data_is_refused():
    s = Sketch()
    loops.loop(s, 3, [s.input(2)], lambda body, counter, x: [loops.elementwise(body, "TANH", x)])
    s.graph.inputs.append(start := s.graph.operators[0].inputs[0])
    s.graph.tensors[start].buffer = 0
    with pytest.raises(upfold.Error, match="WHILE with a count of steps that is not fixed"):
        upfold.load(s.bytes())


def test_what_a_body_lacks_is_named():
    s = Sketch()
    loops.loop(s, 3, [s.input(2)], lambda body, counter, x: [loops.elementwise(body, "MATRIX_DIAG", x)])
    with pytest.raises(upfold.Error, match=r"WHILE with MATRIX_DIAG$"):
        upfold.load(s.bytes())


def test_a_subgraph_that_calls_itself_is_refused():
    s = sample_of("STABLEHLO_COMPOSITE")
    s.graph.operators[0].builtinOptions2.decompositionSubgraphIndex = 0
    with pytest.raises(upfold.Error, match="levels of subgraphs"):
        upfold.load(s.bytes())


def test_a_fused_lstm_starts_afresh_in_every_call():
    s = sample_of("UNIDIRECTIONAL_SEQUENCE_LSTM")
    model = upfold.load(s.bytes())
    np.testing.assert_array_equal(model(*s.inputs), model(*s.inputs))

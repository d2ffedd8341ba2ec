"""Recurrences, filters and reflected padding: their code, their boxes and their interruption."""

import numpy as np
import pytest
from generated import kernels_of_graph
from graphs import built, conv, normal, program
from instruction_sets import LINUX
from object_files import undefined_symbols
from processes import run_python

import upfold
from upfold.algorithms.resize_filters import ResizeFilter
from upfold.backends.cpu import boxes
from upfold.backends.cpu.codegen.jit import compile_object
from upfold.backends.cpu.isa import ALL_SETS
from upfold.ir.composites.recurrent import Layer, gru
from upfold.ir.expr import functions
from upfold.ir.interpreter import interpret
from upfold.ir.ops.pad import Pad
from upfold.ir.ops.resize import Resize, ResizeAxis

CUBIC = Resize("linear", (None, None, ResizeAxis(0.3), ResizeAxis(1.7)), filter=ResizeFilter(-0.5, True))


@pytest.mark.parametrize("isa", ALL_SETS, ids=lambda isa: f"{isa.architecture} {isa.name}")
def test_they_call_no_library(isa):
    layer = Layer(normal(2, 21, 3), normal(2, 21, 7), backwards=(False, True))
    graph = built(
        lambda b, x, y: [gru(b, x, layer, linear_before_reset=False)[0], b.add(CUBIC, y)],
        (4, 2, 3),
        (1, 2, 9, 9),
        dtype="float16",
    )
    kernels = kernels_of_graph(graph, isa)
    own = [typed for typed in kernels if type(typed.kernel).__name__ in ("TimeSteps", "ApplyBands")]
    assert len(own) == 3
    assert not any(undefined_symbols(compile_object(isa, typed, LINUX)) for typed in own)


@pytest.mark.parametrize("after_conv", [False, True], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize(
    "op",
    [
        CUBIC,
        Pad(((0, 0), (0, 0), (3, 0), (0, 5)), "reflect"),
        Pad(((0, 0), (0, 0), (45, 50), (2, 2)), "reflect"),
        Pad(((0, 0), (0, 0), (0, 30), (40, 1)), "edge"),
    ],
)
def test_small_boxes_read_what_they_need_of_a_nested_stage(monkeypatch, op, after_conv):
    monkeypatch.setattr(boxes, "_MOST_TASK_CYCLES", 0)
    monkeypatch.setattr(boxes, "_STAGE_CYCLES", 0)
    monkeypatch.setattr(boxes, "_HANDOVER_CYCLES", 0)
    upfold.set_num_threads(7)
    x = normal(1, 16, 41, 100)
    graph = built(lambda b, x: b.add(op, conv(b, x, 16) if after_conv else b.map(functions.relu, x)), x.shape)
    np.testing.assert_allclose(program(graph).run((x,))[0], interpret(graph, [x])[0], atol=1e-5)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_long_sequence_is_cut_short(threads):
    """The whole of it takes more than the limit, which like the timer counts the processor's time."""
    script = """
import signal, sys, numpy as np, upfold
from graphs import built, program
from upfold.ir.composites.recurrent import Layer, rnn
upfold.set_num_threads(int(sys.argv[1]))
layer = Layer(np.ones((1, 4096, 1), "f"), np.zeros((1, 4096, 4096), "f"))
run = program(built(lambda b, x: rnn(b, x, layer)[1], [None, 1, 1])).run
class Late(Exception): pass
def interrupt(*_): raise Late
signal.signal(signal.SIGPROF, interrupt)
run((np.ones((3, 1, 1), "f"),))
try:
    signal.setitimer(signal.ITIMER_PROF, 2)
    run((np.ones((15_000, 1, 1), "f"),))
    sys.exit("it ran to the end")
except Late:
    assert np.allclose(run((np.ones((3, 1, 1), "f"),))[0], np.tanh(1))
"""
    run_python(script, threads, cpu_seconds=9)

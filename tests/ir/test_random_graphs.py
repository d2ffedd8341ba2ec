"""Random graphs of the primitives give what the interpreter does, at each of several sizes in turn."""

import os
from contextlib import nullcontext

import numpy as np
import pytest
from forcing import forcing_boxes
from graphs import program
from instruction_sets import INSTRUCTION_SETS, using
from random_graphs import RandomGraph, assert_close
from watched_plan import WatchedPlan

import upfold
from upfold.ir.interpreter import interpret
from upfold.ir.ops.recurrence import Recurrence

SEEDS = range(*map(int, os.environ.get("UPFOLD_FUZZ_GRAPHS", "0:48").split(":")))
# Most of the time goes into compiling kernels, which graphs on one instruction set share.
SETS = [*INSTRUCTION_SETS[:1] * 4, *(name for name in INSTRUCTION_SETS if name in ("avx2", "portable"))]


@pytest.mark.also_on_opencl(every=12)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, monkeypatch):
    monkeypatch.setattr("upfold.backends.cpu.program.Plan", WatchedPlan)
    drawn = RandomGraph(seed)
    takes_any_boxes = not any(isinstance(node.op, Recurrence) for node in drawn.graph.nodes)
    with using(SETS[seed % len(SETS)]), forcing_boxes(seed) if takes_any_boxes else nullcontext():
        compiled = program(drawn.graph)
        for arrays in drawn.calls(5):
            upfold.set_num_threads(3)
            assert_close(drawn.graph, results := compiled.run(arrays), interpret(drawn.graph, arrays))
            upfold.set_num_threads(1)
            for again, first in zip(compiled.run(arrays), results, strict=True):
                np.testing.assert_array_equal(again, first)

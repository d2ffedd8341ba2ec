"""Ctrl-C ends a long run early, and leaves everything usable."""

from itertools import pairwise

import numpy as np
import pytest
from problems import Problem
from processes import run_python
from small_networks import encoder_decoder, page

import upfold
from upfold.backends.cpu import boxes, slices
from upfold.backends.cpu.slices import Work, in_slices

# The timer counts the processor's time, so a busy machine changes nothing.
ON_TIMER = """
import signal, sys, numpy as np, upfold
signal.signal(signal.SIGPROF, signal.default_int_handler)
def interrupted(seconds, call):
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        call()
        signal.setitimer(signal.ITIMER_PROF, 0)
    except KeyboardInterrupt:
        return True
    return False
"""


@pytest.mark.parametrize("threads", [1, 3])
def test_one_long_step_is_cut_short(threads):
    """The whole of it takes minutes."""
    program = """
upfold.set_num_threads(int(sys.argv[1]))
layer = upfold.Conv(np.ones((64, 64, 4000), "f"), method="direct", layout="channels_last")
x, out = np.zeros((1, 1_000_000, 64), "f"), np.zeros((1, 996_001, 64), "f")
x[0, ::2000, 0] = 1
seconds = 0.2
while not out[0, 0, 0]:
    assert interrupted(seconds := 2 * seconds, lambda: layer(x, out))
assert not out[0, -1, 0]
assert (layer(x[:, :4100]) == 2).all()
"""
    run_python(ON_TIMER + program, threads, cpu_seconds=20)


def test_a_model_is_right_after_interrupts_at_any_stage(tmp_path):
    """They fall into planning, compiling, loading and running, from an empty cache on."""
    np.save(tmp_path / "y.npy", upfold.load(encoder_decoder())(page(40, 48)))
    program = """
from itertools import count
from small_networks import encoder_decoder, page
model, x, expected = upfold.load(encoder_decoder()), page(40, 48), np.load(sys.argv[1])
turns = next(turn for turn in count(1) if not interrupted(turn * 0.002, lambda: model(x)))
assert turns > 1
for turn in range(1, 30):
    np.testing.assert_array_equal(model(x), expected)
    model = upfold.load(encoder_decoder())
    interrupted(turn * 0.0005, lambda: model(x))
"""
    run_python(ON_TIMER + program, tmp_path / "y.npy", UPFOLD_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize("threads", [1, 3])
def test_slices_change_no_result(monkeypatch, threads):
    upfold.set_num_threads(threads)
    problem, x = Problem("conv", (1, 32, 90, 90), (32, 32, 3, 3)), page(96, 128)
    spoiled = problem.x.copy()
    spoiled[0, 0, 80, 80] = np.inf
    expected = upfold.load(encoder_decoder())(x)
    monkeypatch.setattr(slices, "_SLICE_CYCLES", 50_000)
    monkeypatch.setattr(boxes, "_MOST_TASK_CYCLES", 20_000)
    model = upfold.load(encoder_decoder())
    np.testing.assert_array_equal(model(x), expected)
    assert all(seconds > 0 for _, seconds in model.profile({"x": x}, 1))
    problem.check(problem.layer()(spoiled), spoiled)


def test_slices_hold_every_task_once_and_in_order():
    steps = [Work(0, 0, 5, 1e8), Work(1, 0, 1001, 1e10), Work(2, 0, 0, 0), Work(3, 0, 2, 1e3)]
    sliced = in_slices(steps, 4)
    works = [work for some in sliced for work in some]
    tasks = [(work.step, work.first_task + task) for work in works for task in range(work.tasks)]
    assert tasks == [(step.step, task) for step in steps for task in range(step.tasks)]
    assert all(sum(work.cycles for work in some) <= slices._SLICE_CYCLES for some in sliced)
    assert all(first.tasks % 4 == 0 for first, second in pairwise(works) if first.step == second.step)


def test_interrupts_between_any_two_lines_of_a_compilation(tmp_path):
    program = """
import random, time
from dataclasses import dataclass
from upfold.backends.cpu.codegen.jit import native_function
from upfold.backends.cpu.isa import select_isa
@dataclass(frozen=True)
class Constant:
    value: int
    argument_count = 0
    def generate(self, k):
        return k.integer(self.value)
signal.signal(signal.SIGALRM, signal.default_int_handler)
span = 0.01
for value in range(600):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, span))
        native_function(select_isa(), Constant(value))
        signal.setitimer(signal.ITIMER_REAL, 0)
        span *= 0.8
    except KeyboardInterrupt:
        span *= 1.02
    assert native_function(select_isa(), Constant(value))() == value
"""
    run_python(ON_TIMER + program, UPFOLD_CACHE_DIR=str(tmp_path), timeout=120)

"""Layers on the best set of the emulated processor."""

import os

import numpy as np
from forcing import forcing_boxes
from graphs import program
from guard_pages import guarded
from instruction_sets import INSTRUCTION_SETS
from position_samples import check_sample

import upfold

SETS_OF = {
    "cortex-a72": ["neon", "portable"],
    "neoverse-n1": ["neondot", "neon", "portable"],
    "max": ["neonbf16", "neoni8mm", "neondot", "neon", "portable"],
}


def test_the_processors_sets_are_found():
    """tests/cpu/test_systems.py checks that the others are refused."""
    assert SETS_OF[os.environ["QEMU_CPU"]] == INSTRUCTION_SETS


def test_indexing_ranking_and_sampling():
    check_sample(program)


def test_layer(host_layer):
    """Whole on one thread and in random boxes on three, each with a guard page at one end of its arrays."""
    (sample, on_host), problem = host_layer, host_layer[0].problem

    def run(side, threads):
        upfold.set_num_threads(threads)
        x, out = (guarded(array.shape, side, array.dtype)[0] for array in (problem.x, on_host))
        x[...] = problem.x
        with sample.forced():
            return problem.layer()(x, out=out)

    y = run("end", threads=1)
    problem.check(y)
    if problem.quantized:
        np.testing.assert_array_equal(y, on_host)
    with forcing_boxes(seed=1):
        np.testing.assert_array_equal(run("start", threads=3), y)

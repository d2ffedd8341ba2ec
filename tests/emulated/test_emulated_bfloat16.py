"""Arm's own bfloat16 instructions. tests/cpu/test_bfloat16.py checks the kernels on emulations of them."""

import numpy as np
import pytest
from bfloat16_emulation import forcing_rounded
from instruction_sets import INSTRUCTION_SETS
from problems import Problem


@pytest.mark.parametrize(
    ("method", "depth", "kernel", "in_blocks"),
    [("direct", 24, 1, True), ("direct", 22, 1, False), ("winograd", 32, 3, True)],
)
def test_layer(method, depth, kernel, in_blocks):
    """Processors that lack the instructions run float32."""
    problem = Problem("conv", (1, depth, 9, 9), (19, depth, kernel, kernel), layout="channels_last")
    with forcing_rounded(method):
        layer = problem.layer(precision="bfloat16")
    steps, rounds = layer.explain(problem.x.shape), "neonbf16" in INSTRUCTION_SETS
    assert ("of bf16" in steps, "in blocks" in steps) == (rounds, rounds and in_blocks)
    x = problem.x.copy()
    x[0, 1, 2, 3], x[0, 7, 7, 0] = np.nan, np.inf
    problem.check(layer(x), x, "bfloat16" if rounds else "float32")

"""Paddings and crops whose amounts follow from free sizes, and are zero at some."""

import numpy as np
import pytest
from graphs import built, conv, normal, program

from upfold.ir.interpreter import interpret
from upfold.ir.ops.pad import Pad


def padded_to_a_multiple(b, x, mode):
    length = x.shape[2]
    y = b.add(Pad(((0, 0), (0, 0), (0, -length % 4)), mode), conv(b, x, 16))
    return conv(b, b.slice(conv(b, y, 16, 3, padding=(1, 1)), 2, 0, length), 4)


@pytest.mark.parametrize("mode", ["constant", "reflect"])
@pytest.mark.parametrize("lengths", [(40, 41, 44), (41, 40)])
def test_every_amount_is_right_after_any_other(mode, lengths):
    graph = built(lambda b, x: padded_to_a_multiple(b, x, mode), [1, 4, None])
    runnable = program(graph)
    for x in (normal(1, 4, length) for length in lengths):
        np.testing.assert_allclose(runnable.run((x,))[0], interpret(graph, [x])[0], atol=1e-5)


def test_an_idle_padding_has_no_stage():
    runnable = program(built(lambda b, x: padded_to_a_multiple(b, x, "reflect"), [1, 4, None]))
    for length, pads in ((40, False), (41, True)):
        methods = [method for step in runnable.explain([(1, 4, length)]) for method in step.methods]
        assert ("reflect padding of axis 2" in methods) == pads

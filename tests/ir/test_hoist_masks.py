"""A windowed transformer's mask leaves no reshape between the scores and their softmax."""

import operator

import numpy as np
import pytest
from graphs import built, normal, program

from upfold.ir.composites import norms, products
from upfold.ir.interpreter import interpret
from upfold.ir.ops.view import Reshape
from upfold.ir.passes.hoist_masks import hoist_masks
from upfold.ir.values import constant


def windowed_attention(b, x):
    scores = b.map(operator.mul, products.matmul(b, x, products.transpose_matrices(b, x)), 0.5)
    split = b.reshape(scores, (x.shape[0] // 4, 4, *scores.shape[1:]))
    masked = b.map(operator.add, split, constant(normal(4, 1, 5, 5)))
    joined = b.reshape(b.map(operator.add, masked, constant(normal(5))), (x.shape[0] // 4 * 4, 3, 5, 5))
    return products.matmul(b, norms.softmax(b, joined, [3]), x)


@pytest.mark.parametrize(("batch", "given"), [(4, 4), (8, 8), (None, 4), (None, 12)])
def test_only_the_mask_is_reshaped(batch, given):
    graph, x = built(windowed_attention, (batch, 3, 5, 8)), normal(given, 3, 5, 8)
    reshaped = [node.output for node in hoist_masks(graph).nodes if isinstance(node.op, Reshape)]
    assert all(y.shape[-3:] == (1, 5, 5) for y in reshaped)
    np.testing.assert_allclose(program(graph).run((x,))[0], interpret(graph, [x])[0], atol=1e-5)

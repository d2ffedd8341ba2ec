"""Attention on AMX, or where the processor lacks that, on its emulation."""

import numpy as np
import pytest
from graphs import normal
from matrix_unit_emulation import using_a_matrix_unit

import upfold
from upfold.ir.builder import Builder
from upfold.ir.composites import norms, products
from upfold.ir.interpreter import interpret
from upfold.ir.passes import optimize
from upfold.runtime.devices import make_program
from upfold.support.types import Numerics


def run(arrays, **numerics):
    """The results on one thread and on three, the exact ones, and the step's name."""
    b = Builder()
    queries, keys, values, *masks = (b.input(f"x{i}", "float32", x.shape) for i, x in enumerate(arrays))
    scores = b.map(
        lambda *x: sum(x[1:], x[0]), products.matmul(b, queries, products.transpose_matrices(b, keys)), *masks
    )
    graph, results = b.graph([products.matmul(b, norms.softmax(b, scores, [2]), values)]), []
    with using_a_matrix_unit(), np.errstate(all="ignore"):
        for threads in (1, 3):
            upfold.set_num_threads(threads)
            program = make_program(optimize(graph), Numerics(**numerics), "cpu")
            results += program.run(tuple(arrays))
        (exact,), (step,) = interpret(graph, arrays), program.explain([x.shape for x in arrays])
    np.testing.assert_array_equal(*results)
    return results[0], exact, step.methods[0]


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width"), [(256, 256, 32, 32), (420, 290, 64, 64), (261, 257, 61, 95)]
)
def test_any_shape(queries, keys, depth, width, precision, tolerance):
    arrays = [normal(1, queries, depth) / 4, normal(1, keys, depth, seed=1), normal(1, keys, width, seed=2)]
    got, exact, name = run([*arrays, normal(1, queries, keys, seed=3)], precision=precision)
    assert "matrix unit" in name
    assert np.linalg.norm(got - exact) <= tolerance * np.linalg.norm(exact)


def test_large_scores_and_numbers_of_any_size():
    queries, keys, values = arrays = [normal(8, 256, 32, seed=seed) for seed in range(3)]
    queries[0, 3, 1], values[1, 100, 5], keys[2, 7, 0] = np.nan, np.inf, -np.inf
    queries[2, :, 0] = abs(queries[2, :, 0])
    values[3], values[7] = values[3] * 1e-30, (values[7] + 3) * 4e37
    values[4, 5] = np.finfo(np.float32).max
    for head, size in ((5, 1e30), (6, 1e-30)):
        queries[head] *= size
        keys[head] /= size
    got, exact, name = run(arrays)
    assert "matrix unit" in name
    for head, wanted in zip(got, exact, strict=True):
        np.testing.assert_allclose(head, wanted, rtol=0, atol=1e-5 * abs(wanted[np.isfinite(wanted)]).max())


def test_the_direct_method_splits_nothing():
    assert "matrix unit" not in run([normal(1, 256, 32)] * 3, method="direct")[2]

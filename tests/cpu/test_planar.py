"""Pools and reductions on channels-first tensors, which take pixels or merged axes in their lanes."""

import random

import numpy as np
import pytest
from forcing import forcing_boxes
from graphs import built, normal, program
from instruction_sets import INSTRUCTION_SETS, using

from upfold.ir.composites import norms, products, statistics
from upfold.ir.interpreter import interpret
from upfold.ir.ops.pool import Pool
from upfold.ir.ops.window import Window
from upfold.ir.values import constant


def steps_if_right(graph, *arrays):
    (got,), (wanted,) = (compiled := program(graph)).run(arrays), interpret(graph, arrays)
    np.testing.assert_allclose(
        got, wanted, rtol=1e-5, atol=1e-5 * np.abs(np.nan_to_num(wanted.astype(float))).max()
    )
    return [" > ".join(step.methods) for step in compiled.explain([x.shape for x in arrays])]


@pytest.mark.parametrize("seed", range(40))
def test_pools_of_few_channels(seed):
    draw = random.Random(seed)
    windows, sizes = [], []
    for longest in (3, 5, 40)[-draw.randint(1, 3) :]:
        kernel, stride = draw.randint(1, longest), draw.choice([1, 2, 3, draw.randint(1, longest)])
        windows.append(
            Window(kernel, stride, 1, (draw.randrange(kernel), draw.randrange(kernel)), draw.random() < 0.3)
        )
        sizes.append(kernel + draw.randrange(4 * longest))
    op = Pool(draw.choice(["max", "mean"]), tuple(windows), draw.random() < 0.5)
    x = normal(2, 1, *sizes)
    x.flat[seed % x.size] = np.nan
    if op.statistic == "max" and seed % 3 == 0:
        x = (np.nan_to_num(x) * 20 - 60).clip(-128, 127).astype(np.int8)
    with using(draw.choice(INSTRUCTION_SETS)), forcing_boxes(seed):
        (step,) = steps_if_right(built(lambda b, x: b.add(op, x), x.shape, dtype=x.dtype.name), x)
    assert step.startswith("planar")


@pytest.mark.parametrize("shape", [(5, 6, 7, 3), (None, 6, None, 1)])
def test_a_norm_over_several_axes_is_one_step(shape):
    x = normal(*[size or 20 for size in shape]).repeat(1 if None in shape else 4, 0)
    shape = (len(x) if shape[0] else None, *shape[1:])
    norm = built(lambda b, x: norms.group_norm(b, x, 6, constant(normal(6, 1, 1)), 0.5, 1e-5), shape)
    layer = built(lambda b, x: norms.layer_norm(b, x, [1, 2, 3], 2.0, constant(normal(6, 1, 1)), 1e-5), shape)
    assert len(steps_if_right(norm, x)) == 1
    steps_if_right(layer, x)


def test_a_reduction_to_few_results_is_shared_out_by_rows():
    graph = built(lambda b, x: statistics.reduce(b, "sum", x, [0, 1, 2]), (400, 500, 6))
    assert len(steps_if_right(graph, normal(400, 500, 6))) == 2


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 300, 1100), (700, 530, 2), (3, 9, 40), (50, 600, 530)]
)
def test_products_of_fixed_sizes_in_several_blocks(isa, rows, depth, columns):
    x, y = normal(2, rows, depth), normal(2, depth, columns)
    with using(isa):
        steps_if_right(built(products.matmul, x.shape, y.shape), x, y)

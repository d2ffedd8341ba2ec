"""What every method must do with bfloat16 products."""

import numpy as np
from forcing import forcing_boxes


def check_bfloat16(problem, layer, cut_layer, seed):
    """Accuracy, the same bits in any boxes, and a NaN or an infinity in the right places."""
    problem.check(y := layer(problem.x), precision="bfloat16")
    with forcing_boxes(seed):
        np.testing.assert_array_equal(cut_layer(problem.x), y)
    spoiled = problem.x.copy()
    spoiled.flat[seed * 7919 % spoiled.size] = (np.nan, np.inf)[seed % 2]
    problem.check(layer(spoiled), spoiled, "bfloat16")

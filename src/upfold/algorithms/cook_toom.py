"""Cook-Toom (Winograd) transforms: `outputs` results of a `taps`-tap correlation in fewer products.

y = inverse @ ((kernel @ weights) * (data @ inputs)), where each row of `kernel` evaluates the weights'
polynomial at one point. Points come in opposite pairs, which halves the work of the other two matrices.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from upfold.support.types import Array

# For a number of pairs, the positive points. All are exact in float32, and were picked from the multiples of
# 1/16 to keep `amplification` low.
_PAIRS = {
    0: (),
    1: (1.0,),
    2: (0.625, 1.5),
    3: (0.5, 1.0, 2.0),
    4: (0.375, 0.75, 1.25, 2.5),
    5: (0.375, 0.6875, 1.0, 1.4375, 2.8125),
}
MAX_POINTS = 2 * max(_PAIRS) + 2


@dataclass(frozen=True, eq=False)
class Transform:
    data: Array  # points x inputs
    kernel: Array  # points x taps
    inverse: Array  # outputs x points
    amplification: float  # of independent rounding errors in the sums, against the direct method's


@cache
def cook_toom(outputs: int, taps: int) -> Transform:
    count = outputs + taps - 1
    if taps == 1:
        return Transform(np.eye(count), np.ones((count, 1)), np.eye(count), 1.0)
    if outputs == 1:
        return Transform(np.eye(count), np.eye(count), np.ones((1, count)), 1.0)
    # The last point is infinity, and zero fills the place that the pairs leave.
    points = [0.0] * (1 - count % 2) + [sign * p for p in _PAIRS[(count - 1) // 2] for sign in (1, -1)]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    others = [points[:i] + points[i + 1 :] for i in range(len(points))]
    data = np.array([[*np.poly(roots)[::-1], 0.0] for roots in others] + [np.poly(points)[::-1]])
    norms = [np.prod([p - root for root in roots]) for p, roots in zip(points, others, strict=True)]
    kernel = evaluation(taps) / np.array([*norms, 1.0])[:, None]
    inverse = evaluation(outputs).T
    variance = inverse**2 @ ((data**2).sum(1) * (kernel**2).sum(1))
    return Transform(data, kernel, inverse, float(np.sqrt(variance.mean() / taps)))
